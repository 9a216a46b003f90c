"""The fixed point of a backup, with a proven bound on its error.

T is monotone, and T(V + c) = TV + gamma*c. So with d = TV - V and H = 1/(1 - gamma), the
fixed point lies between TV + gamma*H*min d and TV + gamma*H*max d, whatever produced V. If
episodes end, the end state adds its own d = 0. A sweep that rounds by e widens both sides by H*e.
"""

import math
from typing import NamedTuple

import numpy as np

from oce_envs import progress
from oce_envs.arrays import EPSILON, Floats
from oce_envs.planning import linear
from oce_envs.planning.backup import Backup

_SMALL = 500  # Up to this many states, solving each linear system in full costs next to nothing.
_FEWEST_SWEEPS = 6
_PATIENCE = 30


class FixedPoint(NamedTuple):
    values: Floats
    q_values: Floats
    error_bound: float
    tie: float
    """Q-values this close count as equal. Choosing among them costs a few tolerances at most."""


def unreachable(tol: float, error_bound: float, scale: float) -> ValueError:
    return ValueError(
        f"tol={tol:g} is out of reach: rounding in this model, at this gamma, leaves an error "
        f"bound of {error_bound:.2g}. Pass tol={2 * error_bound / scale:.1g} or more"
    )


def fixed_point(
    backup: Backup, tol: float, start: Floats | None = None, *, strict: bool = True
) -> FixedPoint:
    """Iterate until the bound is within tol * max(1, max |V|).

    If rounding forbids that, raise or, unless `strict`, return the bound that was reached.
    """
    gamma, ends = backup.gamma, backup.table.ends
    horizon = 1 / (1 - gamma)
    reach = gamma * horizon
    if backup.table.largest_reward * horizon > 1e300:
        raise ValueError("the values may overflow a float; scale the rewards down")
    values = np.zeros(backup.table.n_states + 1) if start is None else np.append(start, 0.0)
    stepper = _Stepper(backup)
    first_span, sweeps_in_noise = 0.0, 0
    while True:
        low, high, least, most = backup.sweep(values)
        if ends:
            low, high = min(low, 0.0), max(high, 0.0)
        # Moving to the interval's middle would disturb exact zeros, so it must be worth it.
        centre = 0.0 if ends or abs(low + high) <= 2 * (high - low) else (low + high) / 2
        span, shift = high - low, reach * centre
        scale = max(1.0, abs(least + shift), abs(most + shift))
        target = tol * scale
        magnitude = max(-least, most) + max(-low, high)
        error = reach * max(high - centre, centre - low)
        noise = backup.rounding(values, magnitude, math.inf)
        stalled = stepper.stalls >= _PATIENCE
        if error <= target or span <= 4 * noise or stalled:
            noise = backup.rounding(values, magnitude, target / horizon / 2)
            floor = horizon * noise + 4 * EPSILON * abs(shift)
            sweeps_in_noise += span <= 4 * noise
            hopeless = stepper.exhausted or sweeps_in_noise > (2 if floor > target else _PATIENCE)
            if stalled and floor > (target if strict else 1e-6 * scale):
                hopeless = True  # So close to gamma = 1, rounding also wrecks the steps.
            error += floor
            if error <= target or (hopeless and not strict):
                tie = 2 * min(error, noise + target / horizon)
                return FixedPoint(backup.improved[:-1] + shift, backup.q_values + shift, error, tie)
            if hopeless:
                raise unreachable(tol, floor if floor > target else error, scale)
        needed = target / horizon / 2
        first_span = first_span or span
        if needed < span < first_span:
            progress.report("Planning", math.log(span / first_span) / math.log(needed / first_span))
        values = stepper.advance(values, span, needed, shift)


class _Stepper:
    """Chooses the next V. Only speed depends on it, and it falls back on value iteration.

    It takes Newton steps on the greedy policy while they work. They can crawl, or cycle, because
    the risk acts as an opponent. It then fixes the opponent's weights and solves the risk-neutral
    problem that is left, as in Hoffman and Karp's method for games.
    """

    def __init__(self, backup: Backup) -> None:
        self.backup = backup
        self.small = backup.table.n_states <= _SMALL
        self.every_action = False
        self.last_span = self.record = math.inf
        self.record_values = backup.improved
        self.stalls = self.slow_steps = 0
        self.sweeps = _FEWEST_SWEEPS
        # Plain sweeps need H/3 steps to set a record, so a long horizon earns more patience.
        self.patience = _PATIENCE + min(int(0.05 / (1 - backup.gamma)), 1000)
        self.falling_back = False

    @property
    def exhausted(self) -> bool:
        """Whether even plain sweeps have set no record, which only rounding can cause."""
        return self.stalls > 2 * self.patience + 2 + 2 / (1 - self.backup.gamma)

    def advance(self, values: Floats, span: float, needed: float, shift: float) -> Floats:
        backup = self.backup
        plain = backup.improved + shift
        plain[-1] = 0.0
        if span < 0.7 * self.record:
            self.record, self.record_values, self.stalls = span, plain, 0
            self.falling_back = False
        else:
            self.stalls += 1
        if self.falling_back:
            return plain
        if self.stalls > self.patience:
            # From the best point so far, plain sweeps are sure to set a record.
            self.falling_back, self.patience = True, max(_PATIENCE, self.patience // 2)
            return self.record_values
        stuck = self.stalls >= (2 if self.slow_steps >= 2 else 8)
        self.every_action |= stuck and backup.table.n_actions > 1 and backup.mixture.size == 0

        # Trust the linearisation as far as the last step has earned.
        ratio = span / self.last_span if self.last_span else 1.0
        self.last_span = span
        if ratio < 0.5:
            self.sweeps = min(2 * self.sweeps, 200)
        elif ratio > 0.8:
            self.sweeps = max(self.sweeps // 2, _FEWEST_SWEEPS)
        goal = max(needed / 2, span * min(0.05, max(ratio**2 / 4, 1e-3)))
        if self.small:
            goal = 1e-14 * float(np.abs(backup.change).max())
        step = self._step(values, goal)
        return values + step if np.isfinite(step).all() else plain

    def _step(self, values: Floats, goal: float) -> Floats:
        backup, change = self.backup, self.backup.change
        rows = backup.linearise(values, self.every_action)
        steps = 50 if self.small else int(4 * 1.5 ** min(self.slow_steps, 16))
        if self.every_action:
            self.slow_steps += 1
            advantage = (backup.q_values - values[:-1, None]).ravel()
            return linear.best_response(rows, advantage, backup.table.n_states, goal, steps)
        if self.small:
            step = np.zeros_like(values)
        else:
            ends, crew = backup.table.ends, backup.crew
            step, slow = linear.jacobi(rows, change, goal, self.sweeps, backup.gamma, ends, crew)
            if not slow:
                # Without damping, the agent and the risk overshoot each other.
                return step if self.sweeps > _FEWEST_SWEEPS else change + 0.6 * (step - change)
        self.slow_steps += 1
        linear.krylov(rows, change, step, goal / 2, steps)
        return step
