"""Bounds on F = E u(return - target) that are linear between the knots of an even grid.

A knot stands for x: the budget less the state's best mean, both discounted to step 0. An outcome
shifts the later knots, so one of them falls between each two of ours. There the shifted function
leaves its chord by a known amount, and our knots are moved out by as much. So each bound holds at
every real budget, for any concave u. Where F is smooth, a step costs the square of the spacing.

The knots cover a window around x = 0. Beyond it, F lies between u(worst case - x) and u(-x).
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from oce_envs import progress
from oce_envs.arrays import EPSILON, Bools, Floats, Ints, read_only
from oce_envs.core.memory import Ranges
from oce_envs.jit import compiled
from oce_envs.solvers.nested.finite_horizon import check_horizon_size
from oce_envs.solvers.refusals import OutOfReach
from oce_envs.solvers.static.piecewise import Planner
from oce_envs.solvers.table import SweepPool, Table

_PAD = 3  # Knots of the prior on each side of a window: as far as its own knots bend a cell.
_PRIOR_KNOTS = 2**16  # Farther beyond the window, the prior is a line.
_WORK_PER_CALL = 3e8  # So that Ctrl-C is soon heard.
_NO_RANGES, _UNPAID = (np.zeros(1, np.int64), np.empty(0), np.empty(0, np.int64)), np.empty(0)
_BEST, _PLAIN = -2, -1  # In place of a step's first row of ranges.


class Centred:
    """What the best means say of a problem's return."""

    def __init__(self, planner: Planner) -> None:
        self.planner, table, mdp = planner, planner.table, planner.problem.mdp
        self.acts = np.append(np.diff(table.offsets[:: table.n_actions]) > 0, False)
        means, chances = planner.neutral[0][0][mdp.starts], mdp.initial[mdp.starts]
        self.mean, length = float(chances @ means), planner.counted.length
        spreads = np.hypot(planner.deviations[mdp.starts], means - self.mean)
        unit = float(spreads.max()) or 1.0
        self.deviation = unit * math.sqrt(chances @ (spreads / unit) ** 2)
        self.width = float(table.reward.max(initial=0) - table.reward.min(initial=0)) * length
        """No return from any step on is farther from its state's best mean."""
        self.longest = max(int(np.diff(table.offsets).max()), mdp.starts.size)
        # The first keep to the actions of a given plan.
        rules = [q.argmax(axis=1) for _, q in planner.neutral[: max(planner.n_steps, 1)]]
        self.rules, residual = np.array(rules if planner.problem.policy else planner.rules), 0.0
        for (values, q), rule in zip(planner.neutral, self.rules, strict=False):
            both = np.stack([q.max(axis=1), q[np.arange(rule.size), rule]]) - values[:-1]
            residual = max(residual, np.abs(both[:, self.acts[:-1]]).max(initial=0))
        self.error = length * (residual + EPSILON * (self.longest + 16) * self.width)
        """Of the means, as the best and as what the `rules` earn."""

    def steps_until(self, size: float, small: float) -> int:
        """The steps until a return of this size is discounted to `small`, or is over."""
        planner = self.planner
        steps = planner.counted.steps_until(min(max(small / (size or small), EPSILON), 0.5))
        check_horizon_size(int(steps), planner.table.n_states)
        return max(int(steps), 1)


class _Step(NamedTuple):
    """Rows of outcomes, and the centres of the states before and after them."""

    table: Table
    states: Ints
    gamma: float
    discount: float
    centres: Floats
    later_centres: Floats
    plain: Ints
    paid: Floats = _UNPAID


