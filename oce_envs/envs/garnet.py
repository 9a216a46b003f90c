"""Garnet: a seeded random sparse MDP of any size."""

import numpy as np

from oce_envs.arrays import Ints
from oce_envs.checks import check_count
from oce_envs.envs.tabular import BuiltEnv
from oce_envs.jit import compiled
from oce_envs.model.domain import check_size
from oce_envs.model.mdp import MDP


def garnet(n_states: int = 30, n_actions: int = 3, n_successors: int = 5, instance: int = 0) -> MDP:
    """Each pair pays a reward from U(0, 1), and has `n_successors` distinct random successors.

    Their probabilities are uniform on the simplex. Episodes start in state 0 and never terminate.
    `instance` seeds the model.
    """
    n_states, n_actions = check_count("n_states", n_states), check_count("n_actions", n_actions)
    width = check_count("n_successors", n_successors, 1, n_states)
    n_pairs = n_states * n_actions
    check_size(n_states, n_actions, n_pairs * width)
    rng = np.random.default_rng(check_count("instance", instance, 0))
    limits = np.arange(n_states - width + 1, n_states + 1, dtype=np.int32)
    successors = rng.integers(limits, size=(n_pairs, width), dtype=np.int32)
    _make_distinct(successors, n_states)
    successors.sort(axis=1)
    probability = rng.standard_exponential((n_pairs, width))
    probability /= probability.sum(axis=1, keepdims=True)
    initial = np.zeros(n_states)
    initial[0] = 1.0
    return MDP(
        np.arange(0, n_pairs * width + 1, width, dtype=np.int32),
        successors.ravel(),
        probability.ravel(),
        np.repeat(rng.random(n_pairs), width),
        np.zeros(n_pairs * width, bool),
        initial,
        range(n_states),
        range(n_actions),
    )


class GarnetEnv(BuiltEnv):
    build = staticmethod(garnet)


@compiled
def _make_distinct(draws: Ints, n_states: int) -> None:
    """Floyd's sampling: a draw that is taken gives way to the top of its own range."""
    n_rows, width = draws.shape
    taken_in = np.full(n_states, -1, np.int32)
    for row in range(n_rows):
        for j in range(width):
            if taken_in[draws[row, j]] == row:
                draws[row, j] = n_states - width + j
            taken_in[draws[row, j]] = row
