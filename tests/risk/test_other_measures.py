"""EVaR, VaR and the expectile, which are not OCEs: their kernels, and what is planned with them."""

from decimal import Decimal

import numpy as np
import pytest

from oce_agents import MBOCEVI, CertifiedOCEVI, OCEQLearning
from oce_envs import (
    MDP,
    CVaR,
    EVaR,
    Expectile,
    Rows,
    Static,
    VaR,
    certify,
    epsilon_bought,
    evaluate,
    hard_pair,
    samples_needed,
    solve,
)
from oce_envs.risk.base import risk_rounding
from tests import exact, oracles

X, P = [4, 5, 1, 2, -1], [0.1, 0.2, 0.3, 0.1, 0.3]
each = pytest.mark.parametrize("risk", [EVaR(0.7), VaR(0.3), VaR(0.6), Expectile(0.25)], ids=str)


@pytest.mark.parametrize(
    ("risk", "expected"),
    [
        (EVaR(0.5), -0.62978078),
        (EVaR(0.3), -1),
        (EVaR(1), 1.6),
        (VaR(0.29), -1),
        (VaR(0.3), 1),
        (VaR(1 - 2**-53), 5),
        (Expectile(0.25), 0.625),
        (Expectile(0.5), 1.6),
    ],
    ids=str,
)
def test_worked_values(risk, expected):
    assert risk(X, P) == pytest.approx(expected, abs=1e-8)


@pytest.mark.parametrize(
    ("measure", "tau"), [(EVaR, 0), (EVaR, 1.1), (VaR, 0), (VaR, 1), (Expectile, 0.6)]
)
def test_a_level_out_of_range_is_named(measure, tau):
    with pytest.raises(ValueError, match="tau"):
        measure(tau)


@pytest.mark.parametrize(
    "risk",
    [
        *map(EVaR, [1e-310, 1e-12, 0.1, 0.9, 1 - 1e-12]),
        *map(VaR, [1e-200, 0.1, 0.999]),
        *map(Expectile, [1e-200, 1e-6, 0.25]),
    ],
    ids=str,
)
def test_a_kernel_is_within_its_declared_rounding_at_any_unit_offset_and_mass(risk):
    rng = np.random.default_rng(0)
    for trial in range(24):
        n = int(rng.integers(2, 7))
        x = rng.normal(size=n) * 10.0 ** (rng.integers(-12, 12, n) * (trial % 3 == 0))
        x = (x + rng.choice([0, 0, 1e3, -1e9])) * 10.0 ** rng.choice([-200, -8, 0, 9, 200])
        p = rng.uniform(0.1, 1, n)
        p[1:] *= 10.0 ** (-rng.choice([0, 3, 15, 40, 210, 315], n - 1) * (trial % 2))
        p /= p.sum()
        rows = Rows(np.array([0, n], np.uint32), x, p, np.zeros(1, np.uint32), np.zeros(1))
        allowed = risk_rounding(risk, n, risk.rounding_scale(rows, np.abs(x))[0])
        assert abs(Decimal(risk(x, p)) - exact.risk(str(risk), x, p)) <= allowed


@pytest.mark.parametrize("tau", [1e-12, 0.1, 0.9])
def test_evar_keeps_its_digits_from_a_hint_that_is_nearly_right(tau):
    rng, risk = np.random.default_rng(0), EVaR(tau)
    x, p = np.array([0.0, 0.2, 0.5, 1.0]), np.array([tau / 5, 0.3, 0.3, 0.4])
    p /= p.sum()
    truth, allowed = exact.risk(str(risk), x, p), risk_rounding(risk, 4, 1.0)
    for nudge in np.logspace(-7, -1, 40):
        rows = Rows(np.array([0, 4], np.uint32), x, p, np.zeros(1, np.uint32), np.zeros(1))
        risk.kernel(rows._replace(values=x + nudge * rng.normal(size=4)))
        risk.kernel(rows)
        assert abs(Decimal(rows.risks[0]) - truth) <= allowed / 10


