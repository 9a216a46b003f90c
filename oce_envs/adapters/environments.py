"""The exact model of a Gymnasium environment: its table and its start, checked against its play."""

import functools
import itertools
import math
import numbers
import reprlib
import sys
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Discrete

from oce_envs.adapters.bare_tables import (
    as_columns,
    from_discrete_dp,
    from_toy_text,
    is_toy_text,
    rows,
)
from oce_envs.adapters.borrowing import private_copy, restoring_global_generators
from oce_envs.adapters.observations import has_own_masks, read_masks
from oce_envs.adapters.wrappers import (
    check_in_this_process,
    copies_differ,
    is_a,
    layers,
    may_change_model,
    provider,
    time_limit,
)
from oce_envs.checks import NotTabular
from oce_envs.core.domain import Domain, check_playable, discrete_spaces
from oce_envs.core.labels import is_integer
from oce_envs.core.mdp import MDP, Origin, replaced, restricted
from oce_envs.core.outcomes import fields_from_columns

_SEPSIS = "icu_sepsis.ICUSepsisEnv"
_TOY_TEXT = ("gymnasium.FrozenLakeEnv", "gymnasium.CliffWalkingEnv", "gymnasium.TaxiEnv")
_BLACKJACK = "gymnasium.BlackjackEnv"
_DISCRETE_DP = "quantecon.DiscreteDP"
_OURS = "oce_envs.TabularEnv"
_INSTEAD = (
    "Describe it with MDP.from_outcomes or MDP.from_arrays, or make it a sampler with "
    "GenerativeModel(env, set_state=...) or FunctionSampler and learn from that"
)

_RESETS = 1000
_RANDOM_STEPS, _MOST_STEPS = 5000, 200_000
_TRIES, _ATTEMPTS = 20, 100
_MOST_SEARCH = 5_000_000  # Outcomes: a second or two.
_EPISODE_STEPS = 25
# By Chernoff's bound, draws from a correct table exceed this with probability below 1e-17.
_MAX_LOG_RATIO = 40.0


def is_bare_table(model: Any) -> bool:
    """Whether this is another library's model that has no `step`."""
    return isinstance(model, Mapping) or is_toy_text(model) or is_a(model, _DISCRETE_DP)


def from_env(env: Any) -> MDP:
    """See `MDP.from_env`. Time limits are not part of the model."""
    if is_bare_table(env):
        return from_discrete_dp(env) if is_a(env, _DISCRETE_DP) else from_toy_text(env)
    check_in_this_process(env)
    *wrappers, core = layers(env)
    if not isinstance(core, gym.Env):
        raise ValueError(
            f"expected an MDP or a single Gymnasium environment, not {reprlib.repr(core)}"
        )
    known = next((name for name in (_OURS, _SEPSIS, *_TOY_TEXT) if is_a(core, name)), None)
    if known is None and not hasattr(core, "P"):
        raise NotTabular(f"{core} has no transition table `P`, so no exact value. {_INSTEAD}")
    check_faithful(wrappers)
    if known and {provider(core, "step"), provider(core, "reset")} != {known}:
        raise NotTabular(
            f"{type(core).__name__} overrides step or reset, so its table may not be what it "
            f"does. {_INSTEAD}"
        )
    inner = core.unwrapped
    if getattr(inner, "fickle_passenger", False) and getattr(inner, "fickle_probability", 1) > 0:
        raise NotTabular(
            "Taxi's fickle passenger is not in its table, and depends on a flag that the "
            "observation hides, so it has no exact value; use fickle_passenger=False"
        )
    if known == _OURS:
        mdp: MDP = vars(core)["mdp"]
    elif known == _SEPSIS:
        mdp = _from_sepsis(core)
    else:
        mdp = _from_toy_text(core)
    unread = None
    if has_own_masks(env):
        try:
            mdp = _without_masked_actions(env, mdp)
        except NotTabular:
            if known:
                raise
            unread = env  # Its masks can be read only in play, and must agree with the table.
    if known is None:
        audit(core, mdp, unread)
    origin = Origin(mdp.origin.start, *time_limit(env), mdp.origin.beta)
    return mdp if origin == mdp.origin else replaced(mdp, origin=origin)


def _without_masked_actions(env: Any, mdp: MDP) -> MDP:
    masks = read_masks(env, mdp.domain)
    try:
        allowed = restricted(mdp, masks)
        check_playable(allowed.domain, allowed.initial)
    except ValueError as error:
        raise ValueError(f"without the actions that `action_masks` forbids, {error}") from None
    return allowed


