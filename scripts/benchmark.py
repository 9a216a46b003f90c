"""Time a nested CVaR solve against vectorised NumPy value iteration."""

import time

import numpy as np

from oce_envs import MDP, CVaR, solve
from oce_envs.arrays import Floats
from oce_envs.envs.garnet import garnet


def numpy_value_iteration(mdp: MDP, tau: float, gamma: float, error: float) -> Floats:
    shape = mdp.n_states, mdp.n_actions, -1
    successors, probs = mdp.next_state.reshape(shape), mdp.probability.reshape(shape)
    reward, values, reach = (
        mdp.reward.reshape(shape)[..., 0],
        np.zeros(mdp.n_states),
        gamma / (1 - gamma),
    )
    while True:
        x = values[successors]
        order = x.argsort(axis=2)
        mass = np.minimum(np.take_along_axis(probs, order, 2).cumsum(axis=2), tau)
        tail = np.diff(mass, axis=2, prepend=0) * np.take_along_axis(x, order, 2)
        improved: Floats = (reward + gamma * tail.sum(axis=2) / tau).max(axis=1)
        change, values = improved - values, improved
        if reach * np.ptp(change) / 2 <= error:
            return values + reach * float(change.max() + change.min()) / 2


if __name__ == "__main__":
    model = garnet(10_000, 4, 10)
    solve(model, CVaR(0.1), 0.99)
    began = time.perf_counter()
    ours = solve(model, CVaR(0.1), 0.99, threads=1).values
    middle = time.perf_counter()
    theirs = numpy_value_iteration(model, 0.1, 0.99, 1e-6)
    ratio = (time.perf_counter() - middle) / (middle - began)
    print(f"{middle - began:.3f} s, {ratio:.0f}x faster; gap {abs(ours - theirs).max():.1e}")
