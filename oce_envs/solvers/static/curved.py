"""The best static OCE whose utility is curved: the choice of a window, a spacing and a target."""

import math

import numpy as np

from oce_envs.arrays import EPSILON
from oce_envs.solvers.problem import Problem
from oce_envs.solvers.refusals import OutOfReach
from oce_envs.solvers.solution import StaticSolution, static_result
from oce_envs.solvers.static.extremes import DEFAULT_TOL, extremes
from oce_envs.solvers.static.interpolation import Centred, Window
from oce_envs.solvers.static.piecewise import TOL, Answer, Planner

_WORK, _STRETCH = 3e10, 30  # In knots times outcomes, for one pass: a few seconds.
_MOST_KNOTS, _MOST_PASSES = 3e7, 40


def takes(problem: Problem) -> bool:
    return problem.risk.is_oce and problem.risk.traits.slopes is None and not problem.every_state


def solve(problem: Problem) -> StaticSolution:
    """`tol` of the range is needed. The same share of the value is wanted, while the work lasts."""
    planner, utility = Planner(problem), problem.risk.utility
    least, most = (x[problem.mdp.starts] for x in extremes(problem.table, planner.counted))
    width = float(most.max() - least.min())
    largest = max(-least.min(), most.max(), planner.table.largest_reward)
    if width <= 1e-10 * largest:
        raise OutOfReach("every path earns the same")
    centred, length, table = Centred(planner), planner.counted.length, planner.table
    needed, spread = (problem.tol or DEFAULT_TOL) * width, centred.deviation or planner.least_scale
    spacing, reach, size = spread / 2 / math.sqrt(length + 4), 5 * spread, planner.scale
    expected, most_work = math.inf, _WORK
    for _ in range(_MOST_PASSES):
        window = Window(centred, utility, spacing, reach)
        highs, ranges = window.best(min((problem.tol or TOL) * size, needed) / 4 / window.n_steps)
        targets = centred.mean + window.excess
        highs, lows = targets + highs, targets + window.earned(ranges)
        # The edges hold Jensen's bound, which falls from there on. And no OCE is above the mean.
        high, rounding = (
            min(highs.max(), centred.mean + centred.error),
            8 * EPSILON * (largest + reach),
        )
        found = Answer(float(targets[lows.argmax()]), lows.max() - rounding, high + rounding)
        size = max(found.low, -found.high, spread)
        if not found.bound > (wanted := min((problem.tol or TOL) * size, needed)):
            break
        most_work /= 10 if found.bound > 8 * expected else 1  # A kink meets an atom: first order.
        work = targets.size * (window.n_steps * (table.reward.size + 20.0 * table.n_states) + 1e3)
        room = (most_work if found.bound <= needed else _STRETCH * _WORK) / work
        if (room := min(room, _MOST_KNOTS / targets.size / (table.n_states + 10))) < 1.5:
            break
        hoped = float((targets + window.earned(ranges, is_proven=False)).max())
        lost, gap, expected = hoped - found.low, high - hoped, math.inf
        if highs.argmax() in (0, targets.size - 1) or lost > max(wanted / 20, gap / 1e4):
            reach *= 1.3 if lost < 1e3 * wanted else 2
            spacing *= 2 if room < 30 and lost > 4 * gap else 1
            continue
        finer, enough = (math.sqrt(1.5 * x / max(gap, 2 * x)) for x in (wanted, needed))
        steps = centred.steps_until(float(planner.deviations.max()), finer * spacing)
        longer = max((steps + length) / (window.n_steps + length), 1)
        affordable = min(longer * work / most_work, enough / math.sqrt(longer), 0.7)
        finer = max(finer / math.sqrt(longer), affordable, 1 / min(room, 40))
        spacing, expected = spacing * finer, found.bound * finer**2
    if not found.bound <= needed:
        raise OutOfReach(f"the bound stays at {found.bound:.2g}")
    span = np.clip(targets[[0, -1]], least.min(), most.max())
    policy = planner.plan(ranges, span, found.target, TOL, window.n_steps)
    return static_result(problem, policy, found.value, found.bound, knots=targets.size)
