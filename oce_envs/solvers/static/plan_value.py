"""Static CVaR, and its blends with the mean, of a plan that has thresholds on a real budget."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from oce_envs.arrays import EPSILON
from oce_envs.core.memory import Ranges, Thresholds
from oce_envs.core.plan_table import agree
from oce_envs.solvers.problem import Problem
from oce_envs.solvers.refusals import OutOfReach
from oce_envs.solvers.solution import StaticSolution, static_result
from oce_envs.solvers.static import budgets, curved, curves, distribution
from oce_envs.solvers.static.piecewise import Accuracy, Answer, Planner, Slopes, Solved
from oce_envs.solvers.static.returns import Process, Rounded
from oce_envs.solvers.static.shortfall import (
    Stage,
    Step,
    induction,
    settled,
)

_SHARE = 0.1  # Of a solve's work, for each target. The curves of a given plan cost more.


def takes_plan(problem: Problem) -> bool:
    """Whether the policy has thresholds on a budget that counts the return."""
    rule = problem.policy and problem.policy.rule
    return isinstance(rule, Thresholds) and problem.budget_counts_return


def value_plan(problem: Problem) -> StaticSolution:
    """Ever dearer ways to enclose the plan's risk, until one is accurate enough."""
    policy, planner = problem.policy, Planner(problem)
    assert policy is not None
    assert isinstance(policy.rule, Thresholds)
    best, accuracy = Solved.of(problem.but(policy=None)), Accuracy(planner)
    if _plays_as(problem, best.at(problem.risk)):
        return dataclasses.replace(best.solution(), _policy=policy, _at_level=None)
    answer = _beside_optimum(planner, policy.rule, best)
    if answer.bound / 10 < accuracy.wanted(answer, lambda: policy) < answer.bound:
        finer = Solved.of(problem.but(policy=None, tol=accuracy.tol / 10), accuracy.effort)
        answer = answer.within(_beside_optimum(planner, policy.rule, finer))
    if answer.bound > accuracy.wanted(answer, lambda: policy):
        answer = _by_itself(planner, policy.rule, accuracy, answer)
    result = static_result(problem, policy, answer.value, answer.bound)
    return dataclasses.replace(result, notes=accuracy.check(answer, policy))


def found_again(problem: Problem) -> StaticSolution:
    """A plan with thresholds has the bound of its solve, if a new solve gives the same plan."""
    assert problem.policy is not None
    best, free = None, problem.but(policy=None)
    try:
        with suppress(OutOfReach):
            best = curved.solve(free) if curved.takes(problem) else None
        best = best or budgets.solve(free)
    except ValueError as error:
        raise OutOfReach(str(error)) from None
    if not _plays_as(problem, best):
        raise OutOfReach("this plan is not the one that solve finds")
    return dataclasses.replace(best, _policy=problem.policy)


def _plays_as(problem: Problem, best: StaticSolution) -> bool:
    assert problem.policy is not None
    return agree(best.to_policy(), problem.policy, problem.mdp, problem.criterion.horizon)


def _beside_optimum(planner: Planner, rule: Thresholds, best: Solved) -> Answer:
    """No plan beats the optimum. One that never changes earns its curves, less its own residual."""
    problem, slopes, optimum = planner.problem, Slopes.of(planner.problem.risk), best.tradeoff
    answer = Answer.of(optimum, problem.mdp.initial, slopes)._replace(low=-math.inf)
    assert problem.policy is not None
    if planner.counted.horizon or problem.policy.changing_steps or best.n_steps:
        return answer
    stage, ranges = _stage(planner, rule, 0, slopes.gain / slopes.weight)
    goal, states = (optimum.high - optimum.low) / planner.counted.length, stage.table.n_states
    acts = np.diff(stage.table.offsets[:: stage.table.n_actions]) > 0
    guess = optimum.curves.take(np.append(np.where(acts, np.arange(states), states), states))
    most = 2 * (float(np.abs(guess.y).max()) + stage.size)
    margin = min(200 * EPSILON * most * (most + abs(rule.budget.target)) / goal, goal)
    gates = curves.gates(ranges, stage.table.n_actions, 0.0, margin, most)
    residual = min(stage.back_up(guess, goal / 8, 0.0, None, gates, -1).low, 0)
    target = np.array([rule.budget.target])
    height = np.interp(target, *optimum.at(problem.mdp.initial)) + residual * planner.counted.length
    return answer._replace(low=float(slopes.objective(target, height)[0]))


