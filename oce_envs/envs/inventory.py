"""Inventory control: how much to order under random demand."""

import math

import numpy as np

from oce_envs.checks import check_count, check_number
from oce_envs.envs.layouts import Line
from oce_envs.envs.tabular import BuiltEnv
from oce_envs.model.domain import check_size
from oce_envs.model.mdp import MDP


def inventory(
    capacity: int = 12,
    mean_demand: float = 4.0,
    price: float = 1.0,
    unit_cost: float = 0.5,
    order_cost: float = 0.5,
    holding_cost: float = 0.1,
) -> MDP:
    """The state is the stock, at first 0, and the action is the order, cut to what fits.

    The order arrives at once, for `unit_cost` each plus `order_cost`. Demand is Poisson, and what
    the stock cannot meet is lost. Each unit sold pays `price`, and each left over costs
    `holding_cost`. Episodes never terminate.
    """
    size = check_count("capacity", capacity) + 1
    check_size(size, size, size**3)
    rate = check_number("mean_demand", mean_demand, 0)
    costs = {
        "price": price,
        "unit_cost": unit_cost,
        "order_cost": order_cost,
        "holding_cost": holding_cost,
    }
    for name, value in costs.items():
        check_number(name, value, 0, ends="[)")
    from scipy.special import gammainc

    exactly = np.exp([k * math.log(rate) - rate - math.lgamma(k + 1) for k in range(size)])
    at_least = np.append(1.0, gammainc(np.arange(1, size), rate))

    levels = np.arange(size)
    on_hand = np.minimum(levels[:, None] + levels, size - 1)
    stock, action, sold = np.nonzero(levels <= on_hand[..., None])
    shelf = on_hand[stock, action]
    ordered, left = shelf - stock, shelf - sold
    reward = price * sold - unit_cost * ordered - order_cost * (ordered > 0) - holding_cost * left
    probability = np.where(left > 0, exactly[sold], at_least[sold])
    return MDP.from_outcomes(stock, action, left, probability, reward)


class InventoryEnv(BuiltEnv):
    layout = Line("stock", "order")
    build = staticmethod(inventory)
