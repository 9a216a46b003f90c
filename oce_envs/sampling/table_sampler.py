"""The sampler of a known MDP."""

from typing import Any

import numpy as np

from oce_envs.arrays import Bools
from oce_envs.checks import check_count, check_indices
from oce_envs.model.mdp import MDP
from oce_envs.sampling.drawing import Dice
from oce_envs.sampling.protocol import MAX_DRAWS, Counts, Seedable, stream


class TableSampler(Seedable):
    """Every member of the `Sampler` protocol, filled in from a table."""

    observation_space: Any
    action_space: Any

    def __init__(self, mdp: MDP, seed: int | None = None) -> None:
        self.generator = stream(seed, "sample")
        self.reward_bounds = mdp.reward_bounds
        self.can_terminate = mdp.can_terminate
        self.rewards_vary = mdp.rewards_vary
        self.available_actions = mdp.available
        self.state_labels, self.action_labels = mdp.state_labels, mdp.action_labels
        self._dice = Dice(mdp)
        if not hasattr(self, "observation_space"):
            self.observation_space = mdp.domain.observation_space()
            self.action_space = mdp.domain.action_space()

    @property
    def idle(self) -> Bools:
        """See `MDP.idle`."""
        return self._dice.mdp.idle

    def sample(self, state: Any, action: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        """What `step(action)` would return in `state`. Arrays in give arrays out."""
        if not (type(state) is int and type(action) is int) and (np.ndim(state) or np.ndim(action)):
            mdp = self._dice.mdp
            states = check_indices("state", state, mdp.n_states, mdp.first_state)
            pairs = self._dice.pairs(states, action)
            next_state, reward, terminated = self._dice.steps(
                pairs, self.generator.random(pairs.shape)
            )
            return next_state, reward, terminated, np.zeros_like(terminated), {}
        pair = self._dice.mdp.domain.pair(state, action)
        return *self._dice.step(pair, self.generator.random()), False, {}

    def sample_counts(self, state: Any, action: Any, n: int) -> Counts:
        """The distinct outcomes of n draws, from one multinomial, at a cost that ignores n."""
        mdp = self._dice.mdp
        pair = mdp.domain.pair(state, action)
        row = slice(mdp.offsets.item(pair), mdp.offsets.item(pair + 1))
        n = n if type(n) is int and 0 <= n <= MAX_DRAWS else check_count("n", n, 0, MAX_DRAWS)
        counts = self.generator.multinomial(n, mdp.probability[row])
        (drawn,) = counts.nonzero()
        k = drawn + row.start
        return Counts(
            mdp.next_state[k] + mdp.first_state, mdp.reward[k], mdp.terminated[k], counts[drawn]
        )
