"""Entropic value at risk."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from oce_envs.arrays import EPSILON, Floats, Ints
from oce_envs.checks import check_number
from oce_envs.jit import compiled, summing
from oce_envs.risk.base import Risk, Rows, Traits
from oce_envs.risk.entropic import exponentiate
from oce_envs.risk.mean import Mean

_FAR = 1500.0  # An outcome this far above the least, in units of 1/beta, has no weight.
_LIFT = 2.0**200  # Masses are multiplied by this, so that the tiniest keep their digits.
_CLOSE = 3e-4  # The last step in an exponent. The value's error is about its fourth power.
_SEARCH = np.dtype(
    [(name, float) for name in ("least", "width", "mass", "beta", "low", "high", "last", "before")]
)
"""A row's search for beta: its bracket, and the sizes of the last two steps in log(beta)."""


@dataclass(frozen=True)
class EVaR(Risk):
    """The supremum over beta > 0 of Entropic(beta) + log(tau)/beta. It is concave, but not an OCE.

    It lies between the worst case and CVaR(tau), and is the least outcome once that has mass `tau`.

    Args:
        tau: The level. 1 gives the mean, and a level near 0 the worst case.

    Raises:
        ValueError: If `tau` is outside (0, 1].
    """

    tau: float
    name = "evar"

    def __post_init__(self) -> None:
        object.__setattr__(self, "tau", check_number("tau", self.tau, 0, 1, "(]"))

    @functools.cached_property
    def traits(self) -> Traits:
        return Traits(True, True, self.tau, entropic_level=self.tau)

    def sensitivity(self, rows: Rows, least: Floats) -> tuple[Floats | float, float]:
        # Rounding in the masses can lower beta, but not past that of a slightly larger tau.
        tau = self.tau * (1 + 4 * EPSILON * float(np.diff(rows.offsets).max()))
        if tau >= 1:
            return np.inf, 1.0 if self.tau == 1 else np.inf
        return _evars(rows, tau), np.inf

    @property
    def rounding_factor(self) -> float:
        """The kernel measures from the least outcome, and takes the logarithm of a sum."""
        return 4.0

    def kernel(self, rows: Rows) -> None:
        if self.tau == 1:
            Mean().kernel(rows)
        else:
            _evars(rows, self.tau)


def _evars(rows: Rows, tau: float) -> Floats:
    """Return each row's ceiling, above which an outcome weighs under exp(-50) of its mass.

    All rows search at once, so that their exponentials are vectorised. A row works on
    Z = (X - least)/width, and its hint holds the leading bits of the beta that it found last time.
    """
    (z, roots, drops), ceilings = np.empty((3, rows.values.size)), np.zeros(rows.risks.size)
    todo, searches = np.empty(ceilings.size, np.uint32), np.empty(ceilings.size, _SEARCH)
    shared = *rows, tau, ceilings, searches, z
    todo = todo[: _begin(todo, *shared)]
    while todo.size:
        exponentiate(roots[: _half_exponents(todo, rows.offsets, searches, z, roots)], drops)
        todo = todo[: _halley(todo, *shared, roots, drops)]
    return ceilings


@summing
def _begin(
    todo: Ints,
    offsets: Ints,
    x: Floats,
    p: Floats,
    hints: Ints,
    risks: Floats,
    weights: Floats,
    tau: float,
    ceilings: Floats,
    searches: Any,
    z: Floats,
) -> int:
    """Settle the rows whose least outcome has mass `tau`. List the others, and count them."""
    count, radius = 0, -math.log(tau)
    low = 0.9 * math.sqrt(8 * radius)  # By Hoeffding's lemma.
    for row in range(offsets.size - 1):
        outcomes, least, most = range(offsets[row], offsets[row + 1]), np.inf, -np.inf
        for k in outcomes:
            if p[k] > 0:
                least, most = x[k] if x[k] < least else least, x[k] if x[k] > most else most
        if least > most:
            continue
        width, at_least, mass, first, second = most - least, 0.0, 0.0, 0.0, 0.0
        for k in outcomes:
            value, chance = x[k], p[k]
            z[k] = share = (value - least) / width if chance > 0 else 0.0
            at_least, mass = at_least + (chance if value == least else 0.0), mass + chance
            first, second = first + chance * share, second + chance * share * share
        if at_least / mass >= tau:
            risks[row] = ceilings[row] = least
            if weights.size:
                for k in outcomes:
                    weights[k] = p[k] / at_least if x[k] == least else 0.0
            continue
        beta = float(np.int64(np.int64(hints[row]) << 31).view(np.float64))
        if not beta > 0:
            beta = math.sqrt(2 * radius / (second - first * first + 1e-300))
        search = searches[row]
        search["least"], search["width"], search["mass"] = least, width, mass
        search["beta"], search["low"] = beta if beta > low else low, low
        search["high"] = search["last"] = search["before"] = np.inf
        todo[count] = row
        count += 1
    return count


