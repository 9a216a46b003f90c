"""RiverSwim: a sure small reward, or a large one upstream."""

import numpy as np

from oce_envs.checks import check_count, check_number
from oce_envs.envs.cases import from_cases
from oce_envs.envs.layouts import Line
from oce_envs.envs.tabular import BuiltEnv
from oce_envs.model.domain import check_size
from oce_envs.model.mdp import MDP


def river_swim(
    n_states: int = 6,
    advance: float = 0.4,
    setback: float = 0.05,
    small_reward: float = 0.3,
    large_reward: float = 1.0,
) -> MDP:
    """The state is the distance upstream. Action 0 drifts down, and action 1 swims up.

    Drifting always works, and pays `small_reward` at the bank. Swimming gains a state with chance
    `advance` and loses one with chance `setback`, and pays `large_reward` at the top. Episodes
    start in state 0 or 1 with equal chance, and never terminate.
    """
    n = check_count("n_states", n_states, 2)
    check_size(n, 2, 4 * n)
    up = check_number("advance", advance, 0, 1, "[]")
    down = check_number("setback", setback, 0, 1, "[]")
    if up + down > 1:
        raise ValueError(f"advance + setback must be at most 1, not {up + down:g}")
    place = np.arange(n)
    below, above = np.maximum(place - 1, 0), np.minimum(place + 1, n - 1)
    prize = check_number("large_reward", large_reward) * (place == n - 1)
    outcomes = [
        (0, below, 1.0, check_number("small_reward", small_reward) * (place == 0)),
        (1, above, up, prize),
        (1, place, 1 - (up + down), prize),
        (1, below, down, prize),
    ]
    return from_cases(place, outcomes, (place < 2) / 2)


class RiverSwimEnv(BuiltEnv):
    layout = Line("distance upstream", action_names=("drift", "swim"))
    build = staticmethod(river_swim)