def _by_itself(planner: Planner, rule: Thresholds, accuracy: Accuracy, known: Answer) -> Answer:
    """From the distribution of its return, and then from its own curves at a few targets."""
    problem = planner.problem
    policy, rough = problem.policy, distribution.policy_distribution(problem.but(tol=None))
    assert policy is not None
    search = _Targets(planner, rule, Slopes.of(problem.risk), rough, known)
    answer = search.narrowed(*distribution.risk_of(rough, problem.risk))
    goal, wanted = answer.bound, accuracy.wanted(answer, lambda: policy)
    if not rough.between and wanted < rough.moved < 20 * wanted:
        with suppress(OutOfReach):  # No path was in doubt, so a finer grid is the quicker way.
            finer = problem.but(tol=0.9 * wanted / Process(problem).width)
            rough = distribution.policy_distribution(finer)
            answer = search.narrowed(*distribution.risk_of(rough, problem.risk))
    # The bound stalls if play can land on a threshold.
    while 30 * goal > answer.bound > (wanted := accuracy.wanted(answer, lambda: policy)):
        most_work = _SHARE * accuracy.effort.within_reach(search.work * goal / wanted / _SHARE)
        affordable = goal * search.work / most_work
        if (goal := max(min(wanted / 1.5, goal / 2), goal / 8, affordable)) > search.goal / 1.9:
            break
        with suppress(OutOfReach):
            search.run(goal, wanted, 3 * most_work)
        answer = search.answer
    return answer


def _stage(planner: Planner, rule: Thresholds, step: int, weight: float) -> tuple[Stage, Ranges]:
    """The backup over the actions that a plan has at this step, and their ranges."""
    table, policy, none = planner.table, planner.problem.policy, np.empty(0, np.int64)
    assert policy is not None
    ranges = Ranges.of(none, np.empty(0), none, table.n_states)
    if step < rule.budget.n_steps:
        ranges = rule.at(step)
    ranges = ranges.completed(policy.at(step).actions[0, :, 0])
    used, order = np.zeros((2, table.n_states, table.n_actions))
    used[ranges.rows, ranges.actions] = 1
    table = table.only(used.ravel() > 0)
    paid = weight * table.means(table.reward)
    return Stage(table, planner.gamma, paid, order, planner.problem.threads), ranges


