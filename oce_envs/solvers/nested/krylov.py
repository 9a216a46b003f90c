"""An iterative method for x = b + W x that follows the flow of the chain."""

from collections.abc import Iterator

import numpy as np

from oce_envs.arrays import Floats, Ints
from oce_envs.jit import compiled, summing
from oce_envs.solvers.nested.linearisation import LinearRows

_SMOOTHING = 4  # Sweeps between Krylov steps. With one, a model with a drift makes them erratic.


def krylov(rows: LinearRows, b: Floats, values: Floats, goal: float) -> Iterator[int]:
    """Improve `values` until its residual reaches `goal`. Before each step, yield those so far.

    It runs on Gauss-Seidel sweeps that visit successors first. One such sweep solves an acyclic
    model, and a few steps solve a long cycle.

    This is BiCGSTAB, van der Vorst's method, for "a sweep adds nothing". With b = 0, a sweep adds
    minus the preconditioned matrix times x, hence the signs. SciPy's is as fast, but its sums go
    through BLAS, and so would depend on the number of cores.
    """
    # Successors first. On a cycle, where that cannot hold for all, likely successors first.
    order = _post_order(*rows, np.arange(rows.start.size, dtype=np.uint32), 0.0)
    order = _post_order(*rows, order, 0.25)
    # States of one depth do not wait for each other, so the processor overlaps their sums.
    order = order[np.argsort(_depths(*rows[:3], order), kind="stable")]
    position, size = np.empty_like(order), int((rows.stop - rows.start).sum())
    position[order] = np.arange(order.size)
    system = np.zeros(order.size + 1, np.uint32), np.empty(size, np.uint32), np.empty(size)
    _renumber(*rows, order, position, *system)
    b, best, zero = (b[:-1] * rows.gain).take(order), values.take(order), np.zeros(order.size)

    def swept(x: Floats, constant: Floats = zero) -> Floats:
        step = x.copy()
        _gauss_seidel(*system, constant, step)
        return np.subtract(step, x, out=step)

    _gauss_seidel(*system, b, best)
    steps = 0
    while True:  # A breakdown starts it afresh.
        r = swept(best, b)
        x, p, shadow, least = best.copy(), r, r, np.abs(r).max()
        rho, beta = np.float64(_dot(shadow, r)), 0.0
        while np.isfinite(beta):
            values[:-1] = best.take(position)
            if least <= goal:
                return
            yield steps
            with np.errstate(all="ignore"):
                v = swept(p)
                alpha = -rho / _dot(shadow, v)
                r = r + alpha * v
                t = swept(r)
                omega = -_dot(t, r) / max(_dot(t, t), 1e-300)
                x += alpha * p + omega * r
                r += omega * t
                residual, previous, rho = np.abs(r).max(), rho, np.float64(_dot(shadow, r))
                if residual < least:
                    least, best[:] = residual, x
                beta, steps = rho / previous * alpha / omega, steps + 1
                p = r + beta * (p + omega * v)


@compiled
def _post_order(
    start: Ints,
    stop: Ints,
    column: Ints,
    weight: Floats,
    gain: Floats,
    roots: Ints,
    least: float,
) -> Ints:
    """A depth-first search along the entries that hold more than `least` of a row's way out."""
    order, stack = np.empty(start.size, np.uint32), np.empty(start.size, np.uint32)
    cursor, seen = start.copy(), np.zeros(start.size, np.bool_)
    done = 0
    for root in roots:
        if seen[root]:
            continue
        stack[0], seen[root], depth = root, True, 1
        while depth:
            s = stack[depth - 1]
            k = cursor[s]
            if k == stop[s]:
                order[done] = s
                done += 1
                depth -= 1
                continue
            cursor[s] += 1
            if not seen[column[k]] and weight[k] * gain[s] > least:
                stack[depth], seen[column[k]] = column[k], True
                depth += 1
    return order


@compiled
def _depths(start: Ints, stop: Ints, column: Ints, order: Ints) -> Ints:
    """In `order`, the longest chain of earlier states that each one leads through.

    NumPy sorts 16 bits by radix. A longer chain wraps round, and takes a few sweeps more.
    """
    depth, found = np.zeros(order.size, np.uint32), np.empty(order.size, np.uint16)
    for i in range(order.size):
        s, deepest = order[i], np.uint32(0)
        for k in range(start[s], stop[s]):
            deepest = depth[column[k]] if depth[column[k]] > deepest else deepest
        found[i] = depth[s] = deepest + 1
    return found


@compiled
def _renumber(
    start: Ints,
    stop: Ints,
    column: Ints,
    weight: Floats,
    gain: Floats,
    order: Ints,
    position: Ints,
    offsets: Ints,
    new_column: Ints,
    new_weight: Floats,
) -> None:
    """Copy the rows in `order`, with their self-loops solved."""
    free = np.uint64(0)
    for i in range(order.size):
        s = order[i]
        for k in range(start[s], stop[s]):
            new_column[free], new_weight[free] = position[column[k]], weight[k] * gain[s]
            free += np.uint64(column[k] != s)
        offsets[i + 1] = free


@compiled
def _gauss_seidel(offsets: Ints, column: Ints, weight: Floats, b: Floats, x: Floats) -> None:
    for _ in range(_SMOOTHING):
        for s in range(x.size):
            total = b[s]
            for k in range(offsets[s], offsets[s + 1]):
                total += weight[k] * x[column[k]]
            x[s] = total


@summing
def _dot(u: Floats, v: Floats) -> float:
    total = 0.0
    for s in range(u.size):
        total += u[s] * v[s]
    return total
