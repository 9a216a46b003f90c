"""Conditional value at risk."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from oce_envs.arrays import Floats, Ints
from oce_envs.checks import check_number
from oce_envs.jit import compiled
from oce_envs.risk.base import Risk, Rows


@dataclass(frozen=True)
class CVaR(Risk):
    """The mean of the worst `tau` of the mass, from u(t) = min(t, 0)/tau.

    `tau = 1` is the mean, and `tau` near 0 is the worst case.
    """

    tau: float
    name = "cvar"

    def __post_init__(self) -> None:
        object.__setattr__(self, "tau", check_number("tau", self.tau, 0, 1, "(]"))

    def utility(self, t: Floats) -> Floats:
        return np.minimum(t, 0.0) / self.tau

    def slope(self, t: Floats) -> Floats:
        return np.where(np.less(t, 0), 1 / self.tau, 0.0)

    @property
    def leverage(self) -> float:
        # Markov's inequality bounds both the tail's mean and the quantile.
        return 1 / min(self.tau, 1 - self.tau) if self.tau < 1 else np.inf

    def kernel(self, rows: Rows) -> None:
        _cvar(*rows, self.tau)


@compiled
def _cvar(
    offsets: Ints, x: Floats, p: Floats, hints: Ints, risks: Floats, weights: Floats, tau: float
) -> None:
    """The best eta is the tau-quantile. The hint is the outcome that held it last time.

    Values change little between sweeps, so one pass usually confirms the hint. Otherwise a
    weighted quickselect finds the quantile in linear expected time, and nothing is ever sorted.
    """
    candidates = np.empty(offsets[-1] + 1, np.uint32)
    for row in range(offsets.size - 1):
        start, stop = np.int64(offsets[row]), np.int64(offsets[row + 1])
        if start == stop:
            continue
        eta = x[start + hints[row]]
        below, upto, shortfall = _tail(x, p, start, stop, eta)
        if below > tau or upto < tau:
            pivot = _select(x, p, start, stop, start + hints[row], below, upto, tau, candidates)
            hints[row] = pivot - start
            eta = x[pivot]
            below, upto, shortfall = _tail(x, p, start, stop, eta)
        risks[row] = eta - shortfall / tau
        if weights.size:
            share = max(tau - below, 0.0) / (upto - below) if upto > below else 0.0
            for k in range(start, stop):
                weights[k] = p[k] / tau * ((x[k] < eta) + share * (x[k] == eta))


@compiled
def _tail(x: Floats, p: Floats, start: Any, stop: Any, eta: float) -> tuple[float, float, float]:
    """P(X < eta), P(X <= eta) and E (eta - X)+."""
    below = upto = shortfall = 0.0
    for k in range(start, stop):
        mass = p[k] * (x[k] < eta)
        below += mass
        upto += p[k] * (x[k] <= eta)
        shortfall += mass * (eta - x[k])
    return below, upto, shortfall


@compiled
def _select(
    x: Floats,
    p: Floats,
    start: Any,
    stop: Any,
    hint: int,
    below: float,
    upto: float,
    tau: float,
    candidates: Ints,
) -> int:
    """The outcome at the tau-quantile, given the masses below and up to a hint that missed."""
    pivot, size = hint, stop - start
    for i in range(size):
        candidates[i] = start + i
    passed = 0.0
    noise = 1
    while below > tau or upto < tau:
        side = -1.0 if below > tau else 1.0
        if side > 0:
            passed = upto
        eta, kept = x[pivot], 0
        for i in range(size):
            k = candidates[i]
            candidates[kept] = k
            kept += side * (x[k] - eta) > 0
        if kept == 0:  # Only rounding in the masses leads here.
            break
        size = kept
        noise = (noise * 1103515245 + 12345) & 0x7FFFFFFF
        pivot = candidates[(noise * size) >> 31]
        eta, below, upto = x[pivot], passed, passed
        for i in range(size):
            k = candidates[i]
            below += p[k] * (x[k] < eta)
            upto += p[k] * (x[k] <= eta)
    return pivot
