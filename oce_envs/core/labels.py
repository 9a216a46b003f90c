"""Labels: what users call their states and actions. A label is any hashable value."""

import contextlib
import itertools
import json
import numbers
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np

from oce_envs.arrays import Ints

Label: TypeAlias = Any
Labels = Sequence[Label]

_PLAIN = {int, str}


def is_integer(value: Any) -> bool:
    """Whether this is one integer, of Python or of NumPy."""
    if isinstance(value, np.ndarray):
        return value.ndim == 0 and value.dtype.kind in "iu"
    return isinstance(value, numbers.Integral)


def check_labels(name: str, labels: Iterable[Label]) -> Labels:
    """Distinct hashable values, as a range or a tuple. NumPy's scalars become Python's."""
    if isinstance(labels, range):
        return labels
    clean = tuple(labels)
    try:
        if not flat_types(clean) <= _PLAIN:
            clean = tuple(map(_plain, clean))
        distinct = len(set(clean))
    except TypeError as error:
        raise ValueError(f"{name} must be hashable, such as tuples: {error}") from None
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None
    if distinct < len(clean):
        raise ValueError(f"{name} must be distinct")
    return clean


def flat_types(labels: Labels, container: type = tuple) -> set[type]:
    """The types of the labels or, if all are containers, of their parts. Simple ones go quickly."""
    types = set(map(type, labels))
    return set(map(type, itertools.chain.from_iterable(labels))) if types == {container} else types


def _plain(label: Label) -> Label:
    if isinstance(label, np.generic):
        label = label.item()
    if isinstance(label, float) and label != label:
        raise ValueError("NaN cannot be a label, since it does not equal itself")
    return tuple(map(_plain, label)) if type(label) is tuple else label


def in_order(labels: Labels) -> tuple[Labels, Ints]:
    """Distinct labels, sorted as far as they can be compared, and the new position of each."""
    try:
        order = sorted(range(len(labels)), key=labels.__getitem__)
    except TypeError:
        kinds: dict[type, list[int]] = {}
        for i, label in enumerate(labels):
            kinds.setdefault(type(label), []).append(i)
        for members in kinds.values():
            with contextlib.suppress(TypeError):
                members[:] = sorted(members, key=labels.__getitem__)
        order = list(itertools.chain(*kinds.values()))
    position = np.empty(len(labels), np.int64)
    position[order] = np.arange(len(labels))
    ordered = list(map(labels.__getitem__, order))
    if set(map(type, ordered)) == {int} and ordered[-1] - ordered[0] == len(ordered) - 1:
        return range(ordered[0], ordered[-1] + 1), position
    return ordered, position


def same_labels(first: Labels, second: Labels) -> bool:
    """Whether two sequences of any kind hold equal labels, in the same order."""
    return len(first) == len(second) and (first == second or list(first) == list(second))


def label_column(labels: Labels) -> Any:
    """An array of one dimension, also for labels that are tuples."""
    if set(map(type, labels)) in ({int}, {float}):
        return np.array(labels)
    return np.fromiter(labels, object, len(labels))


def label_array(labels: Labels, indices: Ints) -> Any:
    """The labels at these indices, as an array with one entry each, even if they are tuples."""
    chosen = [labels[i] for i in indices.tolist()]
    return np.array(chosen) if set(map(type, chosen)) == {int} else np.fromiter(chosen, object)


def pack_labels(labels: Labels) -> Any:
    """Labels as JSON, from which `unpack_labels` gives equal ones."""
    if isinstance(labels, range):
        return {"range": [labels.start, labels.stop, labels.step]}
    return list(labels if flat_types(labels) <= _PLAIN else map(_pack, labels))


def unpack_labels(packed: Any) -> Labels:
    """The inverse of `pack_labels`."""
    if isinstance(packed, dict):
        return range(*packed["range"])
    if packed and flat_types(packed, list) <= _PLAIN:
        return tuple(map(tuple, packed) if type(packed[0]) is list else packed)
    return tuple(map(_unpack, packed))


def plain_labels(labels: Labels) -> Labels:
    """The labels as a file gives them back. Those that a file cannot hold raise a ValueError."""
    return unpack_labels(json.loads(json.dumps(pack_labels(labels))))


def _pack(label: Label) -> Any:
    if label is None or isinstance(label, int | str | float):
        return label
    if isinstance(label, tuple):
        return list(map(_pack, label))
    if isinstance(label, frozenset):
        return {"frozenset": sorted(map(_pack, label), key=repr)}
    if isinstance(label, np.generic):
        return _pack(label.item())
    raise ValueError(
        f"the label {label!r} cannot be saved, since a file holds no {type(label).__name__}. "
        "Use numbers, text, None, and tuples or frozensets of them"
    )


def _unpack(packed: Any) -> Label:
    if isinstance(packed, dict):
        return frozenset(map(_unpack, packed["frozenset"]))
    return tuple(map(_unpack, packed)) if isinstance(packed, list) else packed
