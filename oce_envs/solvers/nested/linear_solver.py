"""Solves x = b + W x by the method that suits the model's graph. Nothing here has to be exact.

Gaussian elimination suits a small model, or one whose states can be numbered so that all moves
are short. Otherwise a Krylov method runs and, where that is slow on a graph like a grid, SuperLU.
"""

import math
from typing import Any

import numpy as np

from oce_envs.arrays import Floats, Ints, concatenate_ranges
from oce_envs.jit import compiled
from oce_envs.solvers.nested.backup import Backup
from oce_envs.solvers.nested.krylov import krylov
from oce_envs.solvers.nested.linearisation import LinearRows

_TRIAL_STEPS, _MOST_STEPS = 12, 200  # Of the Krylov method: before a look at the graph, and in all.


class LinearSolver:
    def __init__(self, backup: Backup) -> None:
        self._ordering, self.band = backup.ordering, backup.ordering.narrow_band
        self._entries = backup.table.successor.size / backup.table.n_actions
        self.cost = 0.0
        """About how many steps of the Krylov method the last solve was worth."""
        self._has_factorised = False

    def solve(self, rows: LinearRows, b: Floats, x: Floats, goal: float) -> None:
        """Improve x, in place, towards a residual of `goal`."""
        if self.band is not None:
            order, position, width, _ = self.band
            if _eliminate(*rows[:4], order, position, np.zeros((order.size, 2 * width + 2)), b, x):
                return
            self.band = None
        self.cost, self._has_factorised, is_hard = 0.0, False, self._has_factorised
        for steps in krylov(rows, b, x, goal):
            if steps >= (_TRIAL_STEPS / 4 if is_hard else _TRIAL_STEPS):
                direct = self._ordering.factorisation_work / (300 * self._entries)
                if direct < math.inf and (is_hard or steps >= min(direct, _MOST_STEPS)):
                    x[:-1] = _factorise(rows).solve(b[:-1])
                    self.cost, self._has_factorised = max(steps, direct), True
                if self._has_factorised or steps >= _MOST_STEPS:
                    return
            self.cost = steps + 1


def _factorise(rows: LinearRows) -> Any:
    from scipy import sparse
    from scipy.sparse.linalg import splu

    offsets, entries = concatenate_ranges(rows.start.astype(np.int64), rows.stop)
    shape = rows.start.size, rows.start.size
    matrix = sparse.csr_array((rows.weight[entries], rows.column[entries], offsets), shape)
    # The matrix is diagonally dominant, so it needs no pivoting.
    system = sparse.csc_array(sparse.eye_array(shape[0]) - matrix)
    return splu(system, "MMD_AT_PLUS_A", diag_pivot_thresh=0, options={"SymmetricMode": True})


@compiled
def _eliminate(
    start: Ints,
    stop: Ints,
    column: Ints,
    weight: Floats,
    order: Ints,
    position: Ints,
    band: Floats,
    b: Floats,
    x: Floats,
) -> bool:
    """Row i of `band` holds W from column i - half to i + half, and then b.

    Without pivoting, no large value spills into a state that does not lead to it. LAPACK's banded
    solver pivots, and is several times slower on a narrow band.

    It gives up if W has left the band, which a table that adapts to the values can cause.
    """
    n, half = order.size, band.shape[1] // 2 - 1
    last = 2 * half + 1
    for i in range(n):
        s = order[i]
        band[i, last] = b[s]
        for k in range(start[s], stop[s]):
            entry = np.uint32(position[column[k]] + half - i)
            if entry >= last:
                return False
            band[i, entry] += weight[k]
        reach = np.uint32(half - i if i < half else 0)
        for place in range(reach, np.uint32(half)):
            j = np.uint32(i + place - half)
            factor = band[i, place] * band[j, half]
            if factor != 0:
                for step in range(
                    np.uint32(1), np.uint32((half if half < n - j else n - j - 1) + 1)
                ):
                    band[i, np.uint32(place + step)] += factor * band[j, np.uint32(half + step)]
                band[i, last] += factor * band[j, last]
        band[i, half] = 1 / (1 - band[i, half])
    for i in range(n - 1, -1, -1):
        total = band[i, last]
        for step in range(1, (half if half < n - i else n - i - 1) + 1):
            total += band[i, half + step] * band[i + step, last]
        band[i, last] = x[order[i]] = total * band[i, half]
    return True
