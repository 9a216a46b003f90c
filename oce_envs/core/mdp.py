"""The one model type, for true and empirical MDPs alike."""

import dataclasses
import math
import operator
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from types import MappingProxyType
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from oce_envs.arrays import EPSILON, Bools, Floats, Ints, read_only
from oce_envs.checks import SUM_TOLERANCE, PathLike, check_distribution, check_exact
from oce_envs.core.domain import Domain, check_size, initial_distribution, start_states
from oce_envs.core.functions import MAX_STATES, fields_from_function
from oce_envs.core.labels import Labels, check_labels
from oce_envs.core.matrices import fields_from_arrays
from oce_envs.core.outcomes import SIGNAL, PairError, dead_end, fields_from_columns, signal_columns

FEW_ROWS = 30
"""A pair with fewer rows than this in a log is thin."""
OUTCOME_COLUMNS = "next_state", "probability", "reward", "terminated"
ARRAY_TYPES: dict[str, Any] = {
    "offsets": np.int32,
    "next_state": np.int32,
    "probability": np.float64,
    "reward": np.float64,
    "terminated": np.bool_,
    "initial": np.float64,
}


@dataclasses.dataclass(frozen=True)
class Origin:
    """What a model's source left unsaid, or said and is no part of the model.

    Results must mention it, since the user may have had another problem in mind.

    Attributes:
        start: Whether the source gave the start, left it to the default, or has none.
        time_limit: The number of steps at which the source's environment truncates an episode.
        chosen_limit: Whether the user chose that limit, in place of the registered one.
        beta: The discount factor of the QuantEcon `DiscreteDP` that was the source.
    """

    start: Literal["given", "default", "missing"] = "given"
    time_limit: int | None = None
    chosen_limit: bool = False
    beta: float | None = None

    @classmethod
    def of(cls, initial: Any) -> "Origin":
        """For a source whose `initial` may be None."""
        return cls("default" if initial is None else "given")

    def notes(self, start: Any, horizon: int | None) -> tuple[str, ...]:
        """The sentences for a result. `start` is the label of the likeliest first state."""
        notes = []
        if self.start == "default":
            notes.append(f"No start was given, so it is the state {start!r}.")
        if self.time_limit is not None and self.time_limit < (horizon or math.inf):
            notes.append(f"The time limit of {self.time_limit} steps is not part of the problem.")
        return tuple(notes)


