"""Bounds on the rounding error of a sweep, and the ties between actions that it allows."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from oce_envs.arrays import EPSILON, TINY, Floats, Ints
from oce_envs.risk.base import Rows
from oce_envs.solvers.nested.backup import BLOCK, Backup, Sweep


def relative_rounding(backup: Backup, n_outcomes: Any = None) -> Any:
    """The most that a row errs by, as a share of its terms. By default it is the longest row.

    In spacings of floats, that is n each for the sum, the masses and their normalisation, and 12
    for the steps that are done once.
    """
    n = backup.longest_row if n_outcomes is None else n_outcomes
    once = 12 + (backup.table.n_actions if backup.mixture.size else 0)
    return EPSILON * backup.risk.rounding_factor * (3 * n + once)


def quick_rounding(backup: Backup, magnitude: float) -> float:
    """A bound for any sweep at values no larger than `magnitude`."""
    size = backup.table.largest_reward + magnitude
    return float(relative_rounding(backup)) * (size + TINY) if size else 0.0


def rounding(sweep: Sweep, enough: float = np.inf) -> float:
    """A bound for all of TV. Above `enough`, a closer look leaves out huge terms of no weight."""
    magnitude = max(-sweep.least_value, sweep.most_value)
    quick = quick_rounding(sweep.backup, magnitude + max(-sweep.least_change, sweep.most_change))
    if quick <= enough:
        return quick
    return float(state_rounding(sweep, np.arange(sweep.choice.size)).max())


def state_rounding(sweep: Sweep, states: Ints) -> Floats:
    """A bound for TV in each of `states`."""
    mixture, n_actions = sweep.backup.mixture, sweep.backup.table.n_actions
    pairs = states[:, None] * n_actions + np.arange(n_actions)
    errors = np.zeros(pairs.shape)
    if mixture.size:
        used = mixture[pairs] > 0
        errors[used] = pair_rounding(sweep, pairs[used])
        return np.asarray((errors * mixture[pairs]).sum(axis=1))
    lead = sweep.q_values[states] - sweep.improved[states, None]
    rivals = lead >= -rounding(sweep)
    errors[rivals] = pair_rounding(sweep, pairs[rivals])
    return np.asarray((lead + errors).max(axis=1, initial=0.0))


def pair_rounding(sweep: Sweep, pairs: Ints) -> Floats:
    """A bound for the Q of each of `pairs`, which are available."""
    backup, errors = sweep.backup, np.empty(pairs.size)
    for part, rows, sizes in _gathered(sweep, pairs):
        scale = backup.gamma * backup.risk.rounding_scale(rows, sizes)
        scale += _fixed_rewards(backup, pairs[part])
        errors[part] = relative_rounding(backup, np.diff(rows.offsets)) * (
            scale + TINY * (scale > 0)
        )
    return errors


def term_sizes(sweep: Sweep, states: Ints) -> Floats:
    """What each state's best Q would be if no terms cancelled. Each must have an action."""
    backup = sweep.backup
    if backup.mixture.size:
        shares = backup.mixture.reshape(sweep.q_values.shape)[states]
        return np.asarray((shares * np.abs(np.where(shares, sweep.q_values[states], 0))).sum(1))
    pairs = states * backup.table.n_actions + sweep.choice[states]
    found = _fixed_rewards(backup, pairs)
    for part, rows, sizes in _gathered(sweep, pairs):
        backup.risk.kernel(rows._replace(values=sizes))
        found[part] += backup.gamma * rows.risks
    return found


def _fixed_rewards(backup: Backup, pairs: Ints) -> Floats:
    """The size of each pair's reward, unless rewards vary and so count among its outcomes."""
    return np.zeros(pairs.size) if backup.table.rewards_vary else np.abs(backup.outside[pairs])


def _gathered(sweep: Sweep, pairs: Ints) -> Iterator[tuple[slice, Rows, Floats]]:
    """In batches: the rows of `pairs`, and the size of the terms of each outcome."""
    backup, table = sweep.backup, sweep.backup.table
    backup.adapt(sweep.values)
    batch = max(1, 4 * BLOCK // backup.longest_row)
    for first in range(0, pairs.size, batch):
        part = slice(first, first + batch)
        offsets, successor, probs, reward = table.rows_of(pairs[part], table.rewards_vary)
        later, count = sweep.values.take(successor), offsets.size - 1
        paid = reward / backup.gamma if table.rewards_vary else 0.0
        hints, risks = np.zeros(count, np.uint32), np.zeros(count)
        rows = Rows(offsets.view(np.uint32), paid + later, probs, hints, risks)
        yield part, rows, np.abs(paid) + np.abs(later)


def greedy(q_values: Floats, tie: float = 0.0) -> Ints:
    """The lowest action of each state that is within `tie` of the best."""
    # NumPy reduces along a short last axis slowly.
    columns = np.ascontiguousarray(q_values.T)
    good = columns >= columns.max(axis=0) - tie
    return np.asarray(good.T.argmax(axis=1))


def break_ties(
    sweep: Sweep, relative: float, most: float, shift: float = 0.0
) -> tuple[Ints, float]:
    """The policy of a sweep, and the most by which its Q falls short of the best.

    Two actions tie if they are no further apart than `relative` times the state's own value,
    which is TV + `shift`, plus their own rounding. They never do if they are `most` apart.
    """
    policy, states = sweep.choice.astype(np.int64), np.flatnonzero(sweep.lead <= most)
    if states.size == 0 or not sweep.backup.has_choice:
        return policy, 0.0
    policy[states] = greedy(sweep.q_values[states], most)
    best = sweep.improved[states]
    margin = relative * np.abs(best + shift)
    doubtful = best - sweep.q_values[states, policy[states]] > margin
    if doubtful.any():
        unsure = states[doubtful]
        behind = best[doubtful, None] - sweep.q_values[unsure]
        rows, actions = np.nonzero(behind <= most)
        errors = np.zeros(behind.shape)
        errors[rows, actions] = pair_rounding(
            sweep, unsure[rows] * sweep.backup.table.n_actions + actions
        )
        own = margin[doubtful] + errors[np.arange(unsure.size), sweep.choice[unsure]]
        policy[unsure] = (behind <= np.minimum(own[:, None] + errors, most)).argmax(axis=1)
    return policy, float((best - sweep.q_values[states, policy[states]]).max())
