"""From a transition function to the fields of the MDP that it can reach.

The function must list every outcome, and its states must be small values that never change.
"""

import dataclasses
import enum
import math
import reprlib
import struct
import sys
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from oce_envs import progress
from oce_envs.arrays import Floats, Ints, concatenate_ranges
from oce_envs.checks import SUM_TOLERANCE, check_count
from oce_envs.core.domain import check_size
from oce_envs.core.labels import Label, Labels, check_labels, in_order
from oce_envs.core.outcomes import Columns, Fields, ListedSignals, fields_from_indices

MAX_STATES = 1_000_000
_MOST_OUTCOMES_OF_A_PAIR = 10_000_000
_MOST_ACTIONS = 1_000_000
_LARGEST_STATE, _USUAL_STATE = 100_000, 500  # Bytes: of any one, and on average.
_WATCHED = 2000  # The outcomes for which the function is watched for changes in place.
_ATOMS = {int, float, bool, type(None)}
_DEEPEST = 100
_DRIFT = 1e-12  # As a share of a coordinate's size.
_BATCH = 1 << 14
_OF_PAIRS = "size", "state", "action"  # These columns of a batch run over state-action pairs.
_TYPES = dict.fromkeys(("state", "action", "next_state"), "i") | {"size": "q", "terminated": "?"}
_FORM = (
    "(probability, next state, reward), with terminated as an optional fourth, "
    "and a dict of signals as an optional fifth"
)

Outcomes = Callable[[Any, Any], Iterable[Any]]
Actions = Iterable[Any] | Callable[[Any], Iterable[Any]]


def fields_from_function(
    outcomes: Outcomes, actions: Actions, initial: Any, max_states: int
) -> Fields:
    """See `MDP.from_function`."""
    if not callable(outcomes):
        raise ValueError(f"outcomes must be a function of a state and an action, not {outcomes!r}")
    chances = initial.items() if isinstance(initial, Mapping) else [(initial, 1.0)]
    search = _Search(outcomes, actions, check_count("max_states", max_states))
    try:
        initial = {state: chance for state, chance in chances if chance != 0}
    except TypeError:
        raise ValueError(
            f"initial must be one hashable state, or a dict of probabilities, not {initial!r}"
        ) from None
    with progress.shown():
        found = search.run(initial)
        search.ask_again(found)
    return search.fields(found, initial)


def listed_actions(actions: Iterable[Label]) -> list[Label]:
    """Refuse too many actions before they fill the memory."""
    listed = list(islice(actions, _MOST_ACTIONS + 1))
    if len(listed) > _MOST_ACTIONS:
        raise ValueError(f"there are more actions than the limit of {_MOST_ACTIONS:,}")
    return listed


class _Fault(ValueError):
    """A message that is complete, and needs no state or action before it."""


