"""What every registered environment must do."""

import pickle
import warnings

import gymnasium as gym
import pytest
from gymnasium.utils.env_checker import check_env

from oce_envs import MDP
from oce_envs.envs.garnet import garnet

IDS = [name for name in gym.registry if name.startswith("OCE-")]


@pytest.fixture(params=IDS)
def name(request):
    return request.param


@pytest.fixture
def arguments(name):
    return {"model": garnet(6, 2, 3)} if name == "OCE-Tabular-v0" else {}


@pytest.fixture
def env(name, arguments):
    return gym.make(name, **arguments)


def play(env, seed=None):
    trace = [] if seed is None else [env.reset(seed=seed)]
    for t in range(200):
        trace.append(env.step(t % env.action_space.n))
        if trace[-1][2] or trace[-1][3]:
            trace.append(env.reset())
    return trace


def test_both_checkers_pass_without_a_warning(env):
    from stable_baselines3.common.env_checker import check_env as check_for_sb3

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        check_env(env.unwrapped)
        check_for_sb3(env)


def test_seeding_and_pickling(env):
    assert play(env, seed=1) == play(env, seed=1)
    twin = pickle.loads(pickle.dumps(env))
    assert play(twin) == play(env)
    assert [twin.sample(0, 0) for _ in range(50)] == [env.sample(0, 0) for _ in range(50)]


def test_the_spec_round_trips(env, arguments):
    twin = gym.make(env.spec if arguments else env.spec.from_json(env.spec.to_json()))
    assert (str(twin), twin.spec.max_episode_steps) == (str(env), env.spec.max_episode_steps)
    assert MDP.from_env(twin) == MDP.from_env(env)
