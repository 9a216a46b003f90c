"""Names for the array types that the project passes around."""

from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[np.float64]
Ints: TypeAlias = NDArray[np.integer[Any]]
Bools: TypeAlias = NDArray[np.bool_]

Array = TypeVar("Array", bound=NDArray[Any])

EPSILON = 2.0**-52
"""The spacing of floats at 1, which is twice the relative error of one operation."""

TINY = 2.0**-1022
"""The least float that has full precision."""


def read_only(array: Array) -> Array:
    """A view of `array` that cannot be written to."""
    view = array.view()
    view.flags.writeable = False
    return view


def concatenate_ranges(starts: Ints, stops: Ints) -> tuple[Ints, Ints]:
    """The offsets of some ranges once they lie side by side, and the integers in them."""
    sizes = stops - starts
    offsets = np.append(0, np.cumsum(sizes))
    return offsets, np.repeat(starts - offsets[:-1], sizes) + np.arange(offsets[-1])


def stable_order(*keys: NDArray[Any]) -> Ints:
    """`np.lexsort`, but with the main key first. A key holds integers from 0, or floats but no NaN.

    NumPy sorts values many times faster than it finds a stable order. So this is a radix sort, in
    which each pass sorts words that hold a digit above the row's position.
    """
    size = keys[0].size
    low, order, rises = size.bit_length(), None, True
    for key in reversed(keys):
        rises = (key[1:] > key[:-1]) | ((key[1:] == key[:-1]) & rises)
    for key in () if np.all(rises) else reversed(keys):
        if key.dtype.kind == "f":  # The bits of floats, changed so that they rise with them.
            key = np.add(key, 0.0, dtype=np.float64).view(np.int64)
            key ^= (key >> 63) | np.int64(-(2**63))
        key = key.astype(np.int64, copy=False).view(np.uint64)
        for shift in range(0, int(key.max(initial=0)).bit_length(), 64 - low):
            words = (key if order is None else key.take(order)) >> shift
            words <<= low
            words |= np.arange(size, dtype=np.min_scalar_type(size))
            words.sort()
            words &= (1 << low) - 1
            order = words.view(np.int64) if order is None else order.take(words.view(np.int64))
    return np.arange(size) if order is None else order
