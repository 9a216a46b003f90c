"""Proposes the next values for the planner. Only speed depends on it."""

import math

import numpy as np

from oce_envs.arrays import Floats
from oce_envs.solvers.nested.backup import Backup, Sweep
from oce_envs.solvers.nested.modified_policy_iteration import ModifiedPolicyIteration
from oce_envs.solvers.nested.ordering import SMALL
from oce_envs.solvers.nested.strategy_iteration import StrategyIteration

PATIENCE = 30
"""The steps without progress after which value iteration takes over."""

_FEW_OUTCOMES = 20_000  # Up to this size, the number of steps matters more than their cost.


class Stepper:
    """Modified policy iteration while it makes headway, and then strategy iteration.

    If that stalls, as it can for a measure that is not concave, value iteration takes over from
    the best values so far until it has done better.
    """

    def __init__(self, backup: Backup, local: bool = False) -> None:
        """A `local` stepper moves a value only if it leads to a state that has a residual."""
        self.backup, self.stalls, self._is_local = backup, 0, local
        is_large = backup.table.n_states > SMALL and backup.table.successor.size > _FEW_OUTCOMES
        self._quick = ModifiedPolicyIteration(backup) if is_large and not local else None
        self._steady: StrategyIteration | None = None
        self._least_span = self._least_total = math.inf
        self._best_values = np.empty(0)

    @property
    def exhausted(self) -> bool:
        """Whether even value iteration makes no progress, which only rounding can cause."""
        gamma = self.backup.gamma
        return self.stalls > 2 * PATIENCE + 2 / (1 - gamma if gamma < 1 else 1e-3)

    def advance(
        self, sweep: Sweep, change: Floats, span: float, needed: float, shift: float
    ) -> Floats:
        """The next V, after a sweep whose residual is taken to be `change`, and to span `span`."""
        plain = sweep.values + change
        plain[:-1] += shift
        self.stalls += 1
        if span < 0.7 * self._least_span:
            self._least_span, self._best_values, self.stalls = span, plain, 0
        elif self._steady is not None and self.stalls < PATIENCE:
            # Strategy iteration lowers the values steadily, even while the residual does not fall.
            total = float(sweep.values.sum())
            if total < self._least_total - 1e-12 * abs(total):
                self._least_total, self.stalls = total, 0
        if self.stalls >= PATIENCE:
            self._quick = None
            return plain if self.stalls > PATIENCE else self._best_values
        values = self._accelerate(sweep, change, span, needed)
        return values if np.isfinite(values).all() else plain

    def _accelerate(self, sweep: Sweep, change: Floats, span: float, needed: float) -> Floats:
        if self._quick is not None:
            values = self._quick.advance(sweep, span, needed)
            self._quick = (
                None if self._quick.has_failed or self.stalls > PATIENCE / 4 else self._quick
            )
            return values
        self._steady = self._steady or StrategyIteration(self.backup, self._is_local)
        return self._steady.advance(sweep, change, span, needed)


def approximate(backup: Backup, goal: float) -> Floats:
    """Values (S + 1,) whose residual spans about `goal`, or rounding. Nothing is proven."""
    values, stepper = np.zeros(backup.table.n_states + 1), Stepper(backup)
    if not backup.table.reward.size:
        return values
    while True:
        sweep = backup.sweep(values)
        span = max(sweep.most_change, 0) - min(sweep.least_change, 0)
        needed = max(goal, 1e-12 * max(sweep.most_value, -sweep.least_value))
        if span <= needed or stepper.stalls > PATIENCE:
            return sweep.improved
        values = stepper.advance(sweep, sweep.change, span, needed, 0.0)