def test_var_of_a_long_row_is_a_possible_outcome():
    x, p = np.append(1e9, np.arange(49.0)), np.append(0, np.full(49, 1 / 49))
    rows = Rows(np.array([0, 50], np.uint32), x, p, np.zeros(1, np.uint32), np.zeros(1))
    VaR(1 - 2**-53).kernel(rows)
    assert rows.risks[0] == 48


def test_rounding_in_a_sum_of_masses_does_not_move_var():
    assert VaR(0.3)([0, 1, 2], [0.1, 0.2, 0.7]) == 2
    assert VaR(0.3)([0, 1], [1 - 0.7, 0.7]) == 1
    assert VaR(0.3)([0, 1], [0.3 + 1e-11, 0.7 - 1e-11]) == 0
    rng = np.random.default_rng(0)
    for n in (100, 1000, 300_000):
        sample = rng.permutation(n)
        for percent in (1, 7, 10, 29, 57, 99):
            assert VaR(percent / 100)(sample) == n * percent // 100


@pytest.mark.parametrize("order", [np.sort, np.round])
def test_a_long_sample_meets_the_definitions(order):
    x = order(np.random.default_rng(0).normal(size=200_000))
    assert VaR(0.05)(x) == np.sort(x)[10_000]
    gaps = x - Expectile(0.1)(x)
    assert 0.1 * gaps[gaps > 0].sum() == pytest.approx(-0.9 * gaps[gaps < 0].sum(), rel=1e-10)
    # EVaR is the mean under an exponential tilt whose divergence is -log(tau).
    offsets, p = np.array([0, x.size], np.uint32), np.full(x.size, 1 / x.size)
    rows = Rows(offsets, x, p, np.zeros(1, np.uint32), np.zeros(1), np.zeros(x.size))
    EVaR(0.5).kernel(rows)
    tilt = np.log(rows.weights / p)
    assert np.corrcoef(x, tilt)[0, 1] == pytest.approx(-1, abs=1e-12)
    assert rows.weights @ tilt == pytest.approx(np.log(2), abs=1e-8)
    assert rows.risks[0] == pytest.approx(rows.weights @ x, abs=1e-8)
    assert rows.risks[0] < CVaR(0.5)(x)


def iterate(mdp, risk, gamma, steps, chances=None):
    """Plain value iteration, for the optimum or for a policy that is averaged outside the risk."""
    values, offsets = np.zeros(mdp.n_states), mdp.offsets.astype(np.uint32)
    for _ in range(steps):
        x = mdp.reward / gamma + np.where(mdp.terminated, 0, values[mdp.next_state])
        q = np.zeros(mdp.available.shape)
        risk.kernel(Rows(offsets, x, mdp.probability, np.zeros(q.size, np.uint32), q.ravel()))
        best = q.max(axis=1, where=mdp.available, initial=-np.inf)
        values = gamma * (best if chances is None else (chances * q).sum(axis=1))
    return values


def assert_solved(mdp, risk, gamma, steps):
    found = solve(mdp, risk, gamma)
    assert found.error_bound < 1e-5
    for chances in (None, np.eye(mdp.n_actions)[found.policy]):
        expected = iterate(mdp, risk, gamma, steps, chances)
        assert found.values == pytest.approx(expected, abs=found.error_bound + 1e-10)


@each
@pytest.mark.parametrize("seed", range(3))
def test_planning_matches_value_iteration(risk, seed):
    mdp = oracles.random_mdp(seed)
    assert_solved(mdp, risk, 0.9, 280)
    chances = oracles.random_policy(mdp, seed)
    worth = evaluate(mdp, chances, risk, 0.9, mixing="mean")
    expected = iterate(mdp, risk, 0.9, 280, chances)
    assert worth.values == pytest.approx(expected, abs=worth.error_bound + 1e-10)


@each
def test_a_horizon_matches_the_definition(risk):
    mdp = oracles.random_mdp(1, 4, 2)
    found, expected = solve(mdp, risk, 1, horizon=3), exact.values(mdp, str(risk), 1, 3)
    assert found.error_bound < 1e-11
    assert found.values == pytest.approx(np.array(expected, float), abs=found.error_bound)


