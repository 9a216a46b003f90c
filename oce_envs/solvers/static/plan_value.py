"""The mean, or a static OCE, of a plan that has thresholds on a real budget."""

import dataclasses
import functools
import math
from collections.abc import Callable
from contextlib import suppress

import numpy as np

from oce_envs import progress
from oce_envs.arrays import EPSILON
from oce_envs.core.memory import Ranges, Thresholds
from oce_envs.core.plan_table import agree
from oce_envs.solvers.nested.solutions import nested_solution
from oce_envs.solvers.problem import Problem
from oce_envs.solvers.refusals import OutOfReach
from oce_envs.solvers.solution import (
    ByState,
    Solution,
    StaticSolution,
    nested_result,
    static_result,
)
from oce_envs.solvers.static import budgets, curved, curves, distribution
from oce_envs.solvers.static.accuracy import returns_of
from oce_envs.solvers.static.extremes import DEFAULT_TOL
from oce_envs.solvers.static.following import Follower
from oce_envs.solvers.static.piecewise import Accuracy, Answer, Planner, Slopes, Solved
from oce_envs.solvers.static.returns import Process, Rounded
from oce_envs.solvers.static.shortfall import Stage
from oce_envs.solvers.unfolding import Unfolding, default_work

_MEAN_TOL = 2e-4  # As a share of the size of the return.
_SHARE, _MOST_TARGETS, _EPISODES = 0.6, 7, 4000  # The share is of a mean's work, for each target.
_STRETCH = 8  # The most times the usual work, where that leaves too wide a bound.
_WIDE = 30  # A bound of so many times what is wanted is worth another method's time.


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
        answer = _by_itself(planner, accuracy, answer)
    result = static_result(problem, policy, answer.value, answer.bound)
    return dataclasses.replace(result, notes=accuracy.check(answer, policy))


def takes_mean(problem: Problem) -> bool:
    return problem.risk.traits.is_mean and takes_plan(problem) and not problem.has_cycles


def mean(problem: Problem) -> Solution:
    """Following play forward is exact unless it is in doubt, and the best beside a threshold."""
    if not _is_in_doubt(problem):
        raise OutOfReach("play can be followed forward")
    planner, mdp, policy = Planner(problem), problem.mdp, problem.policy
    assert policy is not None
    wanted = (problem.tol / 2 if problem.tol else _MEAN_TOL) * planner.scale
    low, high = Follower(planner).enclose(2 * wanted)
    needed = problem.tol * np.minimum(abs(low), abs(high)).max() if problem.tol else 10 * wanted
    if not (high - low).max() <= 2 * needed:
        if problem.tol:
            raise OutOfReach("the grid is too coarse")
        with suppress(OutOfReach):
            other = nested_solution(problem.but(objective=problem.risk))
            values, bounds = other.values[mdp.starts], other.state_error_bounds[mdp.starts]
            low, high = np.maximum(low, values - bounds), np.minimum(high, values + bounds)
    values, bound = np.full(mdp.n_states, np.nan), float((high - low).max() / 2)
    values[mdp.starts] = (low + high) / 2
    bounds = np.full(mdp.n_states, bound + 2 * EPSILON * np.nanmax(np.abs(values)))
    by_state = ByState(values, np.full(mdp.available.shape, np.nan), bounds)
    found = nested_result(problem.but(objective=problem.risk), policy, by_state)
    if problem.is_static:
        return static_result(problem, policy, found.start_value, found.start_error_bound)
    return found


def _is_in_doubt(problem: Problem) -> bool:
    """Whether paths that weigh more than a little straddle a threshold, when they are merged."""
    counted, weight = problem.criterion.within(problem.paying_steps), 0.0
    steps, work = int(counted.steps_until(_MEAN_TOL)), default_work(problem)
    with progress.listening(None):
        for layer in Unfolding(problem, steps, math.inf, math.inf, work=work).layers():
            weight += counted.gamma**layer.step * layer.atoms.mass[layer.doubtful].sum()
            if weight > _MEAN_TOL:
                return True
    return False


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
    stage, ranges = _stage(planner, rule, slopes.gain / slopes.weight)
    goal, states = (optimum.high - optimum.low) / planner.counted.length, stage.table.n_states
    acts = np.diff(stage.table.offsets[:: stage.table.n_actions]) > 0
    guess = optimum.curves.take(np.append(np.where(acts, np.arange(states), states), states))
    most = 2 * (float(np.abs(guess.y).max()) + stage.size)
    margin = min(200 * EPSILON * most * (most + abs(rule.budget.target)) / goal, goal)
    gates = curves.gates(ranges, stage.table.n_actions, margin, most)
    residual = min(stage.back_up(guess, goal / 8, 0.0, None, gates, -1).low, 0)
    target = np.array([rule.budget.target])
    height = np.interp(target, *optimum.at(problem.mdp.initial)) + residual * planner.counted.length
    return answer._replace(low=float(slopes.objective(target, height)[0]))


