"""The distribution of the return of a policy without memory, backward in time, on a grid.

Each discounted reward is rounded to its step's spacing. The distribution from a state is then a
mixture of shifted copies of those from its successors.
"""

import copy
import functools
from typing import NamedTuple

import numpy as np

from oce_envs import progress
from oce_envs.arrays import EPSILON, Bools, Floats, Ints
from oce_envs.core.criterion import Criterion
from oce_envs.core.memory import Thresholds
from oce_envs.jit import compiled
from oce_envs.solvers.problem import Problem
from oce_envs.solvers.static.extremes import bounded_steps, extremes
from oce_envs.solvers.static.grid import bound_levels
from oce_envs.solvers.table import SweepPool, Table
from oce_envs.solvers.unfolding import LEAST_MASS, Atoms

BYTES_PER_ROW = 32
_BYTES_PER_CELL = 16
_CHUNK = 2048  # Levels handled at once, so that they stay in the cache.
_WORK_PER_CALL = 5e8  # So that Ctrl-C is soon heard.
_WORK_PER_THREAD = 5e5
RAISED_MASS = 1e-130
"""More than all that is added by raising, or dropped."""
_CUT_WORK = 2e9  # With less, every return is kept.
_NEGLIGIBLE, _STEPS_PER_CUT = 1e-146, 16  # No machine gets through 1e16 cells.


class Process:
    """The outcomes that a policy can meet, for how many steps, and the range of their return."""

    def __init__(self, problem: Problem) -> None:
        assert problem.policy is not None
        mdp, policy, starts = problem.mdp, problem.policy, problem.mdp.starts
        self.problem, self.mdp, self.policy, self.gamma = (
            problem,
            mdp,
            policy,
            problem.criterion.gamma,
        )
        self.table, self.has_thresholds = problem.table, isinstance(policy.rule, Thresholds)
        self._last_rule = self.table.under(*policy.at(policy.n_rules - 1).choices())
        self._largest_reward = float(np.abs(problem.playable.reward).max(initial=0))
        self.possible = problem.playable._replace(largest_reward=self._largest_reward)
        self.criterion = problem.criterion
        if not self.criterion.is_discounted:
            self.criterion = self.criterion.within(bounded_steps(problem))
        low, high = extremes(self.possible, self.criterion)
        self.least, self.most = float(low[starts].min()), float(high[starts].max())
        self.width = self.most - self.least
        self.size = max(-self.least, self.most, self._largest_reward)
        """What the rounding of floats is in proportion to."""
        self.acts = np.append(mdp.has_action, False)
        """(S + 1,): whether an episode goes on from each state."""

        self.side = 0

    def unsure(self, side: int) -> "Process":
        """The same if nothing were known of the budget, at its worst (-1) or its best (1)."""
        other = copy.copy(self)
        other.side = side
        return other

    @functools.cached_property
    def _options(self) -> list[Table]:
        """One-action tables, which between them have every action that the policy can play."""
        usable = np.diff(self.possible.offsets).reshape(self.mdp.available.shape) > 0
        order, counts = np.argsort(~usable, axis=1, kind="stable"), usable.sum(axis=1)
        states = np.arange(len(usable))
        places = (np.clip(counts - 1, 0, k) for k in range(counts.max()))
        return [self.possible.under(states, order[states, place]) for place in places]

    def options(self, step: int) -> list[Table]:
        return self._options if self.side else [self.rule(step)]

    def rule(self, step: int) -> Table:
        """The table of the policy at `step`, for a budget that is settled or else unknown."""
        if self.side:
            return self.possible
        if step >= self.policy.n_rules - 1:
            return self._last_rule
        return self.table.under(*self.policy.at(step).choices())

    def steps_until(self, rest: float) -> int:
        """A number of steps after which the rest of the return lies in a range of `rest`."""
        widest = 2 * self._largest_reward * Criterion(self.gamma).length
        return int(self.criterion.steps_until(rest / widest))

    def remainder(self, step: int) -> tuple[Floats, Floats]:
        """Bounds (S + 1,) on the return from `step` on, discounted to step 0."""
        steps = self.criterion.horizon
        if steps == step:
            return np.zeros(self.acts.size), np.zeros(self.acts.size)
        low, high = extremes(self.possible, Criterion(self.gamma, steps and steps - step))
        return self.gamma**step * low, self.gamma**step * high

    def noise(self, n_steps: int) -> float:
        """The most that floating point moves a sum of so many discounted rewards."""
        length = min(n_steps, self.criterion.length)
        return EPSILON * (n_steps + 8) * (length + 1) * self._largest_reward


