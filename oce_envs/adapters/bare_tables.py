"""Other libraries' models that have no `step`, read without importing those libraries.

They are QuantEcon's `DiscreteDP`, and Gymnasium's toy-text table, in which `P[s][a]` lists
(probability, next state, reward, terminated). We also read a dict of signals as a fifth item.
"""

import itertools
import reprlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from oce_envs.arrays import read_only
from oce_envs.core.labels import Label, Labels, check_labels, in_order
from oce_envs.core.matrices import nonzero_entries
from oce_envs.core.mdp import MDP, Origin, replaced
from oce_envs.core.outcomes import COLUMNS, Columns, ListedSignals, fields_from_indices

_FORM = "(probability, next state, reward, terminated)"
_LEFT_OUT: tuple[Any, ...] = False, {}
_SIGNALS = dict, Mapping  # The first is far quicker to check.
Row = tuple[Label, Label, Label, Any, Any, bool, Mapping[str, Any]]
"""The state, action, next state, probability, reward, `terminated` and signals of an outcome."""


def is_toy_text(table: Any) -> bool:
    """Whether this is a dict or a list of states, each with a dict or a list of actions."""
    nested = (Mapping, list, tuple)
    if not isinstance(table, nested):
        return False
    for _, choices in _entries(table, None):
        if not isinstance(choices, nested):
            return False
        if choices:
            return isinstance(next(iter(_entries(choices, None)))[1], nested)
    return False


def rows(table: Any, states: range | None = None, actions: range | None = None) -> Iterator[Row]:
    """Every outcome. Where the table has a list, `states` or `actions` are its keys."""
    for state, choices in _entries(table, states):
        if not isinstance(choices, Iterable):
            raise ValueError(f"P[{state!r}] must be a dict or a list of actions, not {choices!r}")
        for action, outcomes in _entries(choices, actions):
            try:
                for outcome in outcomes:
                    whole = tuple(outcome) + _LEFT_OUT[len(outcome) - 3 :]
                    p, successor, reward, ended, signals = whole
                    hash(successor)
                    if ended not in (0, 1) or not isinstance(signals, _SIGNALS):
                        raise ValueError
                    yield state, action, successor, p, reward, bool(ended), signals
            except (TypeError, ValueError):
                raise ValueError(
                    f"P[{state!r}][{action!r}] must list {_FORM}, with a hashable next state, "
                    f"not {reprlib.repr(outcomes)}"
                ) from None


def as_columns(outcomes: Iterable[Row]) -> Columns:
    """No row is kept, since the garbage collector would go through them all again and again."""
    flat, width = list(itertools.chain.from_iterable(outcomes)), len(COLUMNS) + 1
    *plain, given = (flat[i::width] for i in range(width))
    signals = ListedSignals()
    for row in itertools.compress(itertools.count(), given):
        signals.add(row, given[row])
    return dict(zip(COLUMNS, plain, strict=True)) | signals.columns(len(given))


def from_toy_text(table: Any) -> MDP:
    """A table with any labels. It has no start, unless only one state has an action."""
    columns = as_columns(rows(table))
    if not columns["state"]:
        raise ValueError(f"the table P is empty; P[state][action] must list {_FORM}")
    listed = _sorted("the states", (label for label, _ in _entries(table, None)))
    # A state that is only ever entered, such as -1 for the end, must not shift the others.
    known = set(listed)
    unlisted = _sorted(
        "the states", itertools.filterfalse(known.__contains__, columns["next_state"])
    )
    states = (*listed, *unlisted) if unlisted else listed
    actions = _sorted("the actions", columns["action"])
    s, a = ({label: i for i, label in enumerate(labels)} for labels in (states, actions))
    for name, index in (("state", s), ("action", a), ("next_state", s)):
        columns[name] = np.fromiter(map(index.__getitem__, columns[name]), np.int32)
    mdp = MDP(**fields_from_indices(columns, None, states, actions))
    if np.count_nonzero(mdp.has_action) == 1:
        return mdp
    return replaced(mdp, initial=read_only(np.zeros(mdp.n_states)), origin=Origin("missing"))


def _entries(table: Any, keys: range | None) -> Iterable[tuple[Any, Any]]:
    if isinstance(table, Mapping):
        return table.items()
    return enumerate(table) if keys is None else zip(keys, table, strict=True)


def _sorted(name: str, labels: Iterable[Label]) -> Labels:
    return in_order(check_labels(name, dict.fromkeys(labels)))[0]


def from_discrete_dp(problem: Any) -> MDP:
    """Either form. A state-action pair whose reward is -inf is unavailable, whatever its row."""
    rewards, n_states = np.ravel(problem.R), problem.Q.shape[-1]
    if problem.s_indices is None:
        n_actions = problem.R.shape[1]
        state, action = np.divmod(np.arange(rewards.size), n_actions)
        flat = problem.Q.reshape(-1, n_states)
    else:
        state, action, flat = problem.s_indices, problem.a_indices, problem.Q
        n_actions = int(action.max()) + 1
    row, next_state, probability = nonzero_entries(flat)
    feasible = rewards != -np.inf
    empty = feasible & (np.bincount(row, minlength=rewards.size) == 0)
    if empty.any():
        k = empty.argmax()
        raise ValueError(
            f"state {state[k]}, action {action[k]}: the probabilities sum to 0, not 1. If the "
            "action is unavailable, give it a reward of -inf"
        )
    keep = feasible[row]
    row = row[keep]
    columns = {"state": state[row], "action": action[row], "next_state": next_state[keep]}
    columns |= {"probability": probability[keep], "reward": rewards[row]}
    fields = fields_from_indices(columns, None, range(n_states), range(n_actions))
    return MDP(**fields, origin=Origin("default", beta=float(problem.beta)))
