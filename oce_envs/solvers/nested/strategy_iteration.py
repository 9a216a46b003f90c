"""The method for small models, and for those that mix slowly, such as queues and grids.

The risk acts as an opponent who reweights the outcomes. As in Hoffman and Karp's method for games,
each step fixes the opponent's weights, and solves the risk-neutral problem that is left by policy
iteration. For a concave measure, the values then fall steadily to the fixed point. Plain Newton
steps, in which both sides move at once, can cycle.
"""

import math

import numpy as np

from oce_envs.arrays import Floats, Ints, read_only
from oce_envs.jit import compiled
from oce_envs.risk import Rows, WorstCase
from oce_envs.solvers.nested.backup import Backup, Sweep, gather
from oce_envs.solvers.nested.linear_solver import LinearSolver
from oce_envs.solvers.nested.linearisation import LinearRows, linearise

_MOST_ROUNDS = 200
_MOST_SWEEPS = 32
_CACHED = 20_000  # With more states, to follow a band in their own numbering would miss the cache.


class StrategyIteration:
    def __init__(self, backup: Backup, local: bool) -> None:
        self.backup, self._solver, self._local = backup, LinearSolver(backup), local
        self._linear = LinearRows.empty(backup.outside.size, backup.table.successor.size)
        band, states = self._solver.band, np.arange(backup.table.n_states, dtype=np.uint32)
        self._band = band if states.size > _CACHED else None
        if self._band:
            self._solver.band = self._band._replace(order=states, position=states)
        order = self._solver.band.order if self._solver.band else states
        self._both_ways = np.concatenate([order, order[::-1]])
        self._may_pull = backup.risk.traits.concave and not local
        is_plain = not (local or backup.mixture.size)
        self._may_commit = backup.risk.traits.quantile is not None and is_plain
        self._pulls: list[_Pull] = []
        self._last_span, self._least_span, self._setbacks = math.inf, math.inf, 0

    def advance(self, sweep: Sweep, change: Floats, span: float, needed: float) -> Floats:
        """Better values than the sweep's, whose residual is taken to be `change`."""
        self._setbacks += span > self._last_span / 2
        # A loose answer to a setback would cause the next. A local caller can live with that.
        self._least_span = span if self._local else min(self._least_span, span)
        self._last_span = span
        if self._may_commit and self._setbacks > 2:
            return _committed(sweep, needed)
        # The solvers work in units of the residual, so that their products cannot underflow.
        unit = math.ldexp(1.0, math.frexp(max(span, abs(change[0])))[1])
        goal = max(needed / 2, self._least_span / 20) / unit
        rows, change = linearise(sweep, out=self._linear), change / unit
        with np.errstate(over="ignore"):
            lead, choice = (sweep.q_values - sweep.improved[:-1, None]) / unit, sweep.choice
        if self._band:
            order, position = self._band[:2]
            rows, change[:-1] = rows.renumbered(order, position), change.take(order)
            x = self._respond(rows, change, lead.take(order, axis=0), choice.take(order), goal)
            x[:-1] = x.take(position)
        else:
            x = self._respond(rows, change, lead, choice, goal)
        values = sweep.values + unit * x
        if self._may_pull and self._setbacks > 2 and (band := self.backup.ordering.narrow_band):
            ways = band.order, band.order[::-1].copy()
            self._pulls = self._pulls or [_Pull(self.backup, way, span) for way in ways]
            for pull in self._pulls:
                values = pull.lower(values)
        return values

    def _respond(
        self, rows: LinearRows, change: Floats, lead: Floats, choice: Ints, goal: float
    ) -> Floats:
        """What the best response to the opponent's weights adds to the values."""
        x, solver = np.zeros(change.size), self._solver
        if not self.backup.has_choice:
            solver.solve(rows, change, x, goal)
            return x
        advantage = (lead + change[:-1, None]).ravel()
        chosen = np.arange(0, advantage.size, lead.shape[1], dtype=np.uint32) + choice

        def improve(order: Ints = self._both_ways, most: float = np.inf) -> float:
            return _improve(*rows, advantage, order, most, x, chosen, change)

        moved, creeps = math.inf, False
        for done in range(_MOST_ROUNDS):
            if creeps and done % 2 == 0:
                # A sweep favours the states that it has just raised. Howard's step does not.
                residual = improve(self._both_ways[: choice.size], 0.0)
            else:
                residual = improve()
                moved, creeps = residual, done > 1 and residual > 0.6 * moved
                # Stopping sooner leaves jumps in V, which the opponent would then exploit.
                if done and moved <= (1e-11 * np.abs(x).max() if solver.band else goal):
                    break
                for _ in range(min(int(solver.cost), _MOST_SWEEPS)):  # So as to need fewer solves.
                    if (residual := improve()) <= goal:
                        break
            solver.solve(rows.select(chosen), change, x, max(goal, 1e-2 * residual) / 2)
        return x