class Rounded(NamedTuple):
    """The distribution of the return, once that of each path is moved by at most `moved`."""

    values: Floats
    probs: Floats
    moved: float
    additions: float
    """The most operations that have rounded any one probability."""
    between: tuple["Rounded", "Rounded"] | None = None
    """If given, this is an estimate. The true quantiles lie between the quantiles of these two."""

    @property
    def farthest(self) -> float:
        """A bound on the distance from any quantile to the true one."""
        found = self.moved
        for other in self.between or ():
            levels = [np.cumsum(x.probs)[:-1] for x in (self, other)]
            cuts = np.concatenate([[0.0], *levels])
            ours, theirs = (x.searchsorted(cuts[cuts < 1 - 1e-12], "right") for x in levels)
            found = max(found, float(np.abs(self.values[ours] - other.values[theirs]).max()))
        return found

    def beside(self, other: "Rounded", side: int) -> "Rounded":
        """With other paths. A `side` moves all of them as far that way as they may be."""
        values = np.concatenate([x.values + side * x.moved for x in (self, other)])
        values, place = np.unique(values, return_inverse=True)
        probs = np.bincount(place, np.append(self.probs, other.probs))
        return Rounded(values, probs / probs.sum(), 0.0, self.additions + other.additions)


class Arrivals(NamedTuple):
    """The paths that need no memory from one step on, by state, then by rounded return so far."""

    states: Ints
    """Each appears once. State i has `offsets[i]:offsets[i + 1]` of `returns` and `mass`."""
    offsets: Ints
    returns: Ints
    """In units of the result's spacing."""
    mass: Floats
    under: Floats
    over: Floats
    """For each state, the least and the greatest excess of a true return over the rounded one."""

    @classmethod
    def of(cls, atoms: Atoms, spacing: float) -> "Arrivals":
        returns = np.rint((atoms.low + atoms.high) / (2 * spacing)).astype(np.int64)
        order = np.lexsort((returns, atoms.states))
        atoms, returns = atoms.take(order), returns[order]
        states, first = np.unique(atoms.states, return_index=True)
        under = np.minimum.reduceat(atoms.low - returns * spacing, first)
        over = np.maximum.reduceat(atoms.high - returns * spacing, first)
        new = np.append(True, returns[1:] != returns[:-1])
        new[first] = True
        kept = np.flatnonzero(new)
        offsets = np.append(np.searchsorted(kept, first), kept.size)
        return cls(states, offsets, returns[kept], np.add.reduceat(atoms.mass, kept), under, over)


class Settled(NamedTuple):
    arrivals: dict[int, Arrivals]
    """By step."""
    additions: float
    doubtful: dict[int, Arrivals]
    """The paths that stopped being followed, because they may lie on either side of a threshold."""

    @property
    def half_width(self) -> float:
        """How far the returns so far are moved, at best."""
        steps = [*self.arrivals.values(), *self.doubtful.values()]
        return float(max(a.over.max() for a in steps) - min(a.under.min() for a in steps)) / 2


class Windows(NamedTuple):
    """The rounded returns from each step 0 to T on, in each state. The end state comes last."""

    spacing: Floats
    lowest: Ints
    sizes: Ints
    """(T + 1, S + 1). It is 0 where the state cannot be reached."""
    errors: tuple[float, float]
    """The least and the greatest amount by which a true return exceeds the rounded one."""
    work: float

    @property
    def half_width(self) -> float:
        return (self.errors[1] - self.errors[0]) / 2

    @property
    def n_bytes(self) -> float:
        cells = self.sizes.sum(axis=1, dtype=float).max()
        return float(_BYTES_PER_CELL * cells + BYTES_PER_ROW * self.sizes.size)


