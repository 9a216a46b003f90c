"""Steps a second, beside Gymnasium's FrozenLake."""

import functools
from typing import Any

import gymnasium as gym
import numpy as np

from benchmarks.timing import best_time, show
from oce_envs import make_vec


def _single_rate(env: gym.Env[Any, Any]) -> float:
    actions = np.random.default_rng(0).integers(2, size=5000).tolist()
    env.reset(seed=0)

    def play() -> None:
        for action in actions:
            _, _, terminated, truncated, _ = env.step(action)
            if terminated or truncated:
                env.reset()

    return len(actions) / best_time(play)[0]


def _batch_rate(envs: gym.vector.VectorEnv[Any, Any, Any], steps: int) -> float:
    actions = np.random.default_rng(0).integers(2, size=(steps, envs.num_envs))
    envs.reset(seed=0)

    def play() -> None:
        for row in actions:
            envs.step(row)

    return actions.size / best_time(play)[0]


def run(quick: bool) -> None:
    names = "FrozenLake-v1", "OCE-Cliff-v0", "OCE-Inventory-v0", "OCE-HardValue-v0"
    singles = [_single_rate(gym.make(name)) for name in names]
    peer = _batch_rate(gym.make_vec(names[0], 1024, vectorization_mode="sync"), 20)
    rows: list[tuple[Any, ...]] = [("FrozenLake-v1, synchronous", "", "", peer, 1.0)]
    for name, single in zip(names, singles, strict=True):
        batch = _batch_rate(make_vec(name, 1024), 1024)
        rows.append((name, single, single / singles[0], batch, round(batch / peer)))
    show("Steps a second", ("environment", "gym.make", "ratio", "1,024 copies", "ratio"), rows)

    rows = []
    for length in (10, 100, 1000):
        env: Any = gym.make("OCE-Garnet-v0", n_states=1000, n_actions=1, n_successors=length)
        states = np.zeros(10_000, int)
        batch = best_time(functools.partial(env.sample, states, 0))[0] / states.size
        rows.append(
            (length, 1e9 * batch, round(1e9 * best_time(functools.partial(env.sample, 0, 0))[0]))
        )
    show("Nanoseconds a draw", ("row length", "in an array", "singly"), rows)
