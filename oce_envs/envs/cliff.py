"""A slippery grid: the short path by the edge, or the long one."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from oce_envs.checks import check_number
from oce_envs.envs.layouts import Grid
from oce_envs.envs.tabular import BuiltEnv
from oce_envs.model.domain import check_size
from oce_envs.model.mdp import MDP

MAP = """
.........
.........
...CCC...
.........
.........
SCCCCCCCG
"""


def cliff(
    desc: str | Sequence[str] = MAP,
    slip: float = 0.01,
    goal_reward: float = 1.0,
    cliff_reward: float = -0.4,
    step_reward: float = 0.0,
) -> MDP:
    """Actions are left, down, right and up. A move slips to each side with probability `slip`.

    Entering a goal or a cliff pays its reward and ends the episode; any other move pays
    `step_reward`. Walls and the border block moves. Episodes start in a uniform S of `desc`.
    """
    grid = parse_map(desc)
    slip = check_number("slip", slip, 0, 0.5, "[]")
    height, width = len(grid.rows), len(grid.rows[0])
    check_size(height * width, 4, height * width * 12)
    cells = np.array(list("".join(grid.rows)))
    pay = np.full(cells.size, check_number("step_reward", step_reward))
    pay[cells == "G"] = check_number("goal_reward", goal_reward)
    pay[cells == "C"] = check_number("cliff_reward", cliff_reward)
    over = np.isin(cells, list("GC#"))

    state, action, veer = (index.ravel() for index in np.indices((cells.size, 4, 3)))
    move = np.array(grid.moves)[(action + veer - 1) % 4]
    row = np.clip(state // width + move[:, 0], 0, height - 1)
    target = row * width + np.clip(state % width + move[:, 1], 0, width - 1)
    target = np.where(over[state] | (cells[target] == "#"), state, target)
    probability = np.array([slip, 1 - 2 * slip, slip])[veer]
    reward = np.where(over[state], 0.0, pay[target])
    initial = (cells == "S") / np.count_nonzero(cells == "S")
    return MDP.from_outcomes(state, action, target, probability, reward, over[target], initial)


def parse_map(desc: str | Sequence[str]) -> Grid:
    """Blank lines, spaces and letter case do not count. FrozenLake's F and H mean . and C."""
    lines = desc.splitlines() if isinstance(desc, str) else desc
    try:
        rows = ["".join("".join(line).split()).upper() for line in lines]
    except TypeError:
        raise ValueError(f"desc must be text, or a list of rows of text, not {desc!r}") from None
    rows = [row.translate(str.maketrans("FH", ".C")) for row in rows if row]
    for number, row in enumerate(rows, 1):
        if unknown := set(row) - set("SGC#."):
            raise ValueError(f"row {number} of the map has {min(unknown)!r}; use S, G, C, # or .")
        if len(row) != len(rows[0]):
            raise ValueError(
                f"the map is ragged: row {number} has {len(row)} cells, not {len(rows[0])}"
            )
    for cell, name in (("S", "start"), ("G", "goal")):
        if not any(cell in row for row in rows):
            raise ValueError(f"the map has no {name}, {cell}")
    return Grid(tuple(rows))


class CliffEnv(BuiltEnv):
    build = staticmethod(cliff)

    def __init__(self, render_mode: str | None = None, **arguments: Any) -> None:
        super().__init__(render_mode, **arguments)
        self.layout = parse_map(arguments.get("desc", MAP))
