"""A user's own policy with memory, and that memory as the solvers advance it."""

import itertools
import math
import reprlib
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from oce_envs.adapters import policy_tables as tables
from oce_envs.arrays import Bools, Floats, Ints
from oce_envs.checks import NotTabular
from oce_envs.core.domain import Domain
from oce_envs.core.memory import Memory, Moves
from oce_envs.core.policy import Policy
from oce_envs.core.policy_arrays import from_probabilities

_MOST_KEPT = 200_000
_FIRST_QUERIES, _RECALLED = 500, 64


@dataclass(frozen=True, eq=False)
class Controller:
    """A policy with a memory of its own, for wherever a policy is accepted.

    `evaluate` values it exactly, over the pairs of a state and a memory that play can reach. Both
    functions must depend on their arguments alone. States and actions go by label.

    Attributes:
        memory: The memory at the start of each episode: any hashable value, such as a tuple.
        act: `act(state, memory)` gives an action, or a dict of actions and their probabilities.
        update: `update(memory, state, action, reward, next_state)` gives the next memory.

    Raises:
        ValueError: If `memory` is not a hashable value, or if a function is not callable.
    """

    memory: Hashable
    act: Callable[[Any, Any], Any]
    update: Callable[[Any, Any, Any, float, Any], Hashable]

    def __post_init__(self) -> None:
        for name in ("act", "update"):
            if not callable(given := getattr(self, name)):
                raise ValueError(f"a Controller's {name} must be a function, not {given!r}")
        check_memory(self.memory)


def check_memory(memory: Any) -> Any:
    """Refuse what could change in place, since equal memories must act alike."""
    try:
        by_identity = hash(memory) == object.__hash__(memory) and not callable(memory)
        if not (by_identity and getattr(memory, "__dict__", None)):
            return memory
    except TypeError:
        pass
    raise ValueError(
        f"a Controller's memory must be a hashable value, unlike {reprlib.repr(memory)}. Use a "
        "number, a tuple, a frozenset or a frozen dataclass, and have update return a new one"
    )


def call(controller: Controller, name: str, *arguments: Any) -> Any:
    """What `act` or `update` gives. An error says what it was asked."""
    try:
        return getattr(controller, name)(*arguments)
    except Exception as error:
        raise ValueError(f"{_spelt(name, arguments)} failed: {error!r}") from error


def _spelt(name: str, arguments: Sequence[Any]) -> str:
    return f"the Controller's {name}({', '.join(map(reprlib.repr, arguments))})"


