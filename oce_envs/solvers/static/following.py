"""What a plan with thresholds earns, by `interpolation`: the choice of a window and a spacing.

The plan's value jumps at its thresholds, so these bounds are of first order. But only the jumps
widen them, and not the slopes between.
"""

import math
from collections.abc import Callable

import numpy as np

from oce_envs.arrays import EPSILON, Floats
from oce_envs.core.plan_table import all_ranges, has_ranges
from oce_envs.solvers.refusals import OutOfReach
from oce_envs.solvers.static.interpolation import Centred, Window
from oce_envs.solvers.static.piecewise import Planner
from oce_envs.solvers.unfolding import default_work

_FIRST_KNOTS, _MOST_KNOTS = 150, 1.5e7
_DEVIATIONS = 4  # The first window reaches so far beyond the budget.
_KNOTS_PER_ATOM = 80  # So many of their outcomes take about a fifth as long as one of `Unfolding`.


class Follower:
    """For a problem's plan, whose budget counts the return. Each call goes on from the last."""

    def __init__(self, planner: Planner) -> None:
        policy, mdp, table = planner.problem.policy, planner.problem.mdp, planner.table
        assert policy is not None
        if not has_ranges(policy):
            raise OutOfReach("the plan is random")
        self._planner, self._ranges = planner, all_ranges(policy)
        states, actions = self._ranges.rows % mdp.n_states, self._ranges.actions
        is_met = np.isin(states, np.append(table.successor, mdp.starts))
        if (is_met & mdp.has_action[states] & ~mdp.available[states, actions]).any():
            raise OutOfReach("the plan has an action that is unavailable in this model")
        self._centred, self.budget = Centred(planner), policy.budget.target
        self._excess = self.budget - planner.neutral[0][0][mdp.starts]
        self._margin = _DEVIATIONS * (self._centred.deviation or planner.least_scale)
        self._spacing = math.inf
        outcomes = np.diff(table.offsets)[states * mdp.n_actions + actions].mean()
        self._cost = float(outcomes + 12) * mdp.n_states
        """Of one knot at one step, in outcomes."""
        effort = math.sqrt(max(planner.counted.length / 20, 1)) * (30 if planner.problem.tol else 1)
        self._work = _KNOTS_PER_ATOM * default_work(planner.problem) * effort

    def enclose(
        self, wanted: float, utility: Callable[[Floats], Floats] | None = None, share: float = 1.0
    ) -> Floats:
        """Two rows of bounds for the starts, until they are `wanted` apart in the mean.

        They are on E utility(return - budget) or, without a utility, on the mean return. A pass
        takes at most this `share` of the usual work.
        """
        centred, table, mdp = self._centred, self._planner.table, self._planner.problem.mdp
        paid, chances = None if utility else table.means(table.reward), mdp.initial[mdp.starts]
        most = share * self._work / self._cost / centred.steps_until(centred.width, wanted / 30)
        most = max(min(most, _MOST_KNOTS / (mdp.n_states + 10)), _FIRST_KNOTS)
        found, expected = np.outer([-np.inf, np.inf], np.ones(chances.size)), math.inf
        is_checked = self._spacing < math.inf
        while True:
            reach = float(np.abs(self._excess).max()) + self._margin
            knots = min(max(2 * reach / self._spacing, _FIRST_KNOTS), most)
            self._spacing = 2 * reach / knots
            window = Window(centred, utility or np.zeros_like, self._spacing, reach)
            setting = self._ranges, self._excess, max(wanted / 30, self._spacing / 8), paid
            low, high = (window.following(side, *setting) for side in (-1, 1))
            found = np.array([np.fmax(found[0], low), np.fmin(found[1], high)])
            if not (width := float(chances @ (high - low))) > wanted:
                break
            # The window is checked on the first grid, and again if a finer one helps little.
            if not is_checked or width > expected:
                lost = float(chances @ (window.following(-1, *setting, is_proven=False) - low))
                if lost > max(wanted / 20, width / 300) and self._margin < 2 * centred.width:
                    self._margin *= 1.4 if lost < 300 * wanted else 3
                    expected *= 2
                    continue
            if width > expected or 1.5 * knots > most:
                break
            finer = max(min(0.85 * wanted / width, 0.6), 1 / 12, knots / most)
            self._spacing, expected, is_checked = self._spacing * finer, width * finer**0.5, True
        size = np.abs(found).max() + np.abs(self._excess).max()
        return np.asarray(found + EPSILON * (chances.size + 8) * size * np.array([[-1], [1]]))
