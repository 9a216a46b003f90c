"""What a policy sees in each state, behind an environment's observation wrappers."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import gymnasium as gym
import numpy as np

from oce_envs.model.domain import Domain
from oce_envs.model.wrappers import observation_wrappers


@contextmanager
def placing(core: Any) -> Iterator[Callable[[int], None]]:
    """Put an environment in one state after another, then back as it was.

    Wrappers and masks may read the state from `s`, where toy-text environments and ours keep it.
    """
    attributes = vars(core)
    running = {"s": attributes["s"]} if "s" in attributes else {}
    try:
        yield lambda state: attributes.update(s=state)
    finally:
        attributes.pop("s", None)
        attributes.update(running)


def observations(wrappers: list[Any], domain: Domain) -> Sequence[Any]:
    """The observation of each state. Wrappers that remember or randomise are refused."""
    states = range(domain.first_state, domain.first_state + domain.n_states)
    if not wrappers:
        return states
    from gymnasium.utils.env_checker import data_equivalence

    for wrapper in wrappers:
        if getattr(wrapper, "update_running_mean", False):
            raise ValueError(
                f"{type(wrapper).__name__} is still learning its statistics, so the policy is not "
                "fixed; set its update_running_mean to False"
            )
    with placing(wrappers[0].unwrapped) as place:

        def observe(state: int) -> Any:
            place(state)
            observation = state
            for wrapper in wrappers:
                observation = wrapper.observation(observation)
            return copy.deepcopy(observation)

        seen = [observe(state) for state in states]
        again = [observe(state) for state in reversed(states)][::-1]
    constant = len(seen) > 1 and all(data_equivalence(seen[0], x, exact=True) for x in seen)
    if constant or not all(map(data_equivalence, seen, again)):
        names = ", ".join(type(wrapper).__name__ for wrapper in wrappers)
        raise ValueError(
            f"the observation from {names} is not a function of the state alone, so a policy "
            "behind it has no exact value"
        )
    return seen


def check_not_relabelled(env: Any, domain: Domain) -> None:
    """Where a wrapper renumbers the states, a table's rows could follow either numbering."""
    wrappers = observation_wrappers(env)
    if wrappers and isinstance(wrappers[-1].observation_space, gym.spaces.Discrete):
        seen = observations(wrappers, domain)
        if not np.array_equal(seen, observations([], domain)):
            raise ValueError(
                f"{type(wrappers[-1]).__name__} renumbers the states, so a table of them is "
                "ambiguous; give a callable on observations, or leave the wrapper out"
            )
