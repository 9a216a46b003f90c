"""The outcomes of a model, laid out for the solvers, and the threads that share a sweep."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import numpy as np

from oce_envs.arrays import TINY, Bools, Floats, Ints, concatenate_ranges, read_only
from oce_envs.checks import check_count
from oce_envs.core.mdp import MDP
from oce_envs.jit import compiled, load_numba


class Table(NamedTuple):
    """CSR rows as in `MDP`. The end of an episode is one more state, S, whose value is 0."""

    n_states: int
    n_actions: int
    offsets: Ints
    successor: Ints
    probability: Floats
    reward: Floats
    rewards_vary: bool
    largest_reward: float
    ends: bool
    """Whether the end state counts: an outcome leads there, or a state has no action."""
    mixed_signs: bool = True
    """Whether rewards can cancel."""
    all_rewards: Floats | None = None
    """The whole model's rewards, if this is the table of one policy."""
    raised: int = 0
    """How many probabilities underflowed under a policy, and were raised to stay possible."""

    @classmethod
    def of(cls, mdp: MDP) -> "Table":
        return cls(
            mdp.n_states,
            mdp.n_actions,
            mdp.offsets,
            read_only(mdp.destination.view(np.uint32)),
            mdp.probability,
            mdp.reward,
            mdp.rewards_vary,
            max(map(abs, mdp.reward_bounds)),
            mdp.can_terminate or not mdp.has_action.all(),
            mdp.reward_bounds[0] < 0 < mdp.reward_bounds[1],
        )

    def outcomes_of(self, pairs: Ints) -> tuple[Ints, Ints]:
        """The offsets of these rows once they lie side by side, and the outcomes in them."""
        return concatenate_ranges(self.offsets[pairs], self.offsets[pairs + 1])

    def rows_of(self, pairs: Ints, paid: bool = True) -> tuple[Ints, Ints, Floats, Floats]:
        """A copy of these rows: offsets, successors, probabilities and, if `paid`, rewards."""
        starts, offsets = self.offsets.view(np.uint32), np.zeros(pairs.size + 1, np.int32)
        np.cumsum(self.offsets[1:].take(pairs) - self.offsets.take(pairs), out=offsets[1:])
        size, columns = int(offsets[-1]), (self.successor, self.probability, self.reward)
        copies = np.empty(size, np.uint32), np.empty(size), np.empty(size * paid)
        _copy_rows(pairs.astype(np.uint32, copy=False), starts, *columns, *copies)
        return read_only(offsets), read_only(copies[0]), read_only(copies[1]), read_only(copies[2])

    def means(self, terms: Any) -> Floats:
        """For each state-action pair, the mean of a number that each outcome has."""
        pairs = np.repeat(np.arange(self.offsets.size - 1), np.diff(self.offsets))
        return np.asarray(
            np.bincount(pairs, self.probability * terms, self.offsets.size - 1), float
        )

    def only(self, kept: Bools) -> "Table":
        """The table in which the state-action pairs that are not `kept` are unavailable."""
        sizes = np.diff(self.offsets)
        outcomes = np.repeat(kept, sizes)
        return self._replace(
            offsets=read_only(np.append(0, np.cumsum(sizes * kept)).astype(np.int32)),
            successor=read_only(self.successor[outcomes]),
            probability=read_only(self.probability[outcomes]),
            reward=read_only(self.reward[outcomes]),
            ends=True,
        )

    def with_move(self, targets: Ints) -> "Table":
        """With a last action that is sure to reach each state's target, unpaid. -1 gives none."""
        sizes = np.column_stack([np.diff(self.offsets).reshape(self.n_states, -1), targets >= 0])
        places = self.offsets[self.n_actions :: self.n_actions][targets >= 0]
        return self._replace(
            n_actions=self.n_actions + 1,
            offsets=read_only(np.append(0, np.cumsum(sizes)).astype(np.int32)),
            successor=read_only(np.insert(self.successor, places, targets[targets >= 0])),
            probability=read_only(np.insert(self.probability, places, 1.0)),
            reward=read_only(np.insert(self.reward, places, 0.0)),
            ends=True,
        )

    def paying(self, reward: Floats) -> "Table":
        """The same moves, with this reward for each outcome."""
        return self._replace(
            reward=read_only(reward),
            rewards_vary=True,
            largest_reward=float(np.abs(reward).max(initial=0)),
            mixed_signs=True,
            all_rewards=None,
        )

    def under(self, states: Ints, actions: Ints, chances: Floats | None = None) -> "Table":
        """The one-action table of a policy's choices, listed by state, and mixed jointly."""
        bounds, successor, probability, reward = self.rows_of(states * self.n_actions + actions)
        sizes, raised = np.diff(bounds), 0
        mixed = chances is not None and bool((chances < 1).any())
        if mixed and chances is not None:
            shares = np.repeat(chances, sizes)
            probability = np.multiply(shares, probability, out=shares)
            raised = int(np.count_nonzero(probability < TINY))
            np.maximum(probability, TINY, out=probability)
        offsets = np.zeros(self.n_states + 1, np.int32)
        offsets[1:] = np.cumsum(np.bincount(states, sizes, self.n_states))
        return self._replace(
            n_actions=1,
            offsets=read_only(offsets),
            successor=successor,
            probability=read_only(probability),
            reward=reward,
            rewards_vary=self.rewards_vary or mixed,
            all_rewards=self.reward,
            raised=raised,
        )


@compiled
def _copy_rows(
    pairs: Ints,
    offsets: Ints,
    successor: Ints,
    probs: Floats,
    reward: Floats,
    new_successor: Ints,
    new_probs: Floats,
    new_reward: Floats,
) -> None:
    free = np.uint64(0)
    for row in pairs:
        for k in range(offsets[row], offsets[row + 1]):
            new_successor[free], new_probs[free] = successor[k], probs[k]
            if new_reward.size:
                new_reward[free] = reward[k]
            free += np.uint64(1)


Share = TypeVar("Share")
Result = TypeVar("Result")

_OUTCOMES_PER_THREAD = 400_000  # Below this, waking a thread costs more than it saves.


class SweepPool:
    """As many threads as a model of this size can use, up to `threads`.

    Each state is computed alone, so results never depend on them.
    """

    def __init__(self, threads: int | None, n_outcomes: int) -> None:
        if threads is None:
            threads = load_numba().config.NUMBA_NUM_THREADS
        self.size = max(1, min(check_count("threads", threads), n_outcomes // _OUTCOMES_PER_THREAD))
        # The workers exit when the pool is collected.
        self._pool = ThreadPoolExecutor(self.size - 1) if self.size > 1 else None

    def map(self, work: Callable[[Share], Result], shares: Sequence[Share]) -> list[Result]:
        if self._pool is None:
            return [work(share) for share in shares]
        others = [self._pool.submit(work, share) for share in shares[1:]]
        return [work(shares[0]), *(future.result() for future in others)]
