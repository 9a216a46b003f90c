"""The paths that only large or slowly mixing models take."""

import _thread
from fractions import Fraction
from itertools import pairwise

import numpy as np
import pytest
from scipy import sparse
from scipy.sparse.linalg import spsolve
from scipy.special import logsumexp

from oce_envs import MDP, OCE, Mean, evaluate, progress, solve
from oce_envs.envs.garnet import garnet
from oce_envs.solvers.nested import linear_solver, stepper
from oce_envs.solvers.nested.backup import Backup
from oce_envs.solvers.nested.linearisation import linearise
from oce_envs.solvers.table import Table
from scripts.benchmarks.models import queue, random_walk, slippery_grid, two_products
from tests import oracles


@pytest.mark.parametrize(
    "risk", ["mean", "cvar:0.1", "entropic:1", "var:0.1", "evar:0.5", OCE(np.log1p)]
)
def test_threads_do_not_change_the_result(risk):
    mdp = garnet(5000, 4, 41)
    one, two = (solve(mdp, risk, 0.99, threads=threads) for threads in (1, 2))
    assert np.array_equal(one.q_values, two.q_values)
    assert one.error_bound == two.error_bound


def test_a_long_cycle_at_a_long_horizon():
    n, gamma = 20_000, 0.9999
    states = np.arange(n)
    mdp = MDP.from_outcomes(states, 0 * states, (states + 1) % n, np.ones(n), states == 0)
    result = solve(mdp, "cvar:0.1", gamma)
    exact = gamma ** ((n - states) % n) / (1 - gamma**n)
    assert np.abs(result.values - exact).max() <= result.error_bound


def test_a_goal_out_of_reach_is_worth_nothing():
    result = solve(slippery_grid(40), "cvar:0.1", 0.9999)
    assert result.values == pytest.approx([0] * 1599 + [10_000], abs=result.error_bound)


@pytest.mark.parametrize("mixing", ["joint", "mean"])
def test_a_random_walk_agrees_with_a_direct_solve(mixing):
    mdp, gamma = random_walk(), 0.999
    rows = sparse.csr_array((mdp.probability, mdp.next_state, mdp.offsets))
    system = sparse.eye_array(5000) - gamma * (rows[::2] + rows[1::2]) / 2
    exact = spsolve(system.tocsc(), mdp.reward[::3].reshape(-1, 2).mean(axis=1))
    result = evaluate(mdp, np.full((5000, 2), 0.5), "mean", gamma, mixing=mixing)
    assert np.abs(result.values - exact).max() <= result.error_bound


@pytest.mark.parametrize("spelling", ["cvar:0.3", "worst-case", "piecewise-linear:0.5:2"])
@pytest.mark.parametrize(
    "build",
    [
        lambda: slippery_grid(25),
        lambda: garnet(260, 2, 40),
        lambda: garnet(500, 9, 5),
        lambda: oracles.random_mdp(1, 600),
        lambda: queue(300),
        lambda: two_products(12),
    ],
)
def test_values_satisfy_the_definition(build, spelling):
    mdp = build()
    result = solve(mdp, spelling, 0.99)
    residual = oracles.backup(mdp, spelling, 0.99, result.values) - result.values
    assert np.abs(residual).max() <= 0.02 * result.error_bound + 1e-13


def with_resets(mdp, chance):
    """Every pair may also lead back to state 0, which widens any band."""
    state, action = np.divmod(mdp.outcome_pairs(), mdp.n_actions)
    moves = state, action, mdp.next_state, mdp.probability * (1 - chance), mdp.reward
    resets = state, action, 0 * state, mdp.probability * chance, mdp.reward
    return MDP.from_outcomes(*map(np.append, moves, resets))


@pytest.mark.parametrize(
    ("build", "method"),
    [
        (lambda: queue(3000), "_eliminate"),
        (lambda: queue(21_000), "_eliminate"),
        (random_walk, "_eliminate"),
        (lambda: with_resets(random_walk(), 1e-6), "_factorise"),
    ],
)
def test_slow_chains_are_solved_directly_and_agree_with_a_sparse_solve(build, method, monkeypatch):
    mdp, calls, original = build(), [], getattr(linear_solver, method)
    monkeypatch.setattr(linear_solver, method, lambda *a: calls.append(1) or original(*a))
    best = solve(mdp, "mean", 0.9999)
    rows = sparse.csr_array((mdp.probability, mdp.next_state, mdp.offsets))
    reward = mdp.reward[mdp.offsets[:-1]]
    chosen = np.arange(mdp.n_states) * mdp.n_actions + best.policy
    exact = spsolve(
        (sparse.eye_array(mdp.n_states) - 0.9999 * rows[chosen]).tocsc(), reward[chosen]
    )
    assert np.abs(best.values - exact).max() <= best.error_bound
    rivals = (reward + 0.9999 * rows @ exact).reshape(mdp.available.shape).max(axis=1)
    assert (rivals - exact).max() <= 2e-4 * best.error_bound
    assert 0 < len(calls) < 20


