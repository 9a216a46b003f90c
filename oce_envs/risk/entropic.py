"""Entropic risk."""

import functools
import math
from dataclasses import dataclass

import numpy as np

from oce_envs.arrays import Floats, Ints
from oce_envs.checks import check_number
from oce_envs.jit import compiled
from oce_envs.risk.base import Risk, Rows, Traits

_ROUNDER = 1.5 * 2.0**52
_LOG2_HEAD, _LOG2_TAIL = 0.693145751953125, 1.4286068203094173e-06  # The head has only 15 bits.
_TAYLOR = tuple(1 / math.factorial(n) for n in range(13, 1, -1))


@dataclass(frozen=True)
class Entropic(Risk):
    """-log E exp(-beta*X)/beta, from u(t) = (1 - exp(-beta*t))/beta.

    Args:
        beta: The aversion to risk, per unit of reward. Near 0 it gives the mean, and a large one
            gives the worst case.

    Raises:
        ValueError: If `beta` is not positive and finite.
    """

    beta: float
    name = "entropic"

    def __post_init__(self) -> None:
        object.__setattr__(self, "beta", check_number("beta", self.beta, 0))

    @functools.cached_property
    def traits(self) -> Traits:
        return Traits(concave=True, aversion=self.beta)

    def utility(self, t: Floats) -> Floats:
        return -np.expm1(np.multiply(t, -self.beta)) / self.beta

    def slope(self, t: Floats) -> Floats:
        return np.exp(np.multiply(t, -self.beta))

    def log_loss_and_slope(self, width: float) -> tuple[float, float]:
        exponent = self.beta * width
        return exponent + math.log(-math.expm1(-exponent) / self.beta), exponent

    def eta_at_slope(self, rows: Rows, slope: Floats) -> Floats:
        return np.asarray(rows.risks + np.log(slope) / self.beta)

    def sensitivity(self, rows: Rows, least: Floats) -> tuple[Floats, Floats]:
        self.kernel(rows)
        # An outcome's weight is its probability times exp(beta*(risk - x)).
        leverage = 8 * np.exp(self.beta * (rows.risks - least))
        return rows.risks + 50 / self.beta, np.where(rows.hints, leverage, np.inf)

    def kernel(self, rows: Rows) -> None:
        offsets, values, probs, small, risks, weights = rows
        terms, excesses = np.empty((2, values.size))
        _exponents(offsets, values, probs, self.beta, risks, small, terms)
        exponentiate(terms, excesses)
        means = _entropic(offsets, probs, terms, excesses, small, risks, weights, self.beta)
        risks -= np.log(means, out=means) / self.beta


@compiled
def _exponents(
    offsets: Ints, x: Floats, p: Floats, beta: float, origin: Floats, small: Ints, out: Floats
) -> None:
    """Measuring from each row's least outcome rules out overflow.

    A row is small if beta*|least| < 1. It is measured from 0, which keeps a tiny risk's digits.
    """
    for row in range(offsets.size - 1):
        least = np.inf
        for k in range(offsets[row], offsets[row + 1]):
            if p[k] > 0:
                least = min(least, x[k])
        is_small = beta * abs(least) < 1
        least = 0.0 if is_small else least
        origin[row], small[row] = least, is_small
        for k in range(offsets[row], offsets[row + 1]):
            out[k] = min(beta * (least - x[k]), 1.0)


@compiled
def exponentiate(terms: Floats, excesses: Floats) -> None:
    """Replace each t, which is at most 1, by exp(t), and put exp(t) - 1 in `excesses`.

    The compiler vectorises this on any processor. NumPy's own is vectorised only under AVX-512.
    """
    for k in range(terms.size):
        t = terms[k] if terms[k] > -745 else -745.0
        # t = n*log(2) + r. Adding _ROUNDER leaves the integer n in the float's last bits.
        rounded = t * (1 / math.log(2)) + _ROUNDER
        r = t - (rounded - _ROUNDER) * _LOG2_HEAD - (rounded - _ROUNDER) * _LOG2_TAIL
        square, even, odd = r * r, 0.0, 0.0
        for i in range(0, len(_TAYLOR), 2):
            odd, even = odd * square + _TAYLOR[i], even * square + _TAYLOR[i + 1]
        excess = r + square * (even + r * odd)
        power = np.int64((np.float64(rounded).view(np.int64) + 1023 + 64) << 52)
        scale = power.view(np.float64) * 2.0**-64
        terms[k], excesses[k] = scale * excess + scale, scale * excess + (scale - 1)


@compiled
def _entropic(
    offsets: Ints,
    p: Floats,
    terms: Floats,
    excesses: Floats,
    small: Ints,
    risks: Floats,
    weights: Floats,
    beta: float,
) -> Floats:
    """Each row's mean of `terms`. The digits that it loses near 1 go to its origin, in `risks`."""
    means = np.empty(risks.size)
    for row in range(offsets.size - 1):
        start, stop = offsets[row], offsets[row + 1]
        total = excess = 0.0
        for k in range(start, stop):
            total += p[k] * terms[k]
            excess += p[k] * excesses[k]
        means[row] = total if start < stop else 1.0
        if small[row] and total > 0.5:
            means[row] = 1 + excess
            risks[row] -= (excess - (means[row] - 1)) / means[row] / beta
        if weights.size:
            for k in range(start, stop):
                weights[k] = p[k] * terms[k] / total
    return means
