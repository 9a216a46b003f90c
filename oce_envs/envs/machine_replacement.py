"""Machine replacement: repair early, or risk a costly breakdown."""

import numpy as np

from oce_envs.checks import check_count, check_number
from oce_envs.envs.cases import from_cases
from oce_envs.envs.layouts import Line
from oce_envs.envs.tabular import BuiltEnv
from oce_envs.model.domain import check_size
from oce_envs.model.mdp import MDP


def machine_replacement(
    n_states: int = 10,
    wear_probability: float = 0.4,
    breakdown_probability: float = 0.2,
    profit: float = 1.0,
    repair_cost: float = 2.0,
    breakdown_cost: float = 10.0,
) -> MDP:
    """The state is the wear, at first 0. Action 0 runs the machine, and action 1 repairs it.

    A run breaks it with a chance that grows with the square of the wear, up to
    `breakdown_probability`. Otherwise it pays `profit`, and may add one to the wear. A repair or a
    breakdown has its cost, and leaves the machine as new. Episodes never terminate.
    """
    n = check_count("n_states", n_states, 2)
    check_size(n, 2, 4 * n)
    ages = check_number("wear_probability", wear_probability, 0, 1, "[]")
    wear = np.arange(n)
    breaks = check_number("breakdown_probability", breakdown_probability, 0, 1, "[]")
    hazard = breaks * (wear / (n - 1)) ** 2
    profit = check_number("profit", profit)
    outcomes = [
        (0, wear, (1 - hazard) * (1 - ages), profit),
        (0, np.minimum(wear + 1, n - 1), (1 - hazard) * ages, profit),
        (0, 0, hazard, -check_number("breakdown_cost", breakdown_cost, 0, ends="[)")),
        (1, 0, 1.0, -check_number("repair_cost", repair_cost, 0, ends="[)")),
    ]
    return from_cases(wear, outcomes)


class MachineReplacementEnv(BuiltEnv):
    layout = Line("wear", action_names=("run", "repair"))
    build = staticmethod(machine_replacement)
