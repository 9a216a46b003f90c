"""Backward induction on (state, budget): F(s, b) = max over a of E F(s', b - r)."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from oce_envs import progress
from oce_envs.arrays import EPSILON, Floats, Ints, concatenate_ranges, read_only
from oce_envs.core.memory import Ranges, Runs
from oce_envs.jit import compiled
from oce_envs.solvers.static.grid import Grid
from oce_envs.solvers.table import SweepPool, Table

TIE = 16 * EPSILON
"""An action must beat the best so far by this share, so that rounding does not choose."""
_CHUNK = 1024  # Levels handled at once, so that they stay in the cache.
_WORK_PER_CALL = 5e8  # So that Ctrl-C is soon heard.
_WORK_PER_THREAD = 1e6
_BEST = -1
_EDGE = (
    1e-6  # A threshold that is within this share of a level from its edge counts for both levels.
)


class Payoff(NamedTuple):
    """What the return less the budget is worth, and its slopes far above and far below 0."""

    utility: Callable[[Floats], Floats]
    gain: float
    loss: float
    paid: Floats | None = None
    """What each state-action pair is paid beside that, before the discount, (S*A,)."""
    rest: Floats | None = None
    """The same for all that follows the last step, discounted to step 0, (S + 1,)."""


class Layer(NamedTuple):
    """F at one step. State s has the levels from `lowest[s]` on, in `offsets[s]:offsets[s + 1]`.

    Beyond them, F falls by `gain` for each level on the low side, and by `loss` on the high side.
    """

    lowest: Ints
    offsets: Ints
    values: Floats
    gain: float
    loss: float


class _Layers:
    """The layers of a grid, which take turns in the same memory."""

    def __init__(self, table: Table, grid: Grid, payoff: Payoff) -> None:
        self.table, self.grid, self.payoff = table, grid, payoff
        self.offsets = np.zeros((grid.spacing.size, table.n_states + 2), np.int64)
        np.cumsum(grid.sizes, axis=1, out=self.offsets[:, 1:])
        self._memory = np.empty((2, self.offsets[:, -1].max()))
        self.actions = np.empty(self._memory.shape[1], np.int32)
        self._bonus = np.zeros(table.offsets.size - 1) if payoff.paid is None else payoff.paid

    def at(self, t: int, first: int) -> Layer:
        """An empty layer, but for the states from `first` on, whose remainder is known."""
        grid, payoff, offsets = self.grid, self.payoff, self.offsets[t]
        spacing, values = grid.spacing[t], self._memory[t % 2, : offsets[-1]]
        if offsets[first] < values.size:
            sizes, known = grid.sizes[t, first:], values[offsets[first] :]
            origin = grid.last[first:] - grid.lowest[t, first:] + offsets[first:-1]
            excess = origin.repeat(sizes) - np.arange(offsets[first], values.size)
            with np.errstate(over="ignore"):
                known[:] = payoff.utility(excess * spacing)
            if payoff.rest is not None and not first:
                known += payoff.rest.repeat(sizes)
        return Layer(grid.lowest[t], offsets, values, payoff.gain * spacing, payoff.loss * spacing)

    def step(self, t: int, later: Layer, now: Layer) -> Callable[[Ints], None]:
        """`_step`, for any spans of this step."""
        table, grid = self.table, self.grid
        rows = table.offsets, table.successor, table.probability, grid.paid(table, t)
        choice = self._bonus, grid.units[t] * grid.spacing[t], grid.neutral[t]
        arguments: tuple[Any, ...] = *rows, *choice, *later, *now[:3], self.actions
        return functools.partial(_step, *arguments)


def backward_induction(
    table: Table, initial: Floats, grid: Grid, payoff: Payoff, threads: int | None
) -> tuple[int, Floats, Runs]:
    """The least first level, the best expected payoff at each from there on, and the policy."""
    n_steps, n_states = grid.neutral.shape
    pool, layers = SweepPool(threads, int(grid.work)), _Layers(table, grid, payoff)
    lengths = np.diff(table.offsets[:: table.n_actions]).astype(float)
    first_cells = np.append(0, np.cumsum(grid.sizes[:-1, :-1]))
    later, starts, chosen, done = layers.at(n_steps, 0), [], [], 0.0
    for t in reversed(range(n_steps)):
        if grid.spacing[t + 1] < grid.spacing[t]:
            later = _coarsened(later)
        now = layers.at(t, n_states)
        run = layers.step(t, later, now)
        for shares, work in _shares(grid.sizes[t, :-1], lengths, now.offsets, pool.size):
            pool.map(run, shares) if len(shares) > 1 else run(shares[0])
            done += work
            progress.report("Planning", done / max(grid.work, 1))
        taken = layers.actions[: now.offsets[n_states]]
        changes = _run_starts(taken)
        starts.append(changes + first_cells[t * n_states])
        chosen.append(taken[changes])
        later = now
    rule = Runs(
        grid.lowest[:-1, :-1], first_cells, *(np.concatenate(x[::-1]) for x in (starts, chosen))
    )
    return *_at_start(later, initial), rule


def following(
    table: Table, initial: Floats, grid: Grid, payoff: Payoff, spans: list[Ints]
) -> tuple[int, Floats]:
    """The same for a plan, which each step's spans give. Where they overlap, the worst counts.

    If the grid rounds down, these are lower bounds for play from the exact rewards. A level then
    stands for the budgets down to the one below, and a reward takes it to the worse of two levels.
    """
    layers = _Layers(table, grid, payoff)
    later = layers.at(len(spans), 0)
    for t in reversed(range(len(spans))):
        if grid.spacing[t + 1] < grid.spacing[t]:
            _take_worse(later.offsets, later.values)
            later = _coarsened(later)
        if grid.side:
            _take_worse(later.offsets, later.values)
        if grid.margins is not None:
            _take_outer(*later[:3], grid.margins[0, t], grid.margins[1, t])
        now = layers.at(t, table.n_states)
        layers.step(t, later, now)(spans[t])
        later = now
    return _at_start(later, initial)


def spans_of_runs(grid: Grid, rule: Runs) -> list[Ints]:
    """Of a policy that `backward_induction` found on this grid."""
    firsts = rule.offsets[:: grid.neutral.shape[1]]
    steps = firsts.searchsorted(rule.starts, "right") - 1
    ends = np.append(rule.starts[1:], firsts[-1])
    spans = np.stack([rule.starts - firsts[steps], ends - firsts[steps], rule.actions], axis=1)
    return np.split(spans, steps.searchsorted(np.arange(1, firsts.size - 1)))


def spans_of_ranges(grid: Grid, ranges: Ranges) -> list[Ints]:
    """Of `plan_table.all_ranges`. A state's outer levels stand for all the budgets beyond them."""
    steps, states = np.nonzero(grid.sizes[:-1, :-1])
    n_states, sizes = grid.neutral.shape[1], grid.sizes[steps, states]
    rows = np.minimum(steps * n_states, ranges.offsets.size - 1 - n_states) + states
    bounds, own = concatenate_ranges(ranges.offsets[rows], ranges.offsets[rows + 1])
    of = np.repeat(np.arange(rows.size), np.diff(bounds))
    budgets = np.stack([ranges.lower[own], ranges.upper[own]])
    levels = np.ceil(budgets * grid.units[steps[of]] + [[-_EDGE], [_EDGE]])
    cells = (levels - grid.lowest[steps, states][of]).clip(0, sizes[of] - 1).astype(np.int64)
    cells += (np.cumsum(grid.sizes, axis=1)[steps, states] - sizes)[of]
    spans = np.stack([cells[0], cells[1] + 1, ranges.actions[own]], axis=1)
    return np.split(spans, steps[of].searchsorted(np.arange(1, len(grid.neutral))))


