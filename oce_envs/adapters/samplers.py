"""The sampler of a known MDP, and the checks on a sampler that a user gives."""

import dataclasses
import itertools
import math
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from types import SimpleNamespace
from typing import Any, TypeVar

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Discrete

from oce_envs import progress
from oce_envs.adapters.environments import check_faithful
from oce_envs.adapters.features import Features, check_shows_states, features_of
from oce_envs.adapters.models import as_model, open_model
from oce_envs.adapters.observations import has_own_masks, read_masks
from oce_envs.adapters.wrappers import layers, may_change_model, observation_wrappers
from oce_envs.arrays import Floats, Ints, concatenate_ranges
from oce_envs.checks import MAX_DRAWS, check_count, check_distribution
from oce_envs.core.declarations import Declarations
from oce_envs.core.domain import Domain, check_playable
from oce_envs.core.labels import check_labels, label_array
from oce_envs.core.mdp import MDP
from oce_envs.data.counts import OutcomeCounts
from oce_envs.data.drawing import OutcomeSampler, multinomial
from oce_envs.data.samplers import (
    Counts,
    Find,
    Seedable,
    check_counts,
    check_sample,
    drawing_from,
    stream,
)

_MAX_CALLS = 10**10
_DAY = 86_400.0
_CHUNK = 100
_PAIRS = 1024

_Method = TypeVar("_Method", bound=Callable[..., Any])
_STOCK: set[Any] = set()


def stock(method: _Method) -> _Method:
    """Mark a method as ours, so that a user's override can be told from it."""
    _STOCK.add(method)
    return method


def is_stock(sampler: Any, name: str) -> bool:
    """Whether this method of the sampler is ours, with no override."""
    method: Any = getattr(sampler, name, None)
    return getattr(method, "__func__", None) in _STOCK and method.__self__ is sampler


class _FromTable:
    """The MDP's attribute of the same name, or None once `sample` is overridden.

    Unlike a property, it gives way to a value that is set on the instance.
    """

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, sampler: "TableSampler | None", owner: type) -> Any:
        if sampler is None:
            return self
        return getattr(sampler._table, self._name) if samples_table(sampler) else None


