"""Measures that weigh an outcome by its rank: Wang's, and mixtures of CVaRs."""

import functools
import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from oce_envs.arrays import Floats, Ints
from oce_envs.checks import check_distribution, check_floats, check_number
from oce_envs.jit import compiled
from oce_envs.risk.base import Risk, Rows, Traits
from oce_envs.risk.cvar import CVaR

_SHORT = 32  # Up to this length, it is quickest to sort a row by insertion.
_LIFT = 2.0**100  # Times this, the least level that a float can hold has a finite reciprocal.


class Distortion(Risk):
    """The mean of the distribution whose cumulative probability is g(u) in place of u."""

    def _distort(self, below: Floats, above: Floats) -> tuple[Floats, Floats]:
        """g(u) and 1 - g(u), from u and 1 - u. Both are given, so that neither tail is lost."""
        raise NotImplementedError

    def kernel(self, rows: Rows) -> None:
        """Sort each row, distort the mass on either side of each gap, and add up the gaps.

        Args:
            rows: The distributions, and the arrays for the results.
        """
        size = int(rows.offsets[-1]) - int(rows.offsets[0])
        order, below, above = np.full(size, -1), np.ones(size), np.zeros(size)
        _rank(*rows[:3], order, below, above)
        _add_up(*rows[:3], rows.risks, rows.weights, order, *self._distort(below, above))


@dataclass(frozen=True)
class Wang(Distortion):
    """The mean once each cumulative probability u is Phi(Phi^-1(u) + eta). It is not an OCE.

    Of a normal distribution, it is the mean less `eta` standard deviations.

    Args:
        eta: Above 0 it is averse to risk, and below 0 it seeks risk. That is the opposite of the
            sign in IQN (Dabney et al., 2018), whose Wang(-0.75) is our `Wang(0.75)`.

    Raises:
        ValueError: If `eta` is not a finite number.
    """

    eta: float
    name = "wang"

    def __post_init__(self) -> None:
        object.__setattr__(self, "eta", check_number("eta", self.eta) + 0.0)

    @functools.cached_property
    def traits(self) -> Traits:
        return Traits(self.eta >= 0, True, by_rank=True)

    @property
    def rounding_factor(self) -> float:
        """Phi^-1 errs in proportion to its size, which is about eta where g is steep."""
        return 3 + min(abs(self.eta), 40) / 2  # No float's Phi^-1 is larger.

    def _distort(self, below: Floats, above: Floats) -> tuple[Floats, Floats]:
        from scipy.special import ndtr, ndtri

        z = np.copysign(ndtri(np.minimum(below, above)), below - above) + self.eta
        tail = ndtr(-np.abs(z))
        return np.where(z < 0, tail, 1 - tail), np.where(z < 0, 1 - tail, tail)


