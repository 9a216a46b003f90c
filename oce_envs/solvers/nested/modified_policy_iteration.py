"""The method that a large model tries first. It suits all but those that mix slowly.

It takes Newton steps on the greedy policy, and solves each one's equations, x = b + W x, only
roughly, by a few Jacobi sweeps. Between full sweeps it looks at the contending actions alone.

The number of sweeps is a trust region. It grows while the linear equations predict the next
residual, and shrinks when they do not. Without that, the agent and the risk overshoot each other.
Once they predict well, a Krylov method finishes what the sweeps are slow at.
"""

import itertools
import math

import numpy as np

from oce_envs.arrays import TINY, Floats, Ints
from oce_envs.jit import compiled
from oce_envs.solvers.nested.backup import Backup, Sweep
from oce_envs.solvers.nested.contenders import Contenders
from oce_envs.solvers.nested.krylov import krylov
from oce_envs.solvers.nested.linearisation import LinearRows, linearise

_FIRST_SWEEPS, _MOST_SWEEPS = 4.0, 200.0
_TRUSTED, _GOOD, _BAD = 0.1, 0.25, 0.55  # Errors of a prediction, as shares of the last residual.
_GROWTH = 1.6
_MOST_SETBACKS, _MOST_KRYLOV_STEPS = 25, 12
_WINDOW = 30  # Sweeps that must cut the residual by a quarter. They cost less than giving up does.


