"""The best mean payment less the shortfall (b - G)+, for every budget b at once, to second order.

Call it U(s, b). Its backup T is monotone, and T(w + c) = Tw + gamma*c. So if Tw - w lies between
lo <= 0 and hi >= 0 for some curves w, U lies between w + H*lo and w + H*hi, with H = 1/(1 - gamma).
The plan that is greedy for w earns at least w + H*lo. With a horizon, each step adds its own range,
discounted. `curves.back_up` finds those ranges exactly, and that is the whole proof. Everything
else here only proposes curves.
"""

import functools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from oce_envs import progress
from oce_envs.arrays import EPSILON, Floats, Ints, read_only
from oce_envs.core.memory import Ranges
from oce_envs.risk import Mean
from oce_envs.solvers.nested.backup import Backup
from oce_envs.solvers.nested.stepper import approximate
from oce_envs.solvers.static import curves
from oce_envs.solvers.static.curves import Curves
from oce_envs.solvers.table import SweepPool, Table

_WORK_PER_CALL = 1e7  # So that Ctrl-C is soon heard.
_ROUND_COST, _PASSES = 3e4, 3  # The work of a round itself, and the most passes in all.


class Effort(NamedTuple):
    """The most that one pass may take: in knots that are held, and in knots times outcomes."""

    knots: float
    work: float
    stretch: float = 1.0
    """So many times more may be spent, if that should reach the goal."""

    def within_reach(self, needed: float) -> float:
        """The most work, if the goal seems to need so much."""
        return self.work * (self.stretch if needed <= self.work * self.stretch else 1)


class Tradeoff(NamedTuple):
    """U(s, b) + b+ lies between `curves` plus `low` and plus `high`.

    The plan in `ranges`, with a row for each step and state, earns at least the first.
    """

    curves: Curves
    low: float
    high: float
    ranges: Ranges
    work: float
    rounding: float
    """The part of `high - low` that no finer curves would remove."""

    def at(self, initial: Floats) -> tuple[Floats, Floats]:
        """The knots of the mean of U + b+ over the start, and its values there."""
        found = curves.mixture(self.curves, initial)
        return found.x, found.y


