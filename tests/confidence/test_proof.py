"""Every reported bound must equal the one that the proof gives for the same draws.

Coverage alone cannot show this: the bands are so conservative that much narrower ones cover too.
"""

from collections import Counter

import numpy as np
import pytest
from gymnasium.spaces import Discrete

from oce_agents import CertifiedOCEVI, OfflineOCEVI
from oce_envs import CVaR, certify
from oce_envs.adapters.samplers import describe
from oce_envs.core.declarations import Declarations
from oce_envs.core.domain import Domain
from oce_envs.data.counts import OutcomeCounts
from oce_envs.inference.bands import ConfidenceBackup, ConfidenceBands, Valuation
from tests.confidence.proof import END, LOWER, UPPER, Proof

pytestmark = pytest.mark.filterwarnings("ignore::oce_envs.TargetNotMet")

GAMMA, DELTA = 0.4, 0.03
KINDS = pytest.mark.parametrize(
    ("rewards_vary", "can_terminate", "risk"),
    [
        (True, True, "cvar:0.3"),
        (True, False, "mean"),
        (False, True, "piecewise-linear:0.5:2"),
        (False, False, "cvar:0.3"),
    ],
)


def close(expected):
    return pytest.approx(expected, abs=1e-7)


class Recorder:
    """A sampler that counts its own draws. `model[s, a]` lists (destination, reward, mass)."""

    reward_bounds = (-1.0, 2.0)

    def __init__(self, model, rewards_vary, can_terminate):
        self.model, self.rewards_vary, self.can_terminate = model, rewards_vary, can_terminate
        self.available_actions = np.zeros(np.max(list(model), axis=0) + 1, bool)
        self.available_actions[tuple(np.transpose(list(model)))] = True
        self.observation_space, self.action_space = map(Discrete, self.available_actions.shape)
        self.rng, self.rows = np.random.default_rng(0), Counter()

    def sample(self, state, action):
        next_state, reward, terminated, counts = self.sample_counts(state, action, 1)
        k = counts.argmax()
        return next_state[k], reward[k], terminated[k], False, {}

    def sample_counts(self, state, action, n):
        destination, reward, mass = map(np.array, zip(*self.model[state, action], strict=True))
        counts = self.rng.multinomial(n, mass)
        for to, paid, count in zip(destination, reward, counts.tolist(), strict=True):
            self.rows += Counter({(state, action, to, paid): count})
        return np.maximum(destination, 0), reward, destination == END, counts

    def draw_log(self):
        """Uneven counts on both sides of a power of two, and none of the last pair."""
        for pair, n in zip(self.model, [1, 64, 65, 900, 3000], strict=False):
            self.sample_counts(*pair, n)
        state, action, to, reward = map(np.array, zip(*self.rows.elements(), strict=True))
        return state, action, reward, np.maximum(to, 0), to == END

    def proof(self, risk, all_vectors, available=None):
        available = self.available_actions if available is None else available
        declared = self.reward_bounds, self.rewards_vary, self.can_terminate
        return Proof(self.rows, available, *declared, risk, GAMMA, DELTA, all_vectors)


def random_sampler(rewards_vary, can_terminate):
    """Three states, with one, two and three actions."""
    rng, model = np.random.default_rng(1), {}
    for pair in [(0, 0), (1, 0), (1, 1), (2, 0), (2, 1), (2, 2)]:
        rewards = np.resize(rng.uniform(-1, 2, 4 if rewards_vary else 1), 4)
        destinations = rng.integers(END if can_terminate else 0, 3, 4)
        model[pair] = list(zip(destinations, rewards, rng.dirichlet(np.ones(4)), strict=True))
    return Recorder(model, rewards_vary, can_terminate)


@pytest.mark.parametrize("uniform", [False, True])
@KINDS
def test_the_radius(rewards_vary, can_terminate, risk, uniform):
    sampler = random_sampler(rewards_vary, can_terminate)
    state, action, reward, next_state, terminated = sampler.draw_log()
    rows = OutcomeCounts(3 * state + action, next_state, reward, terminated, np.ones_like(state))
    radius = ConfidenceBands(
        OutcomeCounts.empty().plus(rows), *describe(sampler), DELTA, uniform
    ).radius
    proof = sampler.proof(risk, uniform)
    for s, a in list(sampler.model)[:-1]:
        assert radius[3 * s + a] == pytest.approx(proof.radius((s, a)), rel=1e-12)