def reachable(process: Process, settled: Settled, n_steps: int) -> Bools:
    """(T + 1, S + 1): where a path can be once it needs no memory."""
    reached = np.zeros((n_steps + 1, process.acts.size), bool)
    for t in range(n_steps + 1):
        if t in settled.arrivals:
            reached[t, settled.arrivals[t].states] = True
        if t < n_steps:
            rule = process.rule(t)
            sizes = np.diff(rule.offsets[:: rule.n_actions])
            reached[t + 1, rule.successor[np.repeat(reached[t, :-1], sizes)]] = True
    return reached


def lay_out_windows(
    process: Process, settled: Settled, reached: Bools, spacing: Floats, unit: float
) -> Windows:
    """The windows for these spacings. `unit` is the spacing of the result."""
    n_steps = spacing.size - 1
    low, high = np.zeros((2, *reached.shape), np.int64)
    least, most = (np.where(reached[-1], x, 0) for x in process.remainder(n_steps))
    low[-1] = high[-1] = np.rint((least + most) / (2 * spacing[-1]))
    error = np.stack([least, least, most]) - low[-1] * spacing[-1]
    chosen = np.zeros(process.mdp.n_states, np.int32)
    under, over, work = np.inf, -np.inf, 0.0
    for t in reversed(range(n_steps + 1)):
        if t < n_steps:
            rule, ratio = process.rule(t), round(spacing[t] / spacing[t + 1])
            if ratio > 1:  # An odd level is rounded down.
                error[2] += spacing[t + 1] * ((low[t + 1] < high[t + 1]) | (low[t + 1] % 2 == 1))
            later = low[t + 1] // ratio, high[t + 1] // ratio, error
            error, scale = np.zeros_like(error), process.gamma**t / spacing[t]
            rows = rule.offsets, rule.successor, rule.reward, rule.probability
            bound_levels(*rows, scale, spacing[t], *later, low[t], high[t], error, chosen)
            work += ((high[t] - low[t] + 1.0) * reached[t])[:-1] @ np.diff(
                rule.offsets[:: rule.n_actions]
            )
        if t in settled.arrivals:
            arrivals, moved = settled.arrivals[t], unit / 2 * (spacing[t] != unit)
            under = min(under, (arrivals.under + error[1, arrivals.states]).min() - moved)
            over = max(over, (arrivals.over + error[2, arrivals.states]).max() + moved)
    return Windows(spacing, low, (high - low + 1) * reached, (float(under), float(over)), work)


def grid_distribution(
    process: Process, settled: Settled, windows: Windows, unit: float, threads: int | None
) -> Rounded:
    """Add, to the return so far of the paths that arrive at each step, the return from there on.

    A long return is nearly sure to lie in a small part of its range, so the rest is dropped.
    """
    spacing, n_steps = windows.spacing, windows.spacing.size - 1
    first, size = _span(settled, windows, unit)
    total, (now, later) = np.zeros(size), np.empty((2, windows.sizes.sum(axis=1).max()))
    pool, additions, is_cut = SweepPool(threads, int(windows.work)), settled.additions, False
    done = np.cumsum(windows.sizes.sum(axis=1, dtype=float)[::-1])[::-1]
    lowest, offsets = windows.lowest[-1], np.append(0, np.cumsum(windows.sizes[-1]))
    now[: offsets[-1]] = 1.0
    for t in reversed(range(min(settled.arrivals), n_steps + 1)):
        if t < n_steps:
            if windows.work > _CUT_WORK and not process.side and not t % _STEPS_PER_CUT:
                cells, (lowest, offsets) = offsets[-1], _cut(lowest, offsets, later)
                is_cut |= offsets[-1] < cells
            layer = lowest, offsets, later
            if spacing[t + 1] < spacing[t]:
                layer, now, later = _coarsened(*layer, now), later, now
            for k, rule in enumerate(process.options(t)):
                rows = rule.offsets, rule.successor, process.gamma**t / spacing[t] * rule.reward
                own = windows.lowest[t], windows.sizes[t]
                lowest, offsets, longest = _lay_out(*rows, *layer[:2], *own, is_cut)
                out = np.empty(offsets[-1]) if k else now
                run = functools.partial(_mix, *rows, rule.probability, *layer, lowest, offsets, out)
                for spans in _spans(rule, offsets, longest, pool.size):
                    pool.map(run, spans) if len(spans) > 1 else run(spans[0])
                    progress.report("Adding up returns", done[t] / done[0])
                additions += longest + 3
                if k:
                    _dominate(offsets, now, out, process.side)
                    additions += windows.sizes[t].max()
        if t in settled.arrivals:
            states, bounds, returns, mass = settled.arrivals[t][:4]
            ratio, layer = spacing[t] / unit, (lowest, offsets, now)
            _convolve(states, bounds, returns - first, mass, *layer, ratio, total)
            additions += mass.size + 1 / ratio
        now, later = later, now
    if is_cut:  # The least and the greatest return stay possible.
        total[[0, -1]] = np.maximum(total[[0, -1]], LEAST_MASS)
    found = np.flatnonzero(total)
    values = (found + first) * unit + sum(windows.errors) / 2
    return Rounded(values, total[found], windows.half_width + process.noise(n_steps), additions)