@each
def test_a_walk_that_mixes_slowly(risk):
    rows = [
        (s, a, min(max(s + move, 0), 39), p, np.sin(s / 3) + 0.1 * move, False)
        for s in range(40)
        for a, chances in enumerate([(0.45, 0.2, 0.35), (0.3, 0.25, 0.45)])
        for move, p in zip((-1, 0, 1), chances, strict=True)
    ]
    assert_solved(MDP.from_outcomes(*zip(*rows, strict=True)), risk, 0.98, 1500)


@each
@pytest.mark.parametrize("seed", range(3))
def test_undiscounted_episodes_with_cycles_that_pay_nothing(risk, seed):
    rng = np.random.default_rng(seed)
    rows = [
        (s, a, rng.integers(4), p, rng.normal() * ends, ends)
        for s in range(4)
        for a in range(2)
        for p, ends in zip(rng.permutation([0.3, 0.3, 0.4]), [True, False, a == 0], strict=True)
    ]
    assert_solved(MDP.from_outcomes(*zip(*rows, strict=True)), risk, 1, 1000)


def test_var_counts_on_an_episode_that_usually_goes_on():
    def paying(reward):
        return MDP.from_outcomes([0, 0], [0, 0], [0, 0], [0.7, 0.3], [reward] * 2, [False, True])

    assert solve(paying(1), VaR(0.29), 1).start_value == pytest.approx(1)
    assert solve(paying(-1), VaR(0.7), 1).start_value == pytest.approx(-1)
    with pytest.raises(ValueError, match="unbounded: it grows"):
        solve(paying(1), VaR(0.3), 1)
    with pytest.raises(ValueError, match="unbounded: it falls"):
        solve(paying(-1), VaR(0.69), 1)


@each
def test_a_certificate_holds_the_true_values(risk):
    mdp = oracles.random_mdp(1, 3, 2)
    policy = mdp.available.argmax(axis=1)
    found = certify(mdp, policy, risk, 0.6, epsilon=0.2, delta=0.01, seed=0)
    worth = iterate(mdp, risk, 0.6, 80, np.eye(2)[policy])
    assert found.target_met
    assert ((found.lower <= worth) & (worth <= found.upper)).all()


@pytest.mark.parametrize("risk", [EVaR(0.1), VaR(0.1), Expectile(0.25), Static(CVaR(0.1))], ids=str)
def test_what_has_no_theory_refuses_by_name(risk):
    mdp = oracles.random_mdp(0)
    uses = [
        *(
            lambda bound=bound: samples_needed(risk, 0.9, 0.1, 0.05, 10, 3, bound=bound)
            for bound in ("theorem1", "dkw", "bernstein", "two-point", "paper-lower")
        ),
        lambda: epsilon_bought(risk, 0.9, 1e9, 0.05, 10, 3),
        lambda: hard_pair(risk, gamma=0.9, epsilon=0.01),
        lambda: OCEQLearning(mdp, risk, 0.9),
        lambda: MBOCEVI(mdp, risk, 0.9).learn(epsilon=0.1, delta=0.1),
    ]
    if isinstance(risk, Static):
        uses += [
            lambda: certify(mdp, mdp.available.argmax(axis=1), risk, 0.9, epsilon=1, delta=0.1),
            lambda: CertifiedOCEVI(mdp, risk, 0.9),
        ]
    for use in uses:
        with pytest.raises(ValueError, match=str(risk)):
            use()


def test_a_subclass_of_var_with_its_own_kernel_is_not_solved_as_var():
    class Midpoint(VaR):
        def kernel(self, rows):
            for row, values, _ in rows.distributions():
                rows.risks[row] = (values.min() + values.max()) / 2

    with pytest.raises(ValueError, match="no method"):
        solve(oracles.random_mdp(0), Static(Midpoint(0.1)), 0.5)