class Formats:
    """The functions behind `MDP.from_env`, `MDP.from_log`, `MDP.load` and `MDP.save`.

    The core knows nothing of environments or files. `adapters/models.py` and `api/inference.py`
    fill these in, as the package is imported. A subclass of `MDP` with the methods would leave them
    off each model that a lower layer builds, such as an agent's empirical one.
    """

    from_env: Callable[[Any], "MDP"]
    from_log: Callable[[Any, Any, float | None], "MDP"]
    load: Callable[[Any, Iterable[str] | str], "MDP"]
    save: Callable[["MDP", PathLike], None]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class MDP:
    """An immutable, sparse, finite MDP. Build one with a `from_` method or `load`.

    The constructor checks arrays that are already in the form below. It does not copy them, so
    the caller must not change them afterwards. S is the number of states, and A of actions.

    Attributes:
        offsets: S*A + 1 positions. The outcomes of state s and action a are
            `offsets[i]:offsets[i + 1]` of the next four arrays, with i = s*A + a. A state-action
            pair with no outcomes is unavailable.
        next_state: The index of the state that each outcome leads to.
        probability: The probability of each outcome, which is positive.
        reward: The reward of each outcome.
        terminated: Whether each outcome ends the episode.
        initial: The probability of starting in each state. It is all 0 if the model has no start.
        state_labels: The name of each state: distinct hashable values.
        action_labels: The name of each action, likewise.
        first_state: The number at which the `Discrete` observation space starts.
        first_action: The number at which the `Discrete` action space starts.
        from_costs: Whether the model was given in costs, so that each reward is minus a cost.
        origin: What the model's source left unsaid, or said and is no part of the model, such as a
            default start or a time limit. Results mention it.
        signals: Further numbers of each outcome, such as a cost, by name. Each is laid out like
            `reward`, and more of it is worse. The mapping is read-only.
        counts: For a model that was estimated from a log, the number of rows of each state-action
            pair, (S, A). It is None for any other.

    Raises:
        ValueError: If the arrays do not fit together, if probabilities do not sum to 1, if a reward
            or a signal is not finite, if an episode can go on in a state with no action, or if the
            model has more than 2.5e8 outcomes or state-action pairs.
    """

    offsets: Ints
    next_state: Ints
    probability: Floats
    reward: Floats
    terminated: Bools
    initial: Floats
    state_labels: Labels
    action_labels: Labels
    first_state: int = 0
    first_action: int = 0
    from_costs: bool = False
    origin: Origin = Origin()
    signals: Mapping[str, Floats] = dataclasses.field(default_factory=dict)
    counts: Ints | None = None

    def __post_init__(self) -> None:
        fields = vars(self)  # The class is frozen, so the checked values go in through its dict.
        for name in ("state_labels", "action_labels"):
            fields[name] = check_labels(name, fields[name])
        for name in ("first_state", "first_action"):
            try:
                fields[name] = operator.index(fields[name])
            except TypeError:
                raise ValueError(f"{name} must be an integer, not {fields[name]!r}") from None
        # Compiled code relies on these checks, and checks no index itself.
        fields.update(_check_arrays(fields, self.n_states, self.n_actions))
        _check_outcomes(self.domain, fields)
        signals = sorted(signal_columns(self.signals).items())
        fields["signals"] = MappingProxyType(
            {name.removeprefix(SIGNAL): _check_numbers(self, name, x) for name, x in signals}
        )
        if self.counts is not None:
            fields["counts"] = counts = read_only(check_exact("counts", self.counts, np.int64))
            if counts.shape != self.available.shape or counts.min() < 0:
                raise ValueError(f"counts must be {self.available.shape} numbers, from 0 up")
        fields["probability"] = _normalised(self.domain, self.offsets, self.sizes, self.probability)

    @staticmethod
    def from_function(
        outcomes: Callable[[Any, Any], Iterable[tuple[Any, ...]]],
        actions: Iterable[Any] | Callable[[Any], Iterable[Any]],
        initial: Any,
        *,
        max_states: int = MAX_STATES,
    ) -> "MDP":
        """Build the model of all that a transition function can reach from the start.

        States and actions are any hashable values, such as tuples, and become the model's labels.

        Args:
            outcomes: `outcomes(state, action)` yields (probability, next state, reward), with
                `terminated` as an optional fourth, and a dict of signals as an optional fifth. A
                signal that an outcome leaves out is 0 there. The function must depend on its
                arguments alone, and leave them unchanged, which is checked on a sample of the
                state-action pairs. Equal outcomes are merged, and those of probability 0 are not
                followed.
            actions: The actions, or a function that gives those of a state. The episode ends in a
                state that has none.
            initial: The start state, or a dict of start states and their probabilities.
            max_states: The number of states at which to give up.

        Returns:
            The model, whose states are sorted if they can be compared.

        Raises:
            ValueError: If more than `max_states` states are reachable, or if a function fails or
                gives invalid outcomes. The message names the state and the action.
        """
        return MDP(**fields_from_function(outcomes, actions, initial, max_states))

    @staticmethod
    def from_outcomes(
        state: Any,
        action: Any,
        next_state: Any,
        probability: ArrayLike,
        reward: ArrayLike,
        terminated: ArrayLike | None = None,
        initial: Any = None,
        *,
        state_labels: Labels | None = None,
        action_labels: Labels | None = None,
        signals: Mapping[str, ArrayLike] | None = None,
    ) -> "MDP":
        """Build a model from columns that have one entry for each outcome, in any order.

        Equal outcomes of a state-action pair are merged, and those of probability 0 are dropped.
        A column of whole numbers from 0 holds indices. Any other column holds labels.

        Args:
            state: The state.
            action: The action.
            next_state: The state that follows.
            probability: The probability of the outcome, given its state and action.
            reward: The reward.
            terminated: Whether the outcome ends the episode. By default none does.
            initial: One state, named as in `state`, or a distribution, as for `with_initial`. By
                default it is the first state that has an action.
            state_labels: Distinct hashable values that name the states, and fix their order. By
                default the states run from 0 to the greatest index, or are the sorted labels.
            action_labels: The same, for the actions.
            signals: Further columns of numbers by name, such as `{"cost": [0, 1]}`.

        Returns:
            The model. It shares no memory with the columns.

        Raises:
            ValueError: If the columns differ in length, if an index is out of range, if the start
                has no action, or for any fault that `MDP` refuses.
        """
        columns = {"state": state, "action": action, "next_state": next_state}
        columns |= {"probability": probability, "reward": reward, "terminated": terminated}
        columns |= signal_columns({} if signals is None else signals)
        fields = fields_from_columns(columns, initial, state_labels, action_labels)
        return MDP(**fields, origin=Origin.of(initial))

    @staticmethod
    def from_arrays(
        P: Any, R: Any, initial: ArrayLike | None = None, *, action_axis: int | None = None
    ) -> "MDP":
        """Build a model from matrices of transition probabilities and rewards.

        Args:
            P: A list with one (S, S) matrix for each action, dense or sparse; or a dense array,
                (A, S, S) or (S, A, S); or a SciPy sparse matrix (S*A, S) with the row s*A + a.
                A row of zeros is an unavailable action.
            R: The rewards, laid out like `P`, or else (S, A) or (S,), whatever the layout of `P`.
                A reward of -inf makes the action unavailable.
            initial: A distribution over the states, or one state. By default it is the first
                state that has an action.
            action_axis: 0 if the action comes first in `P`, and 1 if the state does. A dense array
                with S = A needs it. With 0, a sparse matrix has the row a*S + s.

        Returns:
            The model, in which no outcome ends the episode.

        Raises:
            ValueError: If a shape is wrong or ambiguous, if the labels of a DataFrame are out of
                order, or for any fault that `from_outcomes` refuses.
        """
        fields = fields_from_arrays(P, R, initial, action_axis)
        return MDP(**fields, origin=Origin.of(initial))

    @staticmethod
    def from_env(env: Any) -> "MDP":
        """Read the exact model of an environment from its transition table.

        Args:
            env: One of our environments, ICU-Sepsis, or a Gymnasium environment with a toy-text
                table `P`. An unfamiliar table is checked against random play of a copy. A wrapper
                may publish the table. A bare `P`, and QuantEcon's `DiscreteDP`, are read too.

        Returns:
            The model, with the environment's spaces and start. The actions that its `action_masks`
            forbids are unavailable. A time limit is not part of it. A bare `P` has no start.

        Raises:
            ValueError: If there is no table, or if the table may not be what `step` does, as
                behind a wrapper that may change rewards, actions or transitions.
        """
        return Formats.from_env(env)

    @staticmethod
    def from_log(log: Any, env: Any = None, *, unseen_value: float | None = None) -> "MDP":
        """Estimate a model from logged steps: each pair has its outcomes at their frequencies.

        Its results are estimates, and say so. A plan that is fitted to a log looks better in this
        model than it is, so prove its value on other rows, with `evaluate_offline`.

        Args:
            log: A log in any form that `evaluate_offline` takes.
            env: What `evaluate_offline` takes, for its states and actions alone, so that a plan
                covers all of them. By default they are those that the log names.
            unseen_value: The value of a state in which play can go on, but the log never acts. By
                default such a state is never left, and pays the log's least reward at each step,
                or 0 if that is less.

        Returns:
            The model, with the log's `counts`, signals and starts. It has no start if the log shows
            none. In a state that has rows, only the logged actions are available.

        Raises:
            ValueError: If the log is malformed, or contradicts `env`.
        """
        return Formats.from_log(log, env, unseen_value)

    @staticmethod
    def load(path: PathLike | Any, *, ignore: Iterable[str] | str = ()) -> "MDP":
        """Read a model from a file or a data frame.

        Args:
            path: An .npz file from `save`, or a .csv, .tsv or .txt file with the columns state,
                action, next_state, probability and reward or cost, and optionally terminated,
                initial and a column signal:NAME for each signal. Or a DataFrame of pandas or Polars
                with those columns.
            ignore: The headings of columns to leave out. Any other column of numbers, flags or
                states is refused, unless it only counts the rows.

        Returns:
            The model. The ids of a CSV file or a frame become its labels, in ascending order.

        Raises:
            ValueError: If the file is missing, damaged or ambiguous, or holds an invalid model.
        """
        return Formats.load(path, ignore)

    def save(self, path: PathLike) -> None:
        """Write the model to a file. An existing file is replaced only if the write succeeds.

        Args:
            path: An .npz file, which holds any model, or a .csv file.

        Raises:
            ValueError: If the path has an unknown ending or cannot be written, or if a CSV file
                would lose part of the model.
        """
        Formats.save(self, path)

    def with_initial(self, initial: Any) -> "MDP":
        """Change where episodes start.

        Args:
            initial: One state's label, a dict of labels and their probabilities, or an array with
                the probability of every state. A pandas Series is read by its index.

        Returns:
            A new model, which shares its outcomes with this one.

        Raises:
            ValueError: If `initial` is invalid, or can start in a state that has no action.
        """
        probs = read_only(initial_distribution(self.domain, initial))
        origin = dataclasses.replace(self.origin, start=Origin.of(initial).start)
        return replaced(self, initial=probs, origin=origin)

    def with_spaces(self, first_state: int, first_action: int) -> "MDP":
        """Change the numbers at which the `Discrete` spaces start. The labels stay as they are.

        Args:
            first_state: The observation of the first state.
            first_action: The element of the action space for the first action.

        Returns:
            A new model, which shares its outcomes with this one.

        Raises:
            ValueError: If either is not an integer.
        """
        return dataclasses.replace(self, first_state=first_state, first_action=first_action)

    def paying(self, reward: ArrayLike) -> "MDP":
        """The same outcomes in the same order, with other rewards. The library uses it to solve.

        Args:
            reward: What each outcome pays.
        """
        other = replaced(self, reward=_check_numbers(self, "reward", reward))
        for stale in ("idle", "reward_bounds", "rewards_vary"):
            vars(other).pop(stale, None)
        return other

    @property
    def n_states(self) -> int:
        """The number of states, S."""
        return len(self.state_labels)

    @property
    def n_actions(self) -> int:
        """The number of actions, A, counting those that only some states have."""
        return len(self.action_labels)

    @property
    def n_outcomes(self) -> int:
        """The number of outcomes of all state-action pairs together."""
        return self.next_state.size

    @cached_property
    def sizes(self) -> Ints:
        """(S*A,): the number of outcomes of each state-action pair."""
        return read_only(self.offsets[1:] - self.offsets[:-1])

    @cached_property
    def available(self) -> Bools:
        """(S, A): whether the action can be taken in the state."""
        return read_only((self.sizes > 0).reshape(self.n_states, self.n_actions))

    @property
    def has_action(self) -> Bools:
        """(S,): whether the state has an available action."""
        return self.domain.has_action

    @cached_property
    def idle(self) -> Bools:
        """(S,): whether the episode is over there, as any outcome ends it and pays nothing."""
        if not self.can_terminate:
            return read_only(~self.has_action)
        live = np.append(0, np.cumsum(~self.terminated | pays_anything(self), dtype=np.int32))
        return read_only(np.equal(np.diff(live[self.offsets[:: self.n_actions]]), 0))

    @cached_property
    def domain(self) -> Domain:
        """The states and actions, which convert between labels, spaces and indices."""
        labels = self.state_labels, self.action_labels
        firsts = self.first_state, self.first_action
        return Domain(self.available, *labels, *firsts, beta=self.origin.beta)

    @property
    def starts(self) -> Ints:
        """The indices of the states in which an episode can start. There must be one."""
        return start_states(self.initial)

    @cached_property
    def reward_bounds(self) -> tuple[float, float]:
        """The least and the greatest reward."""
        return float(self.reward.min()), float(self.reward.max())

    @cached_property
    def can_terminate(self) -> bool:
        """Whether any outcome ends the episode."""
        return bool(self.terminated.any())

    @cached_property
    def destination(self) -> Ints:
        """The next state of each outcome, or S where the episode ends."""
        if not self.can_terminate:
            return self.next_state
        return read_only(np.where(self.terminated, np.int32(self.n_states), self.next_state))

    @cached_property
    def rewards_vary(self) -> bool:
        """Whether any one state-action pair can pay different rewards."""
        changes = np.ones(self.n_outcomes + 1, bool)
        np.not_equal(self.reward[1:], self.reward[:-1], out=changes[1:-1])
        changes[self.offsets] = False
        return bool(changes.any())

    def notes(self, horizon: int | None = None) -> tuple[str, ...]:
        """What a result for this model must mention, such as a default start.

        Args:
            horizon: The result's number of steps.
        """
        notes = self.origin.notes(self.state_labels[int(self.initial.argmax())], horizon)
        return notes if self.counts is None else (*_estimate_notes(self, self.counts), *notes)

    def outcome_pairs(self) -> Ints:
        """Return the row s*A + a of the state-action pair that each outcome belongs to."""
        return np.repeat(np.arange(self.sizes.size), self.sizes)

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, MDP)
            and all(_same(getattr(self, n), getattr(other, n)) for n in ARRAY_TYPES)
            and _same(self.counts, other.counts)
            and self.signals.keys() == other.signals.keys()
            and all(map(_same, self.signals.values(), other.signals.values()))
            and self.domain.same_numbering(other.domain)
        )

    def __hash__(self) -> int:
        return hash((self.n_states, self.n_actions, self.n_outcomes, *self.signals))

    def __deepcopy__(self, memo: Any) -> "MDP":
        return self  # Gymnasium copies an environment's arguments once for each wrapper.

    def __reduce__(self) -> tuple[Any, ...]:
        fields = vars(self) | {"signals": dict(self.signals)}
        return MDP, tuple(fields[field.name] for field in dataclasses.fields(self))

    def __repr__(self) -> str:
        sizes = f"{self.n_states} states, {self.n_actions} actions, {self.n_outcomes} outcomes"
        sizes += "" if self.counts is None else f", estimated from {self.counts.sum():,} rows"
        return f"MDP({sizes}{''.join(f', signal {name!r}' for name in self.signals)})"


