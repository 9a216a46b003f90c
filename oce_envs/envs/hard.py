"""The families behind the paper's lower bounds (Appendix E) and impossibility results."""

import functools

import numpy as np
from numpy.typing import ArrayLike

from oce_envs.arrays import Floats
from oce_envs.checks import check_choice, check_count, check_floats, check_number
from oce_envs.envs.blocks import lotteries
from oce_envs.envs.layouts import Lotteries
from oce_envs.envs.tabular import BuiltEnv
from oce_envs.model.domain import check_size
from oce_envs.model.mdp import MDP
from oce_envs.risk import RiskLike, as_risk
from oce_envs.theory.lottery import hard_lottery
from oce_envs.theory.upper_bounds import TARGETS


def hard_family(
    target: str,
    n_lotteries: int | None = None,
    n_actions: int | None = None,
    p: float | None = None,
    alpha: float | None = None,
    instance: int = 0,
    raised: str = "random",
    q: ArrayLike | None = None,
    risk: RiskLike | None = None,
    gamma: float | None = None,
    epsilon: float | None = None,
) -> MDP:
    """Lotteries that are nearly alike: 8 of them, with 3 actions, p = 0.95 and alpha = 0.004.

    For the target "value", a raised pair has p + alpha and the rest p. For "policy", action 0 has
    p + alpha, the rest p, and a raised state has one other action at p + 2 alpha. `raised` is
    "none", "all" or "random", as seeded by `instance`. Instead of p and alpha, give `q` outright,
    or `risk`, `gamma` and `epsilon`, from which they follow.
    """
    check_choice("target", target, TARGETS)
    check_choice("raised", raised, ("random", "none", "all"))
    tuned = [x is not None for x in (risk, gamma, epsilon)]
    if (q is not None) + any(tuned) + (p is not None or alpha is not None) > 1:
        raise ValueError("give only one of: p and alpha; q; or risk, gamma and epsilon")
    given = None if q is None else check_floats("q", q)
    rows, columns = given.shape if given is not None and given.ndim == 2 else (8, 3)
    shape = (
        check_count("n_lotteries", rows if n_lotteries is None else n_lotteries),
        check_count("n_actions", columns if n_actions is None else n_actions),
    )
    check_size(*shape)
    if given is not None:
        if given.shape not in ((), shape):
            raise ValueError(f"q must be a number or have shape {shape}, not {given.shape}")
        return lotteries(np.broadcast_to(given, shape))

    if risk is not None and gamma is not None and epsilon is not None:
        hard = hard_lottery(as_risk(risk), gamma)
        p, alpha = hard.p, hard.alpha(epsilon, target)
    elif any(tuned):
        raise ValueError("risk, gamma and epsilon go together; give all three")
    p = check_number("p", 0.95 if p is None else p, 0, 1, "[]")
    alpha = check_number("alpha", 0.004 if alpha is None else alpha, 0, ends="[)")
    if p + alpha * (1 if target == "value" else 2) > 1:
        culprit = "epsilon" if any(tuned) else "alpha"
        raise ValueError(f"{culprit} is too large: from p = {p:g}, a probability would pass 1")
    return lotteries(
        p + alpha * _steps(target, shape, raised, check_count("instance", instance, 0))
    )


def _steps(target: str, shape: tuple[int, int], raised: str, instance: int) -> Floats:
    """How many times alpha each pair adds to p."""
    rng = np.random.default_rng(instance)
    chance = {"none": 0.0, "random": 0.5, "all": 1.0}[raised]
    if target == "value":
        return (rng.random(shape) < chance).astype(np.float64)
    if shape[1] < 2:
        raise ValueError("n_actions must be at least 2, so that there is a choice")
    steps = np.zeros(shape)
    steps[:, 0] = 1
    states = np.flatnonzero(rng.random(shape[0]) < chance)
    steps[states, rng.integers(1, shape[1], states.size)] = 2
    return steps


def hard_pair(
    risk: RiskLike, gamma: float, epsilon: float, target: str = "value"
) -> tuple[MDP, MDP]:
    """Two instances that differ in one pair, and that no one answer fits within epsilon."""
    check_number("gamma", gamma, 0.5, 1, "[)")
    n_actions = 1 if target == "value" else 2
    low, high = (
        hard_family(target, 1, n_actions, raised=raised, risk=risk, gamma=gamma, epsilon=epsilon)
        for raised in ("none", "all")
    )
    return low, high


def impossible_value(p: float = 0.999, instance: int = 0) -> MDP:
    """One lottery and one action: q = p in instance 0, and q = 1 in instance 1."""
    p = check_number("p", p, 0, 1, "[]")
    return lotteries([[1.0 if check_count("instance", instance, 0, 1) else p]])


def impossible_policy(p: float = 0.999, instance: int = 0) -> MDP:
    """One lottery and two actions: action `instance` has q = p, and the other q = 1."""
    q = [check_number("p", p, 0, 1, "[]"), 1.0]
    return lotteries([q[::-1] if check_count("instance", instance, 0, 1) else q])


class HardValueEnv(BuiltEnv):
    layout = Lotteries()
    build = staticmethod(functools.partial(hard_family, "value"))


class HardPolicyEnv(BuiltEnv):
    layout = Lotteries()
    build = staticmethod(functools.partial(hard_family, "policy"))


class ImpossibleValueEnv(BuiltEnv):
    layout = Lotteries()
    build = staticmethod(impossible_value)


class ImpossiblePolicyEnv(BuiltEnv):
    layout = Lotteries()
    build = staticmethod(impossible_policy)
