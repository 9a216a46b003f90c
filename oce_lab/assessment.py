"""How well an agent learned, judged in the true model."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from oce_envs import MDP, Risk, Solution, evaluate
from oce_envs.arrays import Floats


@dataclass(frozen=True)
class Assessment:
    learned_start_value: float
    """What the agent believes the start is worth."""
    optimal_start_value: float
    policy_start_value: float
    """What its policy is really worth."""
    value_error: float
    """The largest error of its Q-values."""
    policy_loss: float
    """The most that its policy loses, over all states."""


def value_error(q_values: Floats, optimum: Solution) -> float:
    available = optimum.q_values > -np.inf
    return float(np.abs(q_values[available] - optimum.q_values[available]).max())


def policy_loss(achieved: Solution, optimum: Solution) -> float:
    """A loss within the two error bounds cannot be told from none, and is 0."""
    loss = float((optimum.values - achieved.values).max())
    return loss if loss > optimum.error_bound + achieved.error_bound else 0.0


def assess(mdp: MDP, agent: Any, risk: Risk, gamma: float, optimum: Solution) -> Assessment:
    achieved = evaluate(mdp, agent, risk, gamma)
    return Assessment(
        risk(agent.values, mdp.initial),
        optimum.start_value,
        achieved.start_value,
        value_error(agent.q_values, optimum),
        policy_loss(achieved, optimum),
    )
