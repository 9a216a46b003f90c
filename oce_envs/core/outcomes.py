"""From columns of outcomes, in any order, to the fields of an MDP.

Every source of a model ends here. Columns travel by name, and one that has no role of its own is
treated as `reward` is: it must hold finite numbers, and outcomes that differ in it stay apart.
A signal is such a column, under the name "signal:NAME".
"""

import itertools
import reprlib
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from oce_envs.arrays import Bools, stable_order
from oce_envs.checks import MAX_ENTRIES, check_floats, check_indices
from oce_envs.core.domain import Domain, check_shared_actions, check_size, initial_distribution
from oce_envs.core.labels import Label, Labels, check_labels, in_order, is_integer

Columns = dict[str, Any]
"""Vectors with one entry for each outcome, under their names."""
Fields = dict[str, Any]
"""The arguments of `MDP`, by name. Its constructor completes the checks."""

COLUMNS = "state", "action", "next_state", "probability", "reward", "terminated"
"""The columns of a model. `terminated` may be left out, or be None."""
SIGNAL = "signal:"
"""What the name of a signal's column begins with."""
_TAKEN = (
    *("reward", "action_mask", "final_obs", "final_info"),
    *("episode", "terminal_observation", "TimeLimit.truncated"),
)
"""Beside the reward, the keys that our environments and the usual wrappers put in `info`."""


class PairError(ValueError):
    """A fault in the outcomes of one state-action pair, which a reader can trace to its line."""

    def __init__(self, message: str, pair: int = 0) -> None:
        super().__init__(message)
        self.pair = pair


def check_signal_name(name: Any) -> str:
    """A name that can be a key of `info`, and part of a heading."""
    if not (isinstance(name, str) and name.isprintable() and name == name.strip() != ""):
        raise ValueError(
            f"a signal's name must be one line of text, with no space around it, not {name!r}"
        )
    # A vector environment says under "_key" which of its copies gave the key.
    if name in _TAKEN or name[0] == "_":
        raise ValueError(
            f"a signal cannot be called {name!r}: `step` has another use for {', '.join(_TAKEN)} "
            "and names that begin with _. Give it another name"
        )
    return str(name)


def signal_columns(signals: Any) -> Columns:
    """The entries of a user's dict of signals, under the names of their columns."""
    if not isinstance(signals, Mapping):
        raise ValueError(f"signals must be a dict by name, not {reprlib.repr(signals)}")
    return {SIGNAL + check_signal_name(name): column for name, column in signals.items()}


class ListedSignals:
    """The signals of outcomes that come one at a time. One that an outcome leaves out is 0."""

    def __init__(self) -> None:
        self._given: dict[Any, dict[int, Any]] = defaultdict(dict)

    def add(self, row: int | None, signals: Any) -> None:
        """An outcome that is impossible has no row, and gives only its names."""
        if type(signals) is not dict and not isinstance(signals, Mapping):
            raise ValueError(f"the fifth item must be a dict of signals, not {signals!r:.60}")
        for name, value in signals.items():
            given = self._given[name]
            if row is not None:
                given[row] = value

    def columns(self, size: int) -> dict[str, list[Any]]:
        named = signal_columns(self._given).items()
        return {name: [*map(x.get, range(size), itertools.repeat(0.0))] for name, x in named}


def fields_from_columns(
    columns: Columns, initial: Any, state_labels: Labels | None, action_labels: Labels | None
) -> Fields:
    """See `MDP.from_outcomes`. The columns of ids hold indices or labels."""
    states, actions = columns["state"], columns["action"]
    if _hold_labels(state_labels, states, columns["next_state"]):
        state_labels, indices = _number("state", state_labels, states, columns["next_state"])
        columns = columns | {"state": indices[0], "next_state": indices[1]}
    elif state_labels is not None and is_integer(initial) and 0 <= initial < len(state_labels):
        if initial in state_labels and initial != state_labels[initial]:
            raise ValueError(
                f"initial={initial} could be a label, or an index like the column state. Give a "
                f"dict of labels: {{{initial}: 1}} or {{{state_labels[initial]!r}: 1}}"
            )
        initial = {state_labels[initial]: 1.0}
    if _hold_labels(action_labels, actions):
        action_labels, indices = _number("action", action_labels, actions)
        columns = columns | {"action": indices[0]}
    return fields_from_indices(columns, initial, state_labels, action_labels)