def test_a_steep_risk_on_a_grid_takes_few_sweeps(monkeypatch):
    sweeps, original = [], Backup.sweep
    monkeypatch.setattr(Backup, "sweep", lambda *a: sweeps.append(1) or original(*a))
    mdp = slippery_grid(45)
    best = solve(mdp, "entropic:1", 0.9999)
    later = best.values[mdp.next_state]
    risks = [logsumexp(-later[i:j], b=mdp.probability[i:j]) for i, j in pairwise(mdp.offsets[:401])]
    q = mdp.reward[mdp.offsets[:400]] - 0.9999 * np.array(risks)
    assert q.reshape(100, 4).max(axis=1) == pytest.approx(best.values[:100], abs=1e-8)
    assert len(sweeps) < 30  # Value iteration needs 180,000.


def by_sorting(mdp, values, gamma, measure):
    """One backup, for a measure of sorted rows and their cumulative probabilities."""
    place = np.arange(mdp.n_outcomes) - mdp.offsets[mdp.outcome_pairs()]
    x, p = np.zeros((2, mdp.sizes.size, mdp.sizes.max()))
    x[mdp.outcome_pairs(), place] = mdp.reward + gamma * values[mdp.next_state]
    p[mdp.outcome_pairs(), place] = mdp.probability
    order = x.argsort(axis=1)
    q = measure(np.take_along_axis(x, order, 1), np.take_along_axis(p, order, 1).cumsum(axis=1))
    return q.reshape(mdp.available.shape).max(axis=1)


BY_RANK = {
    "cvar:0.5": lambda x, upto: 2 * (np.diff(np.minimum(upto, 0.5), prepend=0) * x).sum(axis=1),
    "var:0.47": lambda x, upto: x[np.arange(len(x)), (upto > 0.47 + 1e-9).argmax(axis=1)],
}


@pytest.mark.parametrize("risk", BY_RANK)
@pytest.mark.parametrize(
    "build", [random_walk, lambda: garnet(2000, 4, 10), lambda: two_products(25)]
)
def test_a_tail_on_a_slow_chain_takes_few_sweeps(build, risk):
    mdp = build()
    found = solve(mdp, risk, 0.9999)
    residual = by_sorting(mdp, found.values, 0.9999, BY_RANK[risk]) - found.values
    assert np.abs(residual).max() <= 2e-4 * found.error_bound
    assert found.stats["sweeps"] < 50  # Best responses alone take hundreds on the walk.


def test_rewards_that_cancel_within_a_pair_are_inside_the_bound():
    rewards, chances = [1e9 / 3, -1e9 / 7, 0.1], [0.15, 0.35, 0.5]
    mdp = MDP.from_outcomes([0] * 3, [0] * 3, [0] * 3, chances, rewards)
    mean = sum(Fraction(p) * Fraction(r) for p, r in zip(mdp.probability, mdp.reward, strict=True))
    found = solve(mdp, "mean", 0.5)
    assert 0 < abs(Fraction(found.start_value) - 2 * mean) <= found.error_bound


def test_equations_that_leave_the_band_are_still_solved():
    """The outcome that a confidence bound adds leads wherever the values are most extreme."""
    backup = Backup(Table.of(queue(300)).under(np.arange(300), np.zeros(300, int)), Mean(), 0.9)
    solver, rows = linear_solver.LinearSolver(backup), linearise(backup.sweep(np.zeros(301)))
    first, last = solver.band.order[[0, -1]]
    rows.column[rows.start[first] + (rows.column[rows.start[first]] == first)] = last
    b, x = np.append(np.arange(300.0), 0), np.zeros(301)
    solver.solve(rows, b, x, 1e-10)
    later = [rows.weight[i:j] @ x[rows.column[i:j]] for i, j in zip(*rows[:2], strict=True)]
    assert x[:-1] == pytest.approx(b[:-1] + later, abs=1e-8)


def test_a_useless_accelerator_costs_only_time(monkeypatch):
    mdp, rng = oracles.random_mdp(0), np.random.default_rng(0)
    expected = solve(mdp, "cvar:0.3", 0.9)
    monkeypatch.setattr(
        stepper.StrategyIteration, "advance", lambda *_: np.append(rng.normal(size=5), 0)
    )
    result = solve(mdp, "cvar:0.3", 0.9)
    assert (
        np.abs(result.values - expected.values).max() <= result.error_bound + expected.error_bound
    )


def test_ctrl_c_stops_a_solve_at_its_next_step():
    reports = []

    def interrupt(task, fraction):
        reports.append(fraction)
        _thread.interrupt_main()

    with pytest.raises(KeyboardInterrupt), progress.listening(interrupt):
        solve(garnet(25_000, 4, 10), "cvar:0.5", 0.99, threads=2)
    assert len(reports) == 1
