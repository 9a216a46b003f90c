"""The wrapper that makes an environment a sampler."""

from typing import Any

import gymnasium as gym

from oce_envs.model.mdp import MDP
from oce_envs.model.wrappers import observation_wrappers
from oce_envs.sampling.protocol import stream
from oce_envs.sampling.table_sampler import TableSampler


class GenerativeModel(
    gym.Wrapper[Any, Any, Any, Any], TableSampler, gym.utils.RecordConstructorArgs
):
    """Adds `sample(s, a)`, `sample_counts(s, a, n)` and the declarations to an environment.

    Samples come from the table, through their own generator, so the running episode is left
    alone. `reset(seed=)` seeds that generator too.
    """

    def __init__(self, env: gym.Env[Any, Any], seed: int | None = None) -> None:
        gym.utils.RecordConstructorArgs.__init__(self, seed=seed)
        gym.Wrapper.__init__(self, env)
        mdp = MDP.from_env(env)
        if observation_wrappers(env):
            raise ValueError("`sample` returns states, so put observation wrappers outside it")
        TableSampler.__init__(self, mdp, seed)
        if env.has_wrapper_attr("action_masks"):
            self.action_masks = env.get_wrapper_attr("action_masks")

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        result = self.env.reset(seed=seed, options=options)
        if seed is not None:
            self.generator = stream(seed, "sample")
        return result
