"""The exact action probabilities of Stable-Baselines3's models, read without importing it."""

import inspect
import sys
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from oce_envs.arrays import Bools, Floats
from oce_envs.model.domain import Domain
from oce_envs.model.wrappers import (
    check_faithful,
    class_name,
    is_a,
    layers,
    observation_wrappers,
    provider,
)
from oce_envs.planning.policies.observations import observations, placing

_BATCH_CELLS = 1 << 22  # A batch of states is one-hot encoded, so its size is batch x S.


def is_sb3(agent: Any) -> bool:
    """A subclass with its own `predict` may do anything, and is asked like any other object."""
    stock = is_a(agent, "stable_baselines3.BaseAlgorithm") or is_a(
        agent, "stable_baselines3.BasePolicy"
    )
    return stock and provider(agent, "predict").startswith(("stable_baselines3.", "sb3_contrib."))


def recurrent() -> ValueError:
    return ValueError(
        "a recurrent policy acts on its memory as well as the state, so it has no exact value"
    )


def probabilities(agent: Any, env: Any, domain: Domain, deterministic: bool) -> Floats:
    """(S, A), as `predict` would draw them."""
    network = getattr(agent, "policy", agent)
    if is_a(network, "sb3_contrib.RecurrentActorCriticPolicy"):
        raise recurrent()
    if agent.action_space != domain.action_space():
        raise ValueError(
            f"the agent acts in {agent.action_space}, but the model in {domain.action_space()}"
        )
    if domain.first_action != 0:
        raise ValueError("Stable-Baselines3 needs an action space that starts at 0")
    seen = _inputs(agent, env, domain)
    maskable = "action_masks" in inspect.signature(network.predict).parameters
    masks = _masks(agent, env, domain) if maskable else None

    table = np.zeros(domain.available.shape)
    size = max(1, _BATCH_CELLS // domain.n_states)
    training = network.training
    try:
        for first in range(0, domain.n_states, size):
            part = slice(first, first + size)
            options = {} if masks is None else {"action_masks": masks[part]}
            batch = _stack(seen[part])
            if deterministic or not hasattr(network, "get_distribution"):
                actions, _ = network.predict(batch, deterministic=True, **options)
                np.put_along_axis(table[part], np.reshape(actions, (-1, 1)), 1.0, axis=1)
            else:
                network.set_training_mode(False)
                with sys.modules["torch"].no_grad():
                    found = network.get_distribution(network.obs_to_tensor(batch)[0], **options)
                # From the logits in float64: in float32, a rare action's chance rounds to 0.
                odds = np.exp(found.distribution.logits.cpu().numpy().astype(np.float64))
                table[part] = odds / odds.sum(axis=1, keepdims=True)
    finally:
        network.set_training_mode(training)
    rate = 0.0 if deterministic else float(getattr(agent, "exploration_rate", 0.0))
    return (1 - rate) * table + rate / domain.n_actions


def _inputs(agent: Any, env: Any, domain: Domain) -> Sequence[Any]:
    """Each state as the network sees it. What `env` lacks comes from the agent's own."""
    own = getattr(agent, "env", None)
    wrappers = observation_wrappers(env)
    if not wrappers and own is not None:
        check_faithful([layer for layer in layers(own) if isinstance(layer, gym.ActionWrapper)])
        wrappers = observation_wrappers(own)
    space = wrappers[-1].observation_space if wrappers else domain.observation_space()
    expected = agent.observation_space
    if isinstance(expected, gym.spaces.Discrete) or isinstance(space, gym.spaces.Discrete):
        fits = space == expected
    else:
        fits = space.shape == expected.shape
    if not fits:
        raise ValueError(
            f"the agent observes {expected}, but the model shows {space}; pass the environment "
            "with the observation wrappers that the agent was trained behind"
        )
    seen = observations(wrappers, domain)
    for layer in (*layers(env), *layers(own)):
        if is_a(layer, "stable_baselines3.VecNormalize"):
            return [layer.normalize_obs(x) for x in seen] if layer.norm_obs else seen
    _check_not_normalised(agent, seen)
    return seen


def _check_not_normalised(agent: Any, seen: Sequence[Any]) -> None:
    """A saved model keeps no statistics, but it does keep the last observation it was shown."""
    if getattr(agent, "_last_original_obs", None) is None:
        return
    space, last = agent.observation_space, agent._last_obs
    if not isinstance(space, gym.spaces.Box | gym.spaces.Dict):
        return
    remedy = "pass the environment inside its VecNormalize, from VecNormalize.load"
    if last is None:
        raise ValueError(
            f"this model may have been trained on normalised observations. If so, {remedy}; "
            "if not, load it without env=, which erases the evidence"
        )
    shown = {key: value[0] for key, value in last.items()} if isinstance(last, dict) else last[0]
    flat = _flatten(shown)
    if not any(np.allclose(flat, _flatten(x), rtol=1e-6, atol=1e-7) for x in seen):
        raise ValueError(
            f"this model was trained on normalised observations, and lacks the statistics; {remedy}"
        )


def _masks(agent: Any, env: Any, domain: Domain) -> Bools:
    """The masks that MaskablePPO gets from `action_masks()`, asked for in each state."""
    for candidate in (env, getattr(agent, "env", None)):
        chain = layers(candidate)
        owner = next((layer for layer in chain if hasattr(layer, "action_masks")), None)
        if owner is None:
            continue
        if is_a(getattr(owner.action_masks, "__self__", None), "oce_envs.TabularEnv"):
            return domain.available.copy()
        if not (hasattr(chain[-1], "s") or class_name(type(chain[-1])).startswith("gymnasium.")):
            raise ValueError(
                "the masks of this environment cannot be read for every state, as it does not "
                "keep its state in `s`; give a callable that passes the masks to `predict`"
            )
        with placing(chain[-1]) as place:
            masks = []
            for state in observations([], domain):
                place(state)
                masks.append(np.array(owner.action_masks(), bool))
        return np.array(masks)
    if isinstance(layers(env)[-1], gym.Env):
        raise ValueError(
            "MaskablePPO needs the masks that it was trained with, and this environment has no "
            "`action_masks`; in Python, pass it inside its ActionMasker"
        )
    return domain.available.copy()


def _stack(seen: Sequence[Any]) -> Any:
    if isinstance(seen[0], dict):
        return {key: np.array([x[key] for x in seen]) for key in seen[0]}
    return np.array(seen)


def _flatten(observation: Any) -> Floats:
    if isinstance(observation, dict):
        return np.concatenate([_flatten(observation[key]) for key in sorted(observation)])
    return np.asarray(observation, np.float64).ravel()