def _by_itself(planner: Planner, accuracy: Accuracy, answer: Answer) -> Answer:
    """From the distribution of its return, unless that is in doubt, and then at a few targets."""
    problem, policy = planner.problem, planner.problem.policy
    assert policy is not None

    def narrowed(tol: float | None) -> tuple[Answer, Rounded]:
        rough = distribution.policy_distribution(problem.but(tol=tol))
        return answer.within(Answer.around(*distribution.risk_of(rough, problem.risk))), rough

    if not (is_in_doubt := _is_in_doubt(problem)):
        answer, rough = narrowed(None)
        wanted = accuracy.wanted(answer, lambda: policy)
        if not rough.between and wanted < rough.moved < 20 * wanted:
            with suppress(OutOfReach):  # A finer grid is then the quicker way.
                answer = narrowed(0.9 * wanted / Process(problem).width)[0]
    with suppress(OutOfReach):
        targets, aim = _Targets(planner), functools.partial(accuracy.wanted, policy=lambda: policy)
        answer = targets.narrow(answer, aim)
        if (excess := answer.bound / aim(answer)) > 1.5:
            effort = 1 if problem.tol else min(1.5 * excess, _STRETCH)
            answer = targets.narrow(answer, aim, effort, 0.6)
    # Beside a threshold, only following play forward tells the two sides apart.
    if is_in_doubt and not answer.bound <= _WIDE * accuracy.wanted(answer, lambda: policy):
        answer = narrowed(None)[0]
    return answer


def takes_curved(problem: Problem) -> bool:
    return takes_plan(problem) and curved.takes(problem) and not problem.has_cycles


def value_curved(problem: Problem) -> StaticSolution:
    """Any other OCE, if the distribution of the return is in doubt. `tol` is as for that."""
    if not _is_in_doubt(problem):
        raise OutOfReach("play can be followed forward")
    planner, needed = Planner(problem), (problem.tol or DEFAULT_TOL) * Process(problem).width
    wanted = min(needed, (problem.tol or _MEAN_TOL) * planner.scale)
    answer = _Targets(planner).narrow(Answer(math.nan, -math.inf, math.inf), lambda _: wanted)
    if not answer.bound <= needed:
        if problem.tol:
            raise OutOfReach("the grid is too coarse")
        other = distribution.measure(problem)
        answer = answer.within(Answer.around(other.start_value, other.error_bound))
    assert problem.policy is not None
    return static_result(problem, problem.policy, answer.value, answer.bound)


def _stage(planner: Planner, rule: Thresholds, weight: float) -> tuple[Stage, Ranges]:
    """The backup over the actions of a plan that never changes, and their ranges."""
    table, policy = planner.table, planner.problem.policy
    assert policy is not None
    ranges = rule.at(0).completed(policy.at(0).actions[0, :, 0])
    used, order = np.zeros((2, table.n_states, table.n_actions))
    used[ranges.rows, ranges.actions] = 1
    table = table.only(used.ravel() > 0)
    paid = weight * table.means(table.reward)
    return Stage(table, planner.gamma, paid, order, planner.problem.threads), ranges