@compiled
def _half_exponents(todo: Ints, offsets: Ints, searches: Any, z: Floats, out: Floats) -> int:
    """Put -beta*Z/2 side by side, and count them. The whole would underflow too soon."""
    free = np.uint64(0)
    for row in todo:
        factor = -searches[row]["beta"] / 2
        for k in range(offsets[row], offsets[row + 1]):
            out[free] = factor * z[k]
            free += np.uint64(1)
    return int(free)


@compiled
def _halley(
    todo: Ints,
    offsets: Ints,
    x: Floats,
    p: Floats,
    hints: Ints,
    risks: Floats,
    weights: Floats,
    tau: float,
    ceilings: Floats,
    searches: Any,
    z: Floats,
    roots: Floats,
    drops: Floats,
) -> int:
    """Take one step in each row. Move those that need another to the front, and count them.

    At the best beta, the weights p*exp(-beta*Z), normalised, have a Kullback-Leibler divergence
    of -log(tau) from p. The divergence rises with beta. Halley's method on the logarithms of both
    finds that point, and bisection takes over from a step that leaves the bracket or is too slow.
    """
    count, radius, base = 0, -math.log(tau), np.uint32(0)
    for row in todo:
        search, start, size = (
            searches[row],
            offsets[row],
            np.uint32(offsets[row + 1] - offsets[row]),
        )
        beta, total, excess, first, second, third = search["beta"], 0.0, 0.0, 0.0, 0.0, 0.0
        for i in range(size):
            k, j = np.uint32(start + i), np.uint32(base + i)
            t = beta * z[k] if beta * z[k] < _FAR else _FAR
            roots[j] = term = _LIFT * p[k] * roots[j] * roots[j]
            total, excess = total + term, excess + p[k] * drops[j] * (2 + drops[j])
            first, second, third = first + term * t, second + term * t**2, third + term * t**3
        terms, base = base, np.uint32(base + size)
        mean = total / (_LIFT * search["mass"])
        if mean > 0.5:
            log_mean = math.log1p(excess / search["mass"])
        elif mean > 1e-300:
            log_mean = math.log(mean)
        else:
            log_mean = math.log(total) - math.log(_LIFT * search["mass"])
        first, second = first / total, second / total
        divergence, variance = -first - log_mean, second - first * first
        skew = third / total - first * (3 * variance + first * first)
        miss, low, high = radius - divergence, search["low"], search["high"]
        low, high = (beta, high) if miss > 0 else (low, beta)
        step = miss / variance if variance > 0 else np.inf
        is_close = abs(step) * (1 + min(beta, _FAR)) < _CLOSE
        if is_close or not high > low * (1 + 1e-9):
            # The last step is taken on the value's Taylor series, and the weights' tangent.
            step, least, width = step if is_close else 0.0, search["least"], search["width"]
            share = (
                step * (miss * (1 - step) / 2 + skew * step * step / 6) - (log_mean + radius)
            ) / beta
            risks[row] = least + width * min(max(share, 0.0), 1.0)
            ceilings[row] = least + width * ((50 - log_mean) / beta)
            hints[row] = np.float64(beta * (1 + step)).view(np.int64) >> 31
            if weights.size:
                for i in range(size):
                    k, term = np.uint32(start + i), roots[np.uint32(terms + i)]
                    weights[k] = term / total * (1 - step * (min(beta * z[k], _FAR) - first))
            continue
        if divergence > 0 and variance > 0:  # Rational forms stand for a log and an exponential.
            step = 2 * miss / (radius + divergence) * divergence / variance
            step /= min(max(1 + step * (2 - skew / variance - variance / divergence) / 2, 0.5), 2)
        step = min(max(step, -1.5), 1.5)
        trial = beta * (2 + step) / (2 - step)
        if not (low < trial < high and abs(step) < 0.9 * search["before"]):
            gap = 1.0  # Once the second least outcome has no weight, a greater beta is no use.
            for i in range(start, offsets[row + 1]):
                gap = min(gap, max(z[i], 1e-304)) if p[i] > 0 and x[i] > search["least"] else gap
            high = min(high, _FAR / gap)
            trial = math.sqrt(low) * math.sqrt(high)
            step = math.log(trial / beta)
        search["beta"], search["low"], search["high"] = trial, low, high
        search["before"], search["last"], todo[count] = search["last"], abs(step), row
        count += 1
    return count
