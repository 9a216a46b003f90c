"""An agent that samples until its own data prove the accuracy."""

from typing import Any, Self

import numpy as np

from oce_agents.model_based import GenerativeAgent
from oce_envs.arrays import Floats
from oce_envs.checks import check_choice
from oce_envs.planning.optimal import greedy
from oce_envs.storage import Arrays
from oce_envs.theory.campaign import MET, Campaign, judge_width, width
from oce_envs.theory.confidence import Question, Side, cautious_policy, safest_actions
from oce_envs.theory.upper_bounds import TARGETS


class CertifiedOCEVI(GenerativeAgent):
    """After `learn`, q_lower <= Q* <= q_upper with probability 1 - delta, however it stopped."""

    kind = "CertifiedOCEVI"

    q_lower: Floats
    q_upper: Floats
    proven_epsilon: float = np.inf
    """The largest half-width for the target "value"; the most the policy loses for "policy"."""
    status: str = "not started"
    """After `learn`, one of "target met", "out of samples" and "interrupted"."""

    @property
    def target_met(self) -> bool:
        return self.status == MET and not self._contradiction

    def learn(
        self, *, epsilon: float, delta: float, target: str = "value", max_samples: int | None = None
    ) -> Self:
        """Add to the samples so far until they prove the target, or this call draws `max_samples`.

        For "value", `q_values` is the intervals' middle, within epsilon of Q*. For "policy", it is
        `q_lower`, whose greedy policy loses at most epsilon. An early stop, by Ctrl-C too, warns.
        """
        check_choice("target", target, TARGETS)
        question, for_policy = Question(self.risk, self.gamma), target == "policy"
        # The policy depends on the data, so its bound needs bands that hold for all values at once.
        campaign = Campaign(self.source, self.domain, self._tally, question, delta, for_policy)

        def judge(lower: Side, upper: Side) -> tuple[float, Floats]:
            if for_policy:
                return _judge_policy(lower, upper, epsilon, self.gamma)
            return judge_width(width(lower.q_values, upper.q_values), epsilon)

        try:
            campaign.run(judge, epsilon, max_samples, self._generator)
        finally:
            self._tally = campaign.tally
        self.q_lower, self.q_upper = campaign.lower.q_values, campaign.upper.q_values
        if for_policy:
            self._plan = self.q_lower, cautious_policy(campaign.evidence, question, campaign.lower)
        else:
            middle = (self.q_lower + self.q_upper) / 2
            self._plan = middle, greedy(middle)
        self.proven_epsilon, self.status = campaign.proven, campaign.status
        campaign.warn_unless_met(epsilon)
        return self

    def _contents(self) -> tuple[dict[str, Any], Arrays]:
        header, arrays = super()._contents()
        if self._plan is not None:
            header |= {"proven_epsilon": self.proven_epsilon, "status": self.status}
            arrays |= {"q_lower": self.q_lower, "q_upper": self.q_upper}
        return header, arrays

    def _restore(self, header: dict[str, Any], arrays: Arrays) -> None:
        super()._restore(header, arrays)
        if self._plan is not None:
            self.proven_epsilon, self.status = header["proven_epsilon"], header["status"]
            self.q_lower, self.q_upper = arrays["q_lower"], arrays["q_upper"]


def _judge_policy(lower: Side, upper: Side, epsilon: float, gamma: float) -> tuple[float, Floats]:
    """The loss is at most max(upper - lower), and at most H times any rival action's lead."""
    leads = upper.q_values - lower.values[:, None]
    safest = safest_actions(lower)
    # Where actions tie, any of them may be chosen, so each is the others' rival.
    rivals = np.where(safest & (safest.sum(axis=1, keepdims=True) == 1), -np.inf, leads)
    loss = min(
        float((upper.values - lower.values).max()), max(float(rivals.max()), 0.0) / (1 - gamma)
    )
    return loss, np.maximum(leads - epsilon, 0)
