"""The blocks of the paper's Figure 1, as pieces from which to compose an MDP."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from oce_envs.checks import check_count, check_number
from oce_envs.model.mdp import MDP


class Outcome(NamedTuple):
    """A block is a list of these, and your own can stand beside it."""

    state: int
    action: int
    next_state: int
    probability: float
    reward: float
    terminated: bool = False


def lottery(state: int, action: int, q: float, good: int, bad: int) -> list[Outcome]:
    """Figure 1(a): the pair pays 0, and moves to `good` with probability q, else to `bad`."""
    q = check_number(f"q of state {state}, action {action}", q, 0, 1, "[]")
    return [Outcome(state, action, good, q, 0.0), Outcome(state, action, bad, 1 - q, 0.0)]


def choice(state: int, q: Sequence[float], good: int, bad: int) -> list[Outcome]:
    """Figure 1(b): a state whose action a is a lottery with probability q[a]."""
    return [o for action, q_a in enumerate(q) for o in lottery(state, action, q_a, good, bad)]


def absorbing(state: int, reward: float, n_actions: int) -> list[Outcome]:
    """A state that pays `reward` at every step for ever: 1 for Good, and 0 for Bad."""
    actions = range(check_count("n_actions", n_actions))
    return [Outcome(state, action, state, 1.0, reward) for action in actions]


def compose(*blocks: Sequence[Outcome], initial: ArrayLike | None = None) -> MDP:
    """The MDP that has the outcomes of all the blocks."""
    outcomes = [Outcome(*outcome) for block in blocks for outcome in block]
    if not outcomes:
        raise ValueError("compose needs at least one block")
    state, action, next_state, probability, reward, terminated = zip(*outcomes, strict=True)
    return MDP.from_outcomes(state, action, next_state, probability, reward, terminated, initial)


def lotteries(q: ArrayLike) -> MDP:
    """One choice for each row of q (n, A). State n is Good and n + 1 is Bad.

    Episodes start in a uniform lottery, and never terminate.
    """
    table = np.asarray(q)
    if table.ndim != 2 or table.size == 0:
        raise ValueError(f"q must have shape (n_lotteries, n_actions), not {table.shape}")
    n, n_actions = table.shape
    return compose(
        *(choice(state, row, n, n + 1) for state, row in enumerate(table.tolist())),
        absorbing(n, 1.0, n_actions),
        absorbing(n + 1, 0.0, n_actions),
        initial=np.append(np.full(n, 1 / n), [0.0, 0.0]),
    )
