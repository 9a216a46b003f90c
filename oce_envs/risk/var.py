"""Value at risk."""

import functools
import math
from dataclasses import dataclass

import numpy as np

from oce_envs.arrays import Floats, read_only
from oce_envs.checks import check_number
from oce_envs.risk.base import Risk, Rows, Traits
from oce_envs.risk.cvar import at_quantiles

_SLACK = 1e-12
_TAU = 2.0**51  # Masses are counted in whole units, of which tau has this many.


@dataclass(frozen=True)
class VaR(Risk):
    """The greatest x with P(X < x) <= tau. It is not an OCE, and not concave.

    A mass that exceeds `tau` by less than 1e-12 of it counts as `tau`, so that 0.1 + 0.2 is 0.3.
    Rounding can add 5e-16 to that share for each outcome.

    Args:
        tau: The chance of a worse outcome that is accepted. Near 0 it gives the worst case.

    Raises:
        ValueError: If `tau` is outside (0, 1).
    """

    tau: float
    name = "var"

    def __post_init__(self) -> None:
        object.__setattr__(self, "tau", check_number("tau", self.tau, 0, 1, "()"))

    @property
    def _slack(self) -> float:
        return min(_SLACK, (1 - self.tau) / 2)

    @functools.cached_property
    def traits(self) -> Traits:
        accepted = self.tau * (1 + self._slack)
        return Traits(False, True, math.nextafter(accepted, 1), 1 - accepted, quantile=accepted)

    def sensitivity(self, rows: Rows, least: Floats) -> tuple[Floats, float]:
        self.kernel(rows)
        return rows.risks, np.inf

    def kernel(self, rows: Rows) -> None:
        """CVaR's search for the quantile, on masses that are rounded down to whole units.

        Their sums are then exact, whatever the order of the outcomes, so the measure is exactly
        monotone. The level lies half way between two units.

        Args:
            rows: The distributions, and the arrays for the results.
        """
        masses = np.minimum(rows.probs, 2 * self.tau)
        masses /= self.tau
        masses *= _TAU
        level = _TAU + math.floor(_TAU * self._slack) + 0.5
        at_quantiles(rows._replace(probs=read_only(np.floor(masses, out=masses))), level, math.inf)
