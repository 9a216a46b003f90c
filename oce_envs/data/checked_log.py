"""Logged transitions, checked, and as counts of outcomes or a model.

The checks refuse a log in which an episode's end was recorded as a vector environment reports it.
`docs/reference/logs.md` states the contract. No check of it can be complete, and these only ever
refuse.
"""

import math
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from oce_envs.arrays import Bools, Floats, Ints
from oce_envs.checks import MAX_ENTRIES, check_flag
from oce_envs.core.declarations import Declarations
from oce_envs.core.domain import Domain
from oce_envs.core.mdp import MDP, Origin
from oce_envs.core.outcomes import SIGNAL, Columns, assemble, merge
from oce_envs.data.counts import OutcomeCounts
from oce_envs.data.episodes import Episodes, check_in_time, disorder, parts_differ
from oce_envs.data.logs import USE_RECORD_LOG, Log, OrderedLog, as_log

N_SPLITS = MAX_ENTRIES.bit_length()
"""How many prefixes `CheckedLog.split` chooses among. It chooses by the log's length, which depends
on the outcomes after the prefix, so a bound from the rest must divide its delta by this."""
_MOST_COPIES = 2**16
_TRIED_ENDINGS = 32
_LEAST_ENDINGS = 5
_FALSE_ALARM = 1e-6
_ENOUGH_ROWS = 20
_REAL_SHARE = 0.1
"""Even in a faulty log some rows may be right, so no one row clears it."""


