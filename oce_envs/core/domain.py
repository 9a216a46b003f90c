"""A problem's states and actions, without its dynamics, and the states in which it starts."""

import dataclasses
import itertools
import math
import numbers
import reprlib
import warnings
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import concatenate, create_empty_array
from numpy.typing import ArrayLike

from oce_envs.arrays import Bools, Floats, Ints, read_only
from oce_envs.checks import (
    MAX_ENTRIES,
    NotTabular,
    check_distribution,
    check_floats,
    check_index,
    check_indices,
)
from oce_envs.core.frames import as_dict, is_series, pandas
from oce_envs.core.labels import Label, Labels, is_integer, pack_labels, same_labels, unpack_labels
from oce_envs.core.spaces import Elements, FiniteSpace, SpaceLabels, finite_space, unpack_space
from oce_envs.core.spelling import as_keys

Index: TypeAlias = Any
"""One integer, or an array of them."""

_SMALL_TABLE = 30_000_000
_MOST_WASTE = 1000


@dataclass(frozen=True, eq=False)
class Domain:
    """What a model, a sampler and a policy must agree on.

    Inside the project, states and actions are indices from 0. An environment's `Discrete` spaces
    may start elsewhere, at `first_state` and `first_action`. Labels are what people call them.
    `available` is (S, A), and the row of a state-action pair in flat arrays is s*A + a.
    A number that a user writes is a label. Only arrays and observations go by position. `space` is
    the observation space if that is not `Discrete`, and the states' labels are then its elements,
    as tuples.
    """

    available: Bools
    state_labels: Labels
    action_labels: Labels
    first_state: int = 0
    first_action: int = 0
    space: FiniteSpace | None = None
    beta: float | None = None
    """The model's `Origin.beta`, for samplers and agents, which see no more than its domain."""

    @classmethod
    def of(cls, source: Any) -> "Domain":
        """From the spaces of an environment or a sampler. Every action is available."""
        observed = getattr(source, "observation_space", None)
        if isinstance(observed, spaces.Discrete):
            return cls.from_spaces(*discrete_spaces(source))
        space, actions = finite_space(observed), _discrete(source, "action_space")
        check_size(space.size, len(actions))
        available = np.broadcast_to(True, (space.size, len(actions)))
        return cls(available, SpaceLabels(space), actions, 0, actions.start, space)

    @classmethod
    def from_header(cls, available: Bools, header: dict[str, Any]) -> "Domain":
        """The inverse of `header`."""
        if "space" not in header:
            return cls(available, *parse_header(header))
        space = unpack_space(header["space"])
        return cls(available, SpaceLabels(space), *parse_header(header)[1:], space)

    @classmethod
    def from_spaces(cls, states: range, actions: range) -> "Domain":
        """Spaces with these elements, which are also the labels. Every action is available."""
        available = np.broadcast_to(True, (len(states), len(actions)))
        return cls(available, states, actions, states.start, actions.start)

    @property
    def numbering(self) -> dict[str, Any]:
        """The labels, and where the spaces start, under the names that `MDP` has for them too."""
        names = "state_labels", "action_labels", "first_state", "first_action"
        return {name: getattr(self, name) for name in names}

    @property
    def n_states(self) -> int:
        return len(self.state_labels)

    @property
    def n_actions(self) -> int:
        return len(self.action_labels)

    @cached_property
    def has_action(self) -> Bools:
        """(S,): whether the state has an available action."""
        if self.available.all():
            return read_only(np.ones(len(self.available), bool))
        # A sum of booleans is their `any`, and this one is four times faster on short rows.
        return read_only(np.asarray(np.einsum("sa->s", self.available)))

    def observation_space(self) -> "spaces.Space[Any]":
        if self.space is not None:
            return self.space.to_gymnasium()
        return spaces.Discrete(self.n_states, start=self.first_state)

    def action_space(self) -> "spaces.Discrete[Any]":
        return spaces.Discrete(self.n_actions, start=self.first_action)

    @property
    def observations(self) -> Sequence[Any]:
        """The elements of the observation space, in the order of the states."""
        if self.space is not None:
            return Elements(self.space)
        return range(self.first_state, self.first_state + self.n_states)

    @property
    def actions(self) -> range:
        """The elements of the action space."""
        return range(self.first_action, self.first_action + self.n_actions)

    def to_observation(self, index: Index) -> Index:
        """From a state's index, or an array of them, to the element of the observation space."""
        if self.space is None:
            return index + self.first_state
        if np.ndim(index) == 0:
            return self.space.element(int(index))
        single = self.observation_space()
        elements = [self.space.element(s) for s in index.tolist()]
        batch: Any = create_empty_array(single, len(elements))
        return concatenate(single, elements, batch)

    def to_action(self, index: Index) -> Index:
        """From an action's index, or an array of them, to the element of the action space."""
        return index + self.first_action

    def state_index(self, observation: Index) -> Index:
        """The inverse of `to_observation`. It does not check a `Discrete` space's range."""
        if self.space is not None:
            return self.space.indices(observation)
        return observation - self.first_state

    def action_index(self, action: Index) -> Index:
        """The inverse of `to_action`. It checks nothing."""
        return action - self.first_action

    def check_state(self, observation: Any, name: str = "state") -> int:
        """The index of one element of the observation space. An error calls it `name`."""
        if self.space is None:
            return check_index(name, observation, self.n_states, self.first_state)
        index = self._indices_in(self.space, observation, name)
        if getattr(index, "ndim", 0):
            raise ValueError(f"{name} must be one element of {self.observation_space()}, not many")
        return int(index)

    def check_states(self, observations: Any, name: str = "state") -> Ints:
        """`check_state` for one element, a list of them, or a vector environment's batch."""
        if self.space is None:
            return check_indices(name, observations, self.n_states, self.first_state)
        listed = isinstance(observations, list) and observations not in self.observations
        if listed and all(isinstance(one, tuple | Mapping) for one in observations):
            return np.array([self.check_state(one, name) for one in observations], np.int64)
        return np.asarray(self._indices_in(self.space, observations, name), np.int64)

    def _indices_in(self, space: FiniteSpace, value: Any, name: str) -> Index:
        try:
            return space.indices(value)
        except ValueError as error:
            raise ValueError(
                f"{name} {reprlib.repr(value)} is not in {self.observation_space()}: {error}"
            ) from None

    def check_actions(self, actions: ArrayLike, name: str = "action") -> Ints:
        """The indices of an array of elements of the action space."""
        return check_indices(name, actions, self.n_actions, self.first_action)

    def find_state(self, label: Label) -> int:
        """The index of the state that has this label."""
        if self.space is not None:
            return self.check_state(label)
        try:
            return self._state_positions[label]
        except (KeyError, TypeError):
            labels = self.state_labels
            raise ValueError(
                f"there is no state {label!r}; the states are {labels[0]!r} to {labels[-1]!r}"
            ) from None

    def has_state(self, label: Any) -> bool:
        """Whether a state has this label."""
        if self.space is not None:
            return label in self.state_labels
        try:
            return label in self._state_positions
        except TypeError:
            return False

    @cached_property
    def is_numbered(self) -> bool:
        """Whether the labels are just the elements of `Discrete` spaces."""
        states = self.space is None and same_labels(self.state_labels, self.observations)
        return states and same_labels(self.action_labels, self.actions)

    @cached_property
    def numbers_are_elements(self) -> bool:
        """Whether no number is a label of one state or action and the element of another."""
        sides = (self.state_labels, self.observations), (self.action_labels, self.actions)
        return all(
            label == element or not isinstance(label, numbers.Number)
            for labels, elements in sides[self.space is not None :]
            for label, element in zip(labels, elements, strict=True)
        )

    def as_observed(self) -> "Domain":
        """For users of an environment, who may also name a state or an action by its element.

        That holds only where no number could be a label instead.
        """
        if self.is_numbered or not self.numbers_are_elements:
            return self
        seen = dataclasses.replace(self)
        if self.space is None:
            seen._state_positions.update(zip(self.observations, itertools.count()))
        seen.action_positions.update(zip(self.actions, itertools.count()))
        return seen

    @cached_property
    def _state_positions(self) -> dict[Label, int]:
        return {label: s for s, label in enumerate(self.state_labels)}

    def find_action(self, label: Label) -> int:
        """The index of the action that has this label."""
        try:
            return self.action_positions[label]
        except (KeyError, TypeError):
            labels = reprlib.repr(list(self.action_labels))
            raise ValueError(f"there is no action {label!r}; the actions are {labels}") from None

    @cached_property
    def action_positions(self) -> dict[Label, int]:
        """The index of each action's label."""
        return {label: a for a, label in enumerate(self.action_labels)}

    def is_label(self, value: Any) -> bool:
        """Whether this must be meant as a state's label, as it is no observation or batch."""
        if self.space is not None or (self.is_numbered and not isinstance(value, tuple)):
            return False
        if is_integer(value) or isinstance(value, np.ndarray | list | range):
            return False
        for kind in (tuple, float | np.floating):
            if isinstance(value, kind):
                return any(issubclass(found, kind) for found in self._state_types)
        return isinstance(value, Hashable)

    @cached_property
    def _state_types(self) -> set[type]:
        return set(map(type, self.state_labels))

    @property
    def has_integer_labels(self) -> bool:
        """Whether the label of some state is an integer."""
        return any(issubclass(found, numbers.Integral) for found in self._state_types)

    def find_states(self, given: Any) -> Ints | None:
        """The indices for a label, or for a batch of labels. None means that it is neither."""
        if self.is_label(given):
            if not (isinstance(given, tuple) and all(isinstance(x, np.ndarray) for x in given)):
                return np.array(self.find_state(given))
            # A vector environment gives a batch of tuples as a tuple of arrays.
            if not given or not all(column.ndim for column in given):
                return np.array(self.find_state(tuple(column.item() for column in given)))
            given = list(zip(*(column.tolist() for column in given), strict=True))
        listed = isinstance(given, list) or getattr(given, "ndim", 0) == 1
        if listed and len(given) and all(map(self.is_label, given)):
            return np.array(list(map(self.find_state, given)))
        return None

    @property
    def _spaces(self) -> tuple[Any, range]:
        return self.space or self.observations, self.actions

    def same_numbering(self, other: "Domain") -> bool:
        """Whether `other` has the same labels and spaces."""
        return self._spaces == other._spaces and self.has_labels_of(other)

    def has_labels_of(self, other: "Domain") -> bool:
        """Whether an index has the same label in both."""
        same_space = self.space is not None and self.space == other.space
        same_states = same_space or same_labels(self.state_labels, other.state_labels)
        return same_states and same_labels(self.action_labels, other.action_labels)

    def check_same_spaces(self, other: "Domain", whose: str) -> None:
        """Refuse `other`, which belongs to `whose`, unless it has this domain's spaces."""
        if (self.available.shape, self._spaces) != (other.available.shape, other._spaces):
            raise ValueError(
                f"{whose} has the spaces {other.observation_space()} and {other.action_space()}, "
                f"but this model has {self.observation_space()} and {self.action_space()}"
            )
        if not (self.is_numbered or other.is_numbered or self.has_labels_of(other)):
            raise ValueError(f"{whose} has other states or actions, or has them in another order")

    def check_gamma(self, gamma: float) -> None:
        """Warn if the problem came with a discount factor of its own, and this is another."""
        if self.beta is not None and not math.isclose(gamma, self.beta, rel_tol=1e-12):
            message = f"this DiscreteDP has beta={self.beta}, but gamma={gamma} is used instead"
            warnings.warn(message, stacklevel=3)

    def header(self) -> dict[str, Any]:
        """The labels and the spaces, as JSON for a saved file."""
        space = {} if self.space is None else {"space": self.space.pack()}
        return space | {
            "state_labels": pack_labels(range(self.n_states) if space else self.state_labels),
            "action_labels": pack_labels(self.action_labels),
            "first_state": self.first_state,
            "first_action": self.first_action,
        }

    def pair(self, state: Any, action: Any) -> int:
        """The row of an available state-action pair, given as elements of the spaces."""
        n_actions = self.available.shape[1]
        s = self.check_state(state)
        a = check_index("action", action, n_actions, self.first_action)
        if not self.available[s, a]:
            raise self.unavailable(s * n_actions + a)
        return int(s * n_actions + a)

    def find_pair(self, state: Label, action: Label) -> int:
        """`pair`, from labels."""
        s, a = self.find_state(state), self.find_action(action)
        if not self.available[s, a]:
            raise self.unavailable(s * self.n_actions + a)
        return s * self.n_actions + a

    def name(self, pair: int) -> str:
        """The labels of the state and the action of a row, for an error message."""
        s, a = divmod(int(pair), self.n_actions)
        return f"state {self.state_labels[s]!r}, action {self.action_labels[a]!r}"

    def unavailable(self, pair: int) -> ValueError:
        return ValueError(f"{self.name(pair)}: this action is unavailable in this state")