class ModifiedPolicyIteration:
    """`has_failed` turns true once the model proves to mix slowly, or the steps stop working."""

    def __init__(self, backup: Backup) -> None:
        self.backup, self.has_failed = backup, False
        self._is_solved = self._needs_krylov = False
        n_rows = backup.table.n_states if backup.has_choice else backup.outside.size
        self._linear = LinearRows.empty(n_rows, backup.table.successor.size)
        self._sweeps, self._setbacks = _FIRST_SWEEPS, 0
        self._predicted: Floats | None = None
        self._last_size = self._least_size = math.inf

    def advance(self, sweep: Sweep, span: float, needed: float) -> Floats:
        """Better values than the sweep's."""
        values = sweep.values
        if not self.backup.has_choice:
            return values + self._step(linearise(sweep, out=self._linear), sweep.change, needed)
        if self._size(sweep.change) > 2 * self._last_size:  # The contenders were out of date.
            self._predicted, self._least_size = None, math.inf
        contenders = Contenders(sweep, span)
        for done in itertools.count():
            change = contenders.linearise(values, self._linear)
            values = values + self._step(self._linear, change, needed)
            # As the values move by a share of the margin, other actions catch up.
            moved = self._size(values - sweep.values)
            missed = moved * (moved / max(contenders.margin, moved, TINY)) ** 3
            if self.has_failed or self._is_solved or (done and self._last_size < missed):
                break
        contenders.return_hints()
        return values

    def _size(self, change: Floats) -> float:
        """The mean size of a change. Unless episodes end, a constant counts for nothing."""
        centre = 0.0 if self.backup.table.ends else change[:-1].sum() / (change.size - 1)
        return float(np.abs(change[:-1] - centre).sum()) / (change.size - 1)

    def _step(self, rows: LinearRows, change: Floats, needed: float) -> Floats:
        error = self._judge(change)
        span = float(np.ptp(change if self.backup.table.ends else change[:-1]))
        goal = max(needed, span * min(0.2, error * error / 4))
        is_trusted = error < _TRUSTED and self._sweeps > _WINDOW
        most = self._sweeps if not is_trusted else _FIRST_SWEEPS if self._needs_krylov else _WINDOW
        # Rows of few entries make cycles, which full steps would go round for ever.
        is_thin = (rows.stop - rows.start).sum() < 3 * rows.start.size
        pace = 1.0 if not is_thin else 0.9 if error < _TRUSTED else 0.7
        step, spans = self._jacobi(rows, change, goal, most, pace)
        self._is_solved = spans[-1] <= needed
        is_slow = spans[-1] > max(goal, span * 0.9 ** len(spans))
        self.has_failed = (
            self._setbacks > _MOST_SETBACKS
            or (is_trusted and _is_stuck(spans))
            or (is_slow and self.backup.ordering.narrow_band is not None)
        )
        if is_trusted and spans[-1] > 30 * goal and not self.has_failed:
            self._needs_krylov, self._predicted = True, np.zeros(change.size)
            x = step / span  # So that its products cannot underflow.
            self.has_failed = _MOST_KRYLOV_STEPS in krylov(rows, change / span, x, goal / span / 2)
            self._is_solved, step = goal == needed, span * x
        return step

    def _judge(self, change: Floats) -> float:
        """The error of the last prediction, which sets the number of sweeps."""
        size, error = self._size(change), (_GOOD + _BAD) / 2
        if self._predicted is not None:
            error = self._size(change - self._predicted) / (self._last_size or math.inf)
        if error < _GOOD:
            self._sweeps = min(self._sweeps * max(_GROWTH, _GOOD / max(error, 0.03)), _MOST_SWEEPS)
        elif error > _BAD:
            self._sweeps = max(self._sweeps / _GROWTH, 2)
        self._setbacks = 0 if size < 0.7 * self._least_size else self._setbacks + 1
        self._last_size, self._least_size = size, self._least_size if self._setbacks else size
        return error

    def _jacobi(
        self, rows: LinearRows, b: Floats, goal: float, most: float, pace: float
    ) -> tuple[Floats, list[float]]:
        """Sweep until the residual spans `goal`, or about `most` times. Give each span too."""
        pool, ends = self.backup.pool, self.backup.table.ends
        x, y, order = np.zeros_like(b), pace * b, _by_length(rows.stop - rows.start)
        cuts = [order.size * lane // pool.size for lane in range(pool.size + 1)]
        shares, earlier = [order[i:j] for i, j in itertools.pairwise(cuts)], x

        def run(states: Ints) -> tuple[float, float]:
            return _sweep(*rows[:4], states, b, pace, x, y)

        spans: list[float] = []
        while True:
            x, y = y, x
            lows, highs = zip(*pool.map(run, shares), *[(0.0, 0.0)] * ends, strict=True)
            spans.append(max(highs) - min(lows))
            if not spans[-1] > goal or len(spans) > most or _is_stuck(spans):
                self._predicted = (y - x) / pace
                return x if spans[-1] > goal else y, spans
            # As episodes end, the residual comes to keep its shape and fade. That sums outright.
            if ends and len(spans) % 4 == 3:
                earlier = y - x
            elif ends and len(spans) % 4 == 0:
                rate, step = spans[-1] / spans[-2], y - x
                is_steady = np.abs(step - rate * earlier).max() < (1 - rate) * spans[-1] / 2
                if is_steady and rate < 1 - 1 / self._sweeps:
                    y += rate / (1 - rate) * step


def _is_stuck(spans: list[float]) -> bool:
    return len(spans) > _WINDOW and spans[-1] > 0.75 * spans[-1 - _WINDOW]


@compiled
def _by_length(lengths: Ints) -> Ints:
    """Nearby rows, by counting sort. A loop over rows of mixed lengths would be mispredicted."""
    order, places = np.empty(lengths.size, np.uint32), np.empty(33, np.uint32)
    for first in range(0, lengths.size, 512):
        rows = range(np.uint32(first), np.uint32(min(first + 512, lengths.size)))
        for length in range(33):
            places[length] = 0 if length else first
        for s in rows:
            places[np.uint32((lengths[s] & 31) + 1)] += 1
        for length in range(32):
            places[length + 1] += places[length]
        for s in rows:
            order[places[np.uint32(lengths[s] & 31)]] = s
            places[np.uint32(lengths[s] & 31)] += 1
    return order


@compiled
def _sweep(
    start: Ints,
    stop: Ints,
    column: Ints,
    weight: Floats,
    states: Ints,
    b: Floats,
    pace: float,
    x: Floats,
    y: Floats,
) -> tuple[float, float]:
    low, high = np.inf, -np.inf
    for s in states:
        total = b[s]
        for k in range(start[s], stop[s]):
            total += weight[k] * x[column[k]]
        moved = total - x[s]
        y[s] = x[s] + pace * moved
        low, high = moved if moved < low else low, moved if moved > high else high
    return low, high