class Window:
    """Knots that are `spacing` apart, out to `reach` on each side of each state's best mean."""

    def __init__(
        self, centred: Centred, utility: Callable[[Floats], Floats], spacing: float, reach: float
    ) -> None:
        self._centred, self._utility, self.spacing = centred, utility, spacing
        self._half = math.ceil(reach / spacing - 1e-6)
        self.excess: Floats = np.arange(-self._half, self._half + 1, dtype=float) * spacing
        """The x of each knot."""
        planner = centred.planner
        self._small = spacing * math.sqrt(planner.counted.length / 10)
        """To leave out a rest of this size costs a little of what the steps do."""
        self.n_steps = centred.steps_until(float(planner.deviations.max()), self._small)
        """Those at which the best plan may differ from the mean's."""
        self._all_steps = max(centred.steps_until(centred.width, self._small), self.n_steps)
        self._far = 2 * (centred.width + self.excess[-1]) + _PAD * spacing
        slip = EPSILON * (min(self._all_steps, 4 * planner.counted.length) + 32) * self._far
        self._margins = EPSILON * (2 * centred.longest + 16), slip / spacing
        if not slip < 1e-2 * spacing:
            raise OutOfReach("floats cannot resolve so fine a grid")
        self._prior = functools.cache(self._tabulate)

    def _tabulate(self, side: int) -> Floats:
        """A bound on u(-x), and its bends. The outer cells hold beyond the ends too."""
        size = math.ceil(min(self._far / self.spacing, self._half + _PRIOR_KNOTS)) + _PAD
        x = np.append(np.arange(-2 * size, 2 * size + 1) * (self.spacing / 2), self._far)
        with np.errstate(all="ignore"):
            u = self._utility(side * self._centred.error - x)
        if not np.abs(u).max() < 1e250:
            raise OutOfReach("the utility is not finite over the range of the return")
        knots, found = u[:-1:2].copy(), np.zeros((2, 2 * size + 1))
        if side > 0:  # A concave function leaves a chord by at most twice what it does midway.
            gaps = np.maximum(2 * u[1:-1:2] - knots[:-1] - knots[1:], 0)
            knots += np.pad(np.maximum(gaps[:-1], gaps[1:]), 1, "edge")
        else:
            cells = (self._far - x[-4]) / self.spacing
            knots[0] = knots[1]
            knots[-1] = min(
                knots[-1], knots[-2] + (u[-1] - knots[-2]) * (cells > 1) / max(cells, 1)
            )
        outer = np.abs(knots[[0, -1]]) + np.abs(knots[[1, -2]])
        found[0, [0, -1]] = knots[[0, -1]] + 4 * side * sum(self._margins) * outer
        _finish(knots, found, 1, side, *self._margins)
        return found

    def _steps(self, n_steps: int) -> Iterator[tuple[int, _Step]]:
        """The last comes first. Step -1 draws the start."""
        centred, planner = self._centred, self._centred.planner
        means, rules, mdp = planner.neutral, centred.rules, planner.problem.mdp
        everywhere = np.flatnonzero(centred.acts)
        for t in reversed(range(n_steps)):
            now, later = (means[min(i, len(means) - 1)][0] for i in (t, t + 1))
            states = planner.reached[t] if planner.counted.horizon else everywhere
            setting = planner.gamma, planner.gamma**t, now, later, rules[min(t, len(rules) - 1)]
            yield t, _Step(planner.table, states, *setting)
        draw = self._lotteries(1, mdp.starts, mdp.initial[mdp.starts], 0.0)
        only = np.zeros(1, np.int64)
        yield -1, _Step(draw, only, 1.0, 1.0, np.array([centred.mean]), means[0][0], only)

    def _lotteries(self, n_states: int, successor: Any, chances: Any, rewards: Any) -> Table:
        """A table in which every state has this one row."""
        columns = np.broadcast_arrays(np.asarray(successor, np.uint32), chances, rewards)
        offsets = (np.arange(n_states + 1) * columns[0].size).astype(np.int32)
        arrays: Any = (read_only(x) for x in (offsets, *(np.tile(x, n_states) for x in columns)))
        return Table(n_states, 1, *arrays, True, 0.0, True)  # type: ignore[call-arg]

    def best(self, slack: float) -> tuple[Floats, Ranges]:
        """An upper bound at each knot of the start, for every policy, and a plan that is near it.

        The plan keeps to the mean's action unless another gains `slack`.
        """
        n_states, rules = self._centred.planner.table.n_states, self._centred.rules
        steps = [(_BEST, step) for _, step in self._steps(self.n_steps)]
        found, choices = self._run(steps, 1, Ranges(*_NO_RANGES), slack=slack)
        steps_of = np.repeat(np.arange(self.n_steps), [x.shape[1] for x in choices[-2::-1]])
        states, lower, actions = np.hstack(choices[-2::-1])
        rows = steps_of * n_states + states.astype(np.int64)
        ranges = Ranges.of(rows, lower, actions.astype(np.int64), self.n_steps * n_states)
        plain = rules[np.minimum(np.arange(self.n_steps), len(rules) - 1)]
        return found[0].copy(), ranges.completed(plain.ravel())

    def earned(self, ranges: Ranges, is_proven: bool = True) -> Floats:
        """A lower bound for the plan from `best`. Unless proven, leaving the window is free."""
        centred, planner = self._centred, self._centred.planner
        n_states, last = planner.table.n_states, self._all_steps
        steps = [
            (t * n_states if 0 <= t < self.n_steps else _PLAIN, step)
            for t, step in self._steps(last)
        ]
        if last != planner.counted.horizon:
            # Of all returns with one mean and range, a concave u likes the two ends the least.
            ends = self._lotteries(n_states, n_states, 0.5, [-centred.width, centred.width])
            zeros, plain = np.zeros(n_states + 1), np.zeros(n_states, np.int64)
            setting = 1.0, planner.gamma**last, zeros, zeros, plain
            steps.insert(0, (_PLAIN, _Step(ends, np.flatnonzero(centred.acts), *setting)))
        return np.array(self._run(steps, -1, ranges, is_proven=is_proven)[0][0])

    def following(
        self,
        side: int,
        ranges: Ranges,
        excess: Floats,
        small: float,
        paid: Floats | None,
        is_proven: bool = True,
    ) -> Floats:
        """A bound for any plan, from its `all_ranges`, in each start with its own x in `excess`.

        It includes the mean total of what each pair is `paid`, (S*A,), and stops at a `small` rest.
        """
        centred, planner = self._centred, self._centred.planner
        n_states, length = planner.table.n_states, planner.counted.length
        ends = (0.0, 0.0) if paid is None else (paid.min(initial=0), paid.max(initial=0))
        last = centred.steps_until(centred.width if paid is None else np.ptp(ends) * length, small)
        last_row, rest = ranges.offsets.size - 1 - n_states, np.zeros((n_states + 1, 4))
        if last != planner.counted.horizon:
            rest[centred.acts] = planner.gamma**last * length * ends[side > 0]
            rest[centred.acts, 2] = planner.gamma**last * centred.width / self.spacing * (side < 0)
        steps = [
            (min(t * n_states, last_row), step._replace(paid=_UNPAID if paid is None else paid))
            for t, step in self._steps(last)
            if t >= 0
        ]
        rows = self._run(steps, side, ranges, 0.0, is_proven, rest)[0][planner.problem.mdp.starts]
        found = [np.interp(x, self.excess, row) for x, row in zip(excess, rows, strict=True)]
        terms = (min(last, 2 * length) + 4) * (centred.longest + 8) * (paid is not None)
        return np.asarray(np.array(found) + side * EPSILON * terms * centred.width)

    def _run(
        self,
        steps: list[tuple[int, _Step]],
        side: int,
        ranges: Ranges,
        slack: float = 0.0,
        is_proven: bool = True,
        rest: Floats | None = None,
    ) -> tuple[Floats, list[Floats]]:
        """The last knots, and the choices of each step. That comes with its row of `ranges`."""
        planner, acts = self._centred.planner, self._centred.acts
        work = planner.table.reward.size * self.excess.size
        pool = SweepPool(planner.problem.threads, work // 4)
        n_parts = pool.size * math.ceil((work + 1) / _WORK_PER_CALL / pool.size)
        now, later = np.zeros((2, acts.size, 2, self.excess.size + 2 * _PAD))
        (outer, later_outer), has_row, choices = np.zeros((2, acts.size, 4)), acts & False, []
        later_outer += 0 if rest is None else rest
        fixed = *ranges, self._prior(side), side, slack, self.excess[-1], is_proven, *self._margins
        for first_row, (table, states, gamma, discount, *own) in steps:
            model = *table[1:6], gamma, discount, discount / self.spacing, *own, first_row
            arguments: Any = *model, *fixed, has_row, later, later_outer, now, outer
            if n_parts == 1:
                choices.append(_back_up(states, *arguments))
            else:
                parts, found = np.array_split(states, n_parts), []
                for i in range(0, n_parts, pool.size):
                    run = functools.partial(lambda rest, x: _back_up(x, *rest), arguments)
                    found += pool.map(run, parts[i : i + pool.size])
                choices.append(np.hstack(found))
            now, later, outer, later_outer, has_row = later, now, later_outer, outer, acts
            progress.report("Planning", len(choices) / len(steps))
        return later[:, 0, _PAD:-_PAD], choices


@compiled
def _finish(raw: Floats, out: Floats, pad: int, side: int, share: float, slip: float) -> None:
    """Copy all but `pad` knots at each end, moved out by the next step's rounding, and add bends.

    That of a cell is the greater outward kink at its two ends.
    """
    values, bends, n = out[0], out[1], np.uint64(raw.size)
    one, two = np.uint64(1), np.uint64(2)
    for j in range(np.uint64(pad), n - np.uint64(pad)):
        rises = abs(raw[j] - raw[j - one]) + abs(raw[j + one] - raw[j])
        values[j] = raw[j] + side * (share * abs(raw[j]) + slip * rises)
    for j in range(one, n - two):
        rise = values[j + one] - values[j]
        left, right = values[j] - values[j - one] - rise, rise - values[j + two] + values[j + one]
        bends[j] = side * max(side * left, side * right, 0.0)
    bends[0], bends[n - two] = bends[1], bends[n - two - one]


@compiled
def _level_off(highs: Floats, room: float) -> None:
    """The optimum falls as the budget grows, so cut off what rises by more than `room`.

    Under a steep utility, the step up to the prior would otherwise overshoot far.
    """
    ceiling, was_cut = np.inf, False
    for j in range(highs.size):
        own = highs[j]
        if own > ceiling or was_cut:
            highs[j], was_cut = ceiling, own > ceiling
        ceiling = min(ceiling, own + room)


@compiled
def _extended(prior: Floats, i: int) -> float:
    end = min(max(i, 0), prior.shape[1] - 1)
    slope = prior[0, 1] - prior[0, 0] if i < 0 else prior[0, -1] - prior[0, -2]
    return float(prior[0, end] + (i - end) * slope)


@compiled
def _add(
    q: Floats, begin: int, end: int, f: Floats, shift: int, p: float, part: float, lift: float
) -> None:
    """Add p times the bound that `f` plus `lift` gives at j + `shift` + `part`, to each q[j]."""
    left = min(max(-shift, begin), end)
    right = min(max(f.shape[1] - 1 - shift, left), end)
    near, far, bend = p * (1 - part), p * part, p * part * (1 - part)
    out, values, bends = q[left:right], f[0, left + shift :], f[1, left + shift :]
    for i in range(np.uint64(right - left)):
        out[i] += near * values[i] + far * values[i + np.uint64(1)] + bend * bends[i]
    for j in range(np.uint64(begin), np.uint64(end if lift else begin)):
        q[j] += p * lift
    for j in range(begin, left):
        q[j] += near * _extended(f, j + shift) + far * _extended(f, j + shift + 1)
    for j in range(right, end):
        q[j] += near * _extended(f, j + shift) + far * _extended(f, j + shift + 1)


@compiled
def _back_up(
    states: Ints,
    n_actions: int,
    offsets: Ints,
    successor: Ints,
    probability: Floats,
    reward: Floats,
    gamma: float,
    discount: float,
    scale: float,
    centres: Floats,
    later_centres: Floats,
    plain: Ints,
    paid: Floats,
    first_row: int,
    rows: Ints,
    lower: Floats,
    actions: Ints,
    prior: Floats,
    side: int,
    slack: float,
    reach: float,
    is_proven: bool,
    share: float,
    slip: float,
    has_row: Bools,
    later: Floats,
    later_outer: Floats,
    now: Floats,
    outer: Floats,
) -> Floats:
    """Fill `now`, and `outer`, which places the prior beyond each state's window.

    That has what to add to the prior below the window and above it, the most cells by which the
    return may lie below the state's centre, and the outermost mean of what is `paid`.

    Each knot gets the outermost value of the actions in the cells beside it. They come from the
    ranges from `first_row` on, or are `_PLAIN`, or are all that there are. Then the result lists
    the ranges of the `_BEST` ones: the state, the least budget and the action.
    """
    size = now.shape[2]
    middle, top, origin = size // 2, size - 1 - _PAD, prior.shape[1] // 2 - size // 2
    q, best, score, choice = np.empty(size), np.empty(size), np.empty(size), np.empty(size)
    found, jensen, one = [0.0][:0], prior[0, origin:], np.uint64(1)
    for s in states:
        best[:], score[:], lowest, most_paid = -side * np.inf, -np.inf, 0.0, -np.inf
        row = rows[first_row + s] if first_row >= 0 else 0
        n_turns = n_actions if first_row == _BEST else 1
        n_turns = rows[first_row + s + 1] - row if first_row >= 0 else n_turns
        for turn in range(n_turns):
            a, begin, end = plain[s] if turn == 0 else turn - (turn <= plain[s]), _PAD, top + 1
            if first_row >= 0:
                above = lower[row + turn + 1] if turn + 1 < n_turns else np.inf
                least = (lower[row + turn] - centres[s]) * scale + middle + slip / 4
                most = (above - centres[s]) * scale + middle - slip / 4
                a, begin = actions[row + turn], int(min(max(np.floor(least), _PAD), top))
                end = int(min(max(np.ceil(most), _PAD), top)) + 1
            pair = s * n_actions + a
            if offsets[pair] == offsets[pair + 1]:
                continue
            own, all_paid = q[begin:end], discount * paid[pair] if paid.size else 0.0
            own[:] = all_paid
            for k in range(offsets[pair], offsets[pair + 1]):
                to, p = successor[k], probability[k]
                moved = (centres[s] - reward[k] - gamma * later_centres[to]) * scale
                beyond, all_paid = later_outer[to, 2], all_paid + p * later_outer[to, 3]
                lowest, shift = max(lowest, moved + beyond + slip), int(np.floor(moved))
                left = right = end
                if has_row[to]:
                    left = min(max(1 - shift, begin), end)
                    right = min(max(size - 2 - shift, left), end)
                    _add(q, left, right, later[to], shift, p, moved - shift, 0.0)
                outside = shift + origin + int(np.ceil(beyond))
                if begin < left:
                    _add(q, begin, left, prior, outside, p, moved - shift, later_outer[to, 0])
                if right < end:
                    _add(q, right, end, prior, outside, p, moved - shift, later_outer[to, 1])
            outermost, most_paid = best[begin:end], max(most_paid, side * all_paid)
            for i in range(own.size):
                outermost[i] = side * max(side * outermost[i], side * own[i])
            for j in range(np.uint64(top if first_row == _BEST else 0)):
                # What a bound has above Jensen's is no reason to choose its action.
                total = min(q[j] + q[j + one], jensen[j] + jensen[j + one]) - 2 * slack * (turn > 0)
                choice[j], score[j] = a if total > score[j] else choice[j], max(total, score[j])
        if first_row == _BEST:
            _level_off(best[_PAD : top + 1], reach)
        outer[s, 2], outer[s, 3] = lowest * (is_proven and side < 0), side * most_paid
        outside = origin + int(np.ceil(outer[s, 2]))
        for i, edge in enumerate((_PAD, top)):
            # The prior moves out to meet the edge. A step there would grow with each backup.
            excess = side * (best[edge] - _extended(prior, edge + outside))
            excess = max(excess, most_paid) if is_proven else excess
            outer[s, i] = side * (excess + 4 * share * abs(excess))
            for j in range(i * top, i * top + _PAD + 1):
                now[s, 0, j] = best[j] = _extended(prior, j + outside) + outer[s, i]
        _finish(best, now[s], _PAD, side, share, slip)
        choice[_PAD - 1], choice[top] = plain[s], plain[s]
        for j in range(_PAD - 1, top + 1 if first_row == _BEST else 0):
            if j < _PAD or choice[j] != choice[j - 1]:
                found.append(float(s))
                found.append(centres[s] + (j - middle) / scale if j >= _PAD else -np.inf)
                found.append(choice[j])
    return np.array(found).reshape(-1, 3).T
