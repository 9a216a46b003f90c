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
        _entropic(rows.offsets, rows.values, rows.probs, rows.risks, rows.weights, self.beta)


@compiled
def _entropic(
    offsets: Ints, x: Floats, p: Floats, risks: Floats, weights: Floats, beta: float
) -> None:
    """Shifting by the least outcome rules out overflow; expm1 keeps a small beta accurate."""
    for row in range(offsets.size - 1):
        start, stop = offsets[row], offsets[row + 1]
        if start == stop:
            continue
        least, most = np.inf, -np.inf
        for k in range(start, stop):
            if p[k] > 0:
                least, most = min(least, x[k]), max(most, x[k])
        narrow = beta * (most - least) < 1
        total = 0.0
        for k in range(start, stop):
            exponent = min(beta * (least - x[k]), 0.0)
            term = p[k] * (math.expm1(exponent) if narrow else math.exp(exponent))
            total += term
            if weights.size:
                weights[k] = term + p[k] * narrow
        risks[row] = least - (math.log1p(total) if narrow else math.log(total)) / beta
        if weights.size:
            for k in range(start, stop):
                weights[k] /= total + narrow