def check_faithful(wrappers: list[Any]) -> None:
    """Refuse wrappers that may change rewards, actions, transitions or the start.

    A vector environment does so if its copies differ.
    """
    for wrapper in wrappers:
        if may_change_model(wrapper):
            raise NotTabular(
                f"the wrapper {type(wrapper).__name__} may change rewards, actions or transitions, "
                "which the environment's table does not show. Build the changed model with "
                "MDP.from_outcomes or, if the wrapper changes nothing, pass the environment "
                "without it"
            )
        if is_a(wrapper, "stable_baselines3.DummyVecEnv") and len(wrapper.envs) > 1:
            _check_same_model(wrapper.envs)


def _check_same_model(copies: list[Any]) -> None:
    """Refuse the copies of a vector environment unless they have one table and one start."""
    first = from_env(copies[0])
    for index, env in enumerate(copies[1:], 1):
        if from_env(env) != first:
            raise copies_differ(index, "transitions, rewards, masks or start")


def _from_toy_text(env: Any) -> MDP:
    """`P[s][a]` lists (probability, next state, reward, terminated)."""
    states, actions = discrete_spaces(env)
    domain = Domain.from_spaces(states, actions)
    index = domain.state_index

    try:
        # The end of an episode may lead outside the space, such as to -1.
        outcomes = [
            (
                index(s),
                domain.action_index(a),
                index(s if end and not _is_in(t, states) else t),
                p,
                r,
                end,
                signals,
            )
            for s, a, t, p, r, end, signals in rows(env.P, states, actions)
        ]
        if not outcomes:
            raise ValueError
    except (TypeError, ValueError):
        raise NotTabular(
            f"P[s][a] of {env} must list (probability, next state, reward, terminated). {_INSTEAD}"
        ) from None
    initial = getattr(env, "initial_state_distrib", None)
    if initial is None:
        initial = _start_distribution(env)
    mdp = MDP(**fields_from_columns(as_columns(outcomes), initial, states, actions))
    return mdp.with_spaces(domain.to_observation(0), domain.to_action(0))


def _is_in(state: Any, states: range) -> bool:
    """`in` would go through the whole range for an integer of NumPy."""
    return isinstance(state, numbers.Real) and states.start <= float(state) < states.stop


def _from_sepsis(env: Any) -> MDP:
    """The last three states end an episode. `tx_mat` omits what inadmissible actions do."""
    dynamics = env.dynamics
    transitions = np.array(dynamics["tx_mat"])
    n_states, n_actions, _ = transitions.shape
    death = n_states - 3
    strategy = env._inadmissible_action_strategy
    if strategy != "mean":
        inadmissible = np.ones((n_states, n_actions), bool)
        for s, admissible in enumerate(dynamics["admissible_actions"]):
            inadmissible[s, admissible] = False
        transitions[inadmissible] = 0.0
        if strategy == "terminate":
            transitions[inadmissible, death] = 1.0
    outcomes = state, action, next_state = np.nonzero(transitions[:death])
    return MDP.from_outcomes(
        state,
        action,
        next_state,
        transitions[outcomes],
        dynamics["r_mat"][outcomes],
        next_state >= death,
        dynamics["d_0"],
        state_labels=range(n_states),
        action_labels=range(n_actions),
    )


@restoring_global_generators()
def _start_distribution(env: Any) -> dict[int, float]:
    """The probability of each first observation. It is never estimated from how often they come."""
    trial = private_copy(env)
    core = trial.unwrapped
    played = {(int(trial.reset(seed=seed)[0]), _start_of(core)) for seed in range(_RESETS)}
    chances = _starts(core) if trial is not core else {}
    shown = _first_observations(trial, chances)
    if shown and all(shown.get(start) == observation for observation, start in played):
        parts: dict[int, list[float]] = {}
        for start, chance in chances.items():
            parts.setdefault(shown[start], []).append(chance)
        return {observation: math.fsum(terms) for observation, terms in parts.items()}
    if len(observations := {observation for observation, _ in played}) == 1:
        return {observations.pop(): 1.0}
    raise NotTabular(
        f"{env} starts at random, so it needs an `initial_state_distrib` vector. To solve its "
        "table from a start that you choose, use MDP.from_env(env.P).with_initial(...)"
    )


