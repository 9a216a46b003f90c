"""The problem with rounded rewards, and how far its returns are from the true ones.

At step t, each discounted reward is rounded to a multiple of that step's spacing. After the last
step, the rest of the return is replaced by its best mean. If that moves the return of every path
by at most e, it moves the risk of every policy by at most e, and so the optimum too.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from oce_envs.arrays import EPSILON, Floats, Ints
from oce_envs.core.criterion import Criterion
from oce_envs.core.mdp import MDP
from oce_envs.core.memory import spacings, units
from oce_envs.jit import compiled
from oce_envs.risk import Mean
from oce_envs.solvers.nested.solutions import nested_solution
from oce_envs.solvers.problem import Problem
from oce_envs.solvers.static.extremes import extremes
from oce_envs.solvers.table import Table

MOST_BYTES = 8e9
FINEST = 1e-9  # A finer grid is past MOST_BYTES, and its levels could overflow.
_MOST_ROWS = 1e8
_CHEAP, AFFORDABLE = 3e8, 2e10  # Multiplications: a twentieth of a second, and a few seconds.
_GRID_SHARE, _REMAINDER_SHARE = 0.8, 0.03
_NONE = 2**62
_BYTES_PER_CELL, _BYTES_PER_ROW = 28, 64


class Remainder(NamedTuple):
    """The return after the last step, discounted to step 0. Each array is (S + 1,)."""

    mean: Floats
    low: Floats
    high: Floats


@dataclass(frozen=True, eq=False)
class Grid:
    """The levels of the budget that matter, for each step from 0 to T, and each state."""

    spacing: Floats
    units: Floats
    lowest: Ints
    """(T + 1, S + 1). The end state comes last."""
    sizes: Ints
    """The number of levels from `lowest` on. It is 0 where the state cannot be reached."""
    neutral: Ints
    """(T, S): the actions that have the best mean."""
    last: Ints
    """The level of each state's remainder."""
    errors: tuple[float, float]
    """The least and the greatest amount by which a true return exceeds the rounded one."""
    lead: Floats
    """(T, S), as `Runs` has it."""
    work: float
    """The number of multiplications in backward induction."""
    side: int = 0
    """Whether rewards are rounded down (-1), up (1) or to the nearest level."""
    margins: Floats | None = None
    """(2, T + 1): the farthest levels that one step takes the ends of a `cut` to."""

    def paid(self, table: Table, step: int) -> Ints:
        """The levels that each outcome takes off the budget."""
        return _rounded(table.reward * self.units[step], self.side)

    def bracket(self, rest: Remainder) -> tuple["Grid", "Grid"]:
        """Grids whose returns are never above the true ones, and never below.

        Their levels reach so far that each end of a state's levels leads only to that end.
        """
        ends = _rounded(rest.low / self.spacing[-1], -1), _rounded(rest.high / self.spacing[-1], 1)
        more = np.full(self.spacing.size, 3 + np.abs(np.array(ends) - self.last).max())
        for t in reversed(range(more.size - 1)):
            more[t] = 4 + more[t + 1] * self.spacing[t + 1] / self.spacing[t]
        sizes = self.sizes + 2 * more[:, None] * (self.sizes > 0)
        work = self.work * sizes[:-1, :-1].sum() / self.sizes[:-1, :-1].sum()
        wider = dataclasses.replace(
            self, lowest=self.lowest - more[:, None], sizes=sizes, work=work
        )
        down = dataclasses.replace(wider, last=ends[0], side=-1)
        return down, dataclasses.replace(wider, last=ends[1], side=1)

    def cut(self, table: Table, least: float, most: float) -> "Grid":
        """For `following`: only these budgets. The outer levels stand for all beyond them."""
        top = self.lowest + self.sizes - 1
        ends = np.outer([least, most], self.units).clip(-_NONE, _NONE).astype(np.int64)[..., None]
        lowest = np.minimum(np.maximum(self.lowest, ends[0]), np.maximum(top, self.lowest))
        highest = np.maximum(np.minimum(top, ends[1]), lowest)
        is_cut = (np.array([lowest > self.lowest, highest < top]) & (self.sizes > 0)).any(axis=2)
        moved = np.outer([table.reward.min(), table.reward.max()], self.units) + np.array(
            [[-2], [2]]
        )
        margins = np.where(is_cut, ends[..., 0] - moved, [[-np.inf], [np.inf]])
        sizes = (highest - lowest + 1) * (self.sizes > 0)
        return dataclasses.replace(self, lowest=lowest, sizes=sizes, margins=margins)

    @property
    def n_bytes(self) -> float:
        cells = self.sizes.sum(axis=1, dtype=float).max()
        return float(_BYTES_PER_CELL * cells + _BYTES_PER_ROW * self.sizes.size)