class TableSampler(Seedable):
    """Every member of the `Sampler` protocol, filled in from a table."""

    observation_space: Any
    action_space: Any
    reward_bounds = _FromTable()
    can_terminate = _FromTable()
    rewards_vary = _FromTable()
    idle = _FromTable()
    by_label = False
    _table: MDP | None = None

    def __init__(self, mdp: MDP, seed: int | None = None, features: Features | None = None) -> None:
        self._features = features
        self.generator = stream(seed, "sample")
        self.available_actions = mdp.available
        self.state_labels, self.action_labels = mdp.state_labels, mdp.action_labels
        self._table, self._outcomes = mdp, OutcomeSampler(mdp)
        if not hasattr(self, "observation_space"):
            self.observation_space = mdp.domain.observation_space()
            self.action_space = mdp.domain.action_space()

    def _means_labels(self, state: Any) -> bool:
        """Where some labels are integers, a next state's label could pass for an observation."""
        domain = self._outcomes.mdp.domain
        if self.by_label or type(state) is int:
            return self.by_label and not (isinstance(state, np.ndarray) and state.ndim)
        if self._features is not None and isinstance(state, tuple):
            state = self._features.states(state)
        return domain.is_label(state) and not domain.has_integer_labels

    @stock
    def sample(self, state: Any, action: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        """Draw what `step(action)` would return in `state`.

        Args:
            state: An element of the observation space, or an array of them. A state's number will
                do in place of its features. `GenerativeModel.sample` says when labels are taken.
            action: An element of the action space, or an array of them.

        Returns:
            (next_state, reward, terminated, truncated, info), where `truncated` is False, and
            `info` has the signals. If an argument is an array, so are they and the first four.

        Raises:
            ValueError: If an argument is out of range, or the action is unavailable in the state.
        """
        if self._means_labels(state):
            domain = self._outcomes.mdp.domain
            pair = domain.find_pair(state, action)
            successor, pay, ended, info = self._outcomes.step(pair, self.generator.random())
            return domain.state_labels[domain.state_index(successor)], pay, ended, False, info
        if type(state) is not int:
            state = self._numbers(state)
        if not (type(state) is int and type(action) is int) and (np.ndim(state) or np.ndim(action)):
            pairs = self._outcomes.pairs(self._outcomes.mdp.domain.check_states(state), action)
            next_state, reward, terminated, info = self._outcomes.steps(
                pairs, self.generator.random(pairs.shape)
            )
            return self._observed(next_state), reward, terminated, np.zeros_like(terminated), info
        pair = self._outcomes.mdp.domain.pair(state, action)
        successor, pay, ended, info = self._outcomes.step(pair, self.generator.random())
        return self._observed(successor), pay, ended, False, info

    def _numbers(self, states: Any) -> Any:
        """Features become the numbers of states."""
        states = states if self._features is None else self._features.states(states)
        if self._outcomes.mdp.domain.is_label(states):
            raise ValueError(
                f"{states!r} is a label, but other labels are integers, which `sample` would read "
                "as observations. To sample by label, use GenerativeModel(mdp)"
            )
        return states

    def _observed(self, states: Any) -> Any:
        return states if self._features is None else self._features.of(states)

    @stock
    def sample_counts(self, state: Any, action: Any, n: int) -> Counts:
        """Draw n outcomes from one multinomial, at a cost that does not grow with n.

        Args:
            state: An element of the observation space.
            action: An element of the action space.
            n: The number of draws, at most 2^53.

        Returns:
            The distinct outcomes that were drawn, and the count of each.

        Raises:
            ValueError: If an argument is out of range, if the action is unavailable in the state,
                or if a subclass overrides `sample` and not this method.
        """
        if not (samples_table(self) or _counts_match_sample(self)):
            raise ValueError(
                "`sample` is overridden and `sample_counts` is not, so its counts would come from "
                "another model; override both, or call `sample`"
            )
        mdp = self._outcomes.mdp
        labelled = self._means_labels(state)
        if labelled:
            pair = mdp.domain.find_pair(state, action)
        else:
            pair = mdp.domain.pair(state if type(state) is int else self._numbers(state), action)
        row = slice(mdp.offsets.item(pair), mdp.offsets.item(pair + 1))
        n = n if type(n) is int and 0 <= n <= MAX_DRAWS else check_count("n", n, 0, MAX_DRAWS)
        counts = multinomial(n, mdp.probability[row], self.generator)
        (drawn,) = counts.nonzero()
        k = drawn + row.start
        if labelled:
            next_state = label_array(mdp.state_labels, mdp.next_state[k])
        else:
            next_state = self._observed(mdp.domain.to_observation(mdp.next_state[k]))
        return Counts(next_state, mdp.reward[k], mdp.terminated[k], counts[drawn])

    def _count_each(self, states: Ints, actions: Ints, draws: Ints) -> tuple[Ints, Counts]:
        """The draws of `sample_counts` for each pair in turn, and each outcome's pair in them."""
        mdp, generator = self._outcomes.mdp, self.generator
        pairs = self._outcomes.pairs(mdp.domain.check_states(states), actions)
        starts, stops = mdp.offsets[pairs], mdp.offsets[pairs + 1]
        rows = zip(draws.tolist(), starts.tolist(), stops.tolist(), strict=True)
        counts = np.concatenate(
            [multinomial(n, mdp.probability[i:j], generator) for n, i, j in rows]
        )
        k = concatenate_ranges(starts, stops)[1][drawn := counts > 0]
        owner = np.repeat(np.arange(pairs.size), stops - starts)
        next_state = self._observed(mdp.domain.to_observation(mdp.next_state[k]))
        return owner[drawn], Counts(next_state, mdp.reward[k], mdp.terminated[k], counts[drawn])


def samples_table(sampler: Any) -> bool:
    """Whether its `sample` draws from a table, with no override."""
    return is_stock(sampler, "sample") and table_of(sampler) is not None


def table_of(sampler: Any) -> MDP | None:
    """The model that a sampler was made from, if any. Its `sample` may be overridden."""
    return sampler._table if isinstance(sampler, TableSampler) else None


def _counts_match_sample(sampler: Any) -> bool:
    """Whether there is a `sample_counts` that was written for the `sample` that runs."""
    counts = getattr(sampler, "sample_counts", None)
    if not callable(counts):
        return False
    owner = getattr(counts, "__self__", sampler)
    if not hasattr(owner, "sample"):
        owner = sampler
    if owner is not sampler and owner.sample != sampler.sample:
        return False
    return _depth(owner, "sample_counts") <= _depth(owner, "sample")


def _declaration(sampler: Any, name: str) -> Any:
    """A member, or None. One that a wrapper only forwards says nothing of its own `sample`."""
    if _depth(sampler, "sample") < _depth(sampler, name) == math.inf:
        return None
    return getattr(sampler, name, None)


def _depth(thing: Any, name: str) -> float:
    """Where a member is defined: 0 on the instance, then its classes, and infinity if on none."""
    for depth, holder in enumerate((thing, *type(thing).__mro__)):
        if name in getattr(holder, "__dict__", ()):
            return depth
    return math.inf


class ValidatedSampler:
    """Wraps a user's sampler, and validates what it returns.

    Args:
        model: A sampler, an `MDP`, an environment, an environment's id, or a model file.
        reward_bounds: The least and the greatest reward, in place of the sampler's own.

    Raises:
        ValueError: If `model` has neither `sample` nor a table, or its members are malformed.
    """

    def __init__(self, model: Any, reward_bounds: tuple[float, float] | None = None) -> None:
        self.sampler = _find_sampler(model := open_model(model))
        domain, self.declared = _read_members(self.sampler, reward_bounds)
        self.domain = _masked(model, self.sampler, domain)
        self.contradiction: str | None = None
        self._pending: list[tuple[Ints, Counts]] = []
        self.by_label = _takes_labels(self.sampler)
        self._find: Find | None = None
        if self.by_label or self.domain.space is not None:
            self._find = self.domain.find_state

    def start_distribution(self) -> Floats | None:
        """The probability that an episode starts in each state, or None if it is unknown."""
        declared = getattr(self.sampler, "initial_state_distrib", None)
        if declared is not None:
            initial = check_distribution("initial_state_distrib", declared, self.domain.n_states)
            check_playable(self.domain, initial)
            return initial
        table = table_of(self.sampler)
        if table is None or (isinstance(self.sampler, gym.Env) and may_change_model(self.sampler)):
            return None
        return table.initial if table.initial.any() else None

    def draw(self, requests: Ints, generator: np.random.Generator) -> None:
        """Draw `requests[pair]` of each pair. They wait for `collect`, also after Ctrl-C."""
        pairs = np.flatnonzero(requests)
        wanted = zip(pairs.tolist(), requests[pairs].tolist(), strict=True)
        with drawing_from(generator):
            ours = is_stock(self.sampler, "sample_counts")
            if not _counts_match_sample(self.sampler) or (ours and table_of(self.sampler) is None):
                self._draw_singly(list(wanted))
            elif ours and self._find is None and requests.max(initial=0) <= MAX_DRAWS:
                for done in range(0, pairs.size, _PAIRS):
                    part = pairs[done : done + _PAIRS]
                    owner, counts = self.sampler._count_each(*self._arguments(part), requests[part])
                    self._pending.append((part[owner], counts))
                    if done:
                        progress.report("Sampling", done / pairs.size)
            else:
                self._draw_counts(list(wanted), ours and not self.by_label)

    def _arguments(self, pair: Any) -> tuple[Any, Any]:
        s, a = divmod(pair, self.domain.available.shape[1])
        if self.by_label:
            return self.domain.state_labels[s], self.domain.action_labels[a]
        return self.domain.to_observation(s), self.domain.to_action(a)

    def _draw_counts(self, wanted: list[tuple[int, int]], is_trusted: bool) -> None:
        sample_counts = self.sampler.sample_counts
        for done, (pair, n) in enumerate(wanted):
            counts = sample_counts(*self._arguments(pair), n)
            if not is_trusted:
                try:
                    counts = check_counts(counts, n, self._find)
                except ValueError as error:
                    raise self._fault(pair, error) from None
            self._pending.append((np.full(len(counts.count), pair), counts))
            if done % _PAIRS == _PAIRS - 1:
                progress.report("Sampling", done / len(wanted))

    def _draw_singly(self, wanted: list[tuple[int, int]]) -> None:
        total, done, began = sum(n for _, n in wanted), 0, time.monotonic()
        if total > _MAX_CALLS:
            raise _too_long(total, total * 1e-5)
        for pair, n in wanted:
            state, action = self._arguments(pair)
            seen: Counter[tuple[float, float, bool]] = Counter()
            try:
                for _ in range(n):
                    if self.domain.space is not None:  # The sampler may change an array in place.
                        state = self._arguments(pair)[0]
                    result = self.sampler.sample(state, action)
                    try:
                        seen[check_sample(result, self._find)] += 1
                    except ValueError as error:
                        raise self._fault(pair, error) from None
                    done += 1
                    if done % _CHUNK == 0:
                        progress.report("Sampling", done / total)
                        spent = time.monotonic() - began
                        if spent > 2 and spent * total / done > _DAY:
                            raise _too_long(total, spent * total / done)
            finally:
                if seen:
                    columns = (np.array(column) for column in zip(*seen, strict=True))
                    counts = np.array(list(seen.values()))
                    self._pending.append(
                        (np.full(len(seen), pair), Counts._make([*columns, counts]))
                    )

    def collect(self, earlier: OutcomeCounts) -> OutcomeCounts:
        """`earlier` plus the waiting draws. One that contradicts a declaration is an error."""
        pending, self._pending = self._pending, []
        if not pending:
            return earlier
        pairs, parts = zip(*pending, strict=True)
        next_state, reward, terminated, counts = map(np.concatenate, zip(*parts, strict=True))
        pair = np.concatenate(pairs)
        if next_state.dtype.kind == "f" and (broken := next_state % 1 != 0).any():
            k = broken.argmax()
            raise self._fault(pair[k], f"{next_state[k]} is not a state")
        next_state = next_state.astype(np.int64)
        new = OutcomeCounts(
            pair,
            next_state if self._find else self.domain.state_index(next_state),
            reward.astype(np.float64),
            terminated.astype(bool),
            counts.astype(np.int64),
        )
        if not new.counts.all():
            new = new.only(new.counts > 0)
        self._check(new)
        total = earlier.plus(new)
        if earlier.pair.size and not self.declared.rewards_vary:
            self._check(total)
        return total

    def _fault(self, pair: int, reason: object) -> ValueError:
        """The error for a malformed draw. It is kept, since to skip the draw would be a bias."""
        self.contradiction = f"{self.domain.name(pair)}: {reason}"
        return ValueError(self.contradiction)

    def _check(self, counts: OutcomeCounts) -> None:
        if fault := counts.contradiction(self.domain, self.declared):
            self.contradiction = fault[1]
            raise ValueError(self.contradiction)


def describe(
    model: Any, reward_bounds: tuple[float, float] | None = None, masks: bool = True
) -> tuple[Domain, Declarations]:
    """What is known of `model` without drawing: a sampler's members, or else just its spaces.

    `model` is as for `ValidatedSampler`, or (n_states, n_actions), which stands for the spaces.
    Without `masks`, its `action_masks` need not be readable.
    """
    given = model = open_model(model)
    if isinstance(model, tuple) and len(model) == 2:
        sizes = check_count("n_states", model[0]), check_count("n_actions", model[1])
        model = SimpleNamespace(
            observation_space=Discrete(sizes[0]), action_space=Discrete(sizes[1])
        )
    elif isinstance(model, MDP):
        model = TableSampler(model)
    elif not observation_wrappers(model):
        check_shows_states(model)
        # Without a table, or behind a wrapper that may change it, only the spaces are known.
        with suppress(ValueError):
            model = _find_sampler(model)
    domain, declared = _read_members(model, reward_bounds)
    return _masked(given, model, domain) if masks else domain, declared


def _masked(model: Any, sampler: Any, domain: Domain) -> Domain:
    """Without the actions that `action_masks` forbids, unless the sampler has left them out."""
    chain = layers(model)
    if getattr(sampler, "available_actions", None) is not None:
        outside = itertools.takewhile(lambda layer: layer is not sampler, chain)
        if sampler not in chain or not any(hasattr(layer, "action_masks") for layer in outside):
            return domain
    if not has_own_masks(model):
        return domain
    return dataclasses.replace(domain, available=domain.available & read_masks(model, domain))


def _read_members(
    sampler: Any, reward_bounds: tuple[float, float] | None
) -> tuple[Domain, Declarations]:
    domain = Domain.of(sampler)
    shape = domain.available.shape
    mask = getattr(sampler, "available_actions", None)
    available = np.ones(shape, bool) if mask is None else np.asarray(mask, bool)
    if available.shape != shape or not available.any():
        raise ValueError(f"available_actions must be a mask of shape {shape}, not all False")
    names = ("state_labels", "action_labels") if domain.space is None else ("action_labels",)
    labels = {name: getattr(sampler, name) for name in names if hasattr(sampler, name)}
    table, by_label = table_of(sampler), _takes_labels(sampler)
    if by_label:
        labels = {name: check_labels(name, given) for name, given in labels.items()}
    beta = None if table is None else table.origin.beta
    domain = dataclasses.replace(domain, available=available, beta=beta, **labels)
    if (domain.n_states, domain.n_actions) != shape:
        raise ValueError(f"state_labels and action_labels must have the spaces' sizes, {shape}")
    declared = Declarations(
        _declaration(sampler, "reward_bounds") if reward_bounds is None else reward_bounds,
        _claim(sampler, "can_terminate"),
        _claim(sampler, "rewards_vary"),
    )
    return domain, declared


def _takes_labels(sampler: Any) -> bool:
    return getattr(sampler, "by_label", False) is True


def _claim(sampler: Any, name: str) -> bool:
    """True unless it is declared false; None declares nothing."""
    value = _declaration(sampler, name)
    return value is None or bool(value)


def _too_long(calls: int, seconds: float) -> ValueError:
    return ValueError(
        f"this budget is {calls:.3g} calls of `sample`, about {seconds / _DAY:,.0f} days. Give the "
        "sampler a `sample_counts` beside its `sample`, ask for less, or use CertifiedOCEVI, which "
        "needs far fewer"
    )


def _find_sampler(model: Any) -> Any:
    """The outermost layer that has `sample`, or else a sampler of the table."""
    if not isinstance(model, MDP):
        chain = layers(model)
        for depth, layer in enumerate(chain):
            if callable(getattr(layer, "sample", None)):
                # A subclass of GenerativeModel may change `step` and leave `sample` as it is.
                ours = isinstance(layer, gym.Wrapper) and is_stock(layer, "sample")
                check_faithful(chain[: depth + ours])
                if ours and features_of(layer) is not None:
                    break  # Learners count states by their numbers.
                return layer
        if not hasattr(chain[-1], "step"):
            raise ValueError(f"a sampler needs a `sample(state, action)` method, unlike {model!r}")
    return TableSampler(as_model(model))
