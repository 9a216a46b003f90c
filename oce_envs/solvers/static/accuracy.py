"""What a `tol` is a share of, and what happens when it is missed."""

import numpy as np

from oce_envs import progress
from oce_envs.arrays import Floats
from oce_envs.core.criterion import Criterion
from oce_envs.core.policy import Policy
from oce_envs.solvers.problem import Problem
from oce_envs.solvers.refusals import OutOfReach
from oce_envs.solvers.simulation import play_table
from oce_envs.solvers.table import Table

_EPISODES, _MOST_STEPS = 400, 2000


def least_scale(table: Table) -> float:
    """What stands in for the scale where the value and the deviation are both near 0."""
    sizes = np.abs(table.reward)
    return 1e-2 * float(sizes.min(where=sizes > 0, initial=sizes.max(initial=0))) or 1.0


def returns_of(problem: Problem, policy: Policy, n: int, discount: float) -> Floats:
    """Those of `n` episodes, in order. Each is played until the `discount`."""
    criterion = problem.criterion.within(_MOST_STEPS if problem.criterion.is_endless else None)
    episode = Criterion(criterion.gamma, criterion.steps_until(discount))
    with progress.listening(None):
        found = play_table(problem.mdp, policy, episode, n, np.random.default_rng(0), False)
    return np.sort(found[0])


def deviation(problem: Problem, policy: Policy) -> float:
    """A little less than the standard deviation of the return, from a few episodes."""
    # They may show a rare return too often, so the farthest are left out.
    return 0.8 * float(returns_of(problem, policy, _EPISODES, 1e-2)[2:-2].std())


def notes_on(problem: Problem, default: float, excess: float, cause: str = "") -> tuple[str, ...]:
    """For a bound of `excess` times what was wanted. To miss an explicit `tol` is an error."""
    if excess <= 1:
        return ()
    reached = f"{1.2 * (problem.tol or default) * excess:.2g}"
    if problem.tol:
        missed = f"tol={problem.tol:g} is out of reach here. tol={reached} would do"
        raise OutOfReach(f"{missed}. {cause}" if cause else missed)
    if cause:
        return (f"The bound is wider than the default, at tol={reached}. {cause}.",)
    return (f"The default work reached tol={reached}. Give a smaller tol to go on.",)
