"""Checks on arguments. Each returns the clean value, or raises a ValueError that names it."""

import math
import operator
import os
from collections.abc import Collection
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from oce_envs.arrays import Floats, Ints

PathLike = str | os.PathLike[str]

MAX_ENTRIES = 250_000_000
"""The most outcomes, and the most states x actions, that a model or a file may hold."""

MAX_DRAWS = 2**53
"""The most samples per state-action pair. Beyond it, floats cannot hold the counts."""

SUM_TOLERANCE = 1e-5
"""Probabilities whose sum is this close to 1 were rounded, and are renormalised."""


class NotTabular(ValueError):
    """An environment or a policy is valid, but no table describes it. It can still be played."""


def check_number(
    name: str, value: Any, low: float = -math.inf, high: float = math.inf, ends: str = "()"
) -> float:
    """A finite number in an interval, whose `ends` are "()", "[]", "(]" or "[)"."""
    if isinstance(value, np.ndarray) and value.ndim == 0:
        value = value.item()
    if isinstance(value, Real) and not isinstance(value, bool):
        number = float(value)
        above = number >= low if ends[0] == "[" else number > low
        below = number <= high if ends[1] == "]" else number < high
        if above and below and math.isfinite(number):
            return number
    raise ValueError(
        f"{name} must be a number in {ends[0]}{low:g}, {high:g}{ends[1]}, not {value!r}"
    )


def check_flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise ValueError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def check_count(name: str, value: Any, low: int = 1, high: float = math.inf) -> int:
    """A whole number from `low` to `high`. A float such as 1e6 will do."""
    whole = isinstance(value, Real) and not isinstance(value, bool) and value % 1 == 0
    if whole and low <= value <= high:
        return int(value)
    span = f"of at least {low}" if high == math.inf else f"from {low} to {int(high):,}"
    raise ValueError(f"{name} must be a whole number {span}, not {value!r}")


def check_choice(name: str, value: Any, choices: Collection[str]) -> None:
    """Refuse anything but one of these strings."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}, not {value!r}")


def check_index(name: str, value: Any, size: int, first: int = 0) -> int:
    """The position of `value` among `size` integers that start at `first`."""
    try:
        index = operator.index(value) - first
    except TypeError:
        raise ValueError(f"{name} must be an integer, not {value!r}") from None
    if not 0 <= index < size:
        raise ValueError(f"{name} {value} is out of range: {first} to {first + size - 1}")
    return index


def check_floats(name: str, values: ArrayLike) -> Floats:
    """An array of float64, copied only if it must be."""
    try:
        return np.asarray(values, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be an array of numbers: {error}") from None


def check_exact(name: str, values: ArrayLike, dtype: Any) -> NDArray[Any]:
    """A contiguous array of this type, copied only if it must be. No integer or flag may change."""
    array = np.asarray(values)
    if array.dtype.kind not in "biuf":
        array = check_floats(name, array)
    with np.errstate(invalid="ignore"):
        converted = np.ascontiguousarray(array, dtype)
    narrowed = converted.dtype != array.dtype and converted.dtype.kind != "f"
    if narrowed and (changed := converted != array).any():
        position = int(changed.argmax())
        raise ValueError(
            f"{name}[{position}] is {array.flat[position]}, which is out of range: "
            f"it must be a whole number that fits the type {converted.dtype}"
        )
    return converted


def check_indices(
    name: str, values: ArrayLike, size: int, first: int = 0, *, copy: bool = True
) -> Ints:
    """`check_index` for an array. Floats that are whole numbers will do.

    Without `copy`, signed integers from 0 are returned as they are, and not as new int64.
    """
    array = np.asarray(values)
    if array.dtype.kind not in "iu":
        array = check_floats(name, array)
    bad = (array < first) | (array >= first + size)
    if array.dtype.kind == "f":
        bad |= array != np.floor(array)
    if bad.any():
        position = int(bad.argmax())
        raise ValueError(
            f"{name}[{position}] is {array.flat[position]}, which is out of range: "
            f"it must be a whole number from {first} to {first + size - 1}"
        )
    return array.astype(np.int64) - first if copy or first or array.dtype.kind != "i" else array


def check_distribution(name: str, values: ArrayLike, size: int) -> Floats:
    """A vector of `size` probabilities, renormalised if it was rounded."""
    probs = check_floats(name, values)
    if probs.shape != (size,):
        raise ValueError(f"{name} must have shape ({size},), not {probs.shape}")
    if not (probs >= 0).all():
        position = int((probs >= 0).argmin())
        raise ValueError(f"{name}[{position}] is {probs[position]}, which is not a probability")
    total = float(probs.sum())
    if not abs(total - 1) <= SUM_TOLERANCE:
        raise ValueError(f"{name} sums to {total:.8g}, not 1")
    # Leaving a normalised vector alone lets a saved model load back bit for bit.
    return probs / total if abs(total - 1) > 1e-14 else probs.copy()