def lay_out(
    table: Table, initial: Floats, gamma: float, spacing: Floats, rest: Remainder, linear: bool
) -> Grid:
    """The grid for these spacings.

    If the utility is `linear` on each side of 0, only budgets between a state's least and greatest
    return matter. Otherwise all that can be reached do, and the spacing must be constant.
    """
    n_steps, n_states, starts = spacing.size - 1, table.n_states, np.flatnonzero(initial)
    scale = units(gamma, spacing)
    arrays = table.offsets, table.successor, table.reward
    last = np.rint(rest.mean / spacing[-1]).astype(np.int64)
    low, high = np.zeros((2, n_steps + 1, n_states + 1), np.int64)
    low[-1], high[-1], high[:, -1] = last, last + 1, 1
    rounded = last * spacing[-1]
    ahead = np.stack([rounded, rest.low - rounded, rest.high - rounded])
    neutral, under = np.zeros((n_steps, n_states), np.int32), np.empty((n_steps, n_states))
    for t in reversed(range(n_steps)):
        ratio = round(spacing[t] / spacing[t + 1])
        later = low[t + 1] // ratio, -(-high[t + 1] // ratio), ahead
        ahead = np.zeros_like(ahead)
        now = low[t], high[t], ahead, neutral[t]
        bound_levels(*arrays, table.probability, scale[t], spacing[t], *later, *now)
        under[t] = ahead[1, :-1]

    reach = np.empty((2, n_steps + 1, n_states + 1), np.int64)
    reach[0], reach[1] = _NONE, -_NONE
    reach[0, 0, starts], reach[1, 0, starts] = low[0, starts].min(), high[0, starts].max()
    for t in range(n_steps):
        _forward(*arrays, scale[t], reach[:, t].copy(), reach[0, t + 1], reach[1, t + 1])
    reached = reach[0] <= reach[1]
    low, high = (low, high) if linear else reach
    sizes = np.where(reached, high, -1) - np.where(reached, low, 0) + 1
    work = float(sizes[:-1, :-1].sum(axis=0, dtype=float) @ np.diff(arrays[0][:: table.n_actions]))
    # Each discount is a running product, so its error grows with the step.
    noise = EPSILON * table.largest_reward * float((np.arange(n_steps + 1) + 4) @ (scale * spacing))
    errors = ahead[1, starts].min() - noise, ahead[2, starts].max() + noise
    lowest, lead = np.where(reached, low, 0), errors[0] - under
    return Grid(spacing, scale, lowest, sizes, neutral, last, errors, lead, work)


@compiled
def bound_levels(
    offsets: Ints,
    successor: Ints,
    reward: Floats,
    probability: Floats,
    scale: float,
    spacing: float,
    later_low: Ints,
    later_high: Ints,
    later: Floats,
    low: Ints,
    high: Ints,
    now: Floats,
    neutral: Ints,
) -> None:
    """Each state's least and greatest level, from those a step later.

    The rows of `now` are the best mean, and the least and the greatest error of a path.
    """
    n_actions = (offsets.size - 1) // neutral.size
    for s in range(neutral.size):
        least, most, best, under, over = _NONE, -_NONE, -np.inf, np.inf, -np.inf
        for a in range(n_actions):
            row, mean = s * n_actions + a, 0.0
            for k in range(offsets[row], offsets[row + 1]):
                exact, j = reward[k] * scale, successor[k]
                paid = np.rint(exact)
                least = min(least, np.int64(paid) + later_low[j])
                most = max(most, np.int64(paid) + later_high[j])
                mean += probability[k] * (paid * spacing + later[0, j])
                under = min(under, (exact - paid) * spacing + later[1, j])
                over = max(over, (exact - paid) * spacing + later[2, j])
            if offsets[row] < offsets[row + 1] and mean > best:
                best, neutral[s] = mean, a
        if best > -np.inf:
            low[s], high[s], now[0, s], now[1, s], now[2, s] = least, most, best, under, over


@compiled
def _forward(
    offsets: Ints, successor: Ints, reward: Floats, scale: float, now: Ints, low: Ints, high: Ints
) -> None:
    """The least and the greatest level with which each state can be reached a step later."""
    n_actions = (offsets.size - 1) // (low.size - 1)
    for s in range(low.size - 1):
        if now[0, s] <= now[1, s]:
            for k in range(offsets[s * n_actions], offsets[(s + 1) * n_actions]):
                paid, j = np.int64(np.rint(reward[k] * scale)), successor[k]
                low[j], high[j] = min(low[j], now[0, s] - paid), max(high[j], now[1, s] - paid)


