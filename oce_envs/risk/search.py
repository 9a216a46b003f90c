"""The kernel that works for any utility: a search on eta, over all rows at once."""

from collections.abc import Callable

import numpy as np

from oce_envs.arrays import EPSILON, Floats, Ints, read_only
from oce_envs.jit import compiled

Utility = Callable[[Floats], Floats]

_GOLDEN = (5**0.5 - 1) / 2
_STEPS = 76  # _GOLDEN ** 76 is below the spacing of floats.


def secant(utility: Utility, t: Floats, step: Floats) -> Floats:
    """The slope of `utility` from t to t + step; infinite where it starts at -inf."""
    with np.errstate(all="ignore"):
        start = utility(t)
        return np.where(start > -np.inf, (utility(t + step) - start) / (t + step - t), np.inf)


def maximise(
    utility: Utility, starts: Ints, values: Floats, probs: Floats
) -> tuple[Floats, Floats]:
    """The maximiser and the maximum of f(eta) = eta + E u(X - eta), for non-empty rows.

    f is concave and peaks between the least and the greatest outcome, so golden-section search
    applies. Its slope is at most 1, so the bracket's left end is within the bracket's length of
    the maximum. A comparison that rounding turns round discards, by concavity, nothing more than
    a few rounding errors above the best point, which is always kept. For the same reason, a row is
    done once both ends of its bracket are within rounding of the best point.
    """
    offsets, values = np.append(starts, values.size).astype(np.uint32), read_only(values)
    rows, shifted = (offsets, values, read_only(probs)), np.empty(values.size)
    points, heights = np.empty(
        (2, starts.size, 4)
    )  # Of the left end, the best, the right, a trial.
    todo, gains = np.arange(starts.size, dtype=np.uint32), np.empty(values.size)
    for step in range(_STEPS + 5):
        count, size = _narrow(step, todo, *rows, points, heights, gains, shifted)
        if count < 0:
            raise ValueError("the utility returned NaN or +inf")
        if not count:
            break
        with np.errstate(all="ignore"):
            todo, gains[:size] = todo[:count], utility(shifted[:size])
    is_edge = heights[:, 0] > heights[:, 1]
    return np.where(is_edge, points[:, 0], points[:, 1]), np.maximum(heights[:, 0], heights[:, 1])


@compiled
def _narrow(
    step: int,
    todo: Ints,
    offsets: Ints,
    x: Floats,
    p: Floats,
    points: Floats,
    heights: Floats,
    gains: Floats,
    shifted: Floats,
) -> tuple[int, int]:
    """Take in the utilities at each row's trial, and put X less the next trial in `shifted`.

    Move the rows that go on to the front. Return their number, or -1, and that of their outcomes.
    """
    count, read, free = 0, np.uint64(0), np.uint64(0)
    for row in todo:
        outcomes, at, height = range(offsets[row], offsets[row + 1]), points[row], heights[row]
        if step == 0:
            at[0], at[2] = np.inf, -np.inf
            for k in outcomes:
                at[0], at[2] = (min(at[0], x[k]), max(at[2], x[k])) if p[k] > 0 else (at[0], at[2])
            at[1] = at[2] - _GOLDEN * (at[2] - at[0])
        else:
            total = 0.0
            for k in outcomes:
                total += p[k] * gains[read] if p[k] > 0 else 0.0
                read += np.uint64(1)
            trial, total = at[3], at[3] + total
            if not total < np.inf:
                return -1, 0
            if step <= 3:
                height[step - 1] = total
            else:
                # On a tie keep the left point: only there can f be finite if both are -inf.
                if total > height[1] or (total == height[1] and trial <= at[1]):
                    at[1], height[1], trial, total = trial, total, at[1], height[1]
                if trial != at[1]:
                    end = 2 * (trial > at[1])
                    at[end], height[end] = trial, total
        low, eta, high = at[0], at[1], at[2]
        if step < 3:
            at[3] = at[step]
        elif abs(height[1] - height[0]) + abs(height[1] - height[2]) <= EPSILON * max(-low, high):
            continue
        else:
            at[3] = (
                low + _GOLDEN * (high - low)
                if high - eta > eta - low
                else high - _GOLDEN * (high - low)
            )
        for k in outcomes:
            shifted[free] = x[k] - at[3]
            free += np.uint64(1)
        todo[count] = row
        count += 1
    return count, int(np.int64(free))


def fill_rows(
    utility: Utility, offsets: Ints, values: Floats, probs: Floats, risks: Floats, weights: Floats
) -> None:
    """The contract of `Risk.kernel`. The weights are approximate, which costs only speed."""
    sizes = np.diff(offsets).astype(np.int64)
    filled = np.flatnonzero(sizes)
    if filled.size == 0:
        return
    starts, sizes = offsets[filled].astype(np.int64), sizes[filled]
    values, probs = values[: offsets[-1]], probs[: offsets[-1]]
    eta, risks[filled] = maximise(utility, starts, values, probs)
    if weights.size == 0:
        return
    t = values - np.repeat(eta, sizes)
    step = np.repeat(1e-7 * np.maximum.reduceat(np.abs(t), starts) + 1e-10 * np.abs(eta), sizes)
    step[step < 1e-300] = 1.0
    # At a kink, the gradient is the blend of the slopes on either side that sums to 1.
    left = probs * np.clip(secant(utility, t - 2 * step, step), 0, 1e100)
    right = probs * np.clip(secant(utility, t + step, step), 0, 1e100)
    most, least = np.add.reduceat(left, starts), np.add.reduceat(right, starts)
    blend = np.repeat(np.clip((1 - least) / np.maximum(most - least, 1e-12), 0, 1), sizes)
    mixed = blend * left + (1 - blend) * right + 1e-200 * probs
    weights[: values.size] = mixed / np.repeat(np.add.reduceat(mixed, starts), sizes)
