"""What lies between a user's environment and its table, and whether the table still holds."""

import functools
from typing import Any

import gymnasium as gym

# Wrappers that override `step` or `reset`, and change no transition. They go by name, so that
# Stable-Baselines3 need not be imported.
_FAITHFUL = {
    "gymnasium.Wrapper",
    "gymnasium.ObservationWrapper",
    "gymnasium.Autoreset",
    "gymnasium.HumanRendering",
    "gymnasium.OrderEnforcing",
    "gymnasium.PassiveEnvChecker",
    "gymnasium.RecordEpisodeStatistics",
    "gymnasium.RecordVideo",
    "gymnasium.RenderCollection",
    "gymnasium.TimeLimit",
    "oce_envs.GenerativeModel",
    "stable_baselines3.DummyVecEnv",
    "stable_baselines3.Monitor",
    "stable_baselines3.VecCheckNan",
    "stable_baselines3.VecMonitor",
    "stable_baselines3.VecNormalize",
    "stable_baselines3.VecVideoRecorder",
}


def class_name(cls: type) -> str:
    """Such as "gymnasium.TimeLimit"."""
    return f"{cls.__module__.partition('.')[0]}.{cls.__name__}"


def is_a(thing: Any, name: str) -> bool:
    """`isinstance`, by `class_name`."""
    return name in _ancestors(thing.__class__)


@functools.lru_cache(maxsize=256)
def _ancestors(cls: type) -> frozenset[str]:
    return frozenset(map(class_name, cls.__mro__))


def provider(thing: Any, method: str) -> str:
    """The name of the class whose `method` runs on `thing`, or "" if it was patched in."""
    if method in vars(thing):
        return ""
    return next(class_name(cls) for cls in type(thing).__mro__ if method in vars(cls))


def layers(env: Any) -> list[Any]:
    """An environment's wrappers and then its core, outermost first.

    Of a Stable-Baselines3 vector environment, the first copy stands for all.
    """
    found = [env]
    while True:
        layer = found[-1]
        if isinstance(layer, gym.Wrapper):
            found.append(layer.env)
        elif is_a(layer, "stable_baselines3.VecEnvWrapper"):
            found.append(layer.venv)
        elif is_a(layer, "stable_baselines3.DummyVecEnv"):
            found.append(layer.envs[0])
        else:
            return found


def observation_wrappers(env: Any) -> list[Any]:
    """Innermost first."""
    return [layer for layer in layers(env)[::-1] if isinstance(layer, gym.ObservationWrapper)]


def check_faithful(wrappers: list[Any]) -> None:
    """Refuse wrappers that may change rewards, actions, transitions or the start."""
    for wrapper in wrappers:
        if is_a(wrapper, "icu_sepsis.FlattenActionWrapper"):
            continue  # It numbers the actions as the table does.
        methods = ("step", "reset") if isinstance(wrapper, gym.Wrapper) else ("step_wait",)
        if any(provider(wrapper, method) not in _FAITHFUL for method in methods):
            raise ValueError(
                f"the wrapper {type(wrapper).__name__} may change rewards, actions or transitions, "
                "which the environment's table does not show. Build the changed model with "
                "MDP.from_outcomes or, if the wrapper changes nothing, pass the environment "
                "without it"
            )
