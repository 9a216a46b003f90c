"""Proven bounds on a risk of the return, from independent episodes that may have been cut short.

Each bound is monotone in every return, and holds for the first n episodes at every n at once. So
a censored return may be replaced by its worst or its best, and n may be chosen by the data.
`docs/explanation/replay.md` has the proof.
"""

import math
from typing import NamedTuple

import numpy as np

from oce_envs.arrays import TINY, Floats, Ints
from oce_envs.core.criterion import Criterion
from oce_envs.data.checked_log import CheckedLog
from oce_envs.risk import Risk
from oce_envs.risk.base import risk_rounding
from oce_envs.risk.static import Reaching

_BETS = np.append([0.98, 0.9, 0.75], 0.5 ** np.arange(1, 16))
"""Shares of the wealth. The best falls as the root of the number of episodes."""
_EDGES = 512
_EPOCHS = np.unique(np.floor(1.1 ** np.arange(220)).astype(np.int64))
"""A band is made for each of these numbers of episodes, and holds for any greater one."""


class Returns(NamedTuple):
    """Each episode's return lies between its `low` and its `high`, which may be infinite."""

    low: Floats
    high: Floats
    earned: Floats
    """What it had earned when it ended or was cut short."""
    is_ordered: bool
    """Whether their order is independent of their outcomes, so that the first n may serve."""


def logged_returns(
    log: CheckedLog, criterion: Criterion, rest: tuple[float, float]
) -> Returns | None:
    """Of all the log's own episodes, if it shows them. `rest` bounds what can follow a cut."""
    episodes = log.episodes
    if (starts := episodes.start_rows(in_time=True)) is None:
        return None
    # The first may be the tail of an episode. Unless the log is in order, its outcome may have put
    # it there, so it cannot be left out: it counts, and may be anything.
    size = starts.size if log.in_order else episodes.first_steps.size
    earned, discount, is_cut = episodes.totals(criterion.gamma, criterion.horizon, size)
    low, high = (earned + np.where(is_cut, np.maximum(discount, TINY) * x, 0.0) for x in rest)
    low[: size - starts.size], high[: size - starts.size] = rest
    return Returns(low, high, earned, is_ordered=False)


class Bounds(NamedTuple):
    """They hold together. The estimate is from the first `n_episodes`, and is not proven."""

    lower: float
    upper: float
    estimate: float
    n_episodes: int
    is_settled: bool
    """Whether what was cut short leaves less than half of the interval open."""


def risk_bounds(returns: Returns, risk: Risk, limits: tuple[float, float], delta: float) -> Bounds:
    """Half of `delta` is for each side. Every return lies within the `limits`."""
    lower, count = one_side(returns, risk, limits, delta / 2, -1)
    upper, other = one_side(returns, risk, limits, delta / 2, 1)
    count = min(count, other)
    earned = returns.earned.clip(returns.low, returns.high)[:count]
    ends = np.array([returns.low[:count], returns.high[:count]]).clip(*limits)
    doubt = risk(ends[1]) - risk(ends[0]) if np.isfinite(ends).all() else math.inf
    estimate = min(max(risk(earned), lower), upper)
    return Bounds(lower, upper, estimate, count, doubt <= (upper - lower) / 2 and doubt < math.inf)


def one_side(
    returns: Returns, risk: Risk, limits: tuple[float, float], delta: float, side: int
) -> tuple[float, int]:
    """The lower (`side` -1) or the upper (1) bound, and the number of episodes that gave it."""
    values, size = (returns.high if side > 0 else returns.low).clip(*limits), returns.low.size
    counts = np.append(
        _EPOCHS[(size / 1000 < _EPOCHS) & (size > _EPOCHS) & returns.is_ordered], size
    )
    if isinstance(risk, Reaching):
        cut = risk.cut(float(np.abs(returns.earned).max()))
        values, limits = (values >= cut) * 1.0, (0.0, 1.0)
    elif not risk.traits.is_mean:
        found = [_from_band(values[:n], risk, limits[side > 0], delta, side) for n in counts[::-1]]
        best = int(np.argmin(side * np.array(found)))
        return float(np.clip(found[best], *limits)), int(counts[-1 - best])
    if math.isinf(limit := limits[side > 0]):
        return limit, size
    distance, count = _least_mean(side * (limit - values), counts, delta)
    return float(limit - side * distance), count


def _least_mean(values: Floats, counts: Ints, delta: float) -> tuple[float, int]:
    """Of values that are not negative: the greatest mean against which the bets win 1/delta.

    A value is split between the two edges around it. The logarithm is concave, so that only loses.
    """
    ranks = np.linspace(0, 1, _EDGES) * (values.size - 1)
    edges = np.unique(np.sort(values)[ranks.astype(np.int64)])
    above = edges.searchsorted(values).clip(max=edges.size - 1)
    below = np.maximum(above - 1, 0)
    share = (edges[above] - values) / np.where(above > below, edges[above] - edges[below], 1)
    rows = np.repeat(np.arange(counts.size) * edges.size, np.diff(counts, prepend=0))
    weights = np.bincount(rows + below, share, counts.size * edges.size)
    weights += np.bincount(rows + above, 1 - share, weights.size)
    weights = weights.reshape(counts.size, -1).cumsum(axis=0)
    low, high, count = 0.0, float(edges[-1]), int(counts[-1])
    for _ in range(50 if high else 0):
        mean = (low + high) / 2
        logs = weights @ np.log1p(np.outer(edges / mean - 1, _BETS))
        wealth = np.exp(logs.clip(max=100)).mean(axis=1)
        if wealth.max() >= (1 + 1e-6) / delta:
            low, count = mean, int(counts[wealth.argmax()])
        else:
            high = mean
    return low, count


def _from_band(values: Floats, risk: Risk, limit: float, delta: float, side: int) -> float:
    """The risk of a distribution whose every quantile lies beyond the true one, towards `limit`."""
    epoch = int(_EPOCHS[_EPOCHS.searchsorted(values.size, "right") - 1])
    n_levels = math.ceil(4 * math.sqrt(epoch))
    levels = np.sin(np.linspace(0, np.pi / 2, n_levels + 2)) ** 2
    shares = _least_shares(levels[1:-1], math.log(n_levels * _EPOCHS.size / delta) / epoch)
    ranked = np.append(limit, np.sort(values)[::-side])
    quantiles = ranked[np.append(0, np.ceil(shares * values.size).astype(np.int64))]
    probs, is_finite, traits = np.diff(levels), np.isfinite(quantiles), risk.traits
    if not is_finite.all():
        mass = traits.least_mass if side > 0 else traits.greatest_mass
        if not probs[is_finite].sum() > mass + 1e-9:
            return side * math.inf
        if traits.quantile is None and traits.slopes is None and not traits.by_rank:
            # Such as EVaR. It reads the whole tail, but never passes the quantile of that mass.
            return float(quantiles[::-1][(probs[::-1].cumsum() > mass).argmax()])
        quantiles[~is_finite] = quantiles[is_finite][0]  # The others ignore where they lie.
    return risk(quantiles, probs) + side * risk_rounding(risk, probs.size, np.abs(quantiles).max())


def _least_shares(chances: Floats, divergence: float) -> Floats:
    """The least frequency that is within this Kullback-Leibler divergence of each chance."""
    low, high = np.zeros(chances.size), chances
    for _ in range(30):
        x = (low + high) / 2
        is_far = x * np.log(x / chances) + (1 - x) * np.log((1 - x) / (1 - chances)) > divergence
        low, high = np.where(is_far, x, low), np.where(is_far, high, x)
    return low