@pytest.mark.parametrize("mixing", ["joint", "mean"])
@KINDS
def test_the_interval_on_a_policys_values(rewards_vary, can_terminate, risk, mixing):
    sampler = random_sampler(rewards_vary, can_terminate)
    policy = np.array([[1, 0, 0], [0.3, 0.7, 0], [0.5, 0, 0.5]])
    found = certify(sampler, policy, risk, GAMMA, epsilon=0.2, delta=DELTA, mixing=mixing)
    proof = sampler.proof(risk, all_vectors=False, available=policy > 0)
    lower, upper = (proof.fixed_point(side, policy, mixing)[0] for side in (LOWER, UPPER))
    assert found.lower == close(lower)
    assert found.upper == close(upper)
    assert found.proven_epsilon == close((upper - lower).max() / 2)


@pytest.mark.parametrize("max_samples", [3, 150, None])
@pytest.mark.parametrize("target", ["value", "policy"])
@KINDS
def test_the_certified_agents_bounds(rewards_vary, can_terminate, risk, target, max_samples):
    sampler = random_sampler(rewards_vary, can_terminate)
    agent = CertifiedOCEVI(sampler, risk, GAMMA)
    agent.learn(epsilon=0.05, delta=DELTA, target=target, max_samples=max_samples)
    assert agent.target_met == (max_samples is None)
    proof = sampler.proof(risk, all_vectors=target == "policy")
    lower, upper = (proof.fixed_point(side)[1] for side in (LOWER, UPPER))
    assert agent.q_lower == close(lower)
    assert agent.q_upper == close(upper)
    if target == "policy":
        assert agent.proven_epsilon == close(min(proof.losses(agent.policy)))
    else:
        ends = np.array([lower, upper])[:, proof.available]
        assert agent.proven_epsilon == close(np.abs(ends - agent.q_values[proof.available]).max())


@pytest.mark.parametrize("met", [False, True])
def test_a_policys_loss_is_the_smaller_of_two_bounds(met):
    """As the intervals of two close actions part, the bound by leads takes over."""
    model = {
        (0, 0): [(0, 0.0, 0.5), (0, 1.0, 0.5)],
        (0, 1): [(0, 0.0, 0.3), (0, 1.0, 0.7)],
    }
    sampler, smaller = Recorder(model, True, False), set()
    agent = CertifiedOCEVI(sampler, "mean", GAMMA)
    for _ in range(12):
        more = max(agent.n_samples // 2, 500)
        agent.learn(epsilon=1e-3, delta=DELTA, target="policy", max_samples=more)
        if met:
            agent.learn(epsilon=10, delta=DELTA, target="policy")
        by_values, by_leads = sampler.proof("mean", all_vectors=True).losses(agent.policy)
        assert agent.proven_epsilon == close(min(by_values, by_leads))
        if by_leads > 0.01:
            assert agent.target_met == met
            smaller.add("values" if by_values < by_leads else "leads")
    assert smaller == {"values", "leads"}


@KINDS
def test_the_offline_agents_bound(rewards_vary, can_terminate, risk):
    sampler = random_sampler(rewards_vary, can_terminate)
    agent = OfflineOCEVI(sampler, risk, GAMMA).learn(*sampler.draw_log(), delta=2 * DELTA)
    assert agent.method != "prefix"
    proof = sampler.proof(risk, all_vectors=True)
    values, q_values = proof.fixed_point(LOWER, np.eye(3)[agent.policy])
    assert agent.lower == close(values)
    assert agent.q_values == close(np.minimum(q_values, values[:, None]))


@pytest.mark.parametrize("side", [LOWER, UPPER])
def test_a_backup_does_not_depend_on_the_values_that_it_has_seen(side):
    """It keeps each row's order and edges. The long row is too far out of order for insertion."""
    generator, pair = np.random.default_rng(0), np.repeat([0, 1, 2], [300, 3, 20])
    columns = generator.integers(3, size=323), generator.random(323), np.zeros(323, bool)
    samples = OutcomeCounts.empty().plus(
        OutcomeCounts(pair, *columns, generator.integers(1, 4, 323))
    )
    setting = samples, Domain.from_spaces(range(3), range(1)), Declarations((0, 1)), 0.1, False

    def new():
        return ConfidenceBackup(ConfidenceBands(*setting), Valuation(CVaR(0.5), 0.9), side)

    used = new()
    for values in np.append(generator.random((6, 3)), np.zeros((6, 1)), axis=1):
        assert used.sweep(values).improved == pytest.approx(new().sweep(values).improved, rel=1e-12)
