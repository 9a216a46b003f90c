"""The expectation: no aversion to risk."""

import functools
from dataclasses import dataclass

import numpy as np

from oce_envs.arrays import Floats, Ints, read_only
from oce_envs.jit import summing
from oce_envs.risk.base import Risk, Rows, Traits


@dataclass(frozen=True)
class Mean(Risk):
    """The expectation E X, from u(t) = t."""

    name = "mean"

    @functools.cached_property
    def traits(self) -> Traits:
        return Traits.linear(1, 1)

    def utility(self, t: Floats) -> Floats:
        return np.asarray(t, dtype=np.float64)

    def slope(self, t: Floats) -> Floats:
        return np.ones(np.shape(t))

    def eta_at_slope(self, rows: Rows, slope: Floats) -> Floats:
        return rows.risks  # Any eta gives the same influence.

    def sensitivity(self, rows: Rows, least: Floats) -> tuple[float, float]:
        return np.inf, 1.0

    def kernel(self, rows: Rows) -> None:
        # The same types in every call, so that it is compiled once.
        _mean(read_only(rows.offsets), read_only(rows.values), rows.probs, rows.risks, rows.weights)


@summing
def _mean(offsets: Ints, x: Floats, p: Floats, risks: Floats, weights: Floats) -> None:
    for row in range(offsets.size - 1):
        total = 0.0
        for k in range(offsets[row], offsets[row + 1]):
            total += p[k] * x[k]
        risks[row] = total
    if weights.size:
        for k in range(offsets[-1]):
            weights[k] = p[k]