@dataclass(frozen=True, eq=False)
class Stage:
    """What one backup needs. The table's rewards are what the budget counts.

    Attributes:
        table: The outcomes.
        gamma: The discount factor.
        paid: What each state-action pair is paid, (S*A,).
        preference: (S, A). Where actions nearly tie, the greatest of these is taken.
        threads: The most threads to use.
    """

    table: Table
    gamma: float
    paid: Floats
    preference: Floats
    threads: int | None = None

    @functools.cached_property
    def order(self) -> Ints:
        is_available = np.diff(self.table.offsets).reshape(self.preference.shape) > 0
        return np.argsort(np.where(is_available, -self.preference, np.inf), axis=1, kind="stable")

    @functools.cached_property
    def lag(self) -> Floats:
        """Each pair's share of the handicap, which is 0 for the preferred one.

        Without it, noise would choose where the budget is sure to be met or missed. It also keeps
        thresholds off the budgets at which two actions tie exactly.
        """
        rank = np.argsort(self.order, axis=1)
        is_available = np.diff(self.table.offsets) > 0
        return np.asarray(((rank > 0) * (1 + rank / rank.shape[1]) / 2).ravel() * is_available)

    @functools.cached_property
    def size(self) -> float:
        """The greatest mean size of a pair's rewards, and of what it is paid."""
        table = self.table
        return float(table.means(np.abs(table.reward)).max() + np.abs(self.paid).max())

    def back_up(
        self,
        later: Curves,
        tol: float,
        handicap: float,
        states: Ints | None = None,
        bonus: Curves | None = None,
        side: int = 1,
    ) -> Tradeoff:
        """The backup of `later` in these `states`, within about `tol`. The others get 0.

        `low` and `high` bound the exact backup less the result or, without `states`, less `later`.
        They include 0, for the end state.
        A `bonus` adds a curve to each pair, and a `side` of -1 takes the worst action.
        """
        table, n_states = self.table, self.table.n_states
        chosen = np.arange(n_states) if states is None else states
        extra = self.paid - handicap * self.lag
        if bonus is None:
            bonus = Curves.constant(extra)
        else:
            bonus = bonus._replace(y=bonus.y + extra[bonus.owners])
        spent = np.append(0, np.cumsum(np.diff(later.offsets)[table.successor]))
        work = np.cumsum(np.diff(spent[table.offsets[:: table.n_actions]])[chosen])
        pool = SweepPool(self.threads, 20 * int(work[-1]))
        n_parts = pool.size * math.ceil((work[-1] + 1) / _WORK_PER_CALL / pool.size)
        parts = np.split(chosen, work.searchsorted(np.arange(1, n_parts) * work[-1] / n_parts))
        model = table.offsets, table.successor, table.probability, table.reward, self.gamma
        setting = *model, bonus, later, states is None, float(side), tol, handicap
        found = [
            result
            for first in range(0, n_parts, pool.size)
            for result in pool.map(
                lambda part: curves.back_up(part, self.order, *setting),
                parts[first : first + pool.size],
            )
        ]
        sizes, knots, counts, ranges, excess = (np.hstack(x) for x in zip(*found, strict=True))
        new = Curves(np.append(0, np.cumsum(sizes)), knots[0].copy(), knots[1].copy())
        rows = np.full(n_states + 1, chosen.size)
        rows[chosen] = np.arange(chosen.size)
        new = Curves.joined([new, Curves.constant(np.zeros(1))]).take(rows)
        owners = np.repeat(chosen, counts)
        acts = (np.diff(table.offsets[:: table.n_actions]) > 0)[owners]
        plan = Ranges.of(owners[acts], ranges[0, acts], ranges[1, acts].astype(np.int64), n_states)
        # Each value has passed through the sums of a row, the choices and the comparison.
        longest = int(np.diff(table.offsets).max())
        largest = self.size + max(np.abs(later.y).max(), np.abs(bonus.y).max())
        rounding = EPSILON * (longest + 8 * table.n_actions + 64) * largest
        rounding += 8 * (curves.slip(later, self.size) + curves.slip(new, self.size))
        low, high = min(excess[0].min(), 0.0), max(excess[1].max() + handicap * self.lag.max(), 0.0)
        return Tradeoff(new, low - rounding, high + rounding, plan, float(work[-1]), 2 * rounding)

    def solve_chain(self, guess: Curves, plan: Ranges, handicap: float, goal: float) -> Curves:
        """The values of a plan on these knots, if a budget between two knots moved to both."""
        table, owners = self.table, guess.owners[:-1]
        plan = plan.completed(np.zeros(table.n_states, np.int64))
        pairs = owners * table.n_actions + plan.actions[plan.find(owners, guess.x[:-1])]
        model = table.offsets, table.successor, table.probability, table.reward, self.gamma
        chain = curves.interpolated_chain(guess, pairs, *model, self.paid - handicap * self.lag)
        rows, successor, chance, residual = chain
        largest = float(np.abs(residual).max(initial=0))
        outcomes = read_only(rows), read_only(successor), read_only(chance), read_only(residual)
        moves = Table(owners.size, 1, *outcomes, False, largest, True)
        backup = Backup(moves, Mean(), self.gamma, None, self.threads)
        return guess._replace(y=guess.y + approximate(backup, goal))