@dataclass(frozen=True, init=False)
class Spectral(Distortion):
    """A mixture of CVaRs. It is concave, but not an OCE.

    `Spectral([0.1, 1], [0.3, 0.7])` is spelt "spectral:0.1,1:0.3,0.7".

    Args:
        levels: The level of each CVaR. A level of 1 gives the mean.
        weights: The weight of each. They are at least 0, and add up to 1.

    Raises:
        ValueError: If a level is outside (0, 1], or `weights` is not a distribution over them.
    """

    levels: tuple[float, ...]
    weights: tuple[float, ...]
    name = "spectral"

    def __init__(self, levels: ArrayLike, weights: ArrayLike) -> None:
        taus = np.atleast_1d(check_floats("levels", levels))
        if taus.ndim != 1 or not taus.size:
            raise ValueError(f"levels must be a non-empty vector, not of shape {taus.shape}")
        for tau in taus.tolist():
            check_number("each level", tau, 0, 1, "(]")
        shares = np.atleast_1d(check_floats("weights", weights))
        check_distribution("weights", shares, taus.size)
        # They are kept as given, so that the spelling gives back an equal measure.
        object.__setattr__(self, "levels", tuple(taus.tolist()))
        object.__setattr__(self, "weights", tuple(shares.tolist()))

    @functools.cached_property
    def _knots(self) -> tuple[Floats, Floats]:
        """g is linear between these points, from (0, 0) to the greatest level that has weight."""
        used = np.array(self.weights) > 0
        levels, places = np.unique(np.array(self.levels)[used], return_inverse=True)
        weights = np.bincount(places, np.array(self.weights)[used])
        slopes = np.cumsum((weights[1:] / (levels[1:] * _LIFT))[::-1])[::-1]
        heights = np.cumsum(weights) + levels * _LIFT * np.append(slopes, 0.0)
        return np.append(0.0, levels), np.append(0.0, heights / heights[-1])

    @functools.cached_property
    def traits(self) -> Traits:
        top = float(self._knots[0][-1])
        return Traits(True, True, top if top < 1 else math.inf, by_rank=True)

    def sensitivity(self, rows: Rows, least: Floats) -> tuple[Floats | float, float]:
        return CVaR(float(self._knots[0][-1])).sensitivity(rows, least)[0], np.inf

    @property
    def rounding_factor(self) -> float:
        """The gaps can add up to twice the size of any outcome, and each knot is a sum."""
        return 3 + len(self.levels) / 4

    def _distort(self, below: Floats, above: Floats) -> tuple[Floats, Floats]:
        levels, heights = self._knots
        lower = np.interp(below * _LIFT, levels * _LIFT, heights)
        upper = np.interp(above, 1 - levels[::-1], 1 - heights[::-1])
        return lower, np.where(above < below, upper, 1 - lower)


@compiled
def _rank(offsets: Ints, x: Floats, p: Floats, order: Ints, below: Floats, above: Floats) -> None:
    """List each row's possible outcomes in order, with the masses up to each one and past it."""
    for row in range(offsets.size - 1):
        first = last = np.int64(offsets[row]) - np.int64(offsets[0])
        total = 0.0
        for k in range(offsets[row], offsets[row + 1]):
            if p[k] > 0:
                order[last], last, total = k, last + 1, total + p[k]
        if last - first > _SHORT:
            own = order[first:last].copy()
            for i, place in enumerate(np.argsort(x[own], kind="mergesort")):
                order[first + i] = own[place]
        else:
            for i in range(first + 1, last):
                moved, j = order[i], i
                while j > first and x[order[j - 1]] > x[moved]:
                    order[j], j = order[j - 1], j - 1
                order[j] = moved
        low = high = 0.0
        for i in range(last - first):
            low += p[order[first + i]]
            below[first + i], above[last - 1 - i] = low / total, high / total
            high += p[order[last - 1 - i]]


@compiled
def _add_up(
    offsets: Ints,
    x: Floats,
    p: Floats,
    risks: Floats,
    weights: Floats,
    order: Ints,
    lower: Floats,
    upper: Floats,
) -> None:
    """Measure from the distorted median, so that a far and rare outcome takes no digits."""
    for row in range(offsets.size - 1):
        first = last = np.int64(offsets[row]) - np.int64(offsets[0])
        while last + offsets[0] < offsets[row + 1] and order[last] >= 0:
            last += 1
        if first == last:
            continue
        middle, change = first, 0.0
        while middle < last - 1 and lower[middle] < upper[middle]:
            middle += 1
        for i in range(first, last - 1):
            mass = -lower[i] if i < middle else upper[i]
            if mass != 0 and x[order[i + 1]] != x[order[i]]:
                change += mass * (x[order[i + 1]] - x[order[i]])
        risks[row] = min(max(x[order[middle]] + change, x[order[first]]), x[order[last - 1]])
        if not weights.size:
            continue
        weights[offsets[row] : offsets[row + 1]] = 0.0
        start, low, high, tied = int(first), 0.0, 1.0, 0.0
        for i in range(first, last):
            tied += p[order[i]]
            if i == last - 1 or x[order[i + 1]] != x[order[i]]:
                mass = max(lower[i] - low if i < middle else high - upper[i], 0.0)
                for j in range(start, i + 1):
                    weights[order[j]] = mass * (p[order[j]] / tied)
                start, low, high, tied = i + 1, lower[i], upper[i], 0.0
