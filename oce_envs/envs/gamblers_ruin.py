"""The gambler's ruin: how much to stake, and when to stop."""

import numpy as np

from oce_envs.checks import check_count, check_number
from oce_envs.envs.cases import from_cases
from oce_envs.envs.layouts import Line
from oce_envs.envs.tabular import BuiltEnv
from oce_envs.model.domain import check_size
from oce_envs.model.mdp import MDP


def gamblers_ruin(
    goal: int = 20, start: int | None = None, max_stake: int = 5, win_probability: float = 0.65
) -> MDP:
    """The state is the capital, at first `start`, which defaults to a quarter of `goal`.

    Action 0 stops, and is paid the capital. Action a stakes a at even money, cut to what the
    gambler has and to what reaches `goal`. Reaching `goal` pays it, and ruin pays nothing. All
    three end the episode.
    """
    goal = check_count("goal", goal, 2)
    first = max(goal // 4, 1) if start is None else check_count("start", start, 1, goal - 1)
    n_stakes = check_count("max_stake", max_stake)
    check_size(goal + 1, n_stakes + 1, (goal + 1) * (2 * n_stakes + 1))
    win = check_number("win_probability", win_probability, 0, 1, "[]")
    capital, action = np.arange(goal + 1)[:, None], np.arange(1, n_stakes + 1)
    playing = (capital > 0) & (capital < goal)
    stake = np.minimum(action, np.minimum(capital, goal - capital))
    won, lost = capital + stake, capital - stake
    outcomes = [
        (0, capital, 1.0, capital * playing, True),
        (action, won, win, goal * (playing & (won == goal)), ~playing | (won == goal)),
        (action, lost, 1 - win, 0.0, ~playing | (lost == 0)),
    ]
    return from_cases(capital, outcomes, first)


class GamblersRuinEnv(BuiltEnv):
    layout = Line("capital", "stake (0 stops)")
    build = staticmethod(gamblers_ruin)
