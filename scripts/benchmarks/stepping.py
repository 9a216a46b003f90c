"""Steps of the environments, beside Gymnasium's FrozenLake."""

from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import numpy as np

from benchmarks.timing import Call, Job, Pair, job, table
from oce_envs import make_vec

_ACTIONS = np.random.default_rng(0).integers(2, size=(20, 1024))


def _singly(env: gym.Env[Any, Any]) -> Call:
    actions = _ACTIONS.ravel().tolist()
    env.reset(seed=0)

    def play() -> None:
        for action in actions:
            if any(env.step(action)[2:4]):
                env.reset()

    return play


def _in_batches(envs: gym.vector.VectorEnv[Any, Any, Any]) -> Call:
    envs.reset(seed=0)
    return lambda: [envs.step(row) for row in _ACTIONS]


@table
def stepping() -> Iterator[Job]:
    """20,480 steps, against Gymnasium's own FrozenLake, alone or as a synchronous vector."""

    def single(name: str) -> Pair:
        return _singly(gym.make(name)), _singly(gym.make("FrozenLake-v1"))

    def batch(name: str) -> Pair:
        peer = gym.make_vec("FrozenLake-v1", 1024, vectorization_mode="sync")
        return _in_batches(make_vec(name, 1024)), _in_batches(peer)

    for name in ("OCE-Cliff-v0", "OCE-Inventory-v0", "OCE-HardValue-v0"):
        yield job("`gym.make`", name, single, name, aim=1)
        yield job("`make_vec`, 1,024 copies", name, batch, name, aim=0.5)