class _Targets:
    """The objective is concave in the target, so bounds at a few enclose its greatest value."""

    def __init__(
        self, planner: Planner, rule: Thresholds, slopes: Slopes, rough: Rounded, known: Answer
    ) -> None:
        self._planner, self._rule, self._slopes = planner, rule, slopes
        self._known: dict[float, tuple[float, float]] = {}
        x, below = rough.values, np.cumsum(rough.probs)
        shortfall = np.append(0, np.cumsum(below[:-1] * np.diff(x)))
        self._estimate = x, (1 - slopes.gain) * x - slopes.weight * shortfall
        self.answer = known._replace(target=float(x[self._estimate[1].argmax()]))
        """Its target is where the estimate is the greatest."""
        self.goal, self.work = math.inf, 0.0
        """Of the latest target."""

    def narrowed(self, value: float, bound: float) -> Answer:
        self.answer = self.answer.within(Answer.around(value, bound))
        return self.answer

    def run(self, goal: float, wanted: float, most_work: float) -> None:
        """Try targets from the centre out, until the bound is as wanted or more do not help."""
        self.goal, centre = goal, self.answer.target
        x, estimate = self._estimate
        good = np.flatnonzero(estimate >= estimate.max() - 2 * goal)
        fall = np.maximum(estimate.max() - estimate, 0)
        before, after = slice(max(good[0] - 1, 0), good[0] + 1), slice(good[-1], good[-1] + 2)
        left = np.interp(2 * goal, fall[before][::-1], x[before][::-1])
        right = np.interp(2 * goal, fall[after], x[after])
        targets = [
            centre,
            min(left, centre - 2 * goal),
            max(right, centre + goal / self._slopes.loss),
        ]
        for turn in range(6):
            self._try(float(targets[turn]), most_work)
            found = Answer(centre, max(low for low, _ in self._known.values()), self.answer.high)
            if turn >= 2:
                found, target = self._answer()
                targets.append(target)
            bound = self.narrowed(found.value, found.bound).bound
            if bound <= (max(wanted, 2 * goal) if turn >= 2 else wanted):
                return

    def _try(self, target: float, most_work: float) -> None:
        slopes, self.work = self._slopes, 4 * most_work
        setting = self._planner, self._rule, target, slopes.gain / slopes.weight
        *heights, self.work = enclose(*setting, self.goal / slopes.weight, most_work)
        low, high = slopes.objective(np.array([target]), np.array(heights))
        before = self._known.get(target, (-math.inf, math.inf))
        self._known[target] = max(low, before[0]), min(high, before[1])

    def _answer(self) -> tuple[Answer, float]:
        """And the target to try next, which is where the bound is the greatest."""
        x = np.array(sorted(self._known))
        low, high = np.array([self._known[target] for target in x]).T
        # Beyond two points, a concave function lies below the line through them.
        rises = np.append(np.inf, np.diff(x))
        with np.errstate(divide="ignore", invalid="ignore"):
            chords = (high[:, None] - low) / (x[:, None] - x)
        before = np.tri(x.size, k=-1, dtype=bool)
        right = np.minimum(np.where(before, chords, np.inf).min(axis=1), 1 - self._slopes.gain)
        left = np.maximum(np.where(before.T, chords, -np.inf).max(axis=1), 1 - self._slopes.loss)
        best, width = int(low.argmax()), max(x[-1] - x[0], self._planner.least_scale)
        if left[0] < 0 or right[-1] > 0:
            beyond = x[0] - width if left[0] < 0 else x[-1] + width
            least, most = self._extent()
            outside = left[0] * min(least - x[0], 0), right[-1] * max(most - x[-1], 0)
            outer = max(high[0] + max(outside[0], 0), high[-1] + max(outside[1], 0))
        else:
            beyond, outer = x[best], -math.inf
        with np.errstate(divide="ignore", invalid="ignore"):
            meet = (np.diff(high) - left[1:] * rises[1:]) / (right[:-1] - left[1:])
        along = np.stack([0 * rises[1:], np.clip(np.nan_to_num(meet), 0, rises[1:]), rises[1:]])
        lines = high[:-1] + right[:-1] * along, high[1:] + left[1:] * (along - rises[1:])
        tops = np.minimum(*lines)
        k, i = np.unravel_index(tops.argmax(), tops.shape)
        inside = x[i] + np.clip(along[k, i], 0.2 * rises[i + 1], 0.8 * rises[i + 1])
        answer = Answer(float(x[best]), low[best], max(tops.max(), outer, high.max()))
        return answer, float(beyond if outer > tops.max() else inside)

    def _extent(self) -> tuple[float, float]:
        """The best target lies between the least and the greatest return."""
        rewards, length = self._planner.table.reward, self._planner.counted.length
        return rewards.min(initial=0) * length, rewards.max(initial=0) * length


def enclose(
    planner: Planner, rule: Thresholds, target: float, weight: float, goal: float, most_work: float
) -> tuple[float, float, float]:
    """Bounds on a plan's U + b+ at this target, about `goal` apart, and the work that they took.

    U jumps at the plan's thresholds. So near each of them the runs take the best, and the worst, of
    the actions on its two sides, which keeps their curves continuous.
    """
    problem, gamma, table = planner.problem, planner.gamma, planner.table
    assert problem.policy is not None
    policy, n_states = problem.policy, table.n_states
    most = (1 + weight) * table.largest_reward * planner.counted.length
    n_steps = int(planner.counted.steps_until(min(goal / 20 / (most or 1.0), 0.5)))
    rest = most * (n_steps != planner.counted.horizon)
    # A narrower margin would make the curves so steep that rounding took a share of the goal.
    margin = min(200 * n_steps * EPSILON * most * (most + abs(target)) / goal, goal)
    everywhere = np.arange(n_states)
    stage_of = functools.lru_cache(maxsize=1)(lambda step: _stage(planner, rule, step, weight))

    def steps(side: int) -> Iterator[Step]:
        for step in reversed(range(n_steps)):
            stage, ranges = stage_of(min(step, policy.changing_steps))
            shift = target - rule.budget.target
            place = shift / gamma**step, (margin + 8 * EPSILON * abs(shift)) / gamma**step
            bonus = curves.gates(ranges, table.n_actions, *place, -2 * side * most)
            states = planner.reached[step] if step < len(planner.reached) else everywhere
            yield Step(stage, states, bonus)

    found, work = [], 0.0
    for side in (-1, 1):
        last = settled(np.zeros(n_states + 1), -rest, rest)
        run = induction(steps(side), n_steps, last, 0.7 * goal, most_work / 2, side)
        if run is None:
            raise OutOfReach("this plan's curves take too much work")
        height = float(np.interp(target, *run.at(problem.mdp.initial)))
        found.append(height + (run.high if side > 0 else run.low))
        work += run.work
    return found[0], found[1], work
