"""The derivative of the backup: each outcome's weight under the risk, discounted."""

from typing import NamedTuple

import numpy as np

from oce_envs.arrays import Floats, Ints, concatenate_ranges
from oce_envs.jit import compiled
from oce_envs.solvers.nested.backup import Backup, Block, Sweep


class LinearRows(NamedTuple):
    """A matrix W, whose row i is `start[i]:stop[i]` of `column` and `weight`.

    It is not negative, and its rows sum to less than 1.
    """

    start: Ints
    stop: Ints
    column: Ints
    weight: Floats
    gain: Floats
    """1/(1 - the weight of the row's own state), which solves a self-loop outright."""

    @classmethod
    def empty(cls, n_rows: int, n_entries: int) -> "LinearRows":
        start, stop = np.empty((2, n_rows), np.uint32)
        column, weight = np.empty(n_entries, np.uint32), np.empty(n_entries)
        return cls(start, stop, column, weight, np.empty(n_rows))

    def select(self, rows: Ints) -> "LinearRows":
        return LinearRows(self.start[rows], self.stop[rows], *self[2:4], self.gain[rows])

    def renumbered(self, order: Ints, position: Ints) -> "LinearRows":
        """A copy whose state i is this one's `order[i]`, and whose rows lie side by side."""
        each = self.start.size // order.size
        rows = self.select((order[:, None] * each + np.arange(each)).ravel())
        offsets, entries = concatenate_ranges(rows.start.astype(np.int64), rows.stop)
        offsets, column = offsets.astype(np.uint32), position.take(self.column.take(entries))
        return LinearRows(offsets[:-1], offsets[1:], column, self.weight.take(entries), rows.gain)

    def store(self, backup: Backup, block: Block, rows: Ints, weights: Floats) -> None:
        """Take in these rows of the block, of which each of its states has the same number."""
        first, last, base, _, successor, _, (offsets, *_) = block
        place = first, rows.size // (last - first), base, backup.gamma, backup.mixture
        _store(rows, offsets, successor, weights, backup.table.rewards_vary, *place, *self)


def linearise(
    sweep: Sweep, every_action: bool = False, out: LinearRows | None = None
) -> LinearRows:
    """One row for each pair. Under a mixture, there is one for each state unless `every_action`.

    The result lives in `out`, if that is given, until it is used again.
    """
    backup, n_actions = sweep.backup, sweep.backup.table.n_actions
    backup.adapt(sweep.values)
    linear = out or LinearRows.empty(backup.outside.size, backup.table.successor.size)

    def run(lane: list[Block]) -> None:
        for block in lane:
            weights, n_rows = np.empty(block.successor.size), block.rows.hints.size
            block.measure(backup.risk, sweep.values, backup.gamma, np.zeros(n_rows), weights)
            linear.store(backup, block, np.arange(n_rows, dtype=np.uint32), weights)

    backup.pool.map(run, backup.lanes)
    if every_action or not backup.mixture.size:
        return linear
    # A state's rows lie side by side, and together are its mixed row.
    gain = 1 / (1 - (1 - 1 / linear.gain).reshape(-1, n_actions).sum(axis=1))
    start, stop = linear.start[::n_actions].copy(), linear.stop[n_actions - 1 :: n_actions].copy()
    return LinearRows(start, stop, linear.column, linear.weight, gain)


@compiled
def _store(
    rows: Ints,
    offsets: Ints,
    successor: Ints,
    weights: Floats,
    merges: bool,
    first: int,
    each: int,
    base: int,
    gamma: float,
    mixture: Floats,
    start: Ints,
    stop: Ints,
    column: Ints,
    weight: Floats,
    gain: Floats,
) -> None:
    """Store `each` of `rows` for every state from `first` on, in the entries from `base` on.

    Weights of 0 are left out, and so is the end state. It `merges` outcomes that differ
    only in their reward.
    """
    end_state, free, one = np.uint32(start.size // each), np.uint64(base), np.uint64(1)
    for s in range(rows.size // each):
        own = np.uint32(first + s)
        for a in range(each):
            source, row = rows[np.uint32(s * each + a)], np.uint32((first + s) * each + a)
            scale = gamma * mixture[row] if mixture.size else gamma
            start[row], stay = free, 0.0
            for k in range(offsets[source], offsets[source + 1]):
                w, reached = scale * weights[k], successor[k]
                if reached == own:
                    stay += w
                if merges and free > start[row] and column[free - one] == reached:
                    weight[free - one] += w
                    continue
                column[free], weight[free] = reached, w
                free += np.uint64((w > 0) & (reached != end_state))
            stop[row], gain[row] = free, 1 / (1 - (stay if stay < gamma else gamma))
