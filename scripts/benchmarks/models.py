"""The models of the benchmark."""

import gymnasium as gym
import numpy as np

from oce_envs import MDP


def slippery_grid(side: int = 200) -> MDP:
    """Moves slip 0.05 to each side. The far corner absorbs, and pays 1 a step."""
    n = side * side
    state, action, slip = (index.ravel() for index in np.indices((n, 4, 3)))
    direction = (action + slip - 1) % 4
    row = np.clip(state // side + np.array([0, 1, 0, -1])[direction], 0, side - 1)
    column = np.clip(state % side + np.array([-1, 0, 1, 0])[direction], 0, side - 1)
    at_goal = state == n - 1
    next_state = np.where(at_goal, state, row * side + column)
    return MDP.from_outcomes(state, action, next_state, np.array([0.05, 0.9, 0.05])[slip], at_goal)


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


def sepsis() -> MDP:
    return MDP.from_env(gym.make("icu_sepsis:Sepsis/ICU-Sepsis-v2"))
