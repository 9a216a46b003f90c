"""Piecewise-linear functions of the budget, and their exact Bellman backup.

Let U(s, b) be the greatest mean of what is paid, less the shortfall (b - G)+ of the return G. A
curve holds D = U + b+, which is constant far out on both sides. Its backup is the greatest of

    bonus(s, a, b) + the sum of p*(gamma*D(s', (b - r)/gamma) + b+ - (b - r)+).

Sums and maxima of curves are curves, so only `_simplify` loses anything but rounding.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from oce_envs.arrays import EPSILON, Bools, Floats, Ints, concatenate_ranges
from oce_envs.core.memory import Ranges
from oce_envs.jit import compiled

_ZERO: Any = np.int64(0)  # For a literal 0, numba would compile each kernel that takes it again.
_RARE = 0.02  # As a share of the mean probability of a pair's outcomes.


class Curves(NamedTuple):
    """Curve i runs through the knots `offsets[i]:offsets[i + 1]`, and is constant beyond them.

    A curve that stands for a state has a knot at 0.
    """

    offsets: Ints
    x: Floats
    y: Floats

    @classmethod
    def constant(cls, heights: Floats) -> "Curves":
        return cls(np.arange(heights.size + 1), np.zeros(heights.size), heights.astype(float))

    @classmethod
    def joined(cls, parts: Sequence["Curves"]) -> "Curves":
        sizes = np.concatenate([np.diff(part.offsets) for part in parts])
        x, y = np.concatenate([p.x for p in parts]), np.concatenate([p.y for p in parts])
        return cls(np.append(0, np.cumsum(sizes)), x, y)

    def take(self, rows: Ints) -> "Curves":
        offsets, knots = concatenate_ranges(self.offsets[rows], self.offsets[rows + 1])
        return Curves(offsets, self.x[knots], self.y[knots])

    @property
    def owners(self) -> Ints:
        """The curve of each knot."""
        return np.repeat(np.arange(self.offsets.size - 1), np.diff(self.offsets))


def normal(means: Floats, deviations: Floats) -> Curves:
    """The curves of returns with normal distributions."""
    z = np.linspace(-5, 5, 11)
    x = np.sort(np.c_[means[:, None] + deviations[:, None] * z, np.zeros(means.size)], axis=1)
    with np.errstate(all="ignore"):
        far = np.nan_to_num(np.abs(x - means[:, None]) / deviations[:, None], posinf=0.0)
    loss = [
        math.exp(-t * t / 2) / math.sqrt(2 * math.pi) - t * math.erfc(t / 2**0.5) / 2 for t in z[5:]
    ]
    sure = np.where(x >= 0, np.minimum(x, means[:, None]), np.minimum(means[:, None] - x, 0))
    y = sure - deviations[:, None] * np.interp(far, z[5:], loss)
    kept = np.c_[np.ones(means.size, bool), np.diff(x, axis=1) > 0]
    return Curves(np.append(0, np.cumsum(kept.sum(axis=1))), x[kept], y[kept])


def subdivided(curves: Curves, tol: float, chosen: Bools) -> Curves:
    """The `chosen` curves get knots that would follow them within `tol`, if they were smooth."""
    x, y, owners = curves.x, curves.y, curves.owners
    width = np.append(np.diff(x) * (np.diff(owners) == 0), 0.0)
    rise = np.append(np.diff(y), 0.0) * (width > 0)
    bend = np.abs(np.diff(rise / np.where(width > 0, width, 1), prepend=0) - (x == 0))
    sag = width * np.sqrt(bend * np.roll(bend, -1)) / 8 * chosen[owners]
    parts = np.clip(np.ceil(np.sqrt(sag / tol) - 0.2), 1, 64).astype(np.int64)
    ends, knot = np.append(0, np.cumsum(parts)), np.repeat(np.arange(x.size), parts)
    share = (np.arange(knot.size) - ends[knot]) / parts[knot]
    return Curves(ends[curves.offsets], x[knot] + share * width[knot], y[knot] + share * rise[knot])


def gates(ranges: Ranges, n_actions: int, margin: float, penalty: float) -> Curves:
    """For each pair, a curve that is 0 within `margin` of its ranges, and `penalty` farther off."""
    pairs = ranges.rows * n_actions + ranges.actions
    order = np.argsort(pairs, kind="stable")
    pairs, low, high = pairs[order], ranges.lower[order], ranges.upper[order]
    joins = (np.diff(pairs) == 0) & (low[1:] - high[:-1] <= 5 * margin)
    low[1:][joins], high[:-1][joins] = -np.inf, np.inf
    x = np.c_[low - 2 * margin, low - margin, high + margin, high + 2 * margin]
    kept = np.isfinite(x)
    sizes = np.bincount(pairs, kept.sum(axis=1), (ranges.offsets.size - 1) * n_actions).astype(int)
    y = np.broadcast_to([penalty, 0.0, 0.0, penalty], x.shape)[kept]
    gaps = np.cumsum(sizes)[sizes == 0]
    offsets = np.append(0, np.cumsum(np.maximum(sizes, 1)))
    return Curves(offsets, np.insert(x[kept], gaps, 0.0), np.insert(y, gaps, 0.0))


def mixture(curves: Curves, chances: Floats) -> Curves:
    """The mean of the curves, as one curve."""
    rows = np.flatnonzero(chances)
    offsets, x, y = curves.take(rows)
    terms = np.stack([x, y * np.repeat(chances[rows], np.diff(offsets)), y])
    total, _, size = _add_up(terms, np.empty_like(terms), offsets, rows.size)
    return Curves(np.array([0, size]), total[0, :size], total[1, :size])


@compiled
def slip(curves: Curves, size: float) -> float:
    """The most that a piece of a curve moves when rewards of this size are added to its knots."""
    x, y, most = curves.x, curves.y, 0.0
    for row in range(curves.offsets.size - 1):
        for i in range(curves.offsets[row] + 1, curves.offsets[row + 1]):
            moved, rise = EPSILON * (size + max(abs(x[i]), abs(x[i - 1]))), abs(y[i] - y[i - 1])
            most = max(most, rise * moved / max(x[i] - x[i - 1], moved))
    return most


@compiled
def _grown(array: Any, size: int) -> Any:
    if size <= array.shape[-1]:
        return array
    wider = np.empty((array.shape[0], 2 * size), array.dtype)
    for row in range(array.shape[0]):
        for i in range(array.shape[1]):
            wider[row, i] = array[row, i]
    return wider


@compiled
def _align(
    f: Floats, i: int, m: int, g: Floats, j: int, n: int, out: Floats, k: int, keep: float
) -> int:
    """Write the knots of f[:, i:m] and g[:, j:n] from out[:, k] on, and return where they end.

    Row 0 gets the positions, row 1 the value of f plus `keep` times that of g, and row 2 that of g.
    """
    first_i, first_j = i, j
    while i < m or j < n:
        a = f[0, i] if i < m else np.inf
        b = g[0, j] if j < n else np.inf
        x = min(a, b)
        left, right = max(i - 1, first_i), min(i, m - 1)
        width = f[0, right] - f[0, left]
        u = f[1, right] + (f[1, left] - f[1, right]) * (
            (f[0, right] - x) / width if width > 0 else 0.0
        )
        left, right = max(j - 1, first_j), min(j, n - 1)
        width = g[0, right] - g[0, left]
        v = g[1, right] + (g[1, left] - g[1, right]) * (
            (g[0, right] - x) / width if width > 0 else 0.0
        )
        out[0, k], out[1, k], out[2, k] = x, u + keep * v, v
        i, j, k = i + (a <= b), j + (b <= a), k + 1
    return k


@compiled
def _add_up(terms: Floats, spare: Floats, ends: Ints, n_terms: int) -> tuple[Floats, Floats, int]:
    """Add curves that lie side by side, in pairs. Return the sum, the other array and its size."""
    while n_terms > 1:
        n = _ZERO
        for term in range(0, n_terms, 2):
            i, j, m = ends[term], ends[term + 1], ends[min(term + 2, n_terms)]
            ends[term // 2] = n
            if j < m:
                n = _align(terms, i, j, terms, j, m, spare, n, 1.0)
            else:
                for k in range(i, j):
                    spare[0, n], spare[1, n], n = terms[0, k], terms[1, k], n + 1
        n_terms, terms, spare = (n_terms + 1) // 2, spare, terms
        ends[n_terms] = n
    return terms, spare, ends[1]


@compiled
def _term(x: Floats, y: Floats, p: float, r: float, gamma: float, out: Floats, k: int) -> int:
    """One outcome's part of the backup. Its knots are the successor's, moved, and one at 0."""
    placed = False
    for i in range(x.size + 1):
        z = r + gamma * x[i] if i < x.size else np.inf
        if z >= 0 and not placed:
            placed = True
            if z > 0:
                later = y[min(i, x.size - 1)]
                if 0 < i < x.size:
                    before = r + gamma * x[i - 1]
                    later = y[i - 1] + (y[i] - y[i - 1]) * (-before / (z - before))
                out[0, k], out[1, k] = 0.0, p * (gamma * later - max(-r, 0.0))
                k += 1
        if i < x.size:
            # b+ - (b - r)+ at b = z, with no difference of large numbers.
            clipped = max(z, 0.0) if x[i] < 0 else r if z >= 0 else -gamma * x[i]
            out[0, k], out[1, k] = z, p * (gamma * y[i] + clipped)
            k += 1
    return k


@compiled
def _simplify(f: Floats, n: int, tol: float, out: Floats, k: int) -> int:
    """Keep 0 and enough of the other knots of f[:, :n] to pass within `tol` of them all."""
    first = 0
    while f[0, first] < 0 and abs(f[1, first + 1] - f[1, 0]) <= tol / 8:
        first += 1
    last = n - 1
    while f[0, last] > 0 and abs(f[1, last - 1] - f[1, n - 1]) <= tol / 8:
        last -= 1
    anchor = first
    while True:
        out[0, k], out[1, k] = f[0, anchor], f[1, anchor]
        k += 1
        if anchor == last:
            return k
        # The slopes from the anchor that pass all knots so far narrow, as a door swings shut.
        low, high, reach = -np.inf, np.inf, anchor + 1
        for i in range(anchor + 1, last + 1):
            run, rise = f[0, i] - f[0, anchor], f[1, i] - f[1, anchor]
            if run <= 0:
                reach = i
                continue
            inverse = 1 / run
            if not low <= rise * inverse <= high:
                break
            reach, low, high = (
                i,
                max(low, (rise - tol) * inverse),
                min(high, (rise + tol) * inverse),
            )
            if f[0, i] == 0:
                break
        anchor = reach


@compiled
def back_up(
    states: Ints,
    order: Ints,
    offsets: Ints,
    successor: Ints,
    probability: Floats,
    reward: Floats,
    gamma: float,
    bonus: Curves,
    later: Curves,
    is_stationary: bool,
    side: float,
    tol: float,
    slack: float,
) -> tuple[Ints, Floats, Ints, Floats, Floats]:
    """The backup of each of `states`, simplified to within `tol`, and the actions that earn it.

    The actions are tried in their `order` (S, A). A later one takes over a range of budgets only
    if it gains more than `slack` somewhere there. With a `side` of -1, the least is taken.

    The result has the curves and then the ranges, each as sizes and rows. A range's rows are
    where it begins and its action. Last come the least and the greatest amount by which the exact
    backup exceeds the result or, if `is_stationary`, the same state's curve in `later`. The least
    is for the actions that were chosen.
    """
    n_actions = order.shape[1]
    knots, knot_ends = np.empty((2, 64)), np.zeros(states.size + 1, np.int64)
    ranges, range_ends = np.empty((2, 64)), np.zeros(states.size + 1, np.int64)
    excess = np.zeros((2, states.size))
    q, spare, best, both = np.empty((3, 0)), np.empty((3, 0)), np.empty((3, 0)), np.empty((3, 0))
    for place in range(states.size):
        s, n_best, lost, blur = states[place], _ZERO, 0.0, 0.0
        for a in order[s]:
            pair = s * n_actions + a
            n_terms, size = offsets[pair + 1] - offsets[pair], 0
            if n_terms == 0:
                continue
            # The terms lie side by side, and are added in pairs until one is left.
            ends = np.zeros(n_terms + 2, np.int64)
            for k in range(offsets[pair], offsets[pair + 1]):
                size += later.offsets[successor[k] + 1] - later.offsets[successor[k]] + 1
            size += bonus.offsets[pair + 1] - bonus.offsets[pair]
            q, spare = _grown(q, size), _grown(spare, size)
            blurred = 0.0
            for term in range(n_terms):
                k = offsets[pair] + term
                span = slice(later.offsets[successor[k]], later.offsets[successor[k] + 1])
                x, y = later.x[span], later.y[span]
                if probability[k] * n_terms > _RARE:
                    ends[term + 1] = _term(x, y, probability[k], reward[k], gamma, q, ends[term])
                else:  # A rare outcome needs few knots.
                    n, share = (
                        _term(x, y, probability[k], reward[k], gamma, spare, _ZERO),
                        tol / n_terms,
                    )
                    ends[term + 1] = _simplify(spare, n, share / 8, q, ends[term])
                    blurred += share / 8
            n = ends[n_terms]
            if bonus.offsets[pair + 1] - bonus.offsets[pair] == 1:
                for i in range(ends[1]):
                    q[1, i] += bonus.y[bonus.offsets[pair]]
            else:
                for i in range(bonus.offsets[pair], bonus.offsets[pair + 1]):
                    q[0, n], q[1, n], n = bonus.x[i], bonus.y[i], n + 1
                n_terms += 1
                ends[n_terms] = n
            q, spare, n = _add_up(q, spare, ends, n_terms)
            blur = max(blur, blurred)
            if n_best == 0:
                best, q, n_best = q, best, n
                best[2, :n] = a
                continue
            both = _grown(both, n_best + n)
            n = _align(best, _ZERO, n_best, q, _ZERO, n, both, _ZERO, 0.0)
            spare = _grown(spare, 2 * n + 1)
            n_best, refused = _envelope(both, n, best, n_best, a, side, slack, spare)
            best, spare, lost = spare, best, max(lost, refused)
        if n_best == 0:
            best, n_best = _grown(best, _ZERO + 1), _ZERO + 1
            best[:, 0] = 0.0
        knots = _grown(knots, knot_ends[place] + n_best)
        first, last = knot_ends[place], _simplify(best, n_best, tol, knots, knot_ends[place])
        knot_ends[place + 1], other = last, knots
        if is_stationary:
            first, last = _ZERO, later.offsets[s + 1] - later.offsets[s]
            other = np.empty((2, last))
            for i in range(last):
                other[0, i], other[1, i] = (
                    later.x[later.offsets[s] + i],
                    later.y[later.offsets[s] + i],
                )
        both = _grown(both, n_best + last - first)
        least, most = np.inf, -np.inf
        for i in range(_align(best, _ZERO, n_best, other, first, last, both, _ZERO, -1.0)):
            least, most = min(least, both[1, i]), max(most, both[1, i])
        excess[0, place], excess[1, place] = least - blur, most + lost + blur
        k = range_ends[place]
        for i in range(n_best):
            if i == 0 or best[2, i] != best[2, i - 1]:
                ranges = _grown(ranges, k + 1)
                ranges[0, k], ranges[1, k], k = best[0, i - 1] if i else -np.inf, best[2, i], k + 1
        range_ends[place + 1] = k
    sizes, counts = knot_ends[1:] - knot_ends[:-1], range_ends[1:] - range_ends[:-1]
    return sizes, knots[:, : knot_ends[-1]], counts, ranges[:, : range_ends[-1]], excess


@compiled
def _envelope(
    both: Floats,
    n: int,
    best: Floats,
    n_best: int,
    action: int,
    side: float,
    slack: float,
    out: Floats,
) -> tuple[int, float]:
    """The better of `best` and a rival, which are aligned in `both`, and the most that it forgoes.

    Row 2 of `best` and of `out` has the action up to each knot. The last one holds beyond it too.
    """
    k, j, lost, until, adopted = 0, 0, 0.0, 0, False
    for i in range(n):
        x, gain = both[0, i], side * (both[2, i] - both[1, i])
        while j < n_best - 1 and best[0, j] < x:
            j += 1
        was_adopted = adopted
        if gain <= 0:
            adopted = False
        elif i >= until:
            until, most = i, 0.0
            while until < n and side * (both[2, until] - both[1, until]) > 0:
                most, until = max(most, side * (both[2, until] - both[1, until])), until + 1
            adopted = most > slack
            lost = lost if adopted else max(lost, most)
        if i and adopted != was_adopted:
            before = side * (both[2, i - 1] - both[1, i - 1])
            share = before / (before - gain)
            out[0, k] = min(both[0, i - 1] + share * (x - both[0, i - 1]), x)
            out[1, k] = both[1, i - 1] + share * (both[1, i] - both[1, i - 1])
            out[2, k] = action if was_adopted else best[2, j]
            k += 1
        if adopted:
            out[0, k], out[1, k], out[2, k] = x, both[2, i], action
            k += 1
        elif x == best[0, j] or was_adopted or i == 0 or i == n - 1:
            out[0, k], out[1, k], out[2, k] = x, both[1, i], best[2, j]
            k += 1
    return k, lost


@compiled
def interpolated_chain(
    curves: Curves,
    pairs: Ints,
    offsets: Ints,
    successor: Ints,
    probability: Floats,
    reward: Floats,
    gamma: float,
    paid: Floats,
) -> tuple[Ints, Ints, Floats, Floats]:
    """The Markov chain on the knots, in which each plays its pair.

    A budget between two knots moves to both. The rewards are what the backup adds to the curves.
    The last curve is the end state's, and its one knot is the chain's end state.
    """
    x, y = curves.x, curves.y
    n_knots, size = x.size - 1, 0
    for i in range(n_knots):
        size += 2 * (offsets[pairs[i] + 1] - offsets[pairs[i]])
    rows, column = np.zeros(n_knots + 1, np.int32), np.empty(size, np.uint32)
    weight, residual = np.empty(size), np.empty(size)
    cursor, k = np.zeros(reward.size, np.int64), 0
    for i in range(n_knots):
        total = paid[pairs[i]] - y[i]
        for outcome in range(offsets[pairs[i]], offsets[pairs[i] + 1]):
            first, last = (
                curves.offsets[successor[outcome]],
                curves.offsets[successor[outcome] + 1] - 1,
            )
            p, r = probability[outcome], reward[outcome]
            budget, j = (x[i] - r) / gamma, max(cursor[outcome], first)
            while j < last and x[j + 1] <= budget:
                j += 1
            cursor[outcome], above = j, min(j + 1, last)
            share = max(budget - x[j], 0.0) / (x[above] - x[j]) if above > j else 0.0
            column[k], weight[k] = j, p * (1 - share)
            column[k + 1], weight[k + 1] = above, p * share
            clipped = min(x[i], r) if x[i] >= 0 else min(r - x[i], 0.0)
            total += p * (gamma * (y[j] + share * (y[above] - y[j])) + clipped)
            k += 2
        rows[i + 1] = k
        residual[rows[i] : k] = total
    return rows, column, weight, residual
