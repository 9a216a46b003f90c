"""Prices by curves of the shortfall, for CVaR and its blends.

The curves give M + price*K to second order, but neither of its parts, which jump at the plan's
thresholds. So M is enclosed on a grid, and K follows. Where no grid will do, both come from solves
at a price on each side, which have to be far more accurate.
"""

import dataclasses
import functools
import math

import numpy as np

from oce_envs.arrays import EPSILON, Floats
from oce_envs.core.criterion import Criterion
from oce_envs.core.plan_table import all_ranges
from oce_envs.solvers.problem import Problem
from oce_envs.solvers.static.curves import Curves
from oce_envs.solvers.static.extremes import extremes
from oce_envs.solvers.static.grid import Grid, choose_grid
from oce_envs.solvers.static.induction import (
    Payoff,
    following,
    spans_of_ranges,
)
from oce_envs.solvers.static.piecewise import DEFAULT_EFFORT, MOST_EFFORT, TOL, Planner
from oce_envs.solvers.static.pricing.base import PROBE, Figures, Priced, Pricing, mean_of
from oce_envs.solvers.static.shortfall import Effort, Stage, Tradeoff

_FIRST_TOL, _MOST_HALVINGS, _MOST_STEPS = 4e-3, 12, 4000  # Of the grid.
_GRID_WORK, _STRETCH = 3e9, 10  # In multiplications, for one pass.
_FIRST_APART, _DEVIATIONS = 0.3, 4


class ByCurves(Pricing):
    """No target outside the `extent` matters, and no policy has an M or a K above the `most`."""

    name, is_continuous = "prices, by curves of the shortfall", True

    def __init__(self, problem: Problem, extent: tuple[float, float], most: Figures) -> None:
        super().__init__(problem)
        self._planner, self._extent, self._most = _PaidPlanner(problem), np.array(extent), most
        self._effort = MOST_EFFORT if problem.tol else DEFAULT_EFFORT
        self._grid, self._is_spent = _MeanOnGrid(self._planner), False
        self._solved: list[Priced] = []
        self._apart = 0.0 if self._grid.fits() else _FIRST_APART
        """How far to move a price for its slope, as a share. At 0 the grid is used."""

    def refine(self, factor: float) -> bool:
        self._apart = self._apart / max(factor, 2) if self._apart else _FIRST_APART / 2
        return self._apart > PROBE / 10 and not self._is_spent

    def solve(self, price: float, goal: float) -> Priced:
        found = self._bounds(price, goal * (self._apart / 6 if self._apart else 0.3))
        found.figures = functools.cache(functools.partial(self._figures, found, goal))
        return found

    def _bounds(self, price: float, span: float) -> Priced:
        planner, slopes, scale = self._planner, self.slopes, price * self.slopes.weight
        found = planner.at(1 / scale, slopes.gain / slopes.weight, span / scale, self._effort)
        self._is_spent = found.high - found.low > 2 * span / scale
        self.n_spent += self._is_spent
        knots, heights = found.at(self.problem.mdp.initial)
        targets = np.unique(np.append(knots.clip(*self._extent), self._extent))
        values = price * slopes.objective(targets, np.interp(targets, knots, heights))
        size = price * slopes.loss * (np.abs(targets).max() + np.abs(heights).max())
        rounding = EPSILON * (self.problem.mdp.starts.size + 8) * size
        highs, lows = values + scale * found.high + rounding, values + scale * found.low - rounding
        plan = functools.partial(planner.plan, found.ranges, knots, tol=TOL)
        self._solved.append(Priced(price, targets, highs, lows, plan))
        return self._solved[-1]

    def _figures(self, own: Priced, goal: float, target: float) -> Figures:
        earned, price = own.low(target), own.price

        def known() -> Figures:
            return own.beside(self._solved, target, self._most)

        def is_enough(mean: float, score: float) -> bool:
            return earned - mean - price * score <= 0.55 * goal

        mean, score = known()
        apart = PROBE if own.span < PROBE * goal / 50 else self._apart
        if apart and not is_enough(mean, score):
            apart = min(max(apart, 2 * own.span / goal if apart > PROBE else 0), 1)
            for side in (-1, 1):
                self._bounds(price * math.exp(side * apart), max(own.span, goal * apart / 50))
            return known()
        if not is_enough(mean, score):
            low, high = self._grid.enclose(own, target, 0.55 * goal - min(own.span, 0.3 * goal))
            mean, score = max(mean, low), max(score, (earned - high) / price)
        return mean, score


