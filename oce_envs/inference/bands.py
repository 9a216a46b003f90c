"""Confidence bands on each pair's distribution, valid at every sample size, and their backup.

Steps 1 to 5 and 12 of `docs/explanation/certificates.md` have the proof, and the names follow it.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from oce_envs.arrays import Bools, Floats, Ints
from oce_envs.core.declarations import Declarations
from oce_envs.core.domain import Domain
from oce_envs.data.counts import OutcomeCounts
from oce_envs.inference.empirical import empirical_table
from oce_envs.jit import compiled
from oce_envs.risk import Risk
from oce_envs.risk.base import risk_rounding
from oce_envs.solvers.nested.backup import Backup, Sweep
from oce_envs.solvers.nested.fixed_point import fixed_point
from oce_envs.solvers.nested.rounding import quick_rounding

PESSIMISTIC, PLUG_IN, OPTIMISTIC = -1, 0, 1


@dataclass(frozen=True, eq=False)
class ConfidenceBands:
    """Samples, and how far each available pair's true distribution can be from them.

    The bands hold together with probability 1 - delta: at one vector of values that was fixed
    before the data or, if `uniform`, at all vectors at once.
    """

    samples: OutcomeCounts
    domain: Domain
    declared: Declarations
    delta: float
    uniform: bool

    @cached_property
    def draws(self) -> Ints:
        return self.samples.draws(self.domain.available.size)

    @cached_property
    def edges(self) -> Floats:
        """For each side and sample, the latest count of draws up to its rank, and the band's edge.

        An edge takes Newton's method, and most ranks keep their counts as the values change.
        """
        return np.zeros((2, self.samples.pair.size, 2))

    @cached_property
    def _bits(self) -> Floats:
        """Rewards that vary fall in 2^m bins, with m = ceil(log2 n)."""
        return np.ceil(np.log2(np.maximum(self.draws, 1))) * self.declared.rewards_vary

    @cached_property
    def bin_width(self) -> Floats:
        low, high = self.declared.required_bounds()
        return (high - low) * self.declared.rewards_vary / 2**self._bits

    @cached_property
    def radius(self) -> Floats:
        """The greatest kl(frequency, probability) of any event that the backup asks about."""
        n, bits = np.maximum(self.draws, 1), self._bits
        level = np.full(n.size, math.log(self.domain.available.sum() / self.delta))
        if self.declared.rewards_vary:
            level += np.log((bits + 1) * (bits + 2))
        destinations = self.domain.n_states + self.declared.can_terminate
        log_cells = math.log(destinations) + bits * math.log(2)
        if self.uniform:
            end = self.domain.n_states
            seen = np.unique(self.samples.pair * (end + 1) + self.samples.destination(end))
            k = np.maximum(np.bincount(seen // (end + 1), minlength=n.size), 1)
            level += k * (1 + log_cells - np.log(k)) + np.log(2 * k * (k + 1))
        else:
            level += log_cells
        return np.asarray((level + np.log(2 * np.sqrt(n))) / n)


class Valuation(NamedTuple):
    """Whose values are wanted: those of `policy` (S, A) or, without one, the optimal ones."""

    risk: Risk
    gamma: float
    policy: Floats | None = None
    mixing: str = "joint"


class ConfidenceBackup(Backup):
    """The Bellman backup under the worst, or the best, distributions that the bands allow.

    Each pair that may be taken has its seen outcomes and, first, the most extreme that is possible.
    `PLUG_IN` has no band, and takes the worst only for a pair that was never drawn.

    Attributes:
        samples: Those outcomes, with their rewards as they were paid.
        limit: If it is given, no r + gamma*V(s') counts as more extreme than this (step 7).
    """

    def __init__(
        self, bands: ConfidenceBands, valuation: Valuation, side: int, limit: float | None = None
    ) -> None:
        domain, declared, policy = bands.domain, bands.declared, valuation.policy
        self.sign, self.limit = 1 if side == OPTIMISTIC else -1, limit
        pairs = domain.available if policy is None else policy > 0
        low, high = declared.required_bounds()
        samples = bands.samples.of_pairs(pairs).with_unseen(pairs, high if self.sign > 0 else low)
        sizes = np.bincount(samples.pair, minlength=pairs.size)
        self.samples, self._offsets = samples, np.append(0, np.cumsum(sizes))
        self._extremes = self._offsets[:-1][sizes > 0]
        if not declared.rewards_vary:
            drawn = self._offsets[:-1][sizes > 1]
            samples.reward[drawn] = samples.reward[drawn + 1]

        self._binned = np.clip(samples.reward + side * bands.bin_width[samples.pair], low, high)
        self._reward, self._probability = self._binned.copy(), np.zeros(samples.pair.size)
        self._destination = samples.destination(domain.n_states).astype(np.uint32)
        self._possible = np.flatnonzero(np.append(domain.has_action, declared.can_terminate))
        self._radius = bands.radius * abs(side)
        self._order, self._fresh = np.arange(samples.pair.size), True
        firsts = bands.samples.pair.searchsorted(np.arange(pairs.size))
        self._known = firsts, bands.edges[int(side > 0)]

        # Under joint mixing, a state's pairs make one row, each weighted by the policy.
        shape, row, self._scale = pairs.shape, samples.pair, np.ones(pairs.size)
        joint = policy is not None and valuation.mixing == "joint"
        if policy is not None and joint:
            shape, row, self._scale = (domain.n_states, 1), row // domain.n_actions, policy.ravel()
        table = empirical_table(
            shape, row, self._destination, self._probability, self._reward
        )._replace(
            rewards_vary=declared.rewards_vary or joint or limit is not None,
            largest_reward=max(abs(low), abs(high)),
            ends=declared.can_terminate or not domain.has_action.all(),
        )
        super().__init__(table, valuation.risk, valuation.gamma, None if joint else policy)

    def later(self, values: Floats) -> Floats:
        """V(s') of each outcome. The unseen ones lead to the most extreme place that they can."""
        extreme = self._possible[(self.sign * values[self._possible]).argmax()]
        self._destination[self._extremes] = extreme
        return values[self._destination]

    def adapt(self, values: Floats) -> None:
        later = self.later(values)
        # Lowering the CDF of X is raising that of -X. The limit leaves X in the same order.
        x = -self.sign * (self._binned / self.gamma + later)
        arrays = self._offsets, x, self.samples.counts, self._radius, self._scale
        _distort(*arrays, *self._known, self._fresh, self._order, self._probability)
        self._fresh = False
        if self.limit is not None:
            self._reward[:] = self.tighter(self._binned, self.limit - self.gamma * later)

    def tighter(self, first: Floats, second: Floats | float) -> Floats:
        """The better of two bounds on this side."""
        return np.asarray((np.fmin if self.sign > 0 else np.fmax)(first, second))

    def outward(self, values: Floats) -> Sweep:
        """One sweep, with TV and Q moved outward by a bound on their rounding."""
        sweep = super().sweep(values)
        size = float(np.abs(values).max() + np.abs(self._reward).max())
        shift = 2 * self.sign * quick_rounding(self, size)  # The second is for the limit's terms.
        moved = np.where(np.append(sweep.q_values.max(axis=1) > -np.inf, False), shift, 0.0)
        return sweep._replace(improved=sweep.improved + moved, q_values=sweep.q_values + shift)


class ValueBound(NamedTuple):
    """A lower or an upper bound: one backup's fixed point, moved outward by its numerical error."""

    backup: ConfidenceBackup
    values: Floats
    q_values: Floats
    margin: float


def solve_bound(
    bands: ConfidenceBands, valuation: Valuation, side: int, near: ValueBound | None = None
) -> ValueBound:
    backup = ConfidenceBackup(bands, valuation, side)
    point = fixed_point(backup, 1e-9, None if near is None else near.values, strict=False)
    magnitude = float(np.abs(point.values).max())
    margin = point.error_bound + quick_rounding(backup, magnitude)
    # A second margin pays for the ties that a cautious policy breaks.
    shift = 2 * side * margin
    values = np.where(bands.domain.has_action, point.values + shift, 0.0)
    return ValueBound(backup, values, point.q_values + shift, margin)


class SampledStarts(NamedTuple):
    """A start that is known only from the first states of episodes (step 12)."""

    states: Ints
    possible: Bools
    """(S,): where an episode can start."""
    delta: float
    uniform: bool
    """Whether the values may depend on these starts."""

    def extreme(self, values: Floats, side: int) -> Floats:
        """(S,): the distribution within the band that moves `values` farthest to one side."""
        seen, counts = np.unique(self.states, return_counts=True)
        # The start is one more state-action pair, which pays nothing.
        zeros = np.zeros(seen.size, np.int64)
        samples = OutcomeCounts(zeros, seen, np.zeros(seen.size), zeros > 0, counts)
        domain = Domain(np.arange(values.size)[:, None] == 0, range(values.size), range(1))
        declared = Declarations((0, 0), False, False)
        bands = ConfidenceBands(samples, domain, declared, self.delta, self.uniform)

        candidates = np.union1d(np.flatnonzero(self.possible), seen)
        states = np.append(candidates[(side * values[candidates]).argmax()], seen)
        probability, order = np.zeros(states.size), np.arange(states.size)
        row = np.array([0, states.size]), -side * values[states], np.append(0, counts)
        _distort(
            *row, bands.radius[:1], np.ones(1), zeros, bands.edges[0], True, order, probability
        )
        return np.asarray(np.bincount(states, probability, values.size), np.float64)


def start_bounds(
    risk: Risk, lower: Floats, upper: Floats, initial: Floats | SampledStarts
) -> tuple[float, float]:
    """Bounds on the risk of the values over the start, which hold since a risk is monotone."""

    def bound(values: Floats, side: int) -> float:
        chances = initial.extreme(values, side) if isinstance(initial, SampledStarts) else initial
        values, chances = values[chances > 0], chances[chances > 0]
        largest = float(np.abs(values).max())
        if largest == math.inf:
            return side * math.inf
        end = risk(values, chances) + side * risk_rounding(risk, values.size, largest)
        return float(np.clip(end, values.min(), values.max()))

    return bound(lower, PESSIMISTIC), bound(upper, OPTIMISTIC)


@compiled
def upper_edge(frequency: float, radius: float) -> float:
    """The greatest q with kl(frequency, q) <= radius, rounded up."""
    p = frequency
    if p >= 1 or radius == 0:
        return p
    entropy = p * math.log(p) if p > 0 else 0.0
    # Two upper bounds on q - p. Newton's method on a convex function stays above the root.
    gap = min(
        math.sqrt(2 * p * radius) + 2 * radius, -(1 - p) * math.expm1((entropy - radius) / (1 - p))
    )
    if p + gap > 1 - 1e-12:
        return 1.0
    for _ in range(100 if p > 0 else 0):
        excess = -p * math.log1p(gap / p) - (1 - p) * math.log1p(-gap / (1 - p)) - radius
        step = excess * (p + gap) * (1 - p - gap) / gap
        gap -= step
        if step <= 1e-9 * gap:
            break
    return min((p + gap) * (1 + 1e-12), 1.0)


@compiled
def _distort(
    offsets: Ints,
    x: Floats,
    counts: Ints,
    radius: Floats,
    scale: Floats,
    firsts: Ints,
    edges: Floats,
    fresh: bool,
    order: Ints,
    probability: Floats,
) -> None:
    """Raise each row's empirical CDF of x to the band's edge, and multiply it by `scale`.

    A row's first entry is the least possible outcome, and takes the freed mass. `order` keeps the
    others sorted between calls; while it holds, the probabilities stay as they are. A row's known
    `edges` begin at its entry of `firsts`.
    """
    for row in range(offsets.size - 1):
        first, stop = offsets[row] + 1, offsets[row + 1]
        if first > stop:
            continue
        i = first + 1
        while i < stop and x[order[i - 1]] <= x[order[i]]:
            i += 1
        if i >= stop and not fresh:
            continue
        _sort(x, order, first, stop)
        n = float(counts[first:stop].sum())
        seen, edge = 0.0, upper_edge(0.0, radius[row]) if n else 1.0
        probability[first - 1] = edge * scale[row]
        for i in range(first, stop):
            seen, k = seen + counts[order[i]], firsts[row] + i - first
            if radius[row] and edges[k, 0] != seen:
                edges[k, 0], edges[k, 1] = seen, upper_edge(seen / n, radius[row])
            previous, edge = edge, max(edge, edges[k, 1] if radius[row] else seen / n)
            probability[order[i]] = (edge - previous) * scale[row]


@compiled
def _sort(x: Floats, order: Ints, first: int, stop: int) -> None:
    """Put a row's part of `order` in the stable order of x. It is seldom far from that."""
    moves = 16 * (stop - first)
    for i in range(first + 1, stop):
        k, j = order[i], i
        while j > first and (x[order[j - 1]], order[j - 1]) > (x[k], k):
            order[j], j = order[j - 1], j - 1
        order[j], moves = k, moves - (i - j)
        if moves < 0:
            order[first:stop] = first + np.argsort(x[first:stop], kind="mergesort")
            return
