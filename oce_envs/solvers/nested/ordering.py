"""Numbers the states so that moves are short. That tells how best to solve the equations."""

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np

from oce_envs.arrays import Ints, concatenate_ranges
from oce_envs.solvers.table import Table

SMALL = 128  # Up to this many states, elimination is quick on any graph.
_NARROW = 32  # The widest band for elimination.
_MOST_WORK = 1e10  # States times bandwidth squared. More would keep Ctrl-C waiting.


class Band(NamedTuple):
    """An order of the states in which no move is longer than `width`."""

    order: Ints
    position: Ints
    width: int
    has_hubs: bool = False
    """Whether it leaves out moves to a state that most lead to, such as a reset."""


class Ordering:
    """Each question is answered once, and only if it is asked."""

    def __init__(self, table: Table) -> None:
        self._table, self._widest = table, int(math.sqrt(_MOST_WORK / table.n_states))

    @cached_property
    def narrow_band(self) -> Band | None:
        """One that suits Gaussian elimination, as those of queues and chains do."""
        if (n_states := self._table.n_states) <= SMALL:
            states = np.arange(n_states, dtype=np.uint32)
            return Band(states, states, n_states - 1)
        widest = min(_NARROW, self._widest)
        if self._spreads(widest + _NARROW // 4) or self._band.width > widest or self._band.has_hubs:
            return None
        return self._band

    @cached_property
    def factorisation_work(self) -> float:
        """About what a sparse factorisation costs. Hubs widen a band, but cause no fill."""
        if self._spreads(self._widest) or self._band.width > self._widest:
            return math.inf
        return self._table.n_states * self._band.width**2

    @cached_property
    def _offsets(self) -> Ints:
        offsets = self._table.offsets
        return np.append(offsets[:: self._table.n_actions], offsets[-1])

    def _spreads(self, crowd: int) -> bool:
        """Whether a few steps from one state reach a crowd of new ones, as in a random graph."""
        offsets, successor = self._offsets, self._table.successor
        seen, front = np.zeros(offsets.size, bool), np.array([offsets.size // 2 - 1])
        for step in range(30):
            reached = successor[concatenate_ranges(offsets[front], offsets[front + 1])[1]]
            front, before = np.unique(reached[~seen[reached]]), front.size
            seen[front] = True
            if front.size > crowd or (step > 2 and front.size <= before):
                break
        return front.size > crowd

    @cached_property
    def _band(self) -> Band:
        """Reverse Cuthill-McKee finds a narrow band, however the states were numbered."""
        from scipy import sparse
        from scipy.sparse.csgraph import reverse_cuthill_mckee

        n_states, successor = self._table.n_states, self._table.successor
        arrays = np.ones(successor.size, bool), successor.astype(np.int32), self._offsets.copy()
        graph = sparse.csr_array(arrays, (n_states + 1, n_states + 1))
        graph.sum_duplicates()
        is_hub = np.bincount(graph.indices, minlength=n_states + 1) > 4 * math.isqrt(n_states) + 64
        is_hub[-1] = True  # The end state takes no part in the equations.
        graph.data[is_hub[graph.indices]] = False
        graph.eliminate_zeros()
        order = reverse_cuthill_mckee(graph)
        order, position = order[order != n_states].astype(np.uint32), np.empty(n_states, np.int32)
        position[order] = np.arange(n_states)
        moves = np.repeat(position, np.diff(graph.indptr[:-1])) - position[graph.indices]
        width = int(np.abs(moves).max(initial=0))
        return Band(order, position.view(np.uint32), width, bool(is_hub[:-1].any()))
