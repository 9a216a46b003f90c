"""Slow, plain versions of the definitions, which share no code with the library."""

import math

import numpy as np
from scipy.optimize import minimize_scalar

from oce_envs import MDP

UTILITIES = {
    "mean": lambda t: t,
    "cvar:0.3": lambda t: min(t, 0) / 0.3,
    "piecewise-linear:0.5:2": lambda t: 0.5 * t if t >= 0 else 2 * t,
    "entropic:0.7": lambda t: (1 - math.exp(-0.7 * t)) / 0.7,
    "mean-variance:0.8": lambda t: t - 0.4 * t * t if t < 1.25 else 0.625,
    "worst-case": lambda t: 0 if t >= 0 else -math.inf,
}


def oce(spelling, values, probs):
    """sup over eta of eta + E u(X - eta): at every outcome, and by Brent's method between."""
    utility = UTILITIES[spelling]
    outcomes = [(x, p) for x, p in zip(values, probs, strict=True) if p > 0]

    def objective(eta):
        return eta + sum(p * utility(x - eta) for x, p in outcomes)

    points = [x for x, _ in outcomes]
    if spelling.startswith(("entropic", "mean-variance")):
        bounds = min(points), max(points)
        points.append(
            minimize_scalar(lambda e: -objective(e), bounds=bounds, options={"xatol": 1e-9}).x
        )
    return max(map(objective, points))


def outcomes_of(mdp, s, a, values, gamma):
    row = range(mdp.offsets[s * mdp.n_actions + a], mdp.offsets[s * mdp.n_actions + a + 1])
    x = [
        mdp.reward[k] / gamma + (0 if mdp.terminated[k] else values[mdp.next_state[k]]) for k in row
    ]
    return x, [mdp.probability[k] for k in row]


def q_backup(mdp, spelling, gamma, values):
    q = np.full(mdp.available.shape, -np.inf)
    for s, a in np.argwhere(mdp.available):
        q[s, a] = gamma * oce(spelling, *outcomes_of(mdp, s, a, values, gamma))
    return q


def backup(mdp, spelling, gamma, values, policy=None, mixing="joint"):
    if policy is None:
        return q_backup(mdp, spelling, gamma, values).max(axis=1)
    if mixing == "mean":
        return (np.where(policy > 0, q_backup(mdp, spelling, gamma, values), 0) * policy).sum(
            axis=1
        )
    improved = []
    for s in range(mdp.n_states):
        xs, ps = [], []
        for a in np.flatnonzero(policy[s]):
            x, p = outcomes_of(mdp, s, a, values, gamma)
            xs, ps = xs + x, ps + [policy[s, a] * one for one in p]
        improved.append(gamma * oce(spelling, xs, ps))
    return np.array(improved)


def random_mdp(seed, n_states=5, n_actions=3, ends=None):
    """With transition rewards, repeated successors, unavailable actions and, perhaps, endings."""
    rng = np.random.default_rng(seed)
    ends = seed % 2 if ends is None else ends
    rows = [
        (s, a, rng.integers(n_states), p, rng.uniform(-1, 1), ends and rng.random() < 0.2)
        for s in range(n_states)
        for a in range(n_actions)
        if a == s % n_actions or rng.random() < 0.8
        for p in rng.dirichlet(np.ones(rng.integers(1, 5)))
    ]
    return MDP.from_outcomes(*zip(*rows, strict=True), initial=rng.dirichlet(np.ones(n_states)))


def random_policy(mdp, seed):
    odds = np.random.default_rng(seed).random(mdp.available.shape) * mdp.available
    return odds / odds.sum(axis=1, keepdims=True)
