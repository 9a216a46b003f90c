"""The search over prices for the best mean whose score is at least a level.

At a fixed target, a plan's mean M and its score K are both linear in a mixture of plans. So a solve
for the best M + price*K bounds M from above at every level and target, and any two plans with one
target can be mixed. `upper`, `figures` and `choices` are the whole proof. The rest only proposes
prices.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from oce_envs import progress
from oce_envs.arrays import EPSILON
from oce_envs.core.policy import Policy
from oce_envs.solvers.static.pricing import Figures, Priced, Pricing

_STRIDE = 4.0  # Between prices, until the level is bracketed.
_MOST_SOLVES, _MOST_IDLE = 80, 10  # In all, and in a row that barely narrow the gap.
_MOST_SPENT = 6  # Solves that ran out of work, which each take seconds.
NEAREST = 1e-4
"""Unless the method is exact, prices that are closer than this share count as the same."""
_REACH, _EXACT_REACH = 1e4, 1e13  # How far a price may go from the first, as a factor.


class Choice(NamedTuple):
    """A plan, or a coin between two, with lower bounds on its mean and its score."""

    mean: float
    score: float
    target: float
    first: Priced
    second: Priced | None = None
    chance: float = 0.0
    """That of the second."""

    @property
    def plan(self) -> Policy:
        """That of the first."""
        return self.first.plan(self.target)

    @property
    def looseness(self) -> float:
        """How far a plan's figures are from the best at its own price."""
        return float(self.first.high(self.target) - self.mean - self.first.price * self.score)


class Point(NamedTuple):
    """No policy that meets the level has a mean above `high`."""

    level: float
    choice: Choice | None
    high: float
    price: float

    @property
    def gap(self) -> float:
        return self.high - self.choice.mean if self.choice else math.inf