class CheckedLog:
    """The rows of a log, each of which can have happened.

    Args:
        rows: The transitions.
        declared: What holds for every transition.
        in_order: Whether the rows are declared to be in the order in which they happened.

    Attributes:
        rows: The transitions that count.
        pair: Each one's state-action pair.
        n_rows: The number of transitions.
        from_costs: Whether the log gave costs, so that each reward is minus a cost.
        no_split_reason: Why the latest call of `split` gave None, as a clause about the log.

    Raises:
        ValueError: If a row contradicts the domain or a declaration.
    """

    def __init__(self, rows: Log, declared: Declarations, in_order: bool = False) -> None:
        self._declared, self.from_costs, self.in_order = declared, rows.from_costs, in_order
        domain = rows.domain
        self._keep(rows, domain)
        self.no_split_reason: str | None = None
        allowed = domain.available.ravel()[self.pair]
        if not allowed.all():
            row = int(allowed.argmin())
            raise rows.error(row, str(domain.unavailable(self.pair[row])))
        _check_no_autoreset(rows)
        if fault := self._outcomes(slice(None)).contradiction(domain, declared):
            raise rows.error(*fault)
        if rows.limits_may_end:
            self._keep(self.episodes.before_the_limit(), domain)
        else:
            _check_endings(rows, self.pair)
            _check_cuts(rows, self.pair, self.episodes.cut())

    def _keep(self, rows: Log, domain: Domain) -> None:
        self.rows, self.episodes, self.n_rows = rows, Episodes(rows), rows.state.size
        self.pair = rows.state.astype(np.int64) * domain.n_actions + rows.action

    def _outcomes(self, part: slice) -> OutcomeCounts:
        rows, pair = self.rows, self.pair[part]
        columns = rows.next_state[part].astype(np.int64), rows.reward[part], rows.terminated[part]
        return OutcomeCounts(pair, *columns, np.ones(pair.size, np.int64))

    @cached_property
    def _all_counts(self) -> OutcomeCounts:
        return self._counted(slice(None))

    def _counted(self, part: slice) -> OutcomeCounts:
        """While the rewards are few, sorting one integer for each row is faster than merging."""
        rows, rewards = self.rows, np.unique(self.rows.reward[part])
        shape = rows.domain.available.size, rows.domain.n_states, 2, rewards.size
        if rewards.size > 1000 or not 0 < math.prod(shape) < 2**63:
            return OutcomeCounts.empty().plus(self._outcomes(part))
        columns = self.pair[part], rows.next_state[part], rows.terminated[part]
        keys = np.ravel_multi_index((*columns, rewards.searchsorted(rows.reward[part])), shape)
        keys, counts = np.unique(keys, return_counts=True)
        pair, next_state, ended, reward = map(np.ascontiguousarray, np.unravel_index(keys, shape))
        return OutcomeCounts(pair, next_state, rewards[reward], ended > 0, counts)

    def counts(self, start: int = 0, stop: int | None = None) -> OutcomeCounts:
        """The outcomes of the rows from `start` up to, but not including, `stop`."""
        if start == 0 and stop in (None, self.n_rows):
            return self._all_counts
        return self._counted(slice(start, stop))

    def split(self, share: float) -> int | None:
        """The row that ends a prefix of about `share` of the log, or None if none can be trusted.

        It is the first start of an episode from a power of 2 on, or else a quarter further.
        See `N_SPLITS` for what that choice costs.
        """
        least = 2 ** round(math.log2(max(share * self.n_rows, 1)))
        starts = self.episodes.rows(self.episodes.first_steps)
        row = int(starts[starts >= least].min(initial=least + least // 4))
        reason = "it is too short" if row >= self.n_rows else None
        reason = reason or (None if self.in_order else disorder(self.episodes))
        if reason is None and not self.in_order and parts_differ(self.episodes, self.pair, row):
            reason = "the same actions have other outcomes in its first rows than in the rest"
        self.no_split_reason = reason
        return None if reason else row

    def start_rows(self) -> Ints | None:
        """The first row of each episode, where that is known."""
        return self.episodes.start_rows(self.in_order)

    def starts(self) -> Ints | None:
        """The states in those rows."""
        rows = self.start_rows()
        return None if rows is None else self.rows.state[rows].astype(np.int64)

    def model(self, unseen_value: float | None, every_state: bool) -> MDP:
        """See `MDP.from_log`. Unless `every_state` must act, only those that play reaches do."""
        rows, domain = self.rows, self.rows.domain
        counts = np.bincount(self.pair, minlength=domain.available.size).reshape(
            -1, domain.n_actions
        )
        must_act = np.full(domain.n_states, every_state)
        must_act[rows.next_state[~rows.terminated]] = True
        unseen = domain.available & (must_act & ~counts.any(axis=1))[:, None]
        columns: Columns = self._outcomes(slice(None))._asdict()
        signals: Columns = {SIGNAL + name: rows.signal(name) for name in rows.signal_names}
        # An ending is always possible, so the worst is no better than 0.
        worst: Columns = {name: x.max(initial=0) for name, x in signals.items()}
        worst["reward"] = rows.reward.min(initial=0) if unseen_value is None else unseen_value
        worst["terminated"] = unseen_value is not None or not any(worst.values())
        pairs = np.flatnonzero(unseen)
        worst |= {"pair": pairs, "next_state": pairs // domain.n_actions, "counts": 1}
        columns = {
            name: np.append(x, np.broadcast_to(worst[name], pairs.size))
            for name, x in merge(columns | signals, "counts").items()
        }
        columns["probability"] = columns.pop("counts") / (counts + unseen).ravel()[columns["pair"]]
        starts = self.starts()
        initial = (
            None if starts is None else np.bincount(starts, None, domain.n_states) / starts.size
        )
        fields = assemble(replace(domain, available=unseen | (counts > 0)), columns, initial)
        origin = Origin("missing" if starts is None else "given")
        return MDP(**fields, from_costs=self.from_costs, origin=origin, counts=counts)

    def check_returns(
        self, value_bounds: tuple[float, float], gamma: float, horizon: int | None = None
    ) -> None:
        """Raise an error that names a row whose discounted return contradicts `value_bounds`."""
        self.episodes.check_returns(value_bounds, self._declared, gamma, horizon)


def read_log(
    log: Any, domain: Domain | None, declared: Declarations, in_order: bool = False
) -> CheckedLog:
    """Read a log in any form that `as_log` takes. A row that cannot have happened is an error."""
    is_ours = isinstance(log, OrderedLog) and log.in_order
    found = CheckedLog(
        as_log(log, domain, declared), declared, check_flag("in_order", in_order) or is_ours
    )
    if in_order and not is_ours:
        check_in_time(found.episodes)
    return found


def _check_no_autoreset(log: Log) -> None:
    """Refuse a log in which each ending is followed by a free step from where it stopped.

    The number of copies is unknown, so each distance between those two rows is tried.
    """
    ended = log.ended()
    endings, free = np.flatnonzero(ended), (log.reward == 0) & ~ended
    if endings.size < _LEAST_ENDINGS or not free.any():
        return

    def resumes(ends: Ints, later: Ints) -> Bools:
        rows = np.minimum(later, free.size - 1)
        return np.asarray((later == rows) & free[rows] & (log.state[rows] == log.next_state[ends]))

    first = endings[:_TRIED_ENDINGS, None]
    distances = np.arange(1, min(_MOST_COPIES, free.size) + 1)
    copies = int(distances[resumes(first, first + distances).sum(axis=0).argmax()])
    endings = endings[endings + copies < free.size]
    rows = (endings + copies)[resumes(endings, endings + copies)]
    if rows.size < max(_LEAST_ENDINGS, 0.9 * endings.size):
        return
    # Real steps look like this too, if an ending names the start, or if a cut interrupts nothing.
    if np.isin(log.state[rows], log.state[:copies]).all():
        return
    moves = log.state.astype(np.int64) << 31 | log.next_state
    free[rows] = False
    if np.isin(moves[rows], moves[free]).mean() < 0.8:
        raise log.error(
            int(rows[0]),
            "this row follows the end of an episode, starts where that one stopped and pays 0, as "
            f"do {rows.size - 1:,} more. Autoreset adds such a step, and it would make the bounds "
            "false. Leave out the step after each terminated or truncated one. If those steps are "
            "real, log each episode's own last state as its last next_state, not the next start"
            + USE_RECORD_LOG,
        )


def _check_cuts(log: Log, pair: Ints, cut: Bools) -> None:
    """Refuse a log whose `cut` rows lead to the next episode's start, in any order of the rows."""
    if not cut.any():
        return
    size = int(max(log.state.max(), log.next_state.max())) + 1
    live = np.flatnonzero(~log.terminated)
    pair, reached, cut = pair[live], log.next_state[live], cut[live]
    # A state is left more often than it is entered only if episodes start there.
    starts = np.bincount(log.state, minlength=size) - np.bincount(reached[~cut], minlength=size)
    start = np.maximum(starts, 0) / np.maximum(starts, 0).sum()

    moves, move, counts = np.unique(pair * size + reached, return_inverse=True, return_counts=True)
    group = np.unique(moves // size, return_inverse=True)[1]
    own, n = group[move[cut]], np.bincount(group, counts)
    n_cut, possible = np.bincount(own, minlength=n.size), np.bincount(group, start[moves % size])
    as_outcome = counts[move[cut]] / n[own] * np.where(possible > 0, possible, 1.0)[own]
    # A pair that is hardly seen but at a time limit is compared with the whole log.
    as_any = np.bincount(reached)[reached[cut]] / reached.size
    known = (n - n_cut >= np.minimum(n_cut, _ENOUGH_ROWS))[own]
    ratio = start[reached[cut]] / np.where(known, as_outcome, as_any)
    if _is_beyond_chance(ratio):
        raise log.error(
            int(live[cut][ratio.argmax()]),
            "where an episode was cut short, as here, next_state looks like the next episode's "
            "start, which would make the bounds false. Log the state that the step led to: "
            "info['final_obs'] under SAME_STEP autoreset, or info['terminal_observation'] in "
            "Stable-Baselines3. If it is that already, leave out the columns truncated and episode"
            + USE_RECORD_LOG,
        )


def _check_endings(log: Log, pair: Ints) -> None:
    """Refuse a log that terminates at its time limits, in pairs that seldom do so elsewhere."""
    if log.truncated is None or not (both := log.terminated & log.truncated).any():
        return
    chance = (np.bincount(pair, log.terminated) / np.maximum(np.bincount(pair), 1))[pair[both]]
    others = np.zeros(np.count_nonzero(log.truncated) - chance.size)
    if _is_beyond_chance(np.append(1 / chance, others)):
        raise log.error(
            int(both.argmax()),
            "the episodes that reach a time limit are marked as terminated too, as here, which "
            "would make the bounds false. Write 0 in terminated where only the time ran out, and 0 "
            "in truncated where it did not" + USE_RECORD_LOG,
        )


def _is_beyond_chance(ratios: Floats) -> bool:
    """Whether the time limits' rows fit a fault far better than the other rows of their pairs.

    A clock picks among a pair's rows blindly. So in a right log each likelihood ratio has a mean
    of at most 1, and their product passes 1/p with a chance of about p at most.
    """
    return bool(np.log(_REAL_SHARE + (1 - _REAL_SHARE) * ratios).sum() > -np.log(_FALSE_ALARM))