class _Search:
    """A depth-first search, which runs away soonest, and so fails soonest, if a cap is missing."""

    def __init__(self, outcomes: Outcomes, actions: Actions, max_states: int) -> None:
        self.outcomes, self.max_states = outcomes, max_states
        self.action_numbers: dict[Label, int] = {}
        is_class = isinstance(actions, type)  # An enum is callable, but lists its members.
        self.fixed_actions = isinstance(actions, Iterable) if is_class else not callable(actions)
        self.actions: Any = actions
        if self.fixed_actions:
            if not isinstance(actions, Iterable) or isinstance(actions, str):
                raise ValueError(
                    f"actions must be a sequence or a function of the state, not {actions!r}"
                )
            self.actions = check_labels("actions", listed_actions(actions))
            self.actions = actions if isinstance(actions, range) else self.actions
            if isinstance(actions, set | frozenset):
                self.actions = in_order(self.actions)[0]
        self.numbers: dict[Label, int] = {}
        """Every state, in the order of discovery."""
        self.played: dict[Label, int] = {}
        """Those that an episode can go on from."""
        self.waiting: list[Label] = []
        self.stored: dict[str, bytearray] = {}
        """The columns so far. They grow in place, and so are not copied at the end."""
        self.n_outcomes, self.n_bytes = 0, 0.0

    def run(self, starts: Iterable[Label]) -> Columns:
        for state in starts:
            self._enter(state)
        size = 1  # The first batches are small, so that a fault in every outcome shows at once.
        while self.waiting:
            watched = self.n_outcomes < _WATCHED
            self._explore(_unchanging(self.outcomes) if watched else self.outcomes, size)
            size = min(2 * size, _BATCH)
            check_size(len(self.numbers), len(self.action_numbers), self.n_outcomes)
            progress.report("Building the model", 1 - len(self.waiting) / len(self.played))
        if not self.stored:
            raise ValueError("initial must hold a state that has an action")
        return self._take()

    def ask_again(self, first: Columns) -> None:
        """List the outcomes of a sample of the states anew, and insist on the same answers.

        The sample holds a tenth of the outcomes, or up to 20,000 of them. A small model is asked
        about several times.
        """
        sizes, state = first["size"], first["state"]
        offsets, runs = np.append(0, np.cumsum(sizes)), np.flatnonzero(np.diff(state, prepend=-1))
        share = max(0.1, 20_000 / self.n_outcomes)
        chosen = np.random.default_rng(0).permutation(runs.size)[: math.ceil(share * runs.size)]
        labels, ends = list(self.numbers), np.append(runs[1:], sizes.size)
        for _ in range(min(math.ceil(_WATCHED / self.n_outcomes), 100)):
            for part in np.array_split(chosen, math.ceil(chosen.size / 256)):
                self.waiting, known = [labels[s] for s in state[runs[part[::-1]]]], len(self.played)
                self._explore(self.outcomes, math.inf, part.size)
                again = self._take()
                pairs = concatenate_ranges(runs[part], ends[part])[1]
                rows = concatenate_ranges(offsets[pairs], offsets[pairs + 1])[1]
                before = {n: x[pairs if n in _OF_PAIRS else rows] for n, x in first.items()}
                if len(self.played) > known or not _agree(before, again):
                    raise ValueError(
                        "the function gives other outcomes when it is asked again, so it draws at "
                        "random or has a memory. It must list every outcome with its probability. "
                        "To learn from a function that draws one, use FunctionSampler"
                    )

    def _take(self) -> Columns:
        """The stored columns. Their names stay, as a signal that an outcome leaves out is 0."""
        stored, self.stored = self.stored, {name: bytearray() for name in self.stored}
        return {name: np.frombuffer(x, _TYPES.get(name, float)) for name, x in stored.items()}

    def _number(self, state: Label) -> int:
        known = len(self.numbers)
        number = self.numbers.setdefault(state, known)
        if number == known and not number % 8:
            self._check_footprint(state)
        if number == self.max_states:
            states = list(self.numbers)
            first, last = (", ".join(map(reprlib.repr, s)) for s in (states[:3], states[-5:]))
            raise _Fault(
                f"more than max_states={self.max_states:,} states are reachable. The first were "
                f"{first}, and the latest {last}. Is a cap missing, or does a float drift? Then "
                "cap or round the state. Otherwise raise max_states"
            )
        return number

    def _check_footprint(self, state: Label) -> None:
        """This state stands for the next seven too."""
        size = _footprint(state)
        self.n_bytes += 8 * size
        if size > _LARGEST_STATE or self.n_bytes > _USUAL_STATE * max(self.max_states, MAX_STATES):
            raise _Fault(
                f"the states keep growing, and are past the limit after {len(self.numbers):,} of "
                f"them. One may take {_LARGEST_STATE:,} bytes, and all of them {_USUAL_STATE} "
                "times max_states. Keep only what decides the future, and not the history"
            )

    def _enter(self, state: Label) -> int:
        self.played[state] = number = self._number(state)
        self.waiting.append(state)
        return number

    def _explore(self, outcomes: Outcomes, size: float, n_states: float = math.inf) -> None:
        """Store the outcomes of waiting states, until there are `size` of them, or `n_states`.

        This loop runs once for each outcome, so it calls as little as it can.
        """
        waiting, known = self.waiting, self.played.get
        pairs: list[Label] = []
        stops: list[int] = []
        successors: list[int] = []
        probabilities: list[Any] = []
        rewards: list[Any] = []
        endings: list[int] = []
        signals = ListedSignals()
        while waiting and len(rewards) < size and n_states:
            state, n_states = waiting.pop(), n_states - 1
            for action in self.actions if self.fixed_actions else self._actions_of(state):
                row = rows = None
                try:
                    rows = iter(outcomes(state, action))
                    for row in islice(rows, _MOST_OUTCOMES_OF_A_PAIR):
                        if len(row) == 3:
                            probability, successor, reward = row
                        else:
                            if len(row) == 4:
                                probability, successor, reward, terminated = row
                            else:
                                probability, successor, reward, terminated, given = row
                                signals.add(len(rewards) if probability else None, given)
                            if terminated is not False and _flag(terminated) and probability:
                                endings.append(len(rewards))
                                successors.append(self._number(successor))
                                probabilities.append(probability)
                                rewards.append(reward)
                                continue
                        if probability:
                            number = known(successor)
                            successors.append(self._enter(successor) if number is None else number)
                            probabilities.append(probability)
                            rewards.append(reward)
                    if next(rows, None) is not None:
                        raise ValueError(f"it has over {_MOST_OUTCOMES_OF_A_PAIR:,} outcomes")
                except _Fault as fault:
                    raise ValueError(*fault.args) from None
                except Exception as error:
                    raise ValueError(f"{_where(state, action)}: {_cause(error, row)}") from error
                pairs.append(state)
                pairs.append(action)
                stops.append(len(rewards))
        if pairs:
            listed = {"probability": probabilities, "reward": rewards}
            self._store(pairs, stops, successors, endings, listed | signals.columns(len(rewards)))

    def _actions_of(self, state: Label) -> Iterable[Label]:
        try:
            listed = listed_actions(self.actions(state))
            if len(set(listed)) < len(listed):
                raise ValueError(f"an action is listed twice in {reprlib.repr(listed)}")
        except Exception as error:
            raise ValueError(
                f"state {state!r}: its actions could not be listed: {type(error).__name__}: {error}"
            ) from error
        return listed

    def _store(
        self,
        pairs: list[Label],
        stops: list[int],
        successors: list[int],
        endings: list[int],
        listed: dict[str, list[Any]],
    ) -> None:
        """Turn a batch into arrays, which take far less memory than lists."""
        states, actions = pairs[::2], pairs[1::2]
        sizes: Ints = np.diff(_array(stops, "q"), prepend=np.int64(0))
        pair = np.repeat(np.arange(sizes.size), sizes)

        def floats(name: str, column: list[Any]) -> Floats:
            try:
                return _array(column, "d")
            except (TypeError, ValueError, OverflowError):
                k = next(k for k, entry in enumerate(column) if not _is_number(entry))
                raise ValueError(
                    f"{_where(states[pair[k]], actions[pair[k]])}: the {name} {column[k]!r} is "
                    f"not a number. An outcome is {_FORM}"
                ) from None

        batch: Columns = {"size": sizes, "next_state": _array(successors, "i")}
        batch |= {name: floats(name, column) for name, column in listed.items()}
        totals = np.bincount(pair, batch["probability"], sizes.size)
        if not (right := np.abs(totals - 1) <= SUM_TOLERANCE).all():
            k = int(right.argmin())
            raise ValueError(
                f"{_where(states[k], actions[k])}: the probabilities sum to {totals[k]:.8g}, "
                f"not 1. An outcome is {_FORM}"
            )
        batch["terminated"] = np.zeros(pair.size, bool)
        batch["terminated"][endings] = True
        numbers = self.action_numbers
        for label in dict.fromkeys(actions):
            numbers.setdefault(label, len(numbers))
        batch["state"] = np.fromiter(map(self.played.__getitem__, states), np.int32, sizes.size)
        batch["action"] = np.fromiter(map(numbers.__getitem__, actions), np.int32, sizes.size)
        before = len(self.stored.get("terminated", b""))
        for name in self.stored | batch:
            if name not in self.stored:
                self.stored[name] = bytearray(8 * before)
            self.stored[name] += batch[name].data if name in batch else bytes(8 * pair.size)
        self.n_outcomes += pair.size

    def fields(self, batch: Columns, initial: dict[Label, Any]) -> Fields:
        states, position = in_order(check_labels("the states", self.numbers))
        _check_no_drift(states)
        actions = check_labels("the actions", self.action_numbers)
        if not self.fixed_actions:
            actions, order = in_order(actions)
            batch["action"] = order.astype(np.int32)[batch["action"]]
        has_action = np.zeros(len(states), bool)
        has_action[batch["state"]] = True
        if not has_action.all():
            batch["terminated"] |= ~has_action[batch["next_state"]]
        batch |= {name: position.astype(np.int32)[batch[name]] for name in ("state", "next_state")}
        return fields_from_indices(_by_outcome(batch), initial, states, actions)