class _MeanOnGrid:
    """Bounds on the mean gains of a plan with thresholds, for all of its targets at once."""

    def __init__(self, planner: Planner) -> None:
        self._problem, self._criterion = planner.problem, planner.counted
        self._laid_out, self._bounds = functools.cache(self._lay_out), functools.cache(self.bounds)
        self._first = 0
        self._margin = float(_DEVIATIONS * planner.deviations.max() + np.ptp(planner.table.reward))
        """From so far beyond its thresholds, a plan seldom comes back to them."""
        self._finest: dict[Priced, int] = {}
        assert planner.problem.gains is not None
        self._gains = planner.problem.table.paying(planner.problem.gains)
        self._paid = self._gains.means(self._gains.reward)
        self._most_work = _GRID_WORK * (_STRETCH if planner.problem.tol else 1)

    def fits(self) -> bool:
        steps = self._criterion.steps_until(1e-4)
        if steps > _MOST_STEPS or 20 * steps * self._gains.reward.size > self._most_work:
            return False
        return self._work(0) <= 2 * self._most_work

    def _work(self, halvings: int) -> float:
        grid = self._laid_out(halvings)[0]
        return grid.work / self._gains.n_actions + 5 * float(grid.sizes.sum())

    def enclose(self, own: Priced, target: float, wanted: float) -> tuple[float, float]:
        """The grid is halved until the bounds are `wanted` apart, or come no closer."""
        halvings, before = self._finest.get(own, self._first), (math.inf, math.inf)
        while True:
            self._finest[own] = halvings
            cell, first, lows, highs = self._bounds(own, halvings)
            i = min(max(math.ceil(target / cell) - first, 0), lows.size - 1)
            width = highs[i] - lows[i]
            room = min(math.log2(self._most_work / self._work(halvings)), _MOST_HALVINGS - halvings)
            needed = math.ceil(math.log2(min(max(width / wanted, 0.2), 8)))
            is_stuck = width > 0.8 * before[0] and cell < 0.6 * before[1]
            if needed <= 0 or room < 1 or is_stuck:
                # A pass that is too coarse costs less than one that is too fine.
                self._first = max(min(halvings + min(needed, 0) - 1, self._first + 2), 0)
                return float(lows[i]), float(highs[i])
            halvings, before = halvings + min(needed, int(room)), (width, cell)

    def _lay_out(self, halvings: int) -> tuple[Grid, tuple[Floats, Floats]]:
        """The grid, and bounds on the gains after its last step."""
        problem, criterion = self._problem, self._criterion
        least, most = (x[problem.mdp.starts] for x in extremes(problem.table, criterion))
        width = float(most.max() - least.min())
        grid, _, _, rest = choose_grid(
            problem.mdp, criterion, width, _FIRST_TOL / 2**halvings, True, rounds=True
        )
        steps, later = len(grid.neutral), np.zeros((2, problem.mdp.n_states + 1))
        if steps != criterion.horizon:
            left = Criterion(criterion.gamma, criterion.horizon and criterion.horizon - steps)
            later = criterion.gamma**steps * np.array(extremes(self._gains, left))
        return grid.bracket(rest)[0], (later[0], later[1])

    def bounds(self, own: Priced, halvings: int) -> tuple[float, int, Floats, Floats]:
        """The spacing, the first level, and the bounds from there on."""
        (grid, later), problem, found = self._laid_out(halvings), self._problem, []
        ranges = all_ranges(own.plan(0.0))
        if (thresholds := ranges.lower[ranges.lower > -np.inf]).size:
            ends = thresholds.min() - self._margin, thresholds.max() + self._margin
            grid = grid.cut(problem.table, *ends)
        spans = spans_of_ranges(grid, ranges)
        rounding = EPSILON * grid.spacing.size * (int(np.diff(self._gains.offsets).max()) + 8)
        rounding *= self._gains.largest_reward * self._criterion.length
        for side, rest in zip((1, -1), later, strict=True):
            payoff = Payoff(np.zeros_like, 0.0, 0.0, side * self._paid, side * rest)
            first, values = following(problem.table, problem.mdp.initial, grid, payoff, spans)
            found.append(side * (values - rounding))
        return float(grid.spacing[0]), first, found[0], found[1]


class _PaidPlanner(Planner):
    """U is paid a share of the gains too. Each solve starts from the nearest earlier one."""

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        assert problem.gains is not None
        self._paid = problem.table.means(problem.gains) * (np.diff(self.table.offsets) > 0)
        self._stages = functools.lru_cache(maxsize=1000)(super().stage)
        self._share, self._span = 0.0, 0.0
        self._solved: list[tuple[float, Curves]] = []

    def at(self, share: float, weight: float, span: float, effort: Effort) -> Tradeoff:
        self._share, self._span = share, span
        found = self.tradeoff(weight, lambda _: span, effort, span)
        if self.counted.horizon is None:
            kept = int(2e7 // found.curves.x.size)
            self._solved = [*self._solved[-kept:], (share, found.curves)]
        return found

    def stage(self, step: int, weight: float) -> Stage:
        stage = self._stages(step, weight)
        return dataclasses.replace(stage, paid=stage.paid + self._share * self._paid)

    @functools.cached_property
    def _means(self) -> Floats:
        assert self.problem.gains is not None
        return np.append(mean_of(self.problem, self.problem.gains).values, 0.0)

    def guess(self, weight: float) -> tuple[Curves, float]:
        if self._solved:
            share, guess = min(self._solved, key=lambda x: abs(math.log(x[0] / self._share)))
            first = 0.0
        else:
            share, (guess, first) = 0.0, super().guess(weight)
        guess = guess._replace(y=guess.y + (self._share - share) * self._means[guess.owners])
        return guess, max(first, self._span / 2.5)
