"""The models of the benchmark."""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from oce_envs import MDP
from oce_envs.envs.garnet import garnet


def slippery_grid(side: int = 200) -> MDP:
    """Moves slip 0.05 to each side. The far corner absorbs, and pays 1 a step."""
    n = side * side
    state, action, slip = (index.ravel() for index in np.indices((n, 4, 3)))
    at_goal = state == n - 1
    next_state = np.where(at_goal, state, _moved(side, state, (action + slip - 1) % 4))
    return MDP.from_outcomes(state, action, next_state, np.array([0.05, 0.9, 0.05])[slip], at_goal)


def costly_grid(side: int, slip: float) -> MDP:
    """Each cell has a random cost from 1 to 5. Moves slip to each side, and the far corner ends."""
    n = side * side
    state, action, turn = (index.ravel() for index in np.indices((n - 1, 4, 3)))
    next_state = _moved(side, state, (action + turn - 1) % 4)
    chance, cost = np.array([slip, 1 - 2 * slip, slip]), np.random.default_rng(0).integers(1, 6, n)
    return MDP.from_outcomes(
        state, action, next_state, chance[turn], -cost[state], next_state == n - 1, initial=0
    )


def _moved(side: int, state: Any, direction: Any) -> Any:
    row = np.clip(state // side + np.array([0, 1, 0, -1])[direction], 0, side - 1)
    return row * side + np.clip(state % side + np.array([-1, 0, 1, 0])[direction], 0, side - 1)


def _ring(n: int, moves: list[int], chances: list[list[float]]) -> MDP:
    """Action a makes move k with chance `chances[a][k]`. Rewards are random."""
    state, action, move = (index.ravel() for index in np.indices((n, 2, len(moves))))
    next_state = (state + np.array(moves)[move]) % n
    reward = np.random.default_rng(0).random((n, 2))[state, action]
    return MDP.from_outcomes(state, action, next_state, np.array(chances)[action, move], reward)


def long_cycle() -> MDP:
    return _ring(10_000, [0, 1], [[0.1, 0.9], [0.4, 0.6]])


def random_walk() -> MDP:
    return _ring(5000, [-1, 0, 1], [[0.45, 0.1, 0.45], [0.4, 0.1, 0.5]])


def queue(n_states: int = 10_000) -> MDP:
    """A birth-death queue with three rates of service. Its states are numbered at random."""
    length, action, move = (index.ravel() for index in np.indices((n_states, 3, 3)))
    service = np.array([0.3, 0.45, 0.6])[action]
    probability = np.choose(move, [service, 0.6 - service, np.full(move.size, 0.4)])
    reward = -length / 100 - np.array([0.0, 0.5, 2.0])[action]
    number = np.random.default_rng(0).permutation(n_states)
    following = number[np.clip(length + move - 1, 0, n_states - 1)]
    return MDP.from_outcomes(number[length], action, following, probability, reward)


def two_products(levels: int = 60) -> MDP:
    """Order a batch of 6 of either product, or both, for a shared fee. Each demand is 0 to 3."""
    shape = levels, levels, 2, 2, 4, 4
    x, y, more_x, more_y, want_x, want_y = (index.ravel() for index in np.indices(shape))
    have_x, have_y = np.minimum(x + 6 * more_x, levels - 1), np.minimum(y + 6 * more_y, levels - 1)
    sold_x, sold_y = np.minimum(have_x, want_x), np.minimum(have_y, want_y)
    cost = (have_x - x) + 1.5 * (have_y - y) + (more_x | more_y) + 0.02 * (have_x + have_y)
    chance = np.array([0.2, 0.4, 0.3, 0.1])
    return MDP.from_outcomes(
        x * levels + y,
        2 * more_x + more_y,
        (have_x - sold_x) * levels + have_y - sold_y,
        chance[want_x] * chance[want_y],
        2 * sold_x + 3 * sold_y - cost,
    )


def large_cliff(side: int = 150) -> MDP:
    """A step costs 1, and a fall 1,000."""
    desc = [*["." * side] * (side - 1), f"S{'C' * (side - 2)}G"]
    rewards: dict[str, Any] = {"step_reward": -1, "cliff_reward": -1000, "goal_reward": 0}
    return MDP.from_env(gym.make("OCE-Cliff-v0", desc=desc, slip=0.05, **rewards))


def savings(levels: int = 500) -> MDP:
    """A household with five random incomes picks one of 100 nearby levels of assets."""
    assets, income, action, later = (index.ravel() for index in np.indices((levels, 5, 100, 5)))
    kept = assets + action - 50
    spent = 0.05 * (1.02 * assets - kept) + 0.5 + 0.4 * income
    columns = 5 * assets + income, action, 5 * kept + later, 0.05 + 0.75 * (income == later), spent
    s, a, after, p, spent = (x[(kept >= 0) & (kept < levels) & (spent > 0)] for x in columns)
    return MDP.from_outcomes(s, a, after, p, np.log(spent))


def maze(side: int) -> MDP:
    """A quarter of the cells are walls, and one in 500 ends the episode. Moves slip, and cost 1."""
    n, generator = side * side, np.random.default_rng(0)
    state, action, slip = (index.ravel() for index in np.indices((n, 4, 3)))
    moved, kind = _moved(side, state, (action + slip - 1) % 4), generator.random(n)
    next_state, chance = np.where(kind[moved] < 0.25, state, moved), np.array([0.1, 0.8, 0.1])[slip]
    ends = kind[next_state] > 0.998
    return MDP.from_outcomes(state, action, next_state, chance, -np.ones(state.size), ends)


def tandem_queues(room: int = 80) -> MDP:
    """Jobs pass through two stations, each of which serves slowly, or quickly at a cost."""
    x, y, fast_x, fast_y, event = (index.ravel() for index in np.indices((room, room, 2, 2, 4)))
    first, second = 0.2 + 0.15 * fast_x, 0.2 + 0.15 * fast_y
    chance = np.choose(event, [np.full(x.size, 0.25), first, second, 0.75 - first - second])
    passes = (event == 1) & (x > 0) & (y < room - 1)
    later = (
        np.minimum(x + (event == 0) - passes, room - 1),
        np.maximum(y + passes - (event == 2), 0),
    )
    cost = 0.05 * x + 0.1 * y + fast_x + fast_y
    return MDP.from_outcomes(
        x * room + y, 2 * fast_x + fast_y, later[0] * room + later[1], chance, -cost
    )


MODELS: dict[str, Callable[[], MDP]] = {
    **{
        f"Garnet {n}": functools.partial(garnet, int(float(n)), 4, 10)
        for n in ("1e4", "3e4", "1e5", "1e6")
    },
    **{f"Garnet {n}": functools.partial(garnet, n, 2, 3) for n in (30, 300)},
    **{f"Queue {n}": functools.partial(queue, int(float(n))) for n in ("1e3", "1e4", "1e5")},
    **{f"Dense {n:,}": functools.partial(garnet, n, 10, n) for n in (300, 1000)},
    "Long rows": lambda: garnet(2000, 4, 200),
    "Many actions": lambda: garnet(1000, 100, 5),
    "Walk": random_walk,
    "Cycle": long_cycle,
    "Two products": two_products,
    "Cliff": large_cliff,
    "Grid": slippery_grid,
    "Savings": savings,
    "Maze 1e4": lambda: maze(100),
    "Maze 1e5": lambda: maze(316),
    "Tandem queues": tandem_queues,
    "Costly grid 2,500": lambda: costly_grid(50, 0.1),
    "Costly grid 25,000": lambda: costly_grid(158, 0.1),
    "ICU-Sepsis": lambda: MDP.from_env(gym.make("icu_sepsis:Sepsis/ICU-Sepsis-v2")),
}


@functools.lru_cache(1)
def model(name: str) -> MDP:
    """One of `MODELS`, a file in the folder of public models, or an environment."""
    if name.endswith(".csv"):
        return MDP.load(Path(os.environ.get("OCE_PUBLIC_MODELS", ""), name))
    return MODELS[name]() if name in MODELS else MDP.from_env(gym.make(name))