class _Pure:
    """A function's answers, which are kept. It is asked again, to see that they stay the same."""

    def __init__(self, ask: Callable[..., Any], fault: Callable[..., str]) -> None:
        self._ask, self._fault, self._calls = ask, fault, 0
        self.known: dict[tuple[Any, ...], Any] = {}

    def __call__(self, *columns: Any) -> list[Any]:
        keys = list(zip(*(x.tolist() for x in np.broadcast_arrays(*columns)), strict=True))
        if len(self.known) > _MOST_KEPT:
            self.known.clear()
        known, self._calls = self.known, self._calls + 1
        new = [key for key in dict.fromkeys(keys) if key not in known]
        # Old questions show a memory that is kept elsewhere, and repeats show random draws.
        old = list(itertools.islice(known, _RECALLED)) if self._calls <= _RECALLED else []
        asked = old + new * max(2, _FIRST_QUERIES // self._calls // (len(new) or 1))
        answers = list(itertools.starmap(self._ask, asked))
        if (first := list(map(known.setdefault, asked, answers))) != answers:
            key = next(k for k, x, y in zip(asked, first, answers, strict=True) if x != y)
            raise NotTabular(
                f"{self._fault(*key)} gives different answers to the same arguments, so it has "
                "no exact value. Keep all that changes in the memory, and for a random choice "
                "have act return a dict of probabilities. `simulate` plays it as it is"
            )
        return list(map(known.__getitem__, keys))


class _Asked:
    """A `MemoryRule` that asks a controller. Each memory gets a level as it first occurs."""

    def __init__(
        self,
        controller: Controller,
        domain: Domain,
        idle: Bools | None,
        states: Sequence[Any],
        actions: Sequence[Any],
        lookup: tables.Lookup,
    ) -> None:
        self._controller, self._domain, self._idle = controller, domain, idle
        self._states, self._actions, self._lookup = states, actions, lookup
        self._memories, self._levels = {0: controller.memory}, {controller.memory: 0}
        self._unused = itertools.count(1)
        self._choices = _Pure(self._act, lambda *key: _spelt("act", self._to_act(*key)))
        self.updates = _Pure(self._update, lambda *key: _spelt("update", self._to_update(*key)))

    def _to_act(self, s: int, level: int) -> tuple[Any, ...]:
        return self._states[s], self._memories[level]

    def _to_update(self, level: int, reward: float, s: int, a: int, later: int) -> tuple[Any, ...]:
        return self._memories[level], self._states[s], self._actions[a], reward, self._states[later]

    def _update(self, level: int, reward: float, s: int, a: int, later: int) -> int:
        memory = call(self._controller, "update", *self._to_update(level, reward, s, a, later))
        try:
            return self._levels[memory]
        except (KeyError, TypeError):
            check_memory(memory)
        level = self._levels[memory] = next(self._unused)
        self._memories[level] = memory
        return level

    def _act(self, s: int, level: int) -> tuple[tuple[int, float], ...]:
        """The actions that have a chance, each with it."""
        own, answer = self._domain, call(self._controller, "act", *self._to_act(s, level))
        if (a := tables.find_action(self._lookup, answer)) is not None and own.available[s, a]:
            return ((a, 1.0),)
        one = Domain(own.available[s, None], [own.state_labels[s]], own.action_labels)
        try:
            rule = tables.from_answers([(0, answer)], one, self._lookup)
            if not tables.is_distribution(rule) or rule[0, ~one.available].any():
                idle = None if self._idle is None else self._idle[s, None]
                rule = from_probabilities(rule, one, idle).table()
        except ValueError as error:
            raise ValueError(f"{_spelt('act', self._to_act(s, level))}: {error}") from None
        chances = rule.ravel().tolist()
        total = math.fsum(chances)
        return tuple((a, p / total) for a, p in enumerate(chances) if p)

    def __call__(self, step: int, states: Ints, levels: Ints) -> tuple[Ints, Floats]:
        found = self._choices(states, levels)
        width = max(map(len, found))
        rows = np.array([x + ((x[0][0], 0.0),) * (width - len(x)) for x in found])
        return rows[..., 0].astype(np.int64), rows[..., 1]

    def keep_only(self, levels: Ints) -> None:
        if len(self._memories) > _MOST_KEPT + 2 * levels.size:
            self._memories = {level: self._memories[level] for level in [0, *levels.tolist()]}
            self._levels = {memory: level for level, memory in self._memories.items()}
            self._choices.known.clear()
            self.updates.known.clear()


@dataclass(frozen=True, eq=False)
class _Remembered(Memory):
    asked: _Asked
    signal: str | None = None
    start = 0
    settles, is_timeless = False, True

    @property
    def n_steps(self) -> float:
        return math.inf

    def after(self, step: Any, level: Any, moves: Moves) -> Ints:
        return np.array(self.asked.updates(level, *moves), np.int64)

    def keep_only(self, levels: Ints) -> None:
        self.asked.keep_only(levels)


def policy_of(
    controller: Controller, domain: Domain, idle: Bools | None, seen: Sequence[Any] | None
) -> Policy:
    """It goes by label or, if each state is `seen` as an observation, by the spaces' elements."""
    if seen is None:
        named = domain.state_labels, domain.action_labels, domain.action_positions
    else:
        named = seen, domain.actions, tables.elements_of(domain)
    asked = _Asked(controller, domain, idle, *named)
    return Policy.of_rule(domain, _Remembered(asked), asked)