def _array(column: list[Any], code: str) -> NDArray[Any]:
    """`struct` converts plain numbers twice as fast as NumPy does."""
    try:
        return np.frombuffer(struct.Struct(f"{len(column)}{code}").pack(*column), code)
    except (struct.error, OverflowError):
        return np.fromiter(column, code, len(column))


def _by_outcome(batch: Columns) -> Columns:
    """A batch's columns, each with one entry for each outcome."""
    ids = {name: np.repeat(batch[name], batch["size"]) for name in ("state", "action")}
    return ids | {name: column for name, column in batch.items() if name not in _OF_PAIRS}


def _agree(first: Columns, second: Columns) -> bool:
    """Whether two batches hold the same outcomes, in any order, up to a float's last digits."""

    def ordered(batch: Columns) -> Floats:
        table = np.stack(list(_by_outcome(batch).values()))
        return np.asarray(table[:, np.lexsort(table[::-1])], np.float64)

    if first.keys() != second.keys():
        return False
    if all(np.array_equal(first[name], second[name]) for name in first):
        return True
    same_size = first["size"].sum() == second["size"].sum()
    return bool(same_size) and np.allclose(
        ordered(first), ordered(second), 1e-12, 0, equal_nan=True
    )


def _flag(terminated: Any) -> bool:
    if terminated not in (0, 1):
        raise ValueError(f"terminated must be True or False, not {terminated!r}")
    return bool(terminated)


