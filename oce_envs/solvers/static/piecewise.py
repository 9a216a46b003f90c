"""Static CVaR, and its blends with the mean, from the shortfall's trade-off.

With the slopes `gain` and `loss`, the risk is the greatest (1 - gain)*b + (loss - gain)*U(b) over
targets b, where U is paid gain/(loss - gain) of each reward.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from oce_envs.arrays import EPSILON, Bools, Floats, Ints
from oce_envs.core.memory import Ranges, RealBudget, Thresholds
from oce_envs.core.policy import Policy
from oce_envs.risk import Mean, Risk, Static
from oce_envs.solvers.graph import reachable_part
from oce_envs.solvers.nested.backup import Backup
from oce_envs.solvers.nested.finite_horizon import backward_induction, check_horizon_size
from oce_envs.solvers.nested.stepper import approximate
from oce_envs.solvers.problem import Problem
from oce_envs.solvers.solution import StaticSolution, static_result
from oce_envs.solvers.static import curves
from oce_envs.solvers.static.accuracy import deviation, least_scale, notes_on
from oce_envs.solvers.static.extremes import bounded_steps
from oce_envs.solvers.static.shortfall import (
    Effort,
    Stage,
    Step,
    Tradeoff,
    induction,
    settled,
    stationary,
)
from oce_envs.solvers.table import Table

TOL = 1e-4
"""The default bound, as a share of the greater of the value and the return's deviation."""
DEFAULT_EFFORT, MOST_EFFORT = Effort(1.5e6, 2e8), Effort(1.5e6, 2e8, 30)
_EXACT_WORK = 3e5  # A return with few values is followed exactly, if that is as quick as this.
_EXACT = 1e-8  # More than rounding, so that thresholds stay off the budgets that play reaches.
_DEEPEST = 200  # With a discount, longer episodes are solved as if they had no end.
_FAR = 1e3


class Slopes(NamedTuple):
    """Of the utility, above and below 0."""

    gain: float
    loss: float

    @classmethod
    def of(cls, risk: Risk) -> "Slopes":
        assert risk.traits.slopes is not None
        return cls(*risk.traits.slopes)

    @property
    def weight(self) -> float:
        """What the risk moves by when U moves by 1."""
        return self.loss - self.gain

    def objective(self, targets: Floats, heights: Floats) -> Floats:
        """At each target, from the curve of U + b+ there."""
        slope = np.where(targets > 0, 1 - self.loss, 1 - self.gain)
        return np.asarray(slope * targets + self.weight * heights)


class Answer(NamedTuple):
    """The risk lies between `low` and `high`, and this target earns the first."""

    target: float
    low: float
    high: float

    @classmethod
    def of(cls, found: Tradeoff, initial: Floats, slopes: Slopes) -> "Answer":
        targets, heights = found.at(initial)
        values = slopes.objective(targets, heights)
        best = int(values.argmax())
        size = slopes.loss * (abs(targets[best]) + np.abs(heights).max())
        rounding = EPSILON * (np.count_nonzero(initial) + 8) * size
        low, high = (values[best] + slopes.weight * x for x in (found.low, found.high))
        # From a knot, play could land on a threshold.
        target = targets[best, None] - max((high - low) / 500, 1e3 * rounding)
        low -= values[best] - slopes.objective(target, np.interp(target, targets, heights))[0]
        return cls(float(target[0]), low - 2 * rounding, high + rounding)

    @classmethod
    def around(cls, value: float, bound: float) -> "Answer":
        return cls(math.nan, value - bound, value + bound)

    def within(self, other: "Answer") -> "Answer":
        return Answer(self.target, max(self.low, other.low), min(self.high, other.high))

    @property
    def value(self) -> float:
        return (self.low + self.high) / 2

    @property
    def bound(self) -> float:
        return (self.high - self.low) / 2