def _hold_labels(labels: Labels | None, *columns: Any) -> bool:
    """Whether any entry is not an index. Beside given labels, a number is one if it is a label."""
    for column in columns:
        kinds = set(map(type, column)) if isinstance(column, list | tuple) else ()
        if not all(issubclass(kind, int | float | np.number) for kind in kinds):
            return True
        array = np.asarray(column)
        if array.ndim != 1:
            return False
        if array.dtype.kind not in "biuf":
            if not all(map(is_integer, array)):
                return True
            array = array.astype(float)
        other = array[(array < 0) | (array > np.floor(array))]
        if other.size and (labels is None or other[0] in labels):
            return True
    return False


def _number(name: str, labels: Labels | None, *columns: Any) -> tuple[Labels, list[Any]]:
    """The labels of the columns, and each column as indices."""
    try:
        lists = [c.tolist() if hasattr(c, "tolist") else list(c) for c in columns]
        if labels is None:
            labels = in_order(check_labels(name, dict.fromkeys(itertools.chain(*lists))))[0]
        index = {label: i for i, label in enumerate(check_labels(f"{name}_labels", labels))}
        return labels, [np.fromiter(map(index.__getitem__, c), np.int64) for c in lists]
    except KeyError as error:
        raise ValueError(f"the {name} {error} is not one of {name}_labels") from None
    except TypeError as error:
        raise ValueError(f"{name} must be a column of hashable values: {error}") from None


def fields_from_indices(
    columns: Columns,
    initial: Any,
    state_labels: Labels | None,
    action_labels: Labels | None,
    stored: bool = False,
) -> Fields:
    """`fields_from_columns` for ids that are indices.

    A `stored` model is exempt from `check_shared_actions`.
    """
    size, numbers = check_columns(**columns), dict(columns)
    most_states = MAX_ENTRIES if state_labels is None else len(state_labels)
    most_actions = MAX_ENTRIES if action_labels is None else len(action_labels)
    s = check_indices("state", numbers.pop("state"), most_states, copy=False)
    a = check_indices("action", numbers.pop("action"), most_actions, copy=False)
    successor = check_indices("next_state", numbers.pop("next_state"), most_states, copy=False)
    states = _labels("state_labels", state_labels, int(max(s.max(), successor.max())) + 1)
    actions = _labels("action_labels", action_labels, int(a.max()) + 1)
    is_small = len(states) * len(actions) <= MAX_ENTRIES
    pair = np.multiply(s, len(actions), dtype=np.int32 if is_small else np.int64)
    pair += a
    if not stored:
        check_shared_actions(len(states), len(actions), pair)
    check_size(len(states), len(actions), size)

    def fault(row: Any, message: str) -> PairError:
        where = f"state {states[s[row]]!r}, action {actions[a[row]]!r}"
        return PairError(f"{where}: {message}", pair[row])

    ended = check_flags(numbers.pop("terminated", None), size)
    numbers = {name: check_floats(name, column) for name, column in numbers.items()}
    # A mistyped index is caught here, before arrays of its size are built.
    if (beyond := (successor > s.max()) & ~ended & (numbers["probability"] != 0)).any():
        raise fault(beyond.argmax(), dead_end(states[successor[beyond.argmax()]]))
    for name, column in numbers.items():
        is_chance = name == "probability"
        if not (good := column >= 0 if is_chance else np.isfinite(column)).all():
            row, rule = good.argmin(), "in [0, 1]" if is_chance else "finite"
            raise fault(row, f"the {name} is {column[row]}, but must be {rule}")

    listed = np.zeros(len(states) * len(actions), bool)
    listed[pair] = True
    domain = Domain(listed.reshape(len(states), len(actions)), states, actions)
    checked = numbers | {"pair": pair, "next_state": successor, "terminated": ended}
    return assemble(domain, checked, initial)