class _Targets:
    """The objective is concave in the target, so bounds at a few enclose its greatest value."""

    def __init__(self, planner: Planner) -> None:
        self._planner, self._follower, risk = planner, Follower(planner), planner.problem.risk
        self._known: dict[float, tuple[float, float]] = {}
        rewards, length = planner.table.reward, planner.counted.length
        self._extent = rewards.min(initial=0) * length, rewards.max(initial=0) * length
        """The best target lies between the least and the greatest return."""
        width = self._extent[1] - self._extent[0]
        with np.errstate(all="ignore"):
            steepest = np.diff(risk.utility(np.array([-2.0, -1.0]) * width))[0] / width
        self._slopes = Slopes(*(risk.traits.slopes or (0.0, 2 * steepest)))

    def narrow(
        self, answer: Answer, wanted: Callable[[Answer], float], effort: float = 1, share: float = 1
    ) -> Answer:
        """Try targets from the centre out, until the bound is as `wanted` or more do not help.

        Each is enclosed to a `share` of that, with up to `effort` times the usual work.
        """
        problem, policy = self._planner.problem, self._planner.problem.policy
        assert policy is not None
        if answer.bound <= wanted(answer):
            return answer
        # The peak may be a kink at an atom, which episodes that are cut early would miss.
        discount = min(max(problem.criterion.gamma**300, 1e-7), 1e-3)
        sample = returns_of(problem, policy, _EPISODES, discount)
        x = np.unique(sample[np.linspace(0, sample.size - 1, 300).astype(int)])
        with np.errstate(all="ignore"):
            estimate = x + problem.risk.utility(sample - x[:, None]).mean(axis=1)
        best = int(estimate.argmax())
        goal = width = share * wanted(answer.within(Answer.around(estimate[best], 0.0)))
        targets, fall, narrowest = [x[best]], estimate[best] - estimate, math.inf
        for turn in range(_MOST_TARGETS):
            low, high = self._try(float(np.clip(targets[turn], *self._extent)), width, effort)
            found, narrowest = Answer(math.nan, low, math.inf), min(narrowest, (high - low) / 2)
            if not turn:
                goal = max(goal, (high - low) / 2)
                left = np.interp(2 * goal, fall[best::-1], x[best::-1])
                right = np.interp(2 * goal, fall[best:], x[best:])
                least = goal / min(self._slopes.loss, 1e3)
                targets += [min(left, x[best] - 2 * goal), max(right, x[best] + least)]
            elif turn >= 2 and len(self._known) > 1:
                found, target = self._answer()
                targets.append(target)
            before, answer = answer.bound, answer.within(found)
            if turn > 2 and effort > 1 and answer.bound > 0.9 * before:
                break
            # More targets cannot give a tighter bound than each has by itself.
            enough = max(wanted(answer), 1.5 * narrowest * (turn >= 2 and not problem.tol))
            if answer.bound <= enough or turn + 1 == len(targets):
                break
        return answer

    def _try(self, target: float, width: float, effort: float) -> tuple[float, float]:
        problem, lead = self._planner.problem, self._follower.budget - target
        ends = self._follower.enclose(
            width, lambda t: problem.risk.utility(t + lead), effort * _SHARE
        )
        low, high = target + ends @ problem.mdp.initial[problem.mdp.starts]
        if not math.isfinite(high - low):
            raise OutOfReach("the utility overflows")
        rounding = 4 * EPSILON * (abs(target) + abs(lead))
        self._known[target] = low - rounding, high + rounding
        return self._known[target]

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
            least, most = self._extent
            outside = left[0] * min(least - x[0], 0), right[-1] * max(most - x[-1], 0)
            outer = max(high[0] + max(outside[0], 0), high[-1] + max(outside[1], 0))
        else:
            beyond, outer = x[best], -math.inf
        with np.errstate(divide="ignore", invalid="ignore"):
            meet = (np.diff(high) - left[1:] * rises[1:]) / (right[:-1] - left[1:])
        along = np.stack([0 * rises[1:], np.clip(np.nan_to_num(meet), 0, rises[1:]), rises[1:]])
        lines = high[:-1] + right[:-1] * along, high[1:] + left[1:] * (along - rises[1:])
        tops = np.minimum(*lines)
        tops[1] = lines[0][1]  # Where they meet, the other may be too steep to read.
        k, i = np.unravel_index(tops.argmax(), tops.shape)
        inside = x[i] + np.clip(along[k, i], 0.2 * rises[i + 1], 0.8 * rises[i + 1])
        answer = Answer(float(x[best]), low[best], max(tops.max(), outer, high.max()))
        return answer, float(beyond if outer > tops.max() else inside)