class Planner:
    """The trade-off of one problem: for its policy if that has no memory, and else for the best.

    The problem's objective plays no part.
    """

    def __init__(self, problem: Problem) -> None:
        self.problem, self.gamma, every_state = (
            problem,
            problem.criterion.gamma,
            problem.every_state,
        )
        self.table = problem.table if every_state else problem.playable
        criterion, self._every_state = problem.criterion, every_state
        steps = bounded_steps(problem) if criterion.is_endless else problem.paying_steps
        is_short = not every_state and (steps or math.inf) <= _DEEPEST
        self.counted = criterion.within(steps) if criterion.is_endless or is_short else criterion
        self._policy = None if problem.has_memory else problem.policy
        check_horizon_size(self.counted.horizon or 1, problem.mdp.n_states)

    @functools.cached_property
    def n_steps(self) -> int:
        """The steps of backward induction. Later play is over, stationary or negligible."""
        if self.counted.horizon is None:
            return self._policy.n_rules - 1 if self._policy else 0
        return int(self.counted.steps_until(EPSILON))

    def _table_at(self, step: int) -> Table:
        return self.table.under(*self._policy.at(step).choices()) if self._policy else self.table

    @functools.cached_property
    def neutral(self) -> list[tuple[Floats, Floats]]:
        """The means and the Q-values under the mean, at each step up to `n_steps`."""
        tables = functools.lru_cache(maxsize=1)(self._table_at)
        last = self._policy.n_rules - 1 if self._policy else 0

        def backup(step: int) -> Backup:
            return Backup(tables(min(step, last)), Mean(), self.gamma, None, self.problem.threads)

        means = np.zeros(self.table.n_states + 1)
        if self.counted.horizon is None:
            means = approximate(backup(last), 0.0)
        found = [(means, backup(last).sweep(means).q_values)]
        for _, point in backward_induction(
            backup, means.size - 1, self.n_steps, 1e-3, means[:-1], strict=False
        ):
            found.append((np.append(point.values, 0.0), point.q_values))
        return found[::-1]

    @functools.cached_property
    def rules(self) -> Ints:
        """(T, S): the actions that have the best mean."""
        if self.table.reward.size < self.problem.table.reward.size:
            return Planner(self.problem.but(criterion=self.counted, every_state=True)).rules
        return np.array([q.argmax(axis=1) for _, q in self.neutral[: max(self.n_steps, 1)]])

    @functools.cached_property
    def deviations(self) -> Floats:
        """About the standard deviation of the return from each state, under the mean's plan."""
        means, q_values = self.neutral[-1 if self.counted.horizon is None else 0]
        played = self._table_at(self.n_steps).under(np.arange(means.size - 1), q_values.argmax(1))
        source = np.repeat(np.arange(played.n_states), np.diff(played.offsets))
        shocks = played.reward + self.gamma * means[played.successor] - means[source]
        unit = float(np.abs(shocks).max(initial=0))
        if not unit:
            return np.zeros(means.size)
        rate = min(self.gamma**2, 1 - 1 / (self.counted.horizon or math.inf))
        backup = Backup(played.paying((shocks / unit) ** 2), Mean(), max(rate, 0.1), None, 1)
        return np.asarray(unit * np.sqrt(np.maximum(approximate(backup, 1e-6), 0)))

    @functools.cached_property
    def scale(self) -> float:
        """The size of the return under the mean's plan."""
        starts, means = self.problem.mdp.starts, self.neutral[0][0]
        found = float(max(np.abs(means[starts]).max(), self.deviations[starts].max()))
        return found or self.least_scale

    @functools.cached_property
    def least_scale(self) -> float:
        return least_scale(self.table)

    def clip(self) -> Bools:
        """Raise huge losses, and say in which pairs. No policy is worth less for it.

        So a plan that takes none of those pairs is as good as it seems, and has a bound that owes
        nothing to their rounding.
        """
        table, states = self.table, np.arange(self.table.n_states)
        best = self.neutral[0][1].argmax(axis=1)
        neutral = reachable_part(table.under(states, best), self.problem.mdp.starts)
        limit = _FAR * max(
            self.scale, np.abs(neutral.reward).max(initial=0), table.reward.max(initial=0)
        )
        least = -limit / np.maximum(table.probability, 1e-100)
        raised = table.means(table.reward < least) > 0
        if raised.any():
            _ = self.neutral
            self.table = table.paying(np.maximum(table.reward, least))
        return np.asarray(raised)

    def stage(self, step: int, weight: float) -> Stage:
        table = self._table_at(step)
        paid = weight * table.means(table.reward)
        return Stage(table, self.gamma, paid, self.neutral[step][1], self.problem.threads)

    @functools.cached_property
    def reached(self) -> list[Ints]:
        """The states that play can be in at each step."""
        table = self.table
        acts = np.append(np.diff(table.offsets[:: table.n_actions]) > 0, False)
        found = [np.flatnonzero(acts) if self._every_state else self.problem.mdp.starts]
        while len(found) < self.n_steps and not self._every_state:
            pairs = (found[-1][:, None] * table.n_actions + np.arange(table.n_actions)).ravel()
            later = np.unique(table.successor[table.outcomes_of(pairs)[1]]).astype(np.int64)
            later = later[acts[later]]
            found.append(later if later.size else found[-1])
            if np.array_equal(found[-1], found[-2]):
                break
        return found + found[-1:] * (self.n_steps - len(found))

    def tradeoff(
        self, weight: float, allowed: Callable[[Tradeoff], float], effort: Effort, first: float = 0
    ) -> Tradeoff:
        """U, paid `weight` of each reward, until `high - low` is `allowed` or `effort` is spent.

        `first` is what will be allowed, if that is known.
        """
        means, n_steps = self.neutral[-1][0], self.n_steps
        if self.counted.horizon is None and not n_steps:
            return self._stationary(weight, allowed, effort)

        def run(goal: float, most_work: float) -> Tradeoff | None:
            last = settled(means)
            if self.counted.horizon is None:
                share = goal / 4 / max(self.gamma**n_steps, 1e-100)
                last = self._stationary(weight, lambda _: share, effort)._replace(work=0.0)
            elif n_steps < self.counted.horizon:
                rest = (1 + weight) * self.table.largest_reward * self.counted.length
                last = settled(means, -rest, rest)
            order = reversed(range(n_steps))
            steps = (Step(self.stage(step, weight), self.reached[step]) for step in order)
            return induction(steps, n_steps, last, 0.7 * goal, most_work)

        exact = run(_EXACT * self.least_scale, _EXACT_WORK) if self.counted.horizon else None
        if exact and exact.high - exact.low > allowed(exact):
            exact = run(0.0, _EXACT_WORK)
        return exact or refined(run, allowed, max(1e-2 * self.scale, first), effort)

    def _stationary(
        self, weight: float, allowed: Callable[[Tradeoff], float], effort: Effort
    ) -> Tradeoff:
        return stationary(self.stage(self.n_steps, weight), *self.guess(weight), allowed, effort)

    def guess(self, weight: float) -> tuple[curves.Curves, float]:
        """Curves to start from, and about how far they are from U."""
        means, spread = self.neutral[-1][0], self.deviations
        guess = curves.normal(means, spread)
        first = 0.1 * float(spread[self.problem.mdp.starts].max()) + 1e-3 * self.scale
        return guess._replace(y=guess.y + weight * means[guess.owners]), first

    def plan(
        self, ranges: Ranges, knots: Floats, target: float, tol: float, n_steps: int = 0
    ) -> Policy:
        """The policy that follows these ranges from this target. `knots` are the start's.

        The ranges are for `n_steps`, which by default are the planner's own.
        """
        mdp, criterion, rules = self.problem.mdp, self.problem.criterion, self.rules
        ranges = ranges if n_steps else ranges.completed(rules.ravel())
        if criterion.horizon is not None:
            check_horizon_size(criterion.horizon, mdp.n_states)
            rules = np.pad(rules, ((0, criterion.horizon - len(rules)), (0, 0)), "edge")
        plain = Policy.of_actions(mdp.domain, rules)
        knots = np.append(knots[knots != 0], target)
        span = float(knots.min()), float(max(knots.max(), knots.min() + self.least_scale))
        budget = RealBudget(self.gamma, target, n_steps or self.n_steps or math.inf, span, tol)
        rule, repeats = Thresholds(budget, ranges), criterion.horizon is None
        return dataclasses.replace(plain, repeats=repeats, memory=budget, rule=rule)