def replaced(mdp: MDP, **fields: Any) -> MDP:
    """A copy with a valid new start or origin. It skips the checks, which read every outcome."""
    other = object.__new__(MDP)
    vars(other).update(vars(mdp), **fields)
    return other


def restricted(mdp: MDP, allowed: Bools) -> MDP:
    """The model in which only the `allowed` (S, A) actions are available."""
    if not (mdp.available & ~allowed).any():
        return mdp
    kept = np.repeat(allowed.ravel(), mdp.sizes)
    columns = {name: getattr(mdp, name)[kept] for name in OUTCOME_COLUMNS}
    offsets = np.append(0, np.cumsum(mdp.sizes * allowed.ravel()))
    signals = {name: column[kept] for name, column in mdp.signals.items()}
    return dataclasses.replace(mdp, offsets=offsets, signals=signals, **columns)


def signal_of(mdp: MDP, name: str | None, user: str = "of=") -> Floats:
    """The signal of this name, or the reward for None. `user` is what asks for it."""
    if name is None:
        return mdp.reward
    if isinstance(name, str) and name in mdp.signals:
        return mdp.signals[name]
    own = f"has only {', '.join(map(repr, mdp.signals))}" if mdp.signals else "has no signals"
    raise ValueError(
        f"{user} needs the signal {name!r}, but this model {own}. "
        + "Its column cost is minus its reward, which counts without of=. " * mdp.from_costs
        + "A signal comes from a column signal:NAME, or from a dict as the fifth item of each "
        "outcome of a function or a table `P`. If it is only in the `info` of `step` or `sample`, "
        "it has no exact value, but `simulate` reads it there"
    )


