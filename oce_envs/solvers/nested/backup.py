"""The Bellman backup, Q(s, a) = gamma * risk(r/gamma + V(s'))."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from oce_envs.arrays import Floats, Ints, read_only
from oce_envs.jit import compiled
from oce_envs.risk.base import NO_WEIGHTS, Risk, Rows
from oce_envs.solvers.nested.ordering import Ordering
from oce_envs.solvers.table import SweepPool, Table

BLOCK = 65_536  # Outcomes handled at once, so that their values stay in the cache.
_NOTHING = read_only(np.empty(0))


class Block(NamedTuple):
    """A run of states, with views of their rows."""

    first: int
    last: int
    base: int
    """The place of their first outcome."""
    pairs: slice
    successor: Ints
    reward: Floats
    rows: Rows

    def measure(
        self, risk: Risk, values: Floats, gamma: float, risks: Floats, weights: Floats
    ) -> None:
        """Fill in the risk of each row at V and, unless `weights` is empty, its gradient."""
        gather(values, self.successor, self.reward, gamma, self.rows.values)
        risk.kernel(Rows(*self.rows[:4], risks, weights))


def split(
    pool: SweepPool,
    first_rows: Ints,
    offsets: Ints,
    columns: Sequence[Any],
    hints: Ints,
) -> list[list[Block]]:
    """Blocks of about equal size, dealt in runs to the threads.

    State s has the rows from `first_rows[s]` on. The columns are successor, probability and reward.
    """
    size, cuts = columns[0].size, [0, first_rows.size - 1]
    if (count := pool.size * -(-size // (pool.size * BLOCK))) > 1:
        marks = (np.arange(1, count) * size // count).astype(offsets.dtype)
        rows = np.searchsorted(offsets, marks).astype(first_rows.dtype)
        cuts = sorted({*cuts, *np.searchsorted(first_rows, rows).tolist()})
    row_cuts = first_rows[cuts].tolist()
    bases, lanes = offsets[row_cuts].tolist(), []
    for lane in range(pool.size):
        mine = range(lane * (len(cuts) - 1) // pool.size, (lane + 1) * (len(cuts) - 1) // pool.size)
        values, blocks = np.empty(max((bases[i + 1] - bases[i] for i in mine), default=0)), []
        for i in mine:
            pairs = slice(row_cuts[i], row_cuts[i + 1])
            successor, probs, reward = (x[bases[i] : bases[i + 1]] for x in columns)
            own = (offsets[pairs.start : pairs.stop + 1] - bases[i]).view(np.uint32)
            views = Rows(own, values[: probs.size], probs, hints[pairs], NO_WEIGHTS)
            blocks.append(Block(cuts[i], cuts[i + 1], bases[i], pairs, successor, reward, views))
        lanes.append(blocks)
    return lanes


class Sweep(NamedTuple):
    """One application of T. Vectors of values have S + 1 entries; the last is the end state's 0."""

    backup: "Backup"
    values: Floats
    q_values: Floats
    improved: Floats
    """TV."""
    change: Floats
    """TV - V."""
    choice: Ints
    """The first action of each state that has the greatest Q."""
    lead: Floats
    """By how much it beats all the actions before it."""
    least_change: float
    most_change: float
    least_value: float
    most_value: float


