"""What agents and `certify` draw is what the user's `sample` gives."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest

from oce_agents import MBOCEVI
from oce_envs import MDP, FunctionSampler, GenerativeModel, certify
from oce_envs.adapters.samplers import TableSampler, ValidatedSampler, describe
from oce_envs.core.declarations import Declarations
from oce_envs.data.counts import OutcomeCounts
from oce_envs.envs.garnet import garnet

GOAL = {"epsilon": 0.05, "delta": 0.01, "seed": 0}


def coin():
    """It pays 0 or 1 for ever, and so is worth 1 at gamma = 0.5."""
    mdp = MDP.from_outcomes([0, 0], [0, 0], [0, 0], [0.5, 0.5], [0, 1])
    return gym.make("OCE-Tabular-v0", model=mdp)


def halve(result):
    return result[0], result[1] / 2, *result[2:]


class Subclass(GenerativeModel):
    def sample(self, state, action):
        return halve(super().sample(state, action))


class Wrapper(gym.Wrapper):
    def sample(self, state, action):
        return halve(self.env.sample(state, action))


class Proxy:
    def __init__(self, env):
        self.env = env

    def __getattr__(self, name):
        return getattr(self.env, name)


class HalvingProxy(Proxy):
    sample = Wrapper.sample


def patched(env):
    sample = env.sample
    env.sample = lambda state, action: halve(sample(state, action))
    return env


def borrowing(env):
    wrapper = Wrapper(env)
    wrapper.sample_counts = env.sample_counts
    return wrapper


OVERRIDES = {
    "subclass": Subclass,
    "instance": patched,
    "wrapper": Wrapper,
    "proxy": HalvingProxy,
    "wrapper with the inner counts": borrowing,
    "subclass behind a proxy": lambda env: Proxy(Subclass(env)),
    "subclass behind a time limit": lambda env: gym.wrappers.TimeLimit(Subclass(env), 5),
}


@pytest.mark.parametrize("override", OVERRIDES.values(), ids=OVERRIDES)
def test_an_override_of_sample_is_what_is_drawn(override):
    env = override(coin())
    found = certify(env, [0], "mean", 0.5, **GOAL, reward_bounds=(0, 1))
    assert found.lower[0] <= 0.5 <= found.upper[0] < 0.7
    one, same = (MBOCEVI(env, "mean", 0.5, seed=0).learn(2000).values[0] for _ in range(2))
    assert one == same == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize("override", OVERRIDES.values(), ids=OVERRIDES)
def test_the_tables_declarations_do_not_cover_an_override(override):
    assert describe(override(coin()))[1] == Declarations()
    with pytest.raises(ValueError, match="needs reward bounds"):
        certify(override(coin()), [0], "mean", 0.5, **GOAL)


def test_an_override_may_bring_its_own_counts_and_declarations():
    class Both(Subclass):
        reward_bounds = (0, 0.5)

        def sample_counts(self, state, action, n):
            counts = super().sample_counts(state, action, n)
            return counts._replace(reward=counts.reward / 2)

    env = Both(coin())
    env.can_terminate = False
    assert describe(env)[1] == Declarations((0, 0.5), can_terminate=False)
    assert MBOCEVI(env, "mean", 0.5, 0).learn(10**14).values == pytest.approx([0.5], abs=1e-6)


def test_a_proxy_that_changes_nothing_keeps_the_counts_and_declarations():
    agent = MBOCEVI(Proxy(coin()), "mean", 0.5, 0).learn(10**14)
    assert agent.declared == Declarations((0, 1), can_terminate=False)
    assert agent.values == pytest.approx([1], abs=1e-6)


def test_a_subclass_of_a_users_own_sampler_is_drawn_and_checked():
    class Base:
        observation_space = action_space = gym.spaces.Discrete(1)
        reward_bounds = (0, 1)

        def sample(self, state, action):
            return 0, 1.0, True, False, {}

        def sample_counts(self, state, action, n):
            return [0], [1.0], [True], [n]

    class Paying(Base):
        def __init__(self, reward):
            self.reward = reward

        def sample(self, state, action):
            return 0, self.reward, True, False, {}

    assert MBOCEVI(Paying(0.25), "mean", 0.5).learn(5).values == pytest.approx([0.25])
    with pytest.raises(ValueError, match="outside reward_bounds"):
        MBOCEVI(Paying(2), "mean", 0.5).learn(5)


def test_the_table_does_not_stand_in_for_an_override():
    class Stepping(GenerativeModel):
        def step(self, action):
            return halve(super().step(action))

    with pytest.raises(ValueError, match="override both"):
        Subclass(coin()).sample_counts(0, 0, 10)
    with pytest.raises(ValueError, match="Wrapper has its own `sample`"):
        GenerativeModel(Wrapper(coin()))
    with pytest.raises(ValueError, match="Stepping may change rewards"):
        MBOCEVI(Stepping(coin()), "mean", 0.5)


@pytest.mark.parametrize(
    ("member", "result", "message"),
    [
        ("sample_counts", ([0, 0], [0, 1], [0, 0], [2.5, 2.5]), r"count\[0\] is 2.5"),
        ("sample_counts", ([0, 0], [0, 1], [0, 0], [6, -1]), r"count\[0\] is 6"),
        ("sample_counts", ([0, 0], [0, 1], [0, 0], [2, 2]), "for 5 draws"),
        ("sample_counts", ([0], [0, 1], [0], [5]), "reward has shape"),
        ("sample_counts", ([0], [0], [0.3], [5]), r"terminated\[0\] is 0.3"),
        ("sample_counts", ([0], [0], [{"cost": 1}], [5]), "terminated must be"),
        ("sample_counts", ([0.5], [0], [0], [5]), "0.5 is not a state"),
        ("sample", (0, 0, {"cost": 1}, False, {}), "third result is `terminated`"),
        ("sample", (0, 0, False, {}), "sample must return"),
    ],
)
def test_malformed_draws_are_refused_for_good(member, result, message):
    space = gym.spaces.Discrete(1)
    sampler = SimpleNamespace(observation_space=space, action_space=space, sample=lambda *_: None)
    setattr(sampler, member, lambda *_: result)
    agent = MBOCEVI(sampler, "mean", 0.5)
    with pytest.raises(ValueError, match=f"state 0, action 0: .*{message}"):
        agent.learn(5)
    with pytest.raises(ValueError, match="start a new agent"):
        agent.learn(5)


@pytest.mark.parametrize("kind", ["table", "function"])
def test_agents_in_threads_that_share_a_sampler_follow_their_seeds(kind):
    """A barrier makes the two threads alternate between pairs or draws."""

    class Waiting(GenerativeModel):
        def sample_counts(self, state, action, n):
            barrier.wait()
            return super().sample_counts(state, action, n)

    def function(state, action, generator):
        barrier.wait()
        return 0, generator.random()

    def build():
        if kind == "table":
            return Waiting(gym.make("OCE-Garnet-v0"), seed=5)
        return FunctionSampler(function, 1, 2, seed=5)

    def learn(seed):
        return MBOCEVI(shared, "mean", 0.5, seed).learn(samples_per_pair=20).q_values

    shared, barrier = build(), threading.Barrier(1)
    alone = [learn(0), learn(1)]
    barrier = threading.Barrier(2, timeout=60)
    with ThreadPoolExecutor(2) as pool:
        np.testing.assert_equal(list(pool.map(learn, [0, 1])), alone)
    assert shared.generator.random() == build().generator.random()


def test_an_id_is_the_environment_that_it_makes(monkeypatch):
    class Simulator(gym.Env):
        """It has no table."""

        observation_space, action_space = gym.spaces.Discrete(1), gym.spaces.Discrete(1)

    class WithSample(Simulator):
        def sample(self, state, action):
            return 0, 3.0, False, False, {}

    for name, maker in (("Simulator-v0", Simulator), ("WithSample-v0", WithSample)):
        monkeypatch.setitem(gym.registry, name, gym.envs.registration.EnvSpec(name, maker))
    assert describe("Simulator-v0")[0].available.shape == (1, 1)
    agent = MBOCEVI("WithSample-v0", "mean", 0.5).learn(samples_per_pair=3)
    assert agent.q_values.item() == pytest.approx(6)
    by_id, made = (
        MBOCEVI(env, "cvar:0.5", 0.9, seed=0).learn(samples_per_pair=50).q_values
        for env in ("FrozenLake-v1", gym.make("FrozenLake-v1"))
    )
    assert np.array_equal(by_id, made)


def test_a_table_draws_many_pairs_at_once_as_it_does_one_by_one():
    class OneByOne(TableSampler):
        def sample_counts(self, state, action, n):
            return super().sample_counts(state, action, n)

    mdp = garnet(400, 4, 5).with_spaces(3, -1)
    requests, found = np.random.default_rng(0).choice([0, 1, 20, 2**50], 1600), []
    for sampler in (TableSampler(mdp), OneByOne(mdp)):
        (source := ValidatedSampler(sampler)).draw(requests, np.random.default_rng(1))
        found.append(source.collect(OutcomeCounts.empty()))
    assert np.array_equal(found[0].draws(1600), requests)
    assert all(map(np.array_equal, *found))