def pays_anything(mdp: MDP) -> Bools:
    """Whether each outcome has a reward or a signal other than 0."""
    return np.asarray(np.any([x != 0 for x in (mdp.reward, *mdp.signals.values())], axis=0))


def _estimate_notes(mdp: MDP, counts: Ints) -> list[str]:
    notes = [
        f"These figures are estimates, in a model of {counts.sum():,} logged rows. An error bound "
        "covers only the computation. For a proof, use evaluate_offline on other rows."
    ]
    unseen = np.flatnonzero(mdp.available & (counts == 0))
    if unseen.size:
        states, k = np.unique(unseen // mdp.n_actions), mdp.offsets[unseen[0]]
        # A model that is solved for a signal keeps its real rewards among the signals.
        paid = [f"{mdp.signals.get('reward', mdp.reward)[k]:g}"]
        paid += [f"a {name!r} of {x[k]:g}" for name, x in mdp.signals.items() if name != "reward"]
        when = "once, and to end the episode" if mdp.terminated[k] else "at every step, for ever"
        notes.append(
            f"The log never acts in {states.size:,} of the states, such as "
            f"{mdp.state_labels[states[0]]!r}. Each is taken to pay {' and '.join(paid)} {when}."
        )
    return notes


def _same(first: Any, second: Any) -> bool:
    return first is second or np.array_equal(first, second)


def _check_arrays(fields: Mapping[str, Any], n_states: int, n_actions: int) -> dict[str, Any]:
    """The arrays among an MDP's fields, read-only, if their types and shapes are right."""
    check_size(n_states, n_actions, size := np.size(fields["next_state"]))
    arrays = {name: check_exact(name, fields[name], dtype) for name, dtype in ARRAY_TYPES.items()}
    if fields["origin"].start == "missing":
        arrays["initial"] = np.zeros(n_states)
    else:
        arrays["initial"] = check_distribution("initial", fields["initial"], n_states)
    for name in OUTCOME_COLUMNS:
        if (shape := arrays[name].shape) != (size,):
            raise ValueError(f"{name} has shape {shape}, but must have shape {(size,)}")
    offsets, shape = arrays["offsets"], (n_states * n_actions + 1,)
    if offsets.shape != shape:
        raise ValueError(f"offsets must have shape (S*A + 1,) = {shape}, not {offsets.shape}")
    if offsets[0] != 0 or offsets[-1] != size or (offsets[1:] < offsets[:-1]).any():
        raise ValueError(f"offsets must rise from 0 to the number of outcomes, {size}")
    if size == 0:
        raise ValueError("the model has no outcomes")
    return {name: read_only(array) for name, array in arrays.items()}


def _check_numbers(mdp: MDP, name: str, values: ArrayLike) -> Floats:
    """A finite number for each outcome, read-only."""
    column = check_exact(name, values, np.float64)
    if column.shape != mdp.reward.shape:
        raise ValueError(f"{name} has shape {column.shape}, but must have shape {mdp.reward.shape}")
    if not (finite := np.isfinite(column)).all():
        raise ValueError(f"{name}[{finite.argmin()}] is {column[~finite][0]}, but must be finite")
    return read_only(column)


def _check_outcomes(domain: Domain, arrays: Mapping[str, Any]) -> None:
    """Refuse an outcome, in the arrays from `_check_arrays`, that no MDP can have."""
    next_state, probability, reward, terminated = (arrays[name] for name in OUTCOME_COLUMNS)

    def fault(outcome: int, message: str) -> PairError:
        pair = int(np.searchsorted(arrays["offsets"], outcome, side="right")) - 1
        return PairError(f"{domain.name(pair)}: {message}", pair)

    # Reductions need no array of the model's size. As unsigned, a negative index is huge.
    unsigned, last = next_state.view(np.uint32), domain.n_states - 1
    if unsigned.max() > last:
        k = unsigned.argmax()
        raise fault(k, f"the next state {next_state[k]} is out of range: 0 to {last}")
    if not (least := probability.min()) > 0:
        raise fault(probability.argmin(), f"the probability is {least}, but must be positive")
    if not (finite := np.isfinite(reward)).all():
        k = finite.argmin()
        raise fault(k, f"the reward is {reward[k]}, but must be finite")
    if not domain.has_action.all():
        blocked = ~domain.has_action[next_state] & ~terminated
        if blocked.any():
            k = blocked.argmax()
            raise fault(k, dead_end(domain.state_labels[next_state[k]]))


def _normalised(domain: Domain, offsets: Ints, sizes: Ints, probability: Floats) -> Floats:
    """Probabilities that sum to 1 for each state-action pair. Only rounding is corrected."""
    pairs = np.flatnonzero(sizes)
    sizes = sizes[pairs]
    totals = np.add.reduceat(probability, offsets[pairs])
    error = np.abs(totals - 1)
    if not error.max() <= SUM_TOLERANCE:
        row = int((error <= SUM_TOLERANCE).argmin())
        message = f"the probabilities sum to {totals[row]:.8g}, not 1"
        raise PairError(f"{domain.name(pairs[row])}: {message}", int(pairs[row]))
    # Leaving normalised rows alone lets a saved model load back bit for bit.
    rounded = error > sizes * EPSILON
    if not rounded.any():
        return probability
    scaled: Floats = probability / np.repeat(np.where(rounded, totals, 1.0), sizes)
    return read_only(scaled)
