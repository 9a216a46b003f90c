"""Conditional value at risk."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from oce_envs.arrays import EPSILON, Floats, Ints, read_only
from oce_envs.checks import check_number
from oce_envs.jit import compiled, summing
from oce_envs.risk.base import Risk, Rows, Traits

_SHORT = 32  # Up to this length, it is quickest to try every outcome of a row.
_LANES = 72  # So many short rows are searched at once. A power of two would crowd the cache.


@dataclass(frozen=True)
class CVaR(Risk):
    """The mean of the worst `tau` of the mass, from u(t) = min(t, 0)/tau.

    Args:
        tau: The share of the mass. 1 gives the mean, and a share near 0 the worst case.

    Raises:
        ValueError: If `tau` is outside (0, 1].
    """

    tau: float
    name = "cvar"

    def __post_init__(self) -> None:
        object.__setattr__(self, "tau", check_number("tau", self.tau, 0, 1, "(]"))

    @functools.cached_property
    def traits(self) -> Traits:
        return Traits(True, True, self.tau, slopes=(0, 1 / self.tau))

    def utility(self, t: Floats) -> Floats:
        return np.minimum(t, 0.0) / self.tau

    def slope(self, t: Floats) -> Floats:
        return np.where(np.less(t, 0), 1 / self.tau, 0.0)

    def eta_at_slope(self, rows: Rows, slope: Floats) -> Floats:
        sizes, hints, eta = np.diff(rows.offsets), np.zeros_like(rows.hints), np.zeros(slope.size)
        probs = rows.probs / np.repeat(np.minimum(slope, 1 / self.tau), sizes)
        CVaR.kernel(self, Rows(rows.offsets, rows.values, read_only(probs), hints, eta.copy()))
        eta[sizes > 0] = rows.values[(rows.offsets[:-1] + hints)[sizes > 0]]
        return eta

    def sensitivity(self, rows: Rows, least: Floats) -> tuple[Floats | float, float]:
        # Rounding in the masses can move the quantile, but not past that of a slightly larger tau.
        tau = self.tau * (1 + 4 * EPSILON * float(np.diff(rows.offsets).max()))
        if tau >= 1:
            return np.inf, np.inf
        CVaR(tau).kernel(rows)
        # Markov's inequality bounds both the tail's mean and the quantile.
        return rows.values[rows.offsets[:-1] + rows.hints], 1 / min(self.tau, 1 - tau)

    def kernel(self, rows: Rows) -> None:
        """The best eta is the tau-quantile, and the hint is the outcome that held it last time.

        Values change little between sweeps, so one pass usually confirms the hint. Otherwise a
        search finds the quantile, in linear expected time if the row is long. Nothing is sorted.

        Args:
            rows: The distributions, and the arrays for the results.
        """
        at_quantiles(rows, self.tau, self.tau)


def at_quantiles(rows: Rows, level: float, tau: float) -> None:
    """Give each row its quantile at `level`, less the mean shortfall from that over `tau`."""
    todo = np.arange(rows.hints.size, dtype=np.uint32)
    missed = todo[: _at_hints(todo, *rows, level, tau)]
    if missed.size:
        if _search_short(missed, *rows[:4], level, np.empty((2 * _SHORT + 4, _LANES))):
            _search_long(missed, *rows[:4], level, *np.empty((2, rows.values.size)))
        _at_hints(missed, *rows, level, tau)


@summing
def _at_hints(
    todo: Ints,
    offsets: Ints,
    x: Floats,
    p: Floats,
    hints: Ints,
    risks: Floats,
    weights: Floats,
    level: float,
    tau: float,
) -> int:
    """Take each hint for the quantile. Move the rows that miss to the front, and count them."""
    missed = np.uint64(0)
    for row in todo:
        start, stop = offsets[row], offsets[row + 1]
        if start == stop:
            continue
        eta = x[start + hints[row]]
        below = upto = shortfall = 0.0
        for k in range(start, stop):
            mass, gap = p[k], eta - x[k]
            below += mass if gap > 0 else 0.0
            upto += mass if gap >= 0 else 0.0
            shortfall += mass * (gap if gap > 0 else 0.0)
        risks[row], todo[missed] = eta - shortfall / tau if tau < np.inf else eta, row
        missed += np.uint64((below > level) | (upto < level))
        if weights.size:
            share = (1 - below / tau) / (upto - below) if upto > below < tau else 0.0
            for k in range(start, stop):
                weights[k] = p[k] * (1 / tau if x[k] < eta else share if x[k] == eta else 0.0)
    return int(missed)


@compiled
def _search_short(
    rows: Ints, offsets: Ints, x: Floats, p: Floats, hints: Ints, level: float, tile: Floats
) -> bool:
    """Set the hints of the short rows, and say whether any other is left.

    The rows are transposed into `tile`, so that the compiler vectorises across them. The search
    is quadratic, but has no branch to mispredict.
    """
    upto, upto_next, goal, least = tile[-1], tile[-2], tile[-3], tile[-4]
    any_long = False
    for first in range(0, rows.size, _LANES):
        count, longest = _LANES if first + _LANES < rows.size else rows.size - first, 0
        for lane in range(count):
            size: Any = np.int64(offsets[rows[first + lane] + 1] - offsets[rows[first + lane]])
            any_long |= size > _SHORT
            longest = size + size % 2 if longest < size <= _SHORT else longest
        for lane in range(count):
            start, stop = offsets[rows[first + lane]], offsets[rows[first + lane] + 1]
            size, total = np.uint32(stop - start if stop - start <= _SHORT else 0), 0.0
            for j in range(size):
                k = np.uint32(start + j)
                tile[j, lane], tile[j + _SHORT, lane], total = x[k], p[k], total + p[k]
            for j in range(size, np.uint32(longest)):
                tile[j, lane], tile[j + _SHORT, lane] = np.inf, 0.0
            goal[lane], least[lane] = total if total < level else level, np.inf
        for j in range(0, longest, 2):
            for lane in range(_LANES):
                upto[lane] = upto_next[lane] = 0.0
            for i in range(0, longest, 2):
                for lane in range(_LANES):
                    a, b, c, d = tile[j, lane], tile[j + 1, lane], tile[i, lane], tile[i + 1, lane]
                    p_c, p_d = tile[i + _SHORT, lane], tile[i + 1 + _SHORT, lane]
                    upto[lane] = upto[lane] + p_c * (c <= a) + p_d * (d <= a)
                    upto_next[lane] = upto_next[lane] + p_c * (c <= b) + p_d * (d <= b)
            for lane in range(_LANES):
                a, b = tile[j, lane], tile[j + 1, lane]
                a = a if upto[lane] >= goal[lane] else np.inf
                least[lane] = min(
                    least[lane], min(a, b if upto_next[lane] >= goal[lane] else np.inf)
                )
        for lane in range(count):
            row, holder = rows[first + lane], 0
            size = np.int64(offsets[row + 1] - offsets[row])
            if size <= _SHORT:
                for j in range(size):
                    holder = max(holder, j * (tile[j, lane] == least[lane]))
                hints[row] = holder
    return any_long


@summing
def _search_long(
    rows: Ints,
    offsets: Ints,
    x: Floats,
    p: Floats,
    hints: Ints,
    level: float,
    kept_x: Floats,
    kept_p: Floats,
) -> None:
    """Set the hints of the long rows, by quickselect from the hint that missed."""
    for row in rows:
        start, stop = offsets[row], offsets[row + 1]
        size, passed, noise = np.uint32(stop - start), 0.0, 1
        if size <= _SHORT:
            continue
        holder = np.uint32(start + hints[row])
        for k in range(start, stop if p[holder] == 0 else start):  # Every pivot must be possible.
            holder = np.uint32(k) if p[k] > 0 else holder
        eta, is_hint = x[holder], True
        for i in range(size):
            kept_x[i], kept_p[i] = x[np.uint32(start + i)], p[np.uint32(start + i)]
        while size:  # Only rounding in the masses can leave no candidate.
            below = upto = passed
            for i in range(size):
                value, mass = kept_x[i], kept_p[i]
                below += mass if value < eta else 0.0
                upto += mass if value <= eta else 0.0
            if below <= level <= upto:
                break
            side, passed = (-1.0, passed) if below > level else (1.0, upto)
            bar, kept = side * eta, np.uint32(0)
            for i in range(size):
                value, mass = kept_x[i], kept_p[i]
                kept_x[kept], kept_p[kept] = value, mass
                kept = np.uint32(kept + ((side * value > bar) & (mass > 0)))
            noise, size = (noise * 1103515245 + 12345) & 0x7FFFFFFF, kept
            eta = kept_x[(noise * np.int64(size)) >> 31] if size else eta
            for i in range(size * is_hint):  # A hint most often misses by one outcome.
                eta = side * min(side * eta, side * kept_x[i])
            is_hint = False
        for k in range(start, stop):
            holder = np.uint32(k) if x[k] == eta else holder
        hints[row] = holder - start
