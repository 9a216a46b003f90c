"""The few actions of each state that may prove best, which cost less to back up than all do."""

import math

import numpy as np

from oce_envs.arrays import Floats, Ints
from oce_envs.jit import compiled
from oce_envs.solvers.nested.backup import Block, Sweep, split
from oce_envs.solvers.nested.linearisation import LinearRows


class Contenders:
    """A copy of the rows whose Q was within `margin` of the best in one sweep."""

    def __init__(self, sweep: Sweep, span: float) -> None:
        tie = 1e-14 * max(sweep.most_value, -sweep.least_value)
        self.margin = min(3 * span, _affordable_margin(sweep, tie))
        self.backup = backup = sweep.backup
        self._kept, self._first_rows = _keep(sweep.q_values, sweep.choice, self.margin, tie)
        self._outside, self._hints = backup.outside.take(self._kept), backup.hints.take(self._kept)
        offsets, *columns = backup.table.rows_of(self._kept, bool(backup.inside.size))
        self._lanes = split(backup.pool, self._first_rows, offsets, columns, self._hints)

    def linearise(self, values: Floats, out: LinearRows) -> Floats:
        """Put the best contenders' rows in `out`, and return their Q less `values`."""
        backup, change = self.backup, np.zeros(values.size)

        def run(lane: list[Block]) -> None:
            for block in lane:
                risks, weights = np.zeros(block.rows.hints.size), np.empty(block.successor.size)
                block.measure(backup.risk, values, backup.gamma, risks, weights)
                first_rows = self._first_rows[block.first : block.last + 1]
                terms = self._outside[block.pairs], backup.gamma, risks
                best = _best_rows(first_rows, *terms, change[block.first : block.last])
                out.store(backup, block, best, weights)

        backup.pool.map(run, self._lanes)
        change -= values
        return change

    def return_hints(self) -> None:
        """Let the full backup's kernel start from what these rows have learned."""
        self.backup.hints[self._kept] = self._hints


def _affordable_margin(sweep: Sweep, tie: float) -> float:
    """How far behind the best an action may be, if about the root of their number are kept."""
    stride = max(1, sweep.q_values.size // 2000)
    behind = sweep.improved[:-1:stride, None] - sweep.q_values[::stride]
    rank = int((math.sqrt(behind.shape[1]) - 1) * behind.shape[0])
    behind = behind[behind > tie]
    return float(np.partition(behind, rank)[rank]) if rank < behind.size else math.inf


@compiled
def _keep(q: Floats, choice: Ints, margin: float, tie: float) -> tuple[Ints, Ints]:
    """The rows to keep, and where each state's begin. A tie is most often a repeated action."""
    n_states, n_actions = q.shape
    kept, first_rows = np.empty(q.size, np.uint32), np.empty(n_states + 1, np.uint32)
    count = first_rows[0] = np.uint32(0)
    for s in range(n_states):
        chosen = choice[s]
        best = last = q[s, chosen]
        for a in range(n_actions):
            value, kept[count] = q[s, a], s * n_actions + a
            is_rival = (value > best - margin) & (value < best - tie) & (abs(value - last) > tie)
            count, last = np.uint32(count + (is_rival | (a == chosen))), value
        first_rows[s + 1] = count
    return kept[:count], first_rows


@compiled
def _best_rows(
    first_rows: Ints, outside: Floats, gamma: float, risks: Floats, improved: Floats
) -> Ints:
    """Each state's row of greatest Q. That Q goes in `improved`, or 0 if there is no action."""
    best_rows = np.empty(improved.size, np.uint32)
    for s in range(improved.size):
        best, best_row = -np.inf, np.uint32(first_rows[s] - first_rows[0])
        for row in range(best_row, np.uint32(first_rows[s + 1] - first_rows[0])):
            value = outside[row] + gamma * risks[row]
            best, best_row = (value, np.uint32(row)) if value > best else (best, best_row)
        best_rows[s], improved[s] = best_row, best if best > -np.inf else 0.0
    return best_rows
