"""Episodes of a policy: drawn from a model's table, or played one step at a time."""

import copy
import math
import warnings
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from oce_envs import progress
from oce_envs.adapters.policies import Player
from oce_envs.adapters.simulators import Simulator
from oce_envs.arrays import Bools, Floats, Ints, read_only
from oce_envs.checks import MAX_ENTRIES
from oce_envs.core.coin import Coin
from oce_envs.core.criterion import Criterion
from oce_envs.core.labels import Labels, label_column
from oce_envs.core.mdp import FEW_ROWS, MDP, pays_anything, replaced, signal_of
from oce_envs.core.memory import SETTLED, Memory, Moves
from oce_envs.core.outcomes import signal_columns
from oce_envs.core.policy import Policy
from oce_envs.data.drawing import STEPS_PER_CALL, OutcomeSampler, cumulate, roll_out
from oce_envs.data.logs import OrderedLog
from oce_envs.data.samplers import Paid, check_reward, check_terminated

_STEPS_PER_REPORT = 256
_MOST_TABLE_STEPS, _MOST_REAL_STEPS = 10**7, 100_000
_LEAST_DISCOUNT = 1e-6
_THIN_EPISODES, _THIN_STEPS = 2000, 1000
_STARTS_PER_DRAW = 2**16
_BUDGETS_AT_ONCE = 2**14  # So that their arrays stay in the cache.

Trajectories = dict[str, NDArray[Any]]
"""One array for each column, with a row for each step."""


