"""The table of methods. This is the one place that decides how a problem is solved."""

import dataclasses
import math
import time

import numpy as np

from oce_envs.core.coin import Coin
from oce_envs.core.criterion import Criterion
from oce_envs.risk import Risk
from oce_envs.risk.base import check_not_by_rank
from oce_envs.solvers.nested import solutions as nested
from oce_envs.solvers.problem import Problem
from oce_envs.solvers.product import has_product, product
from oce_envs.solvers.refusals import NoLimit, OutOfReach
from oce_envs.solvers.solution import Method, Solution, widened_result
from oce_envs.solvers.static import (
    budgets,
    chance,
    curved,
    cycles,
    distribution,
    endings,
    entropic,
    evar,
    grid,
    piecewise,
    plan_value,
)


def same_when_nested(risk: Risk, criterion: Criterion) -> bool:
    """With no end to the steps, the nested worst case counts a path of probability 0."""
    traits = risk.traits
    return traits.is_mean or (traits.is_worst_case and not criterion.is_endless)


def has_curves(problem: Problem) -> bool:
    """On a lattice, the grid is exact."""
    traits = problem.risk.traits
    if traits.slopes is None or traits.is_mean or traits.is_worst_case:
        return False
    if problem.criterion.is_discounted:
        return True
    table = problem.table if problem.policy is None else problem.playable
    return not grid.fits_lattice(table, problem.criterion.within(problem.paying_steps))


def _lists_memory(problem: Problem) -> bool:
    return problem.has_memory and not plan_value.takes_plan(problem)


def _has_target(problem: Problem) -> bool:
    return problem.risk.is_oce or problem.risk.traits.quantile is not None


def _may_be_from_grid(problem: Problem) -> bool:
    """Such a plan has a last step. On a lattice, its distribution is exact and quicker."""
    policy = problem.policy
    if policy is None or not (plan_value.takes_plan(problem) and _has_target(problem)):
        return False
    is_rounded = problem.criterion.is_discounted or curved.takes(problem)
    return policy.budget.n_steps < math.inf and is_rounded


_MEAN_OF_PLAN = Method(
    "interpolated budget", plan_value.takes_mean, plan_value.mean, gives_way=True
)
STATIC = (
    Method("chance of the target", chance.takes, chance.run),
    Method("levels of the budget", cycles.takes, endings.solve),
    Method("play to the end", endings.takes, endings.measure),
    # A measure's own recursion is the more accurate, but with a listed memory it costs far more.
    Method("distribution of the return", _lists_memory, distribution.measure, gives_way=True),
    Method(
        "curves of the shortfall", lambda p: not p.has_memory and has_curves(p), piecewise.solve
    ),
    Method(
        "bounds at each target",
        lambda p: plan_value.takes_plan(p) and has_curves(p),
        plan_value.value_plan,
    ),
    _MEAN_OF_PLAN,
    Method("nested recursion", lambda p: same_when_nested(p.risk, p.criterion), entropic.as_nested),
    Method(
        "worst case of bounded episodes",
        lambda p: p.policy is None and p.risk.traits.is_worst_case,
        entropic.bounded_worst_case,
    ),
    Method("fading aversion", lambda p: p.risk.traits.aversion is not None, entropic.solve),
    Method("search over aversion", lambda p: p.risk.traits.entropic_level is not None, evar.solve),
    Method(
        "interpolated budget",
        lambda p: p.policy is None and curved.takes(p),
        curved.solve,
        gives_way=True,
    ),
    Method("budget on a grid", lambda p: p.policy is None and _has_target(p), budgets.solve),
    Method(
        "the solve that finds the plan", _may_be_from_grid, plan_value.found_again, gives_way=True
    ),
    Method("interpolated budget", plan_value.takes_curved, plan_value.value_curved, gives_way=True),
    Method(
        "distribution of the return",
        lambda p: p.policy is not None and not _lists_memory(p),
        distribution.measure,
    ),
)
NESTED = (
    Method("play to the end", endings.takes_mean, endings.mean),
    _MEAN_OF_PLAN,
    *nested.METHODS,
)


def methods_for(problem: Problem) -> list[Method]:
    """Those that take the problem, the best first. There is at least one."""
    found = [x for x in (STATIC if problem.is_static else NESTED) if x.takes(problem)]
    if not found:
        check_not_by_rank(
            problem.objective,
            problem.risk,
            "So solve has no method for it. `evaluate` and RiskQRDQN take it, and `solve` takes "
            "the nested form, or static:cvar and static:mean-cvar",
        )
        raise ValueError(
            f"solve has no method for {problem.objective}: it needs an OCE, EVaR or VaR. "
            "`evaluate` takes it, and `solve` takes the nested form"
        )
    return found


def run(problem: Problem) -> Solution:
    """Solve by the first method that takes the problem."""
    if isinstance(problem.policy, Coin):
        copies = np.tile(np.arange(problem.mdp.n_states), 2)
        return widened_result(problem, problem.tossed(), copies, run)
    mdp, began = problem.mdp, time.perf_counter()
    if has_product(problem):
        wider, states = product(problem)
        found = widened_result(problem, wider, states, run)
        stats = {**found.stats, "pairs": states.size, "seconds": time.perf_counter() - began}
        return dataclasses.replace(found, stats=stats, notes=problem.notes + found.notes)
    methods = methods_for(problem)
    for method in methods:
        try:
            found = method.run(problem)
            break
        except NoLimit as error:
            error.label = repr(mdp.state_labels[error.state])
            raise error from None
        except OutOfReach:
            if method is methods[-1] or not method.gives_way:
                raise
    notes = problem.notes + found.notes
    stats = {"outcomes": mdp.n_outcomes, **found.stats, "seconds": time.perf_counter() - began}
    return dataclasses.replace(found, method=method.name, stats=stats, notes=notes)