def _starts(core: Any) -> dict[Any, float]:
    """Each way in which an environment can start, with its probability, if they are known."""
    kind = provider(core, "reset")
    if kind == _BLACKJACK:
        deck = sys.modules["gymnasium.envs.toy_text.blackjack"].deck
        card = {value: count / len(deck) for value, count in Counter(deck).items()}
        return {
            deal: math.prod(map(card.__getitem__, deal))
            for deal in itertools.product(card, repeat=4)
        }
    ours = kind == "oce_envs.TabularEnv"
    initial = core.mdp.initial if ours else getattr(core, "initial_state_distrib", None)
    if initial is None or not isinstance(core.observation_space, Discrete):
        return {}
    return {int(core.observation_space.start + s): initial[s] for s in np.flatnonzero(initial)}


def _start_of(core: Any) -> Any:
    """The key of `_starts` that the latest reset drew."""
    if provider(core, "reset") == _BLACKJACK:
        return *core.dealer, *core.player
    return int(core.s) if is_integer(getattr(core, "s", None)) else None


class _ResetAgain(Exception):
    """A wrapper rejected a start, which changes the probabilities of the others."""


def _first_observations(trial: Any, starts: dict[Any, float]) -> dict[Any, int]:
    """What the wrappers show for each start of the environment in them, if they accept them all."""
    if not starts:
        return {}
    core = trial.unwrapped
    waiting: list[Any] = []
    info = core.reset()[1]

    def reset(**_: Any) -> tuple[Any, dict[str, Any]]:
        if not waiting:
            raise _ResetAgain
        start = waiting.pop()
        if isinstance(start, tuple):
            core.dealer, core.player = list(start[:2]), list(start[2:])
            return core._get_obs(), dict(info)
        core.s = start
        return start, dict(info)

    core.reset, shown = reset, {}
    try:
        for start in starts:
            waiting[:] = [start]
            shown[start] = int(trial.reset()[0])
    except _ResetAgain:
        return {}
    return shown


@restoring_global_generators()
def audit(env: Any, mdp: MDP, masked: Any = None) -> None:
    """Refuse a table that play contradicts. A fault that play does not reach goes unseen.

    `masked` is `env` or a wrapper of it, whose `action_masks` must be the available actions.
    """
    domain, rng, outer = mdp.domain, np.random.default_rng(0), private_copy(masked or env)
    trial = layers(outer)[-1]
    starts: Counter[int] = Counter()
    seen: dict[int, Counter[Any]] = defaultdict(Counter)

    def play(choose: Callable[[int], int | None], most: int) -> int:
        """One episode, for as long as `choose` gives an action. The result is its length."""
        s = domain.state_index(int(trial.reset(seed=starts.total())[0]))
        starts[s] += 1
        for step in range(most):
            if not (0 <= s < mdp.n_states and mdp.has_action[s]) or (a := choose(s)) is None:
                return step
            if masked is not None:
                _check_mask(outer, mdp, s)
            observation, reward, terminated, truncated, info = trial.step(domain.to_action(a))
            pair, s = s * mdp.n_actions + a, domain.state_index(int(observation))
            signals = (info.get(name, 0.0) for name in mdp.signals)
            seen[pair][_outcome(s, terminated, reward, *signals)] += 1
            if terminated or truncated:
                return step + 1
        return most

    def at_random(s: int) -> int:
        choices = np.flatnonzero(mdp.available[s])
        return int(choices[rng.integers(choices.size)])

    steps, guide, fruitless = 0, _Guide(mdp, seen), 0
    while steps < _RANDOM_STEPS:
        steps += play(at_random, min(_EPISODE_STEPS, _RANDOM_STEPS - steps)) or 1
    while steps < _MOST_STEPS and fruitless < min(5 * mdp.starts.size, 1000):
        length = play(guide.choose, _MOST_STEPS - steps)
        steps, fruitless = steps + length + 1, 0 if length else fruitless + 1
    if not _plausible(starts, dict(enumerate(mdp.initial.tolist()))):
        raise ValueError(f"reset of {env} does not follow its `initial_state_distrib`")
    for pair, counts in seen.items():
        table: dict[Any, float] = defaultdict(float)
        for k in range(mdp.offsets[pair], mdp.offsets[pair + 1]):
            paid = (column[k] for column in (mdp.reward, *mdp.signals.values()))
            outcome = _outcome(int(mdp.next_state[k]), mdp.terminated[k], *paid)
            table[outcome] += mdp.probability[k]
        if not _plausible(counts, table):
            raise ValueError(
                f"{domain.name(pair)}: step of {env} does not follow its table `P`"
                f"{', whose signals it must give in `info`' * bool(mdp.signals)}; "
                "correct the table, or describe the model with MDP.from_outcomes. To solve the "
                "table as it is, pass `P` itself"
            )