def _is_number(value: Any) -> bool:
    try:
        np.fromiter([value], np.float64)
    except (TypeError, ValueError, OverflowError):
        return False
    return True


def _where(state: Label, action: Label) -> str:
    return f"state {state!r}, action {action!r}"


def _cause(error: Exception, row: Any) -> str:
    """Why the outcomes of a pair could not be read. `row` is the latest of them."""
    if row is not None:
        if not isinstance(row, tuple | list) or len(row) not in (3, 4, 5):
            return f"outcomes must yield {_FORM}, not {reprlib.repr(row)}"
        try:
            hash(row[1])
        except TypeError:
            return f"the next state {reprlib.repr(row[1])} is not hashable; use a tuple"
    return f"its outcomes could not be listed: {type(error).__name__}: {error}"


def _footprint(state: Any, depth: int = 0) -> float:
    """About how many bytes a state takes. One that is nested too deeply counts as infinite."""
    if depth > _DEEPEST:
        return np.inf
    parts = _fields(state) if dataclasses.is_dataclass(state) else state
    if not isinstance(parts, tuple | frozenset):
        return sys.getsizeof(state)
    if set(map(type, parts)) <= _ATOMS and max(map(sys.getsizeof, set(parts)), default=0) <= 32:
        return sys.getsizeof(parts)
    return sys.getsizeof(parts) + sum(_footprint(part, depth + 1) for part in parts)


def _fields(state: Any) -> tuple[Any, ...]:
    return tuple(getattr(state, field.name) for field in dataclasses.fields(state))


