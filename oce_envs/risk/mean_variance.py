"""The monotone mean-variance measure."""

from dataclasses import dataclass

import numpy as np

from oce_envs.arrays import Floats, Ints
from oce_envs.checks import check_number
from oce_envs.jit import compiled
from oce_envs.risk.base import Risk, Rows


@dataclass(frozen=True)
class MeanVariance(Risk):
    """u(t) = t - weight*t^2/2, flat from t = 1/weight.

    It equals E X - weight*Var X/2 only while max X - E X <= 1/weight. Beyond that it stays
    monotone, which mean minus variance does not.
    """

    weight: float
    name = "mean-variance"

    def __post_init__(self) -> None:
        object.__setattr__(self, "weight", check_number("weight", self.weight, 0))

    def utility(self, t: Floats) -> Floats:
        capped = np.minimum(t, 1 / self.weight)
        return capped * (1 - self.weight * capped / 2)

    def slope(self, t: Floats) -> Floats:
        return np.maximum(1 - self.weight * t, 0.0)

    def kernel(self, rows: Rows) -> None:
        _mean_variance(rows.offsets, rows.values, rows.probs, rows.risks, rows.weights, self.weight)


@compiled
def _mean_variance(
    offsets: Ints, x: Floats, p: Floats, risks: Floats, weights: Floats, weight: float
) -> None:
    """Solve E u'(X - eta) = 1 by Newton's method, which drops outcomes on u's flat part."""
    flat = 1 / weight
    for row in range(offsets.size - 1):
        start, stop = offsets[row], offsets[row + 1]
        least = np.inf
        for k in range(start, stop):
            if p[k] > 0:
                least = min(least, x[k])
        if least == np.inf:
            continue
        eta = np.inf  # Measured from the least outcome, which is never dropped.
        while True:
            kept = dropped = excess = 0.0
            for k in range(start, stop):
                if x[k] - least <= eta + flat:
                    kept += p[k]
                    excess += p[k] * (x[k] - least)
                else:
                    dropped += p[k]
            root = (excess + dropped * flat) / kept
            if not root < eta:
                break
            eta = root
        total = 0.0
        for k in range(start, stop):
            t = min(x[k] - least - eta, flat)
            total += p[k] * t * (1 - weight * t / 2)
            if weights.size:
                weights[k] = p[k] * max(1 - weight * t, 0.0)
        risks[row] = least + (eta + total)