class _Guide:
    """Steers play along the table's shortest paths, to the pairs that it has tried too seldom."""

    def __init__(self, mdp: MDP, seen: Mapping[int, Counter[Any]]) -> None:
        self._mdp, self._seen, self._work = mdp, seen, 0
        self._attempts: dict[int, float] = defaultdict(float)
        """The steps spent on the way to each state, in lengths of its path."""
        self._route: dict[int, int] = {}
        """The action that leads on from each state of the current path."""
        self._goal, self._moves = -1, functools.cache(self._list_moves)

    def choose(self, s: int) -> int | None:
        """None means that no pair that is wanted can be reached from here."""
        if (a := self._wanted(s)) is not None:
            return a
        if s not in self._route or not self._is_goal(self._goal):
            self._search(s)
        self._attempts[self._goal] += 1 / max(len(self._route), 1)
        return self._route.get(s)

    def _is_goal(self, s: int) -> bool:
        return self._attempts[s] < _ATTEMPTS and self._wanted(s) is not None

    def _wanted(self, s: int) -> int | None:
        """A pair is tried once if it is sure, and otherwise often enough to show most outcomes."""
        mdp = self._mdp
        for pair in range(s * mdp.n_actions, (s + 1) * mdp.n_actions):
            size, found = mdp.sizes.item(pair), self._seen.get(pair, Counter())
            if len(found) < size and found.total() < _TRIES:
                return pair % mdp.n_actions
        return None

    def _search(self, origin: int) -> None:
        mdp, came_by, waiting = self._mdp, {origin: (origin, -1)}, deque([origin])
        self._route = {}
        while waiting and self._work < _MOST_SEARCH:
            s = waiting.popleft()
            if self._is_goal(s):
                self._goal = s
                while s != origin:
                    s, a = came_by[s]
                    self._route[s] = a
                return
            for a, successor in self._moves(s):
                if successor not in came_by:
                    came_by[successor] = s, a
                    waiting.append(successor)
            self._work += mdp.n_actions + len(self._moves(s))

    def _list_moves(self, s: int) -> list[tuple[int, int]]:
        """Each action and state that the episode can go on to, the likeliest first."""
        mdp = self._mdp
        rows = slice(s * mdp.n_actions, (s + 1) * mdp.n_actions)
        span = slice(mdp.offsets[rows.start], mdp.offsets[rows.stop])
        actions = np.repeat(np.arange(mdp.n_actions), mdp.sizes[rows])
        order = np.argsort(-mdp.probability[span], kind="stable")
        order = order[~mdp.terminated[span][order]]
        return list(zip(actions[order].tolist(), mdp.next_state[span][order].tolist(), strict=True))


def _check_mask(env: Any, mdp: MDP, s: int) -> None:
    mask = np.asarray(env.get_wrapper_attr("action_masks")(), bool)
    if (mdp.available[s] & ~mask).any():
        raise NotTabular(
            f"{mdp.domain.name(s * mdp.n_actions + int((mdp.available[s] & ~mask).argmax()))}: "
            "`action_masks` forbids this action, which the table `P` has, and the masks cannot be "
            "read for every state. Leave it out of `P`, or work the mask out from the attribute `s`"
        )


def _outcome(next_state: int, terminated: Any, *paid: Any) -> tuple[Any, ...]:
    """No value depends on the state in which an episode ends, and tables often make one up."""
    return None if terminated else next_state, *map(np.float32, paid)


def _plausible(counts: Counter[Any], probs: Mapping[Any, float]) -> bool:
    """Whether each outcome's count passes a binomial likelihood-ratio test."""
    n = counts.total()
    for outcome in {*counts, *probs}:
        p, count = probs.get(outcome, 0.0), counts[outcome]
        terms = [(k, n * q) for k, q in ((count, p), (n - count, 1 - p)) if k]
        if (
            sum(k * math.log(k / mean) if mean > 0 else math.inf for k, mean in terms)
            > _MAX_LOG_RATIO
        ):
            return False
    return True