def refined(
    run: Callable[[float, float], Tradeoff | None],
    allowed: Callable[[Tradeoff], float],
    first: float,
    effort: Effort,
) -> Tradeoff:
    """Run with an ever smaller goal, from the `first`, while the work would stay within reach."""
    goal, found = first, run(first, math.inf)
    assert found is not None
    while (span := found.high - found.low) > (need := allowed(found)) and span > 2 * found.rounding:
        most_work = 5 * effort.within_reach(found.work / 5 * math.sqrt(span / need))
        affordable = goal * (found.work / most_work) ** 1.5
        finer = max(min(0.9 * need, goal / 2), goal / 300, affordable, found.rounding / 4)
        if finer > goal / 1.9 or (better := run(finer, 2 * most_work)) is None:
            break
        goal, found = finer, better
    return found


class Accuracy:
    """The bound that is wanted: `tol` of the greater of the value and the return's deviation."""

    def __init__(self, planner: Planner) -> None:
        self._planner, self.tol = planner, planner.problem.tol or TOL
        self.effort = MOST_EFFORT if planner.problem.tol else DEFAULT_EFFORT
        self._deviation: tuple[float, float] = math.inf, 0.0

    def wanted(self, answer: Answer, policy: Callable[[], Policy]) -> float:
        """`policy` gives the plan, which is played only if the value alone is too small."""
        planner, size = self._planner, max(answer.low, -answer.high, self._planner.least_scale)
        neutral = float(planner.deviations[planner.problem.mdp.starts].max())
        if not self.tol * size < answer.bound < 30 * self.tol * neutral or neutral < 2 * size:
            return self.tol * size
        if answer.bound < self._deviation[0] / 10:
            self._deviation = answer.bound, deviation(planner.problem, policy())
        return self.tol * max(size, self._deviation[1])

    def check(self, answer: Answer, policy: Policy) -> tuple[str, ...]:
        """Refuse to miss an explicit `tol`. To miss the default gives a note."""
        excess = answer.bound / self.wanted(answer, lambda: policy)
        return notes_on(self._planner.problem, TOL, excess)