class Search:
    """It keeps its solves, which serve every level.

    Args:
        pricing: The solver.
        most: Upper bounds on the mean and on the score of any policy.
        unit: A first price to try.
        wanted: The widest gap that will do, for a choice if there is one yet. Given a gap too,
            it may return any that will do and is as wide.
        finest: How closely a score is worth finding. It widens the goal at a high price.
    """

    def __init__(
        self,
        pricing: Pricing,
        most: Figures,
        unit: float,
        wanted: Callable[..., float],
        finest: float,
    ) -> None:
        self.pricing, self.most, self.unit, self.wanted = pricing, most, unit, wanted
        self.finest, self._wanted_at_first = finest, wanted(None)
        self.solves: list[Priced] = []
        """In order of price."""
        self._earlier: list[Priced] = []
        """Those from before a refinement, if their upper bounds fit the later ones'."""
        self.n_solves = 0
        self.is_stalled = False
        """Whether the last finer grid left the bounds as far apart as they were."""

    def upper(self, level: float) -> tuple[float, float, float]:
        """The greatest, over targets, of the least bound of any price; that target; that price."""
        level -= self.pricing.slack
        solves = self.solves + self._earlier
        active = [min(solves, key=lambda x: x.peak[1] - x.price * level)]
        tried: list[float] = []
        while True:
            x, highs = active[0].targets, [one.highs for one in active]
            if self.pricing.is_continuous:
                x = np.unique(np.concatenate([tried, *(one.targets for one in active)]))
                highs = [one.high(x) for one in active]
            lines = np.array(highs) - [[one.price * level] for one in active]
            least, values = lines.argmin(axis=0), lines.min(axis=0)
            if self.pricing.is_continuous and (i := np.flatnonzero(np.diff(least))).size:
                # Between two knots, the two lines that are the least at them cross.
                first, last = lines[least[i], [i, i + 1]], lines[least[i + 1], [i, i + 1]]
                ahead, behind = (last - first)[0], (first - last)[1]
                share = ahead / np.maximum(ahead + behind, 1e-300)
                x = np.append(x, x[i] + share * (x[i + 1] - x[i]))
                values = np.append(values, first[0] + share * (first[1] - first[0]))
            target = float(x[values.argmax()])
            best = min(solves, key=lambda one: float(one.high(target)) - one.price * level)
            rounding = 8 * EPSILON * (best.price * abs(level) + abs(values.max()))
            is_met = best.high(target) - best.price * level >= values.max() - 8 * rounding
            if best in active and (is_met or target in tried):
                return min(float(values.max() + rounding), self.most[0]), target, best.price
            active += [best] * (best not in active)
            tried.append(target)

    def figures(self, own: Priced, target: float) -> Choice:
        return Choice(*own.figures(target), target, own)

    def _bracket(self, level: float, target: float) -> int:
        """A solve whose plan meets the level, after one whose plan does not.

        A plan's figures are dear, so it starts beside the price that gives the least bound.
        """
        solves, least = self.solves, level - self.pricing.slack
        i = int(np.argmin([one.high(target) - one.price * level for one in solves]))
        while i < len(solves) and self.figures(solves[i], target).score < least:
            i += 1
        while i and self.figures(solves[i - 1], target).score >= least:
            i -= 1
        return i

    def choices(self, level: float, target: float) -> list[Choice]:
        """The plans that meet the level from this target, and the coins that just do."""
        right, least = self._bracket(level, target), level - self.pricing.slack
        near = []
        for side in (self.solves[:right][::-1], self.solves[right:]):
            for one in side[:3]:  # Little may be known of a plan whose price is at a corner.
                near.append(self.figures(one, target))
                if not self.pricing.is_exact and near[-1].looseness < self._wanted_at_first:
                    break
        found = [one for one in near if one.score >= least]
        for safe in [one for one in found if one.score > level]:
            for bold in (x for x in near if x.score < least and x.mean > safe.mean > -math.inf):
                chance = min((level - bold.score) / (safe.score - bold.score) + 4 * EPSILON, 1)
                mean = bold.mean + chance * (safe.mean - bold.mean)
                if chance < 1:
                    found.append(Choice(mean, level, target, bold.first, safe.first, chance))
        return found

    def add(self, price: float, goal: float) -> Priced:
        found = self.pricing.solve(price, max(goal, price * self.finest))
        self.solves = [one for one in self.solves if one.price != price] + [found]
        self.solves.sort(key=lambda one: one.price)
        self.n_solves += 1
        return found

    def has(self, price: float, within: float = 1e-12) -> bool:
        return any(abs(one.price - price) <= within * price for one in self.solves)

    def goal(self, point: Point) -> float:
        """The gap at which to stop. An exact method goes on to its rounding."""
        if not self.pricing.is_exact:
            return self.wanted(point.choice)
        span = min(self.solves, key=lambda one: abs(one.price - point.price)).span
        rounding = 4 * (point.price * self.pricing.slack + span)
        return min(rounding, self.wanted(point.choice, rounding))

    def meet(self, level: float, patience: int = 3, refines: bool = True) -> Point:
        """The best that can be proven at this level.

        A coin is kept for where it is needed: `patience` more solves look for a plan without one.
        Unless it `refines`, the search keeps to the grid that it has.
        """
        if not self.solves:
            self.add(self.unit, self._wanted_at_first)
        choices: list[Choice] = []
        high, gaps, spent = math.inf, [math.inf] * _MOST_IDLE, self.pricing.n_spent
        patience, most = patience * (not self.pricing.is_exact), self.n_solves + _MOST_SOLVES
        with progress.listening(None) as report:
            while True:
                bound, target, price = self.upper(level)
                high = min(high, bound)
                target = self.off_knot(target, price)
                choices += self.choices(level, target)
                pure, best = (
                    Point(level, max(some, key=lambda x: x.mean, default=None), high, price)
                    for some in ([x for x in choices if x.second is None], choices)
                )
                goal = self.goal(best)
                gaps.append(best.gap)
                if not self.pricing.is_exact and best.gap > 0.9 * gaps[-1 - _MOST_IDLE]:
                    most = 0
                if best.choice and self.pricing.n_spent >= spent + _MOST_SPENT:
                    most = 0
                if pure.gap <= max(goal, 1.1 * best.gap if self.n_solves >= most else 0):
                    return pure
                patience -= best.gap <= goal
                if patience < 0 or self.n_solves >= most:
                    return best
                report("Pricing the constraint", min(goal / best.gap, 1.0) ** 0.2)
                most = most if self._intersect(best, target, goal, refines) else 0

    def at(self, choice: Choice) -> Point:
        """At the level that the choice just meets."""
        high, _, price = self.upper(choice.score)
        return Point(choice.score, choice, high, price if choice.second else choice.first.price)

    def off_knot(self, target: float, price: float) -> float:
        """From a knot, play could land on a threshold, and then be hard to evaluate."""
        if not self.pricing.is_continuous:
            return target
        near = min(self.solves, key=lambda one: abs(one.price - price))
        step = near.span / near.price / 10
        return max(target - step, float(near.targets[0]))

    def _extend(self, is_upward: bool, goal: float) -> bool:
        """Try a price beyond the others. A solve that is nearly exact allows long strides.

        Just past a jump of the frontier, only a very high price rules the bolder target out.
        """
        last = self.solves[-is_upward]
        is_exact, end = self.pricing.is_exact or (is_upward and last.span < goal / 30), last.price
        reach = _EXACT_REACH if is_exact else _REACH
        stride = _STRIDE ** (1 + is_exact * abs(math.log10(end / self.unit)))
        price = (
            min(end * stride, self.unit * reach)
            if is_upward
            else max(end / stride, self.unit / reach)
        )
        return (price > end) == is_upward and not self.has(price) and bool(self.add(price, goal))

    def _intersect(self, point: Point, target: float, goal: float, refines: bool) -> bool:
        """Try a price between those of the plans on the two sides of the level."""
        right = self._bracket(point.level, target)
        if right in (0, len(self.solves)):
            prices, last = [point.price], self.solves[-1]
            # No price helps if the grid is too coarse to tell whether the plan meets the level.
            miss = last.price * (point.level - self.figures(last, target).score) if right else 0
            is_blurred = refines and not self.pricing.is_continuous and 0 < miss < last.span
            if (is_blurred and self.refine(8, prices, goal)) or self._extend(right > 0, goal):
                return True
        else:
            coins = [x for x in self.choices(point.level, target) if x.second]
            coin, pair = (
                max(coins, key=lambda x: x.mean, default=None),
                self.solves[right - 1 :][:2],
            )
            pair = [coin.first, coin.second] if coin and coin.second else pair
            bold, safe = (self.figures(one, target) for one in pair)
            price = self._between(bold, safe, point, goal)
            prices = [point.price / 1.15, point.price * 1.15]
            if price and not self.has(price, 1e-12 if self.pricing.is_exact else NEAREST):
                return bool(self.add(price, goal))
        return refines and point.gap > goal and self.refine(point.gap / goal, prices, goal)

    def _between(self, bold: Choice, safe: Choice, point: Point, goal: float) -> float:
        """The price at which the two are worth the same, or 0 if no price would help."""
        low, high, rise = bold.first.price, safe.first.price, safe.score - bold.score
        price = (bold.mean - safe.mean) / rise if rise > 0 else 0.0
        if self.pricing.is_exact:
            return price if low < price < high else 0.0
        if point.gap <= goal:  # A plan just above the level needs no coin.
            share = (point.level - bold.score + 0.15 * goal / high) / rise if rise > 0 else 1
            return low * (high / low) ** share if share < 0.98 else 0.0
        # What the two plans' own bounds leave open, no other price would close.
        loose = bold.looseness, safe.looseness
        if point.gap <= 1.2 * min(loose) or (point.gap <= 1.2 * max(loose) and high < 1.2 * low):
            return 0.0
        return (
            price if low * (1 + NEAREST) < price < high * (1 - NEAREST) else math.sqrt(low * high)
        )

    def refine(self, excess: float, prices: list[float], goal: float) -> bool:
        """Start again at these prices, more accurately, as the gap is `excess` times the goal."""
        before = min(self.solves, key=lambda one: abs(one.price - prices[0]))
        if not self.pricing.refine(min(1.3 * excess, 8)):
            return False
        self._earlier += self.solves * self.pricing.is_continuous
        self.solves = []
        for price in prices:
            self.add(price, goal)
        after = self.solves[0]
        self.is_stalled = after.span / after.price > 0.9 * before.span / before.price
        self.is_stalled &= self.pricing.chance is not None
        return True