def _shares(
    sizes: Ints, lengths: Floats, offsets: Ints, threads: int
) -> list[tuple[list[Ints], float]]:
    """Ranges of cells with equal work, in groups that the threads do at once."""
    total = float(sizes @ lengths)
    lanes = max(1, min(int(total // _WORK_PER_THREAD), threads))
    if lanes == 1 and total < _WORK_PER_CALL:
        return [([np.array([[0, offsets[-2], _BEST]])], total)]
    work = np.zeros(sizes.size + 1)
    np.cumsum(sizes * lengths, out=work[1:])
    calls = int(work[-1] // (_WORK_PER_CALL * lanes)) + 1
    cuts = np.interp(
        np.arange(calls * lanes + 1) * (total / calls / lanes), work, offsets[:-1]
    ).astype(np.int64)
    cuts[0], cuts[-1] = 0, offsets[-2]
    spans = [np.array([[*cuts[i : i + 2], _BEST]]) for i in range(calls * lanes)]
    return [(spans[i : i + lanes], work[-1] / calls) for i in range(0, len(spans), lanes)]


@compiled
def _take_worse(offsets: Ints, values: Floats) -> None:
    """Give each level the lesser of its own value and that of the level below."""
    for s in range(offsets.size - 1):
        own, below = values[offsets[s] : offsets[s + 1]], np.inf
        for i in range(own.size):
            own[i], below = min(own[i], below), own[i]


@compiled
def _take_outer(lowest: Ints, offsets: Ints, values: Floats, low: float, high: float) -> None:
    """Give each level up to `low` the least value below it, and from `high` on, the least above."""
    for s in range(offsets.size - 1):
        own = values[offsets[s] : offsets[s + 1]]
        for i in range(1, int(min(max(low - lowest[s] + 1, 0), own.size))):
            own[i] = min(own[i], own[i - 1])
        for i in range(own.size - 2, int(min(max(high - lowest[s], 0), own.size)) - 1, -1):
            own[i] = min(own[i], own[i + 1])


def _coarsened(layer: Layer) -> Layer:
    """The even levels, which are the levels of a grid with twice the spacing."""
    sizes = np.diff(layer.offsets)
    lowest = layer.lowest // 2
    sizes = np.where(sizes > 0, (layer.lowest + sizes) // 2 - lowest + 1, 0)
    offsets = np.append(0, np.cumsum(sizes))
    values = np.empty(offsets[-1])
    _take_even(*layer, lowest, offsets, values)
    return Layer(lowest, offsets, values, 2 * layer.gain, 2 * layer.loss)


def _at_start(layer: Layer, initial: Floats) -> tuple[int, Floats]:
    """The mean over the initial distribution, as one more step that has a single row."""
    states = np.flatnonzero(initial)
    least = layer.lowest[states].min()
    size = (layer.lowest + np.diff(layer.offsets))[states].max() - least
    rows, successor = read_only(np.array([0, states.size], np.int32)), states.astype(np.uint32)
    row = rows, read_only(successor), read_only(initial[states])
    rest = np.zeros(states.size, np.int64), np.zeros(1), 0.0, np.zeros(1, np.int32)
    values, span = np.empty(size), np.array([0, size])
    out = np.array([least]), span, values, np.empty(size, np.int32)
    arguments: tuple[Any, ...] = *row, *rest, *layer, *out, np.array([[0, size, _BEST]])
    _step(*arguments)
    return int(least), values


@compiled
def _run_starts(actions: Ints) -> Ints:
    """Most blocks hold one action, which a vectorised comparison shows at once."""
    starts = [0] if actions.size else [0][:0]
    for first in range(1, actions.size, 256):
        block, before, differs = actions[first : first + 256], actions[first - 1 :], 0
        for i in range(block.size):
            differs |= block[i] ^ before[i]
        for i in range(block.size if differs else 0):
            if block[i] != before[i]:
                starts.append(first + i)
    return np.array(starts, np.int64)


@compiled
def _take_even(
    lowest: Ints,
    offsets: Ints,
    values: Floats,
    gain: float,
    loss: float,
    new_lowest: Ints,
    new_offsets: Ints,
    out: Floats,
) -> None:
    for s in range(lowest.size):
        top = offsets[s + 1] - offsets[s] - 1
        for i in range(new_offsets[s + 1] - new_offsets[s]):
            j = 2 * (new_lowest[s] + i) - lowest[s]
            beyond = gain if j < 0 else -loss if j > top else 0.0
            out[new_offsets[s] + i] = values[offsets[s] + min(max(j, 0), top)] + beyond


@compiled
def _step(
    rows: Ints,
    successor: Ints,
    probability: Floats,
    paid: Ints,
    bonus: Floats,
    discount: float,
    neutral: Ints,
    later_lowest: Ints,
    later_offsets: Ints,
    later: Floats,
    gain: float,
    loss: float,
    lowest: Ints,
    offsets: Ints,
    values: Floats,
    actions: Ints,
    spans: Ints,
) -> None:
    """Fill spans of cells. Each is its first cell, its end, and an action or else `_BEST`.

    Given actions leave no gaps, and the least counts where they overlap.
    The action with the best mean is tried first, and keeps a tie. Each cell adds its outcomes in
    their order, so the result does not depend on the spans.
    """
    n_actions = (rows.size - 1) // neutral.size
    q, s, span, cell = np.empty(_CHUNK), 0, 0, spans[0, 0] if len(spans) else 0
    begun = 0
    while span < len(spans):
        if cell >= spans[span, 1]:
            span += 1
            cell = spans[min(span, len(spans) - 1), 0]
            continue
        while offsets[s + 1] <= cell:
            s += 1
        n, given = min(_CHUNK, offsets[s + 1] - cell, spans[span, 1] - cell), spans[span, 2]
        level, preferred = lowest[s] + cell - offsets[s], neutral[s] if given == _BEST else given
        best, choice = values[cell : cell + n], actions[cell : cell + n]
        for j in range(n if given == _BEST else 0):
            best[j], choice[j] = -np.inf, preferred
        if given != _BEST:
            best[max(begun - cell, 0) :], begun = np.inf, max(begun, cell + n)
        for turn in range(n_actions if given == _BEST else 1):
            a = preferred if turn == 0 else turn - (turn <= preferred)
            k, stop = rows[s * n_actions + a], rows[s * n_actions + a + 1]
            if k == stop:
                continue
            beside = discount * bonus[s * n_actions + a]
            for j in range(n):
                q[j] = beside
            at, held = np.uint64(0), 0.0
            while k < stop:
                base, size = later_offsets[successor[k]], later_offsets[successor[k] + 1]
                size -= base
                first, p = level - paid[k] - later_lowest[successor[k]], probability[k]
                k += 1
                inside = first >= 0 and first + n <= size
                if inside and held:  # Two outcomes in one pass halve the traffic to q.
                    other = np.uint64(base + first)
                    for i in range(np.uint64(n)):
                        q[i] = (q[i] + held * later[at + i]) + p * later[other + i]
                    held = 0.0
                    continue
                if inside and k < stop:
                    at, held = np.uint64(base + first), p
                    continue
                if held:
                    for i in range(np.uint64(n)):
                        q[i] += held * later[at + i]
                    held = 0.0
                left, right = min(max(-first, 0), n), min(max(size - first, 0), n)
                edge, below = later[base], float(-first)
                for i in range(np.uint64(left)):
                    q[i] += p * (edge + gain * (below - np.int32(i)))
                at = np.uint64(base + first)
                for i in range(np.uint64(left), np.uint64(right)):
                    q[i] += p * later[at + i]
                edge, above = later[base + size - 1], float(first - size + 1)
                for i in range(np.uint64(right), np.uint64(n)):
                    q[i] += p * (edge - loss * (above + np.int32(i)))
            for j in range(0 if given == _BEST else n):
                best[j] = min(best[j], q[j])
            for j in range(n if given == _BEST else 0):
                better = q[j] - TIE * abs(q[j]) > best[j]
                best[j], choice[j] = (q[j] if better else best[j]), (a if better else choice[j])
        cell += n