def play_table(
    mdp: MDP,
    policy: Policy,
    criterion: Criterion,
    episodes: int,
    generator: np.random.Generator,
    log: bool,
    of: str | None = None,
) -> tuple[Floats, Trajectories | None]:
    """The returns, or the totals of the signal `of`, and the log if it is asked for."""
    setting = mdp, signal_of(mdp, of), policy, criterion, episodes
    again = copy.deepcopy(generator) if log else None
    nothing = np.empty(0, np.int64)
    returns, lengths = _play(*setting, generator, nothing, nothing)
    if again is None:
        return returns, None
    if (n_steps := int(lengths.sum())) > MAX_ENTRIES:
        raise ValueError(f"a log of {n_steps:,} steps is past the limit of {MAX_ENTRIES:,}")
    # Now that the log's size is known, the same draws fill it.
    drawn = np.empty(n_steps, np.int64)
    _play(*setting, again, drawn, lengths)
    pairs = mdp.outcome_pairs()[drawn]
    return returns, _trajectories(
        _labels_at(mdp.state_labels, pairs // mdp.n_actions),
        _labels_at(mdp.action_labels, pairs % mdp.n_actions),
        mdp.reward[drawn],
        _labels_at(mdp.state_labels, mdp.next_state[drawn]),
        mdp.terminated[drawn],
        lengths,
        {name: column[drawn] for name, column in mdp.signals.items()},
    )


def _play(
    mdp: MDP,
    paid: Floats,
    policy: Policy,
    criterion: Criterion,
    episodes: int,
    generator: np.random.Generator,
    drawn: Ints,
    known_lengths: Ints,
) -> tuple[Floats, Ints]:
    """Each episode's discounted total of what its outcomes are `paid`, and its length.

    Unless `drawn` is empty, it gets each step's outcome, for episodes of the `known_lengths`.
    """
    rows, actions, chances = policy.choices()
    sizes = np.bincount(rows, minlength=policy.n_rules * mdp.n_states)
    choices = read_only(np.append(0, np.cumsum(sizes)).astype(np.int32))
    chooser = choices, cumulate(choices, read_only(chances)), actions

    outcomes, horizon = OutcomeSampler(mdp), criterion.horizon
    # One seed gives the same episodes whatever is totalled, unless that may keep them from ending.
    pays = paid != 0 if criterion.is_endless else pays_anything(mdp)
    stops = mdp.terminated if horizon else read_only(_is_last(mdp, pays))
    table = mdp.offsets, outcomes.cumulative, mdp.next_state, paid, stops
    is_asked = policy.memory is not None and not policy.memory.settles
    limit = _step_limit(criterion, _MOST_REAL_STEPS if is_asked else _MOST_TABLE_STEPS)
    rule = mdp.n_states, criterion.gamma, limit
    batch = max(1, STEPS_PER_CALL // horizon) if horizon else _STARTS_PER_DRAW

    returns, lengths, done = np.zeros(episodes), np.zeros(episodes, np.int64), 0
    if policy.memory is not None:
        batch = min(batch, _BUDGETS_AT_ONCE)
    while done < episodes:
        # A rule that is asked is slow, so one episode goes first to show if play never ends.
        size = 1 if is_asked and criterion.is_endless and not done else batch
        starts = outcomes.start(generator.random(min(size, episodes - done)))
        if policy.memory is not None:
            progress.report("Simulating", done / episodes)
            setting = outcomes, paid, stops, policy, policy.memory, criterion.gamma, limit
            opening = _play_memory(*setting, starts, generator, bool(drawn.size))
            part, starts = slice(done, done + starts.size), opening.states
            returns[part], lengths[part] = opening.returns, opening.lengths
            if drawn.size:
                in_order = opening.outcomes[np.argsort(opening.episodes, kind="stable")]
                taken, whole = opening.lengths, known_lengths[part]
                skipped = np.cumsum(whole - taken) - (whole - taken)
                drawn[np.arange(in_order.size) + np.repeat(skipped, taken)] = in_order
        while starts.size:
            progress.report("Simulating", done / episodes)
            results = returns[done:], lengths[done:], drawn
            played, steps, stopped = roll_out(table, chooser, rule, starts, generator, results)
            if not stopped and limit < _steps_needed(criterion):
                raise _endless(criterion, limit)
            starts, drawn, done = starts[played:], drawn[steps:], done + played
    return returns, lengths


def thin_share(mdp: MDP, policy: Policy, criterion: Criterion) -> float | None:
    """Of the discounted steps of play, about the share at pairs that the model's log seldom has.

    It is simulated, which serves every kind of memory. A model that is no estimate gives None.
    """
    if (counts := mdp.counts) is None:
        return None
    is_thin = np.repeat(counts.ravel() < FEW_ROWS, mdp.sizes)
    if not is_thin.any():
        return 0.0
    if not mdp.initial.any():
        mdp = replaced(mdp, initial=read_only(counts.sum(axis=1) / counts.sum()))
    if isinstance(policy, Coin):
        mdp, policy, is_thin = policy.doubled(mdp), policy.joined, np.tile(is_thin, 2)
    steps = min(criterion.horizon or math.inf, criterion.steps_until(1e-3), _THIN_STEPS)
    setting = policy, Criterion(criterion.gamma, max(int(steps), 1)), _THIN_EPISODES
    nothing = np.empty(0, np.int64)
    thin, lengths = _play(
        mdp,
        read_only(is_thin.astype(np.float64)),
        *setting,
        np.random.default_rng(0),
        nothing,
        nothing,
    )
    whole = np.cumsum(criterion.gamma ** np.arange(lengths.max()))[lengths - 1]
    return min(float(thin.sum() / whole.sum()), 1.0)


def _is_last(mdp: MDP, pays: Bools) -> Bools:
    """Whether each outcome ends the episode, or leads to a state that is never left and pays 0."""
    state = np.repeat(np.arange(mdp.n_states), np.diff(mdp.offsets[:: mdp.n_actions]))
    goes_on = pays | ((mdp.next_state != state) & ~mdp.terminated)
    absorbing = np.bincount(state[goes_on], minlength=mdp.n_states) == 0
    return np.asarray(mdp.terminated | absorbing[mdp.next_state])


class _Opening(NamedTuple):
    """Episodes that were played until they stopped, or until their budgets were settled."""

    returns: Floats
    lengths: Ints
    states: Ints
    """The state that each goes on from, or -1 if it has stopped."""
    episodes: Ints
    outcomes: Ints
    """For a log: the outcome of each step, beside its episode, in the order of time."""


def _play_memory(
    sampler: OutcomeSampler,
    paid: Floats,
    stops: Bools,
    policy: Policy,
    memory: Memory,
    gamma: float,
    limit: int,
    starts: Ints,
    generator: np.random.Generator,
    log: bool,
) -> _Opening:
    """Play from each start for at most `limit` steps. The outcomes in `stops` end an episode."""
    mdp, n, counted = sampler.mdp, starts.size, policy.counted(sampler.mdp)
    returns, lengths, states = np.zeros(n), np.zeros(n, np.int64), starts.astype(np.int64)
    going, levels, discount = np.arange(n), np.full(n, memory.start), 1.0
    steps: list[tuple[Ints, Ints]] = [(going[:0], going[:0])]
    for step in range(limit):
        now = states[going]
        actions, chances = policy.choose(step, now, levels)
        column: Ints | int = 0
        if actions.shape[1] > 1:
            sums = np.cumsum(chances, axis=1)
            column = (sums[:, :-1] <= generator.random((now.size, 1)) * sums[:, -1:]).sum(axis=1)
        pairs = now * mdp.n_actions + actions[np.arange(now.size), column]
        drawn = sampler.outcomes(pairs, generator.random(now.size))
        stopped = stops[drawn]
        returns[going] += discount * paid[drawn]
        lengths[going] = step + 1
        states[going] = np.where(stopped, -1, mdp.next_state[drawn].astype(np.int64))
        steps += [(going, drawn)] if log else []
        going, levels = going[~stopped], levels[~stopped]
        pairs, drawn = pairs[~stopped], drawn[~stopped]
        moves = Moves(counted[drawn], now[~stopped], pairs % mdp.n_actions, mdp.next_state[drawn])
        levels, discount = memory.after(step, levels, moves), discount * gamma
        going, levels = going[levels != SETTLED], levels[levels != SETTLED]
        memory.keep_only(levels)
        if not going.size:
            break
    episodes, outcomes = map(np.concatenate, zip(*steps, strict=True))
    return _Opening(returns, lengths, states, episodes, outcomes)


def play_steps(
    simulator: Simulator,
    player: Player,
    criterion: Criterion,
    episodes: int,
    generator: np.random.Generator,
    log: bool,
    of: str | None,
) -> tuple[Floats, Trajectories | None]:
    """As `play_table`. The log has the signals that are known of, if every step gives them."""
    signals: dict[str, list[float]] = {x: [] for x in (*simulator.signals, of) if x and log}
    limit, needed = _step_limit(criterion, _MOST_REAL_STEPS), _steps_needed(criterion)
    returns, lengths, cut = np.zeros(episodes), np.zeros(episodes, np.int64), []
    rows: list[tuple[Any, ...]] = []
    for episode in range(episodes):
        progress.report("Simulating", episode / episodes)
        observation, paid = simulator.reset(generator), None
        # Labels are taken at once, since an environment may reuse the array that it returns.
        state = simulator.state_label(observation) if log else None
        total, discount = 0.0, 1.0
        for steps in range(1, limit + 1):
            action = player(observation, paid)
            taken = simulator.action_label(action) if log else None
            observation, paid, terminated, truncated = _checked(simulator.step(action))
            total, discount = total + discount * paid.of(of), discount * criterion.gamma
            if log:
                next_state = simulator.state_label(observation)
                rows.append((state, taken, paid.reward, next_state, terminated))
                for name in filter(paid.has, signals):
                    signals[name].append(paid.of(name))
                state = next_state
            if terminated or truncated:
                break
            if steps % _STEPS_PER_REPORT == 0:
                progress.report("Simulating", (episode + steps / limit) / episodes)
        if not terminated and steps < needed:
            if not truncated:
                raise _endless(criterion, limit)
            cut.append(steps)
        returns[episode], lengths[episode] = total, steps
    _warn_of_time_limit(criterion, cut, episodes)
    if not log:
        return returns, None
    states, actions, rewards, next_states, ended = zip(*rows, strict=True)
    whole = {name: np.array(x) for name, x in signals.items() if len(x) == len(rows)}
    return returns, _trajectories(
        label_column(states),
        label_column(actions),
        rewards,
        label_column(next_states),
        ended,
        lengths,
        whole,
    )


def _checked(result: tuple[Any, ...]) -> tuple[Any, Paid, bool, bool]:
    observation, reward, terminated, truncated, info = result
    if not math.isfinite(reward := check_reward(reward)):
        raise ValueError(f"the step to {observation!r} paid {reward}, but a reward must be finite")
    return observation, Paid(reward, info), check_terminated(terminated), bool(truncated)


def _steps_needed(criterion: Criterion) -> float:
    """The horizon or, without one, the number of steps after which rewards hardly count."""
    return criterion.horizon or criterion.steps_until(_LEAST_DISCOUNT)


def _step_limit(criterion: Criterion, most: int) -> int:
    """The steps to play. Without a horizon they are at most `most`, so that play always ends."""
    return criterion.horizon or int(min(_steps_needed(criterion), most))


def _endless(criterion: Criterion, steps: int) -> ValueError:
    return ValueError(
        f"an episode was still going after {steps:,} steps, and may never end. At {criterion} its "
        "later rewards still count, so give horizon=, the number of steps to play"
    )


def _warn_of_time_limit(criterion: Criterion, lengths: list[int], episodes: int) -> None:
    """`lengths` are those of the episodes that were truncated before `_steps_needed`."""
    if not lengths:
        return
    shortest = min(lengths)
    if criterion.horizon is not None:
        loss = f"short of the horizon of {criterion.horizon:,}"
    elif criterion.is_endless:
        loss = "before they ended"
    else:
        loss = (
            f"short of the {_steps_needed(criterion):,} steps that count at {criterion}, where the "
            f"discount was still {criterion.gamma**shortest:.2g}"
        )
    warnings.warn(
        f"a time limit cut {len(lengths):,} of {episodes:,} episodes {loss}, so their returns lack "
        f"the later rewards. The earliest cut came after {shortest:,} steps. Raise the limit, as "
        "with gym.make(..., max_episode_steps=), or, if it is part of your problem, give it as "
        "horizon=",
        RuntimeWarning,
        stacklevel=4,
    )


def _trajectories(
    state: NDArray[Any],
    action: NDArray[Any],
    reward: ArrayLike,
    next_state: NDArray[Any],
    terminated: ArrayLike,
    lengths: ArrayLike,
    signals: dict[str, Floats],
) -> Trajectories:
    """The steps of episodes of these lengths. One that did not terminate was truncated."""
    ended, sizes = np.array(terminated, bool), np.asarray(lengths)
    last = np.zeros(ended.size, bool)
    last[np.cumsum(sizes) - 1] = True
    columns = {
        "state": state,
        "action": action,
        "reward": np.asarray(reward, np.float64),
        "next_state": next_state,
        "terminated": ended,
        "truncated": last & ~ended,
        "episode": np.repeat(np.arange(sizes.size), sizes),
    }
    return OrderedLog(columns | signal_columns(signals))


def _labels_at(labels: Labels, indices: Ints) -> NDArray[Any]:
    """The column of the labels that have these indices."""
    if isinstance(labels, range):
        return labels.start + labels.step * indices.astype(np.int64)
    return np.asarray(label_column(labels)[indices])