def parse_header(header: dict[str, Any]) -> tuple[Labels, Labels, int, int]:
    """The inverse of `Domain.header`, for `Discrete` spaces."""
    states, actions = unpack_labels(header["state_labels"]), unpack_labels(header["action_labels"])
    check_size(len(states), len(actions))
    return states, actions, int(header["first_state"]), int(header["first_action"])


def check_size(n_states: int, n_actions: int, n_outcomes: int = 0) -> None:
    """Refuse a problem past the limits, before anything of its size is allocated."""
    if n_states * n_actions > MAX_ENTRIES:
        raise ValueError(
            f"{n_states:,} states x {n_actions:,} actions is past the limit of {MAX_ENTRIES:,}"
        )
    if n_outcomes > MAX_ENTRIES:
        raise ValueError(f"{n_outcomes:,} outcomes is past the limit of {MAX_ENTRIES:,}")


def check_shared_actions(n_states: int, n_actions: int, pair: Ints) -> None:
    """Refuse a large table of states x actions that is empty because states share no actions.

    `pair` lists the available state-action pairs, perhaps with repeats. Every pair takes memory,
    available or not. Numbering the actions within each state would shrink such a table 1000 times.
    """
    if n_states * n_actions <= _SMALL_TABLE or n_actions < _MOST_WASTE:
        return
    most = int(np.unique(np.unique(pair) // n_actions, return_counts=True)[1].max())
    if n_actions >= _MOST_WASTE * most:
        raise ValueError(
            f"{n_states:,} states x {n_actions:,} actions is past the limit of {_SMALL_TABLE:,} "
            f"for a model in which no state has more than {most:,} of the actions. Reuse the same "
            "action names in every state, for example by numbering each state's actions from 0"
        )


def discrete_spaces(source: Any) -> tuple[range, range]:
    """The elements of the observation and action spaces of an environment or a sampler."""
    states, actions = _discrete(source, "observation_space"), _discrete(source, "action_space")
    check_size(len(states), len(actions))
    return states, actions


def _discrete(source: Any, name: str) -> range:
    space = getattr(source, name, None)
    if not isinstance(space, spaces.Discrete):
        raise NotTabular(f"{name} must be a gymnasium.spaces.Discrete, not {space!r}")
    return range(int(space.start), int(space.start + space.n))


def initial_distribution(domain: Domain, initial: Any) -> Floats:
    """Probabilities, from a distribution or one state. None is the first state with an action."""
    if is_series(initial):
        keys = as_keys(initial.index.tolist(), domain.state_labels)
        initial = as_dict(keys, initial.tolist(), "initial")
    probs = np.zeros(domain.n_states)
    if initial is None:
        probs[domain.has_action.argmax()] = 1.0
    elif isinstance(initial, Mapping):
        probs[list(map(domain.find_state, initial))] = check_floats("initial", [*initial.values()])
        probs = check_distribution("initial", probs, domain.n_states)
    elif _is_one_state(domain, initial):
        probs[domain.find_state(initial if not is_integer(initial) else int(initial))] = 1.0
    else:
        probs = check_distribution("initial", initial, domain.n_states)
    check_playable(domain, probs)
    return probs


def _is_one_state(domain: Domain, initial: Any) -> bool:
    if isinstance(initial, tuple):
        return any(isinstance(label, tuple) for label in domain.state_labels)
    return np.ndim(initial) == 0


def start_states(initial: Floats) -> Ints:
    """The states in which an episode can start. A model that has none is refused."""
    starts = np.flatnonzero(initial)
    if not starts.size:
        raise ValueError(
            "this model has no start, since a bare table, or a log without whole episodes, does "
            "not say where they begin. Pass its environment, or give the start, as in "
            "MDP.from_env(P).with_initial(state)"
        )
    return starts


def check_playable(domain: Domain, initial: Floats) -> None:
    """Refuse a distribution that can start in a state with no action."""
    starts = np.flatnonzero(initial)
    stuck = starts[~domain.has_action[starts]]
    if stuck.size:
        label = domain.state_labels[stuck[0]]
        raise ValueError(f"the initial state {label!r} has no action; choose another start")


def state_frame(domain: Domain, columns: Mapping[str, Any], actions: Ints | None = None) -> Any:
    """One row for each state: its label, the label of its action if given, and `columns`.

    With actions (T, S), there are such rows for each step. Only this needs pandas.
    """
    pd = pandas()
    labels = domain.state_labels
    named = {"state": pd.Series(labels if isinstance(labels, range) else list(labels))}
    if actions is not None:
        if actions.ndim == 2:
            steps, states = np.divmod(np.arange(actions.size), domain.n_states)
            named = {"step": steps, "state": named["state"].take(states).reset_index(drop=True)}
        used, codes = np.unique(np.where(domain.has_action, actions, -1), return_inverse=True)
        labels = [None if a < 0 else domain.action_labels[a] for a in used.tolist()]
        taken = pd.Series(labels, dtype=None if domain.has_action.all() else object)
        named["action"] = taken.take(codes.ravel()).reset_index(drop=True)
    return pd.DataFrame(named | dict(columns))