def _spans(rule: Table, offsets: Ints, longest: int, threads: int) -> list[list[Ints]]:
    """Ranges of cells with equal work, in groups that the threads do at once."""
    if offsets[-1] * (longest + 1) < (2 * _WORK_PER_THREAD if threads > 1 else _WORK_PER_CALL):
        return [[np.array([0, offsets[-1]])]]
    work = np.append(0, np.cumsum(np.diff(offsets) * np.append(np.diff(rule.offsets) + 1.0, 1.0)))
    lanes = int(np.clip(work[-1] // _WORK_PER_THREAD, 1, threads))
    parts = lanes * (int(work[-1] // (_WORK_PER_CALL * lanes)) + 1)
    cuts = np.rint(np.interp(np.linspace(0, work[-1], parts + 1), work, offsets)).astype(np.int64)
    return [[cuts[i : i + 2] for i in range(j, j + lanes)] for j in range(0, parts, lanes)]


def _span(settled: Settled, windows: Windows, unit: float) -> tuple[int, int]:
    """The least level of the result, and the number of its levels."""
    ends = []
    for t, (states, offsets, returns, *_) in settled.arrivals.items():
        ratio, low = windows.spacing[t] / unit, windows.lowest[t, states]
        high = low + windows.sizes[t, states] - 1
        ends.append((returns[offsets[:-1]] + np.rint(low * ratio)).min())
        ends.append((returns[offsets[1:] - 1] + np.rint(high * ratio)).max())
    return int(min(ends)), int(max(ends) - min(ends)) + 1


@compiled
def _cut(lowest: Ints, offsets: Ints, mass: Floats) -> tuple[Ints, Ints]:
    """Drop the cells at each end of a state's that have next to no mass, and close the gaps."""
    lowest, ends = lowest.copy(), np.zeros_like(offsets)
    for s in range(lowest.size):
        first, end = offsets[s], offsets[s + 1]
        while first < end and mass[first] < _NEGLIGIBLE:
            first += 1
        while first < end and mass[end - 1] < _NEGLIGIBLE:
            end -= 1
        lowest[s], ends[s + 1] = lowest[s] + first - offsets[s], ends[s] + end - first
        for i in range(np.uint64(end - first if ends[s] < first else 0)):
            mass[np.uint64(ends[s]) + i] = mass[np.uint64(first) + i]
    return lowest, ends


@compiled
def _lay_out(
    rows: Ints,
    successor: Ints,
    reward: Floats,
    later_lowest: Ints,
    later_offsets: Ints,
    lowest: Ints,
    sizes: Ints,
    is_cut: bool,
) -> tuple[Ints, Ints, int]:
    """A step's windows or, once the later ones are cut, what those lead to. And the longest row."""
    lowest, offsets, longest = lowest.copy(), np.zeros_like(later_offsets), 0
    for s in range(lowest.size):
        size, outcomes = sizes[s], range(rows[s], rows[min(s + 1, rows.size - 1)])
        if is_cut and size and len(outcomes):
            least, end = lowest[s] + size, lowest[s]
            for k in outcomes:
                j = successor[k]
                first = np.int64(np.rint(reward[k])) + later_lowest[j]
                least = min(least, first)
                end = max(end, first + later_offsets[j + 1] - later_offsets[j])
            lowest[s], size = least, end - least
        offsets[s + 1], longest = offsets[s] + size, max(longest, len(outcomes))
    return lowest, offsets, longest


@compiled
def _coarsened(lowest: Ints, offsets: Ints, mass: Floats, out: Floats) -> tuple[Ints, Ints, Floats]:
    """The same distributions on a grid with twice the spacing."""
    halves, ends = lowest // 2, np.zeros_like(offsets)
    for s in range(lowest.size):
        size = offsets[s + 1] - offsets[s]
        ends[s + 1] = ends[s] + ((lowest[s] + size - 1) // 2 - halves[s] + 1 if size else 0)
        for i in range(ends[s], ends[s + 1]):
            out[i] = 0.0
        for i in range(size):
            out[ends[s] + (lowest[s] + i) // 2 - halves[s]] += mass[offsets[s] + i]
    return halves, ends, out


@compiled
def _dominate(offsets: Ints, mass: Floats, other: Floats, side: int) -> None:
    """Give each state the greater quantiles of the two or, with a `side` of -1, the lesser."""
    for s in range(offsets.size - 1):
        first, second, before = 0.0, 0.0, 0.0
        for i in range(offsets[s], offsets[s + 1]):
            first, second = first + mass[i], second + other[i]
            below = min(first, second) if side > 0 else max(first, second)
            mass[i], before = below - before, below


@compiled
def _mix(
    rows: Ints,
    successor: Ints,
    reward: Floats,
    probability: Floats,
    later_lowest: Ints,
    later_offsets: Ints,
    later: Floats,
    lowest: Ints,
    offsets: Ints,
    mass: Floats,
    span: Ints,
) -> None:
    """Fill the cells in `span`. Each adds its outcomes in their order, whatever the span."""
    q, s, cell = np.empty(_CHUNK), 0, span[0]
    while cell < span[1]:
        while offsets[s + 1] <= cell:
            s += 1
        n = min(_CHUNK, offsets[s + 1] - cell, span[1] - cell)
        level, ended = lowest[s] + cell - offsets[s], s == rows.size - 1 or rows[s] == rows[s + 1]
        for i in range(n):
            q[i] = ended
        if not ended:
            for k in range(rows[s], rows[s + 1]):
                j, p = successor[k], max(probability[k], LEAST_MASS)
                first = level - np.int64(np.rint(reward[k])) - later_lowest[j]
                size, at = later_offsets[j + 1] - later_offsets[j], later_offsets[j] + first
                left, right = min(max(-first, 0), n), min(max(size - first, 0), n)
                for u in range(np.uint64(left), np.uint64(right)):
                    q[u] += p * later[np.uint64(at) + u]
        out = mass[cell : cell + n]
        for i in range(n):
            out[i] = max(q[i], LEAST_MASS) if q[i] > 0 else 0.0
        cell += n


@compiled
def _convolve(
    states: Ints,
    bounds: Ints,
    returns: Ints,
    mass: Floats,
    lowest: Ints,
    offsets: Ints,
    ahead: Floats,
    ratio: float,
    total: Floats,
) -> None:
    """`ratio` turns the levels of `ahead` into those of `total`."""
    for i in range(states.size):
        s = states[i]
        size, first = offsets[s + 1] - offsets[s], int(np.rint(lowest[s] * ratio))
        rest = np.zeros(int(np.rint((lowest[s] + size - 1) * ratio)) - first + 1)
        for j in range(size):
            rest[int(np.rint((lowest[s] + j) * ratio)) - first] += ahead[offsets[s] + j]
        for k in range(bounds[i], bounds[i + 1]):
            out, p = total[returns[k] + first : returns[k] + first + rest.size], mass[k]
            for j in range(rest.size):
                out[j] += p * rest[j]