def with_every_state(grid: Grid, table: Table, linear: bool) -> Grid:
    """`grid`, with levels for each state that has an action, whether or not it can be reached."""
    bounds = table.offsets[:: table.n_actions]
    acting = np.flatnonzero(np.diff(bounds))
    low, high = _undecided(grid, table, acting) if linear else _reachable(grid, table)
    covered = np.zeros(table.n_states + 1, bool)
    covered[acting], covered[-1] = True, True
    lowest, sizes = np.where(covered, low, 0), np.where(covered, high - low + 1, 0)
    work = float(sizes[:-1, :-1].sum(axis=0, dtype=float) @ np.diff(bounds))
    wider = dataclasses.replace(grid, lowest=lowest, sizes=sizes, work=work)
    if wider.n_bytes > MOST_BYTES:
        raise ValueError(
            f"a static plan for every state needs {wider.n_bytes / 1e9:.3g} GB, which is past the "
            "limit. Give a larger tol"
        )
    return wider


def _rounded(levels: Floats, side: int) -> Ints:
    """A number that is whole but for the rounding of floats stays whole."""
    if side:
        levels = side * np.ceil(side * levels - 4 * EPSILON * np.abs(levels))
    return np.asarray(np.rint(levels), np.int64)


def _undecided(grid: Grid, table: Table, acting: Ints) -> tuple[Ints, Ints]:
    """The levels from each state's least rounded return to just above its greatest."""
    low, high = np.zeros((2, *grid.sizes.shape), np.int64)
    low[-1], high[-1], high[:, -1] = grid.last, grid.last + 1, 1
    first, later = table.offsets[:: table.n_actions][acting], table.successor
    for t in reversed(range(len(low) - 1)):
        paid, ratio = grid.paid(table, t), round(grid.spacing[t] / grid.spacing[t + 1])
        low[t, acting] = np.minimum.reduceat(paid + low[t + 1, later] // ratio, first)
        high[t, acting] = np.maximum.reduceat(paid - (-high[t + 1, later] // ratio), first)
    return low, high


def _reachable(grid: Grid, table: Table) -> tuple[Ints, Ints]:
    """The levels that any rewards of the model can lead to, in any order. The spacing is fixed."""
    low, high = np.zeros((2, len(grid.sizes), 1), np.int64)
    start = grid.sizes[0].argmax()
    low[0], high[0] = grid.lowest[0, start], grid.lowest[0, start] + grid.sizes[0, start] - 1
    for t in range(len(low) - 1):
        paid = grid.paid(table, t)
        low[t + 1], high[t + 1] = low[t] - paid.max(), high[t] - paid.min()
    return low, high


class Resolution(NamedTuple):
    grid: Grid
    on_lattice: bool
    """Whether the rewards are multiples of the spacing."""
    later_actions: Ints
    """The rules that have the best mean after the grid's last step, (n, S)."""
    rest: Remainder


def choose_grid(
    mdp: MDP, criterion: Criterion, width: float, tol: float, linear: bool, rounds: bool = False
) -> Resolution:
    """A grid whose errors are within `tol` of `width`, the range of the return.

    It is the rewards' own lattice if that is affordable, unless it `rounds` in any case.
    """
    table, allowed = Table.of(mdp), max(tol, FINEST) * width
    gamma, steps = criterion.gamma, criterion.horizon
    widest = (max(mdp.reward_bounds[1], 0) - min(mdp.reward_bounds[0], 0)) * Criterion(gamma).length
    n_steps = int(criterion.steps_until(_REMAINDER_SHARE * allowed / widest))
    if n_steps * max(mdp.n_states, 100) > _MOST_ROWS:
        raise ValueError(
            f"the static risk would need a policy for {n_steps:,} steps x {mdp.n_states:,} states, "
            "which is past the limit. Give a smaller gamma or a shorter horizon"
        )
    rest, later_actions = _remainder(mdp, gamma, n_steps, steps and steps - n_steps)

    @functools.cache
    def grid_at(first: float) -> Grid:
        spacing = spacings(first, gamma, n_steps, halve=linear)
        return lay_out(table, mdp.initial, gamma, spacing, rest, linear)

    lattice = reward_lattice(mdp.reward, criterion)
    exact = None
    if lattice > FINEST * width and not rounds:
        # Other utilities have their best target between the returns, so they need more levels.
        exact = grid_at(lattice if linear else lattice / math.ceil(2 * lattice / allowed))
        if exact.n_bytes <= MOST_BYTES and exact.work <= AFFORDABLE:
            return Resolution(exact, True, later_actions, rest)
    # At worst, each step's rounding is half of its spacing, and so is the target's.
    safe = _GRID_SHARE * allowed / (spacings(1.0, gamma, n_steps, linear).sum() / 2 + 0.5)
    grid = _coarsest(grid_at, safe, _GRID_SHARE * allowed)
    if exact is not None and exact.n_bytes <= MOST_BYTES and (linear or exact.work <= grid.work):
        return Resolution(exact, True, later_actions, rest)
    if grid.n_bytes > MOST_BYTES or tol < FINEST:
        raise _too_fine(grid_at(safe).n_bytes, tol)
    return Resolution(grid, False, later_actions, rest)


def _coarsest(grid_at: Callable[[float], Grid], safe: float, allowed: float) -> Grid:
    """Few rewards, or rare ones, round by less than the worst case, and allow a wider spacing."""
    best = grid = grid_at(safe)
    for _ in range(4):
        room = allowed / _half_width(grid)
        if best.work < _CHEAP or 1 <= room < 1.15:
            break
        grid = grid_at(grid.spacing[0] * 0.95 * room)
        if _half_width(grid) <= allowed and grid.work < best.work:
            best = grid
    return best


def _half_width(grid: Grid) -> float:
    return float(grid.errors[1] - grid.errors[0] + grid.spacing[0]) / 2


def _remainder(mdp: MDP, gamma: float, n_steps: int, left: int | None) -> tuple[Remainder, Ints]:
    if left == 0:
        return Remainder(*np.zeros((3, mdp.n_states + 1))), np.zeros((0, mdp.n_states), np.int32)
    neutral = nested_solution(Problem(mdp, Mean(), Criterion(gamma, left), tol=1e-6))
    rest = np.append(neutral.values, 0.0), *extremes(Table.of(mdp), Criterion(gamma, left))
    return Remainder(*(gamma**n_steps * x for x in rest)), neutral.to_policy().actions[..., 0]


def fits_lattice(table: Table, criterion: Criterion) -> bool:
    """Whether the returns lie on a lattice that is small enough to follow whole."""
    lattice = reward_lattice(table.reward, criterion) if table.reward.size else 0.0
    if not lattice or criterion.is_endless:
        return criterion.is_endless
    low, high = extremes(table, criterion)
    outcomes = np.diff(table.offsets[:: table.n_actions])
    levels = (high - low)[:-1] / lattice + 1
    return bool(levels.max() < 1e8 and levels @ outcomes * criterion.length / 2 <= AFFORDABLE)


def reward_lattice(reward: Floats, criterion: Criterion) -> float:
    """The greatest decimal that divides every discounted reward, or 0."""
    if criterion.is_discounted:
        return 0.0
    sizes = np.unique(np.abs(reward))
    for digits in range(7):
        scaled = sizes * 10**digits
        whole = np.rint(scaled)
        if 0 < whole[-1] < 2**53 and (np.abs(scaled - whole) <= 1e-14 * whole[-1]).all():
            return float(np.gcd.reduce(whole.astype(np.int64)) / 10**digits)
    return 0.0


def lattice_of(reward: Floats) -> float:
    """The same at gamma 1, in any unit, and within each reward's own rounding.

    Where the steps have no bound, a greater error could add up without one.
    """
    sizes = np.unique(np.abs(reward[reward != 0]))
    if not sizes.size:
        return 0.0
    for unit in (reward_lattice(sizes, Criterion(1)), *(sizes[0] / np.arange(1, 13))):
        if (
            unit * 2**40 > sizes[-1]
            and (np.abs(sizes - unit * np.rint(sizes / unit)) <= 1e-14 * sizes).all()
        ):
            return float(unit)
    return 0.0


def _too_fine(n_bytes: float, tol: float) -> ValueError:
    """Memory is in proportion to 1/tol."""
    n_bytes *= max(FINEST / tol, 1)
    fits = max(tol * n_bytes / MOST_BYTES, FINEST) * 1.2
    return ValueError(
        f"tol={tol:g} would need {n_bytes / 1e9:,.0f} GB, and the limit is "
        f"{MOST_BYTES / 1e9:.0f} GB. tol={fits:.2g} would fit"
    )