class Solved:
    """The trade-off of a problem, as accurate as its objective needs."""

    def __init__(self, planner: Planner, effort: Effort | None) -> None:
        self._planner, self._accuracy, self.n_steps = planner, Accuracy(planner), planner.n_steps
        self._slopes = slopes = Slopes.of(planner.problem.risk)
        weight = slopes.gain / slopes.weight
        self.tradeoff = planner.tradeoff(weight, self._allowed, effort or self._accuracy.effort)

    @classmethod
    def of(cls, problem: Problem, effort: Effort | None = None) -> "Solved":
        planner = Planner(problem)
        if problem.policy is None and not problem.every_state and (raised := planner.clip()).any():
            found = cls(planner, effort)
            played = problem.but(policy=found.at(problem.risk).to_policy()).playable
            if not np.diff(played.offsets)[raised].any():
                return found
            planner.table = problem.playable
        return cls(planner, effort)

    def _policy(self, found: Tradeoff, answer: Answer) -> Policy:
        planner = self._planner
        if planner.problem.policy is not None:
            return planner.problem.policy
        knots = found.at(planner.problem.mdp.initial)[0]
        return planner.plan(found.ranges, knots, answer.target, self._accuracy.tol)

    def _allowed(self, found: Tradeoff) -> float:
        answer = Answer.of(found, self._planner.problem.mdp.initial, self._slopes)
        wanted = self._accuracy.wanted(answer, lambda: self._policy(found, answer))
        return 1.99 * wanted / self._slopes.weight

    def at(self, risk: Risk) -> StaticSolution:
        """Under CVaR, this may be at any level."""
        found, problem = self.tradeoff, self._planner.problem.but(objective=Static(risk))
        answer = Answer.of(found, problem.mdp.initial, Slopes.of(risk))
        policy, stats = self._policy(found, answer), {"knots": found.curves.x.size}
        solution = static_result(problem, policy, answer.value, answer.bound, **stats)
        return dataclasses.replace(solution, _at_level=None if self._slopes.gain else self.at)

    def solution(self) -> StaticSolution:
        found = self.at(self._planner.problem.risk)
        answer = Answer.around(found.start_value, found.error_bound)
        return dataclasses.replace(found, notes=self._accuracy.check(answer, found.to_policy()))


def solve(problem: Problem) -> StaticSolution:
    """The best plan, or the value of a policy that has no memory."""
    return Solved.of(problem).solution()