class Backup:
    """The operator T of one table, risk and gamma.

    TV is the greatest Q of each state or, given a `mixture` (S, A), their weighted mean.
    """

    def __init__(
        self,
        table: Table,
        risk: Risk,
        gamma: float,
        mixture: Floats | None = None,
        threads: int | None = None,
    ) -> None:
        self.table, self.risk, self.gamma = table, risk, gamma
        self.mixture = _NOTHING if mixture is None else read_only(mixture.ravel())
        self.has_choice = table.n_actions > 1 and mixture is None
        self.pool = SweepPool(threads, table.successor.size)
        self.ordering, self.n_sweeps = Ordering(table), 0
        self.outside, self.hints = (
            np.empty(table.offsets.size - 1),
            np.zeros(table.offsets.size - 1, np.uint32),
        )
        """The part of Q that is outside the risk: a fixed reward, or -inf if unavailable."""
        # The mean of a sum is the sum of the means, so its rewards need to be read only once.
        is_folded = gamma < 1 and type(self).adapt is Backup.adapt and risk.traits.is_mean
        self.inside = table.reward if table.rewards_vary and not is_folded else _NOTHING
        """The rewards that are inside the risk, if any are."""
        self.longest_row = _prepare(table.offsets, table.reward, table.rewards_vary, self.outside)
        if table.rewards_vary and is_folded:
            means = np.zeros(self.outside.size)
            risk.kernel(
                Rows(
                    table.offsets.view(np.uint32),
                    table.reward,
                    table.probability,
                    self.hints,
                    means,
                )
            )
            self.outside += means
        first_rows = np.arange(0, self.hints.size + 1, table.n_actions)
        columns = table.successor, table.probability, self.inside
        self.lanes = split(self.pool, first_rows, table.offsets, columns, self.hints)

    @cached_property
    def least_reward(self) -> float:
        """The least size of any reward of the model that is not 0, if there is one."""
        rewards = self.table.reward if self.table.all_rewards is None else self.table.all_rewards
        least = np.uint64(_least_size(rewards.view(np.uint64)) if rewards.size else 0)
        return min(float(least.view(np.float64)) or np.inf, self.table.largest_reward)

    def on(self, table: Table, gamma: float) -> "Backup":
        """The same risk and mixture, on another table. A state that has lost its rows ends play."""
        mixture = self.mixture * (np.diff(table.offsets) > 0) if self.mixture.size else None
        return Backup(table, self.risk, gamma, mixture, self.pool.size)

    def adapt(self, values: Floats) -> None:
        """Update a table that depends on V. Whatever reads the table calls this first."""

    def sweep(self, values: Floats) -> Sweep:
        """Apply T."""
        self.adapt(values)
        self.n_sweeps += 1
        n_states, n_actions = self.table.n_states, self.table.n_actions
        q, choice = np.zeros(self.outside.size), np.empty(n_states, np.uint32)
        improved, change, lead = np.zeros(n_states + 1), np.zeros(n_states + 1), np.empty(n_states)
        has_risk = self.inside.size or np.count_nonzero(values)
        arrays = self.outside, self.mixture, values, q, improved, change, choice, lead

        def run(lane: list[Block]) -> list[tuple[float, float, float, float]]:
            extremes = []
            for block in lane:
                if has_risk:
                    block.measure(self.risk, values, self.gamma, q[block.pairs], NO_WEIGHTS)
                extremes.append(_choose(block.first, block.last, self.gamma, *arrays))
            return extremes

        found = [block for lane in self.pool.map(run, self.lanes) for block in lane]
        low, high, least, most = zip(*found, strict=True)
        if not max(high) - min(low) < np.inf:
            raise ValueError("the values overflow a float; scale the rewards down")
        extremes = min(low), max(high), min(least), max(most)
        return Sweep(
            self, values, q.reshape(-1, n_actions), improved, change, choice, lead, *extremes
        )


@compiled
def _prepare(offsets: Ints, reward: Floats, rewards_vary: bool, outside: Floats) -> int:
    longest = 0
    for row in range(outside.size):
        size = offsets[row + 1] - offsets[row]
        longest = size if size > longest else longest
        outside[row] = -np.inf if size == 0 else 0.0 if rewards_vary else reward[offsets[row]]
    return longest


@compiled
def _least_size(bits: Ints) -> Any:
    """Without its sign, a float's bits are in order of size. Less 1, those of 0 come last."""
    one = np.uint64(1)
    least = (bits[0] << one) - one
    for k in range(bits.size):
        key = (bits[k] << one) - one
        least = key if key < least else least
    return (least + one) >> one


@compiled
def gather(values: Floats, successor: Ints, reward: Floats, gamma: float, x: Floats) -> None:
    if reward.size:
        inverse = 1 / gamma
        for k in range(successor.size):
            x[k] = reward[k] * inverse + values[successor[k]]
    else:
        for k in range(successor.size):
            x[k] = values[successor[k]]


@compiled
def _choose(
    first: int,
    last: int,
    gamma: float,
    outside: Floats,
    mixture: Floats,
    values: Floats,
    q: Floats,
    improved: Floats,
    change: Floats,
    choice: Ints,
    lead: Floats,
) -> tuple[float, float, float, float]:
    """Turn the risks in `q` into Q-values, and those into TV."""
    n_actions = q.size // choice.size
    low, high, least, most, overflows = np.inf, -np.inf, np.inf, -np.inf, False
    for row in range(np.uint32(first * n_actions), np.uint32(last * n_actions)):
        value, is_available = outside[row] + gamma * q[row], outside[row] > -np.inf
        overflows |= is_available & ~(abs(value) < np.inf)
        q[row] = value if is_available else -np.inf
    for s in range(np.uint32(first), np.uint32(last)):
        start, stop = np.uint32(s * n_actions), np.uint32((s + 1) * n_actions)
        best, best_row, beaten, mixed = -np.inf, start, -np.inf, 0.0
        for row in range(start, stop):
            best_row = np.uint32(row) if q[row] > best else best_row
            beaten = best if q[row] > best else beaten
            best = q[row] if q[row] > best else best
        lead[s] = best - beaten
        if mixture.size:
            for row in range(start, stop):
                mixed += mixture[row] * q[row] if mixture[row] > 0 else 0.0
        if mixture.size or best == -np.inf:
            best = mixed
        moved = best - values[s]
        improved[s], change[s], choice[s] = best, moved, best_row - start
        low, high = moved if moved < low else low, moved if moved > high else high
        least, most = best if best < least else least, best if best > most else most
    return low, np.inf if overflows else high, least, most