def _committed(sweep: Sweep, needed: float) -> Floats:
    """A step for a quantile, which is not concave, so that the agent must be the one held fixed.

    The agent keeps its action, and its choice of the low outcomes to ignore. The opponent takes
    the worst of the others. The values of that game rise steadily to the fixed point.
    """
    backup, values = sweep.backup, sweep.values
    played = backup.table.under(np.arange(sweep.choice.size), sweep.choice)
    x, quantiles = np.empty(played.successor.size), np.zeros(played.n_states)
    gather(values, played.successor, played.reward, backup.gamma, x)
    hints = np.zeros(played.n_states, np.uint32)
    backup.risk.kernel(
        Rows(played.offsets.view(np.uint32), x, played.probability, hints, quantiles)
    )
    kept = played.probability * (x >= np.repeat(quantiles, np.diff(played.offsets)))
    game = Backup(played._replace(probability=read_only(kept)), WorstCase(), backup.gamma)
    opponent = StrategyIteration(game, False)
    for _ in range(_MOST_ROUNDS):
        sweep = game.sweep(values)
        span = max(sweep.most_change, -sweep.least_change)
        if span <= max(needed / 2, 1e-14 * max(sweep.most_value, -sweep.least_value)):
            break
        values = opponent.advance(sweep, sweep.change, span, needed)
    return values


class _Pull:
    """An opponent who always pulls play towards the start of `order`.

    On a chain, a best response carries bad news just one state further. Any fixed opponent bounds
    a concave risk from above, and one sweep against this one carries the news all the way.
    """

    def __init__(self, backup: Backup, order: Ints, slope: float) -> None:
        self._order, self._ramp = order, np.zeros(order.size + 1)
        self._ramp[order] = slope * np.arange(order.size)
        sweep = backup.sweep(self._ramp)
        q_values = sweep.q_values if backup.has_choice else sweep.improved[:-1, None]
        rounding = 1e-13 * slope * order.size
        self._rows = linearise(sweep)
        self._advantage = (q_values - self._ramp[:-1, None]).ravel() + rounding

    def lower(self, values: Floats) -> Floats:
        """Values that are above the fixed point stay above it."""
        before = values - self._ramp
        x, chosen = before.copy(), np.empty_like(self._order)
        _improve(*self._rows, self._advantage, self._order, 0.0, x, chosen, np.empty(x.size))
        return values + (x - before)


@compiled
def _improve(
    start: Ints,
    stop: Ints,
    column: Ints,
    weight: Floats,
    gain: Floats,
    advantage: Floats,
    order: Ints,
    most: float,
    x: Floats,
    chosen: Ints,
    paid: Floats,
) -> float:
    """Choose better rows for x = max over actions of (advantage + W x), and note what they pay.

    It is a Gauss-Seidel sweep, so that news crosses a whole chain or grid at once. No x rises by
    more than `most`. Return the largest move that it found.
    """
    n_actions, moved = start.size // chosen.size, 0.0
    for s in order:
        best, best_row = -np.inf, chosen[s]
        for row in range(np.uint32(s * n_actions), np.uint32((s + 1) * n_actions)):
            total = advantage[row] - x[s]
            for k in range(start[row], stop[row]):
                total += weight[k] * x[column[k]]
            if total * gain[row] > best:
                best, best_row = total * gain[row], np.uint32(row)
        if best > -np.inf:
            chosen[s], paid[s] = best_row, advantage[best_row]
            x[s] += best if best < most else most
            # A greater gain would make rounding look like a move.
            size = abs(best if gain[best_row] < 1e4 else 1e4 * best / gain[best_row])
            moved = size if size > moved else moved
    return moved