def stationary(
    stage: Stage, guess: Curves, first: float, allowed: Callable[[Tradeoff], float], effort: Effort
) -> Tradeoff:
    """Policy iteration on ever finer curves, until `high - low` is `allowed`, or out of reach.

    `first` is about how far the `guess` is from U.
    """
    steps, n_outcomes = 1 / (1 - stage.gamma), stage.table.reward.size
    tol, last, work, best = first / steps, math.inf, 0.0, None
    handicap, stalls, smooth = tol / 4, 0, np.ones(guess.offsets.size - 1, bool)
    burst, waiting = 0, 0
    while True:
        step = stage.back_up(guess, tol / 2, handicap)
        low, high = steps * step.low, steps * step.high
        work += step.work + _ROUND_COST
        found = Tradeoff(guess, low, high, step.ranges, work, steps * step.rounding)
        best = found if best is None or high - low < best.high - best.low else best
        span, need = (high - low) / steps, allowed(found) / steps
        if span <= need:
            return found
        # Knots grow as the root of the tolerance.
        room = min(effort.knots / guess.x.size, effort.work / (step.work + 1))
        stretch = effort.stretch if span / need <= (room * effort.stretch) ** 2 else 1
        if span <= 2 * step.rounding or stalls > 1 or work > _PASSES * effort.work * stretch:
            return best._replace(work=work)
        if span < first / steps:
            progress.report("Planning", math.log(span * steps / first, need * steps / first))
        room, is_fine = room * stretch, span < 8 * tol
        stalls += room < (1.2 if is_fine else 0.5)
        if is_fine and room > 1.2:
            tol = max(tol / 8, min(need / 2.5, 0.7 * tol), step.rounding / 4, tol / room**2)
            stalls += tol <= step.rounding / 4
        handicap = max(min(tol, need), step.rounding) / 4
        # A kink that is still missing comes from a backup, and not from the chain.
        if not waiting and not is_fine:
            burst = min(2 * burst + 1, round(steps)) if span > 0.7 * last else burst // 2
        waiting = 0 if is_fine else waiting - 1 if waiting else burst
        if waiting:
            guess = step.curves
            continue
        # Between the kinks of a return that has few values, further knots are wasted.
        smooth &= 4 * np.diff(step.curves.offsets) > np.diff(guess.offsets)
        guess, last = curves.subdivided(step.curves, tol, smooth), span
        if n_outcomes:
            guess = stage.solve_chain(guess, step.ranges, handicap, tol / 4)


class Step(NamedTuple):
    """One step of backward induction, in the states that play can be in then."""

    stage: Stage
    states: Ints


def induction(
    steps: Iterable[Step],
    n_steps: int,
    last: Tradeoff,
    allowed: float,
    most_work: float,
) -> Tradeoff | None:
    """Go back through `steps`, the last first, and add about `allowed` to the range of `last`.

    The result is None if that takes more than `most_work`.
    """
    found, plans, total = last, [], 0.0
    for done, (stage, states) in enumerate(steps):
        gamma, step = stage.gamma, n_steps - 1 - done
        # These shares give the fewest knots in all.
        total = total or float((gamma ** (np.arange(n_steps) / 3)).sum())
        tol = max(allowed, 1e-300) / total / 2.5 / max(gamma ** (2 * step / 3), 1e-100)
        handicap = max(tol / 4, found.rounding / (done + 1))
        now = stage.back_up(found.curves, tol, handicap, states)
        plans.append(now.ranges)
        found = now._replace(
            low=now.low + gamma * found.low,
            high=now.high + gamma * found.high,
            work=now.work + found.work,
            rounding=now.rounding + gamma * found.rounding,
        )
        if found.work > most_work:
            return None
        progress.report("Planning", (done + 1) / n_steps)
    return found._replace(ranges=Ranges.joined(plans[::-1])) if plans else found


def settled(means: Floats, low: float = 0.0, high: float = 0.0) -> Tradeoff:
    """For a return that is sure to be `means`, (S + 1,), and that is paid nothing."""
    ranges = Ranges.of(np.empty(0, np.int64), np.empty(0), np.empty(0, np.int64), means.size - 1)
    return Tradeoff(curves.normal(means, np.zeros(means.size)), low, high, ranges, 0.0, 0.0)