def _unchanging(outcomes: Callable[[Any, Any], Iterable[Any]]) -> Callable[[Any, Any], Any]:
    """The same function, which fails if it changes its state, or one that it has yielded."""

    def watched(state: Any, action: Any) -> Iterator[Any]:
        held = [(state, _contents(state))]
        for row in outcomes(state, action):
            if len(held) < 5 and isinstance(row, tuple | list) and len(row) > 1:
                held.append((row[1], _contents(row[1])))
            yield row
        if any(_differs(before, _contents(thing)) for thing, before in held):
            raise ValueError(
                "the function changes a state in place. Make each next state a new value, such as "
                "a tuple or a frozen dataclass"
            )

    return watched


def _contents(thing: Any, depth: int = 4) -> Any:
    """A copy, in lists and dicts, of what an object holds near its surface."""
    if type(thing) in _ATOMS or isinstance(thing, str | bytes | enum.Enum | np.generic):
        return repr(thing) if isinstance(thing, float | np.floating) else thing
    if isinstance(thing, np.ndarray):
        return thing.tobytes()
    if not depth or callable(thing):
        return None
    if isinstance(thing, Mapping):
        return [(key, _contents(part, depth - 1)) for key, part in thing.items()]
    if isinstance(thing, tuple | list | set | frozenset | deque):
        return [_contents(part, depth - 1) for part in thing]
    slots = (name for cls in type(thing).__mro__ for name in getattr(cls, "__slots__", ()))
    names = [*getattr(thing, "__dict__", ()), *slots]
    return {name: _contents(getattr(thing, name, None), depth - 1) for name in names}


def _differs(before: Any, after: Any) -> bool:
    """An attribute that is new, such as a cached one, is no change."""
    if isinstance(before, dict) and isinstance(after, dict):
        return any(_differs(part, after.get(name)) for name, part in before.items())
    return bool(before != after)


def _check_no_drift(states: Labels) -> None:
    """Refuse two states whose floats differ only by rounding, as 0.3 and 0.1 + 0.2 do."""
    if not _has_floats(states):
        return
    flat = [tuple(_coordinates(state)) for state in states]
    snapped = [_snapped({x[i] for x in flat if len(x) > i}) for i in range(max(map(len, flat)))]
    if not any(snapped):
        return
    first: dict[Any, Label] = {}
    for state, row in zip(states, flat, strict=True):
        key = tuple(near.get(x, x) for x, near in zip(row, snapped, strict=False))
        other = first.setdefault(key, state)
        if tuple(_coordinates(other)) != row:
            raise ValueError(
                f"the states {reprlib.repr(other)} and {reprlib.repr(state)} differ only by "
                "rounding, so a float drifts. Round it, as in round(x, 10), or count in whole steps"
            )


def _has_floats(values: Iterable[Any]) -> bool:
    level = list(values)
    while level:
        kinds = set(map(type, level))
        if any(issubclass(kind, float | np.floating) for kind in kinds):
            return True
        if kinds <= {int, str}:
            return False
        level = [part for value in level for part in _parts(value) or ()]
    return False


def _parts(state: Any) -> tuple[Any, ...] | None:
    if isinstance(state, tuple):
        return state
    return _fields(state) if dataclasses.is_dataclass(state) else None


def _coordinates(state: Any) -> Iterator[Any]:
    if (parts := _parts(state)) is None:
        yield state if isinstance(state, Hashable) else None
    else:
        for part in parts:
            yield from _coordinates(part)


def _snapped(values: set[Any]) -> dict[float, float]:
    """For each number that lies within rounding of a smaller one, the least of those.

    Drift leaves clusters that are far narrower than any gap between them. Numbers that only crowd
    towards a limit, as halves do, leave gaps of every size.
    """
    if not any(isinstance(x, float) for x in values):
        return {}
    numbers = np.unique([float(x) for x in values if isinstance(x, int | float) and abs(x) < 1e300])
    gaps, noise = np.diff(numbers), _DRIFT * np.abs(numbers).max(initial=0)
    close = gaps <= min(noise, 1e-6 * gaps.min(where=gaps > noise, initial=np.inf))
    if (close != (gaps <= noise)).any():
        return {}
    leader = np.maximum.accumulate(np.where(np.append(False, close), 0, np.arange(numbers.size)))
    return dict(zip(numbers[1:][close].tolist(), numbers[leader[1:][close]].tolist(), strict=True))
