"""Entropic risk."""

import math
from dataclasses import dataclass

import numpy as np

from oce_envs.arrays import Floats, Ints
from oce_envs.checks import check_number
from oce_envs.jit import compiled
from oce_envs.risk.base import Risk, Rows


@dataclass(frozen=True)
class Entropic(Risk):
    """-log E exp(-beta*X)/beta, from u(t) = (1 - exp(-beta*t))/beta.

    `beta` near 0 is the mean, and a large `beta` is the worst case.
    """

    beta: float
    name = "entropic"

    def __post_init__(self) -> None:
        object.__setattr__(self, "beta", check_number("beta", self.beta, 0))

    def utility(self, t: Floats) -> Floats:
        return -np.expm1(np.multiply(t, -self.beta)) / self.beta

    def slope(self, t: Floats) -> Floats:
        return np.exp(np.multiply(t, -self.beta))

    def log_loss_and_slope(self, width: float) -> tuple[float, float]:
        exponent = self.beta * width
        return exponent + math.log(-math.expm1(-exponent) / self.beta), exponent

    def kernel(self, rows: Rows) -> None:
        offsets, values, probs, small, risks, weights = rows
        exponents = np.empty(values.size)
        any_small = _exponents(offsets, values, probs, self.beta, risks, small, exponents)
        # NumPy's exponentials are vectorised, and several times faster than numba's.
        excesses = np.expm1(exponents) if any_small else exponents
        terms = np.exp(exponents, out=exponents)
        _entropic(offsets, probs, terms, excesses, small, risks, weights, self.beta)


@compiled
def _exponents(
    offsets: Ints, x: Floats, p: Floats, beta: float, least: Floats, small: Ints, out: Floats
) -> bool:
    """Measuring from each row's least outcome rules out overflow.

    A row is small if beta*|X| < 1. There log(sum)/beta would round by more than X itself does.
    """
    any_small = False
    for row in range(offsets.size - 1):
        low, largest = np.inf, 0.0
        for k in range(offsets[row], offsets[row + 1]):
            if p[k] > 0:
                low, largest = min(low, x[k]), max(largest, abs(x[k]))
        least[row], small[row] = low, beta * largest < 1
        any_small |= beta * largest < 1
        for k in range(offsets[row], offsets[row + 1]):
            out[k] = min(beta * (low - x[k]), 0.0)
    return any_small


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
) -> None:
    """`risks` comes in holding the least outcomes."""
    for row in range(offsets.size - 1):
        start, stop = offsets[row], offsets[row + 1]
        total = excess = 0.0
        for k in range(start, stop):
            total += p[k] * terms[k]
            excess += p[k] * excesses[k]
        risks[row] -= (math.log1p(excess) if small[row] else math.log(total)) / beta
        if weights.size:
            for k in range(start, stop):
                weights[k] = p[k] * terms[k] / total
