"""Policies side by side as aversion to risk grows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from oce_envs import MDP, Mean, Solution, evaluate, progress, solve
from oce_envs.model.domain import Label
from oce_envs.model.environments import ModelLike, as_mdp
from oce_envs.planning.policies import policy_array
from oce_envs.risk import RiskLike, as_risk
from oce_envs.storage import PathLike
from oce_lab.tables import format_table

RISKS = ("mean", *(f"cvar:{tau}" for tau in (0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3, 0.2, 0.1, 0.05)))
OPTIMUM, NEUTRAL = "optimum", "risk-neutral"


@dataclass(frozen=True)
class Change:
    """From this risk on, the state's earlier best action is strictly worse than `new_action`."""

    risk: str
    state: Label
    old_action: Label
    new_action: Label


@dataclass(frozen=True)
class Comparison:
    risks: list[str]
    start_values: dict[str, list[float]]
    """For the optimum, the risk-neutral policy and each given policy, one value a risk."""
    changes: list[Change]

    def __str__(self) -> str:
        rows = zip(self.risks, *self.start_values.values(), strict=True)
        values = format_table(("risk", *self.start_values), rows)
        if not self.changes:
            return f"{values}\n\nThe best action never changes."
        moves = []
        for risk in dict.fromkeys(change.risk for change in self.changes):
            found = [
                f"{c.state} ({c.old_action} -> {c.new_action})"
                for c in self.changes
                if c.risk == risk
            ]
            more = [f"and {len(found) - 8} more"] if len(found) > 8 else []
            moves.append((risk, ", ".join(found[:8] + more)))
        return (
            f"{values}\n\n{format_table(('risk', 'states where the best action changes'), moves)}"
        )

    def plot(self, path: PathLike) -> None:
        from oce_lab.figures.comparison import draw_comparison

        changed = [sum(change.risk == risk for change in self.changes) for risk in self.risks]
        draw_comparison(self.risks, self.start_values, changed, path)


def compare(
    model: ModelLike,
    policies: Mapping[str, Any],
    gamma: float,
    risks: Sequence[RiskLike] = RISKS,
    *,
    mixing: str = "joint",
    deterministic: bool = True,
) -> Comparison:
    """The exact start value of each named policy under each risk, in the order given."""
    if clash := {OPTIMUM, NEUTRAL} & set(policies):
        raise ValueError(f"the name {clash.pop()!r} is taken; give the policy another")
    mdp, measures = as_mdp(model), [as_risk(risk) for risk in risks]
    best = solve(mdp, Mean(), gamma).policy
    arrays = {NEUTRAL: best} | {
        name: policy_array(policy, model, mdp, deterministic) for name, policy in policies.items()
    }
    values: dict[str, list[float]] = {name: [] for name in (OPTIMUM, *arrays)}
    changes = []
    for done, risk in enumerate(measures):
        progress.report("Comparing", done / len(measures))
        with progress.listening(None):
            optimum = solve(mdp, risk, gamma)
            values[OPTIMUM].append(optimum.start_value)
            for name, policy in arrays.items():
                values[name].append(evaluate(mdp, policy, risk, gamma, mixing=mixing).start_value)
        beaten = _beaten(mdp, best, optimum)
        for s in np.flatnonzero(beaten).tolist():
            old, new = (mdp.action_labels[p[s] - mdp.first_action] for p in (best, optimum.policy))
            changes.append(Change(str(risk), mdp.state_labels[s], old, new))
        best = np.where(beaten, optimum.policy, best)
    return Comparison([str(risk) for risk in measures], values, changes)


def _beaten(mdp: MDP, actions: Any, optimum: Solution) -> Any:
    q = optimum.q_values[np.arange(mdp.n_states), actions - mdp.first_action]
    return mdp.has_action & (q < optimum.values - 2 * optimum.error_bound)