def assemble(domain: Domain, columns: Columns, initial: Any = None) -> Fields:
    """The fields of an MDP, from checked columns that cover every available state-action pair.

    The column `pair` stands for `state` and `action`.
    """
    if not (possible := columns["probability"] > 0).all():
        columns = {name: column[possible] for name, column in columns.items()}
    columns = merge(columns, "probability")
    bounds = np.arange(domain.available.size + 1, dtype=np.int32)
    sizes = np.diff(offsets := columns.pop("pair").searchsorted(bounds))
    empty = domain.available.ravel() & (sizes == 0)
    if empty.any():
        row = int(empty.argmax())
        raise PairError(f"{domain.name(row)}: the probabilities sum to 0, not 1", row)
    probs = initial_distribution(domain, initial)
    names = [name for name in columns if name.startswith(SIGNAL)]
    signals = {name.removeprefix(SIGNAL): columns.pop(name) for name in names}
    return columns | domain.numbering | {"offsets": offsets, "initial": probs, "signals": signals}


def merge(columns: Columns, mass: str) -> Columns:
    """New columns, sorted, in which equal outcomes are merged and the column `mass` is added up."""
    numbers = {name: column for name, column in columns.items() if name != mass}
    successor = numbers.pop("next_state")
    key = np.multiply(numbers.pop("pair"), int(successor.max(initial=0)) + 1, dtype=np.int64)
    key += successor
    key <<= 1
    key |= numbers.pop("terminated")
    if (key[1:] > key[:-1]).all():
        return {name: column.copy() for name, column in columns.items()}
    order = stable_order(key)
    key.sort()
    same = key[1:] == key[:-1]
    shared = np.flatnonzero(np.append(same, False) | np.append(False, same))
    key, rows, tied = key[shared], order[shared], same[shared[:-1]]
    # Ties go by the reward and then by the signals' names, whatever the order of the columns.
    ties = (numbers[name][rows] for name in sorted(numbers))
    if varying := [x for x in ties if ((x[1:] != x[:-1]) & tied).any()]:
        within = stable_order(key, *varying)
        order[shared] = rows = rows[within]
        for x in (x[within] for x in varying):
            tied &= x[1:] == x[:-1]
    if not tied.any():
        return {name: column.take(order) for name, column in columns.items()}
    starts = np.flatnonzero(np.append(True, ~tied))
    order = np.delete(order, shared[1:][tied])
    merged = {name: column.take(order) for name, column in columns.items()}
    # Each merged outcome moves up by the number of rows that were dropped before it.
    places = shared[starts] - starts + np.arange(starts.size)
    merged[mass][places] = np.add.reduceat(columns[mass][rows], starts)
    return merged


def dead_end(label: Label) -> str:
    """The reason to refuse an outcome that leads to a state with no action."""
    return (
        f"it leads to state {label!r}, which has no action; if the episode ends there, "
        "mark the outcome as terminated"
    )


def check_columns(**columns: Any) -> int:
    """The common, positive length of the columns that are given."""
    shapes = {n: np.shape(x) for n, x in columns.items() if x is not None or n != "terminated"}
    (first, shape), *others = shapes.items()
    if len(shape) != 1 or shape[0] == 0:
        raise ValueError(f"{first} must be a non-empty vector, not of shape {shape}")
    for name, other in others:
        if other != shape:
            raise ValueError(f"{name} has shape {other}, but {first} has shape {shape}")
    return int(shape[0])


def check_flags(terminated: ArrayLike | None, size: int) -> Bools:
    """The column `terminated` as booleans, which are all false if it is absent."""
    if terminated is None:
        return np.zeros(size, bool)
    flags = np.asarray(terminated)
    return flags if flags.dtype == bool else check_indices("terminated", flags, 2).astype(bool)


def _labels(name: str, labels: Labels | None, size: int) -> Labels:
    return range(size) if labels is None else check_labels(name, labels)
