"""The loop that finds a fixed point: the stepper proposes values, and the proof accepts them."""

import math
from typing import NamedTuple

import numpy as np

from oce_envs import progress
from oce_envs.arrays import EPSILON, Floats, Ints
from oce_envs.core.criterion import effective_horizon
from oce_envs.solvers.nested.backup import Backup, Sweep
from oce_envs.solvers.nested.proof import (
    Interval,
    check_reached,
    coarsest_scale,
    finest_scale,
    is_bound,
)
from oce_envs.solvers.nested.rounding import break_ties, rounding, state_rounding
from oce_envs.solvers.nested.stepper import PATIENCE, Stepper


class FixedPoint(NamedTuple):
    values: Floats
    q_values: Floats
    policy: Ints
    error_bound: float
    """It holds for the optimal values and for those of `policy`."""
    finest: float
    """The least scale of any state."""


def fixed_point(
    backup: Backup, tol: float, start: Floats | None = None, *, strict: bool = True
) -> FixedPoint:
    """Iterate until each state is resolved to `tol` of its own scale.

    If rounding forbids that, raise or, unless `strict`, return the bound that was reached.
    """
    steps = effective_horizon(backup.gamma)
    if backup.table.largest_reward * steps > 1e300:
        raise ValueError("the values may overflow a float; scale the rewards down")
    values = np.zeros(backup.table.n_states + 1) if start is None else np.append(start, 0.0)
    sweep, interval, noise, finest = _converge(backup, values, tol, strict)
    error, allowed = interval.error_bound(noise), tol * finest
    if error > allowed:
        # One bound for all states cannot resolve the small ones, so start those afresh.
        found = np.append(sweep.improved[:-1] + interval.shift, 0.0)
        unknown = np.abs(found) <= min(error, max(tol * interval.largest, 100 * rounding(sweep)))
        sweep = refine(backup, np.where(unknown, 0.0, found), tol)
        interval = Interval.of(sweep, centred=False)
        finest = finest_scale(sweep, interval)
        noise = rounding(sweep, tol * finest / steps / 2)
        error, coarsest = (
            interval.error_bound(noise),
            coarsest_scale(backup, interval.largest, noise),
        )
        if strict:
            check_reached(tol, error, coarsest)
        allowed = tol * (finest if error <= tol * finest else coarsest)
    most = min(2 * error, 0.9 * abs(allowed - error) / steps)
    policy, shortfall = break_ties(sweep, tol / steps / 8, most, interval.shift)
    found, q_values = sweep.improved[:-1] + interval.shift, sweep.q_values + interval.shift
    return FixedPoint(found, q_values, policy, interval.error_bound(noise, shortfall), finest)


def state_error_bounds(backup: Backup, point: FixedPoint, tol: float) -> Floats:
    """For each state, a bound that holds for the optimum and for the point's policy."""
    bounds = np.full(point.values.size, point.error_bound)
    if point.error_bound <= tol * point.finest:
        return bounds
    played = backup
    if backup.has_choice:
        table = backup.table.under(np.arange(bounds.size), point.policy)
        played = Backup(table, backup.risk, backup.gamma)
    above = distance_to_bound(backup, point.values, tol, point.finest, 1)
    below = distance_to_bound(played, point.values, tol, point.finest, -1)
    return np.asarray(np.minimum(bounds, np.maximum(above, below) * (1 + EPSILON)))


def _converge(
    backup: Backup, values: Floats, tol: float, strict: bool
) -> tuple[Sweep, Interval, float, float]:
    """Narrow the one bound for all states, to the finest scale if rounding allows.

    Return the last sweep, its interval, its rounding, and that scale.
    """
    steps, stepper = effective_horizon(backup.gamma), Stepper(backup)
    first_span, sweeps_in_noise, finest = 0.0, 0, 0.0
    while True:
        sweep = backup.sweep(values)
        interval, noise = Interval.of(sweep), rounding(sweep)
        span, coarse, stalled = interval.span, tol * interval.largest, stepper.stalls >= PATIENCE
        if interval.radius <= coarse or span <= 4 * noise or stalled:
            finest = finest_scale(sweep, interval, interval.error_bound(noise) / tol)
            reachable = tol * finest > 2 * steps * noise
            noise = rounding(sweep, coarse / steps / 2)
            floor, error = interval.floor(noise), interval.error_bound(noise)
            sweeps_in_noise += span <= 4 * noise
            hopeless = stepper.exhausted or sweeps_in_noise > (2 if floor > coarse else PATIENCE)
            if stalled and floor > (coarse if strict else 1e-6 * interval.largest):
                hopeless = True  # So close to gamma = 1, rounding also wrecks the steps.
            if hopeless and strict:
                scale = coarsest_scale(backup, interval.largest, noise)
                check_reached(tol, floor if floor > coarse else error, scale)
            if hopeless or error <= (tol * finest if reachable else coarse):
                return sweep, interval, noise, finest
        # Until the finest scale is known, aim low. That costs less than another sweep would.
        wanted = tol * (finest or interval.least or interval.largest / 100)
        needed = min(max(wanted, 2 * steps * noise), coarse) / steps / 2
        first_span = first_span or span
        if 0 < needed < span < first_span:
            progress.report("Planning", math.log(span / first_span) / math.log(needed / first_span))
        values = stepper.advance(sweep, sweep.change, span, needed, interval.shift)


_NEGLIGIBLE = 1e-305  # A smaller residual is lost to underflow.
_MOST_STEPS = 200


def refine(backup: Backup, values: Floats, tol: float) -> Sweep:
    """Improve V until each state's residual is small beside its own value, or its own rounding."""
    relative, stepper = tol * (1 - backup.gamma) / 8, Stepper(backup, local=True)
    peak = np.abs(values)
    while True:
        sweep = backup.sweep(values)
        size = np.abs(sweep.change)
        states = np.flatnonzero(size > relative * np.abs(values) + _NEGLIGIBLE)
        states = states[size[states] > state_rounding(sweep, states)]
        if states.size == 0 or stepper.exhausted:
            return sweep
        # The rounding of a large value would drown the residual of a small one.
        residual = np.zeros_like(values)
        residual[states] = sweep.change[states]
        values = stepper.advance(sweep, residual, float(size[states].max()), 0.0, 0.0)
        # A value that heads for 0 would otherwise get there only by underflow.
        fading = np.abs(values) < 1e-3 * peak
        values = np.where(fading, 0.0, values)
        peak = np.where(fading, 0.0, np.maximum(peak, np.abs(values)))


def distance_to_bound(
    backup: Backup, centre: Floats, tol: float, finest: float, side: int
) -> Floats | float:
    """How far above (`side` 1) or below (-1) `centre` the fixed point can be, or infinity.

    It solves the model with a small bonus or penalty in each state, until the sweep proves it.
    """
    relative, stepper = tol * (1 - backup.gamma) / 64, Stepper(backup, local=True)
    values, states = np.append(centre, 0.0), np.arange(centre.size)
    least = relative * np.maximum(np.abs(centre), finest) + _NEGLIGIBLE
    for _ in range(_MOST_STEPS):
        sweep = backup.sweep(values)
        rounding, excess = state_rounding(sweep, states), side * sweep.change[:-1]
        if is_bound(sweep, side, rounding):
            return np.asarray(side * (values[:-1] - centre))
        slack = np.maximum(least, rounding)
        missed = np.where(np.abs(excess + 2 * slack) > slack, excess + 2 * slack, 0.0)
        span = float(np.abs(missed).max())
        values = stepper.advance(sweep, np.append(side * missed, 0.0), span, 0.0, 0.0)
    return np.inf
