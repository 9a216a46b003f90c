"""The best static OCE and VaR, against brute force over all histories."""

import dataclasses
import itertools
import re

import gymnasium as gym
import numpy as np
import pytest

from oce_envs import MDP, OCE, Mean, Static, evaluate, solve
from oce_envs.api.planning import as_problem
from oce_envs.core.memory import SETTLED, Moves
from oce_envs.envs.garnet import garnet
from oce_envs.risk import as_risk
from oce_envs.solvers.static import budgets
from oce_envs.solvers.static.grid import Grid
from oce_envs.solvers.static.interpolation import Centred, Window, _level_off
from oce_envs.solvers.static.piecewise import Planner
from oce_envs.solvers.static.pricing import Priced, by_curves

RISKS = ["cvar:0.3", "cvar:0.05", "piecewise-linear:0.4:3", "mean-variance:0.3", "var:0.31"]


def random_model(seed, whole=False, starts=1):
    rng = np.random.default_rng(seed)
    state, action = np.divmod(np.repeat(np.arange(6), 2), 2)
    reward = rng.integers(-3, 4, 12) if whole else rng.normal(size=12) + rng.choice([0, 5])
    chances = rng.dirichlet([1, 1], 6).ravel()
    initial = np.append(rng.dirichlet(np.ones(starts)), np.zeros(3 - starts))
    columns = state, action, rng.integers(3, size=12), chances, reward, rng.random(12) < 0.15
    return MDP.from_outcomes(*columns, initial)


def outcomes(mdp, state, action):
    row = state * mdp.n_actions + action
    span = slice(mdp.offsets[row], mdp.offsets[row + 1])
    columns = mdp.probability, mdp.next_state, mdp.reward, mdp.terminated
    return zip(*(column[span] for column in columns), strict=True)


def every_distribution(mdp, gamma, steps):
    """One list of (probability, return) for each deterministic policy with memory."""

    def mixtures(branches, steps, discount):
        options = [
            [
                [(p * q, r + discount * g) for q, g in rest]
                for rest in ([[(1, 0)]] if ended or not steps else from_state(s, steps))
            ]
            for p, s, r, ended in branches
        ]
        return [list(itertools.chain(*choice)) for choice in itertools.product(*options)]

    def from_state(state, steps):
        return [d for a in range(2) for d in mixtures(outcomes(mdp, state, a), steps - 1, gamma)]

    return mixtures([(p, s, 0, False) for s, p in enumerate(mdp.initial) if p], steps, 1)


def played(mdp, solution, steps, by_earned=False):
    """The returns and the probabilities of all the paths of a solution's policy."""
    policy, gamma = solution.to_policy(), solution.criterion.gamma
    start = policy.memory.start if policy.memory else SETTLED
    paths, done = [(p, s, start, 0.0) for s, p in enumerate(mdp.initial) if p], []
    for t in range(steps):
        before, paths = paths, []
        for mass, s, level, total in before:
            a = policy.choose(t, np.array([s]), np.array([level]))[0][0, 0]
            a = solution.action(s, t, earned=total) if by_earned else a
            for p, successor, r, ended in outcomes(mdp, s, a):
                later = int(policy.memory.after(t, level, Moves(r))) if policy.memory else level
                (done if ended else paths).append(
                    (mass * p, successor, later, total + gamma**t * r)
                )
    probs, _, _, values = zip(*done, *paths, strict=True)
    return values, probs


@pytest.mark.parametrize("seed", range(30))
def test_the_optimum_and_the_policy_are_within_the_bound(seed):
    whole, (starts, steps) = seed % 3 == 0, [(1, 3), (2, 2)][seed % 2]
    mdp, gamma = random_model(seed, whole, starts), [1, 0.4, 1, 1, 0.9, 0.2][seed % 6]
    distributions = [np.array(d).T for d in every_distribution(mdp, gamma, steps)]
    width = np.ptp(np.concatenate([values for _, values in distributions]))
    for risk in map(as_risk, RISKS):
        best = max(risk(values, probs) for probs, values in distributions)
        for tol in (None, 0.2):
            solution = solve(mdp, Static(risk), gamma, horizon=steps, tol=tol)
            assert abs(solution.start_value - best) <= solution.error_bound
            for by_earned in (False, True):
                earned = risk(*played(mdp, solution, steps, by_earned))
                assert abs(solution.start_value - earned) <= solution.error_bound
            exact = whole and risk.name != "mean-variance"
            assert solution.error_bound <= (1e-10 if exact else tol or 1e-3) * width + 1e-12


@pytest.mark.parametrize("seed", range(8))
def test_no_horizon_agrees_with_the_tree_of_histories(seed):
    mdp, gamma, steps, tau = random_model(seed), 0.25, 6, 0.3
    targets = np.linspace(-6, 12, 18_001)

    def shortfall(state, t, total):
        if t == steps:
            return np.maximum(targets - total, 0)
        return np.minimum.reduce(
            [
                sum(
                    p * shortfall(s, steps if ended else t + 1, total + gamma**t * r)
                    for p, s, r, ended in outcomes(mdp, state, a)
                )
                for a in range(2)
            ]
        )

    best = (targets - shortfall(0, 0, 0.0) / tau).max()
    cut = gamma**steps * np.abs(mdp.reward).max() / (1 - gamma)
    for tol in (1e-4, 0.05):
        solution = solve(mdp, f"static:cvar:{tau}", gamma, tol=tol)
        earned = as_risk(f"cvar:{tau}")(*played(mdp, solution, steps))
        assert abs(solution.start_value - best) <= solution.error_bound + cut + 1e-3
        assert abs(solution.start_value - earned) <= solution.error_bound + cut


@pytest.mark.parametrize("seed", [*range(12), 96])
def test_a_users_utility_agrees_with_the_recursion_for_entropic_risk(seed):
    """At seed 96 the utility is steep at the window's edge. A rare loss lies far beyond that."""
    mdp, gamma = random_model(seed, seed % 3 == 0, 1 + seed % 3), [0.95, 0.5, 0.8][seed % 3]
    beta, horizon = [0.5, 0.05][seed % 2], [None, None, 30, 400][seed % 4]
    if seed == 5:
        mdp = dataclasses.replace(mdp, reward=np.where(mdp.probability < 0.2, -300, mdp.reward))
    exact = solve(mdp, f"static:entropic:{beta}", gamma, horizon=horizon)
    risk = Static(OCE(lambda t: -np.expm1(-beta * t) / beta))
    for tol in (None, 0.05):
        found = solve(mdp, risk, gamma, horizon=horizon, tol=tol)
        assert found.method == "interpolated budget"
        assert abs(found.start_value - exact.start_value) <= found.error_bound + exact.error_bound
        assert tol or found.error_bound < 2e-4 * max(abs(exact.start_value), 5)
        assert not tol or found.stats["knots"] < 2000


@pytest.mark.parametrize("spacing", [16, 8, 2, 0.5, 0.05])
def test_both_bounds_hold_for_the_steps_that_a_window_leaves_out(spacing):
    """After one unpaid step, a coin pays -1 or 1 for ever. The return is uniform on [-1, 1]."""
    mdp = MDP.from_outcomes([0, 1, 1], [0, 0, 0], [1, 1, 1], [1, 0.5, 0.5], [0, -1, 1])
    centred = Centred(Planner(as_problem(mdp, "static:mean", 0.5, None, None, 1)))
    window = Window(centred, lambda t: np.minimum(t, 0), spacing, 5 * spacing + 5)
    (highs, ranges), x = window.best(0.0), window.excess
    exact = -((np.clip(x, -1, 1) + 1) ** 2) / 4 - np.maximum(x - 1, 0)
    assert (window.earned(ranges) <= exact).all()
    assert (exact <= highs).all()
    low, high = (window.following(side, ranges, np.zeros(1), spacing, None) for side in (-1, 1))
    assert low <= -1 / 4 <= high


def test_levelling_off_stays_above_every_falling_function_that_was_below():
    knots, x = np.arange(200), np.linspace(0, 199, 199 * 20 + 1)
    highs = np.random.default_rng(0).normal(size=200) * 3 - knots
    greatest = np.minimum.accumulate(np.interp(x, knots, highs))
    _level_off(highs, 0.5)
    assert (np.interp(x, knots, highs) >= greatest - 1e-12).all()
    assert (highs <= np.minimum.accumulate(highs) + 0.5 + 1e-12).all()


@pytest.mark.parametrize("seed", range(12))
def test_a_plan_for_a_curved_utility_earns_its_bound_without_a_horizon(seed):
    mdp, gamma, steps = random_model(seed, starts=1 + seed % 2), 0.25, 8
    risk = [as_risk("mean-variance:3"), OCE(lambda t: np.minimum(t / 3, 4 * t))][seed // 6]
    cut = gamma**steps * np.abs(mdp.reward).max() / (1 - gamma)
    for tol in (None, 0.2):
        found = solve(mdp, Static(risk), gamma, tol=tol)
        assert abs(found.start_value - risk(*played(mdp, found, steps))) <= found.error_bound + cut


def test_a_plan_plays_for_the_mean_where_its_utility_is_flat():
    plan = solve("OCE-Inventory-v0", "static:mean-variance:1", 0.95)
    best = solve("OCE-Inventory-v0", "mean", 0.95).start_value
    assert evaluate("OCE-Inventory-v0", plan, "mean", 0.95).start_value > 0.99 * best


def test_a_utility_that_is_not_finite_gets_a_grid():
    mdp, risk = (
        random_model(0),
        OCE(lambda t: np.log1p(np.maximum(t, -1 + 1e-9)) - np.where(t < -0.9, np.inf, 0)),
    )
    best = max(risk(*np.array(d).T[::-1]) for d in every_distribution(mdp, 0.9, 2))
    found = solve(mdp, Static(risk), 0.9, horizon=2)
    assert found.method == "budget on a grid"
    assert abs(found.start_value - best) <= found.error_bound


@pytest.mark.parametrize("seed", range(12))
def test_a_real_budget_never_has_a_higher_level_than_the_grid_plans_for(seed):
    """That is why `action(earned=)` keeps the bound of a plan that was solved on a grid."""
    mdp, gamma, rng = random_model(seed), 0.9, np.random.default_rng(seed)
    policy = budgets.solve(
        as_problem(mdp, "static:mean-variance:0.3", gamma, 12, 0.2, 1)
    ).to_policy()
    budget, real = policy.budget, policy.with_thresholds

    def level(t, s, earned):
        return np.ceil((budget.target - earned + policy.rule.lead[t, s]) / budget.spacing[t])

    for _ in range(20):
        s, earned, planned = 0, 0.0, budget.start
        for t in range(12):
            now = int(level(t, s, earned))
            assert now <= planned
            states, own = np.array([s]), real.budget.level_of(t, np.array([earned]))
            a = real.choose(t, states, own)[0][0, 0]
            now = max(now, policy.rule.lowest[t, s])
            assert a == policy.choose(t, states, np.array([now]))[0][0, 0]
            _, s, r, ended = list(outcomes(mdp, s, a))[rng.integers(mdp.sizes[2 * s + a])]
            earned, planned = earned + gamma**t * r, now - budget.paid(t, r)
            if ended:
                break


def one_shot(table, initial):
    """`table[state][action]` lists (probability, next state, reward). "end" has no action."""
    return MDP.from_function(lambda s, a: table[s][a], lambda s: table.get(s, ()), initial)


def test_the_example_on_which_a_decomposition_over_levels_fails():
    choices = {
        "wild": [(0.25, "end", -600), (0.75, "end", 600)],
        "sure": [(1, "end", 0)],
        "mild": [(0.5, "end", -100), (0.5, "end", 400)],
    }
    mdp = one_shot({"A": choices, "B": {"sure": [(1, "end", 200)]}}, {"A": 0.5, "B": 0.5})
    solution = solve(mdp, "static:cvar:0.5", 1)
    assert solution.start_value == 50
    assert as_risk("cvar:0.5")(*played(mdp, solution, 1)) == 50


def test_memory_matters():
    second = {"sure": [(1, "end", 0.5)], "bet": [(0.75, "end", 1.5), (0.25, "end", 0)]}
    mdp = one_shot({1: {"sure": [(0.5, 2, 0), (0.5, 2, 1)]}, 2: second}, 1)
    solution = solve(mdp, "static:cvar:0.25", 1)
    assert solution.start_value == 0.75
    assert as_risk("cvar:0.25")(*played(mdp, solution, 2)) == 0.75


@pytest.mark.parametrize("gamma", [1, 0.9])
@pytest.mark.parametrize("risk", ["cvar:0.1", "var:0.1"])
def test_ties_go_to_the_higher_mean(risk, gamma):
    choices = {
        "a": [(1, "end", 1)],
        "b": [(0.5, "end", 1), (0.5, "end", 3)],
        "c": [(0.5, "end", -1), (0.5, "end", 9)],
    }
    mdp = one_shot({"s": choices}, "s")
    assert Mean()(*played(mdp, solve(mdp, Static(risk), gamma), 1)) == 2


@pytest.mark.parametrize(
    ("name", "risk", "gamma", "optimum", "digits"),
    [
        ("MachineReplacement", "cvar:0.1", 0.95, 9.409, 3),
        ("Inventory", "cvar:0.1", 0.95, 19.936, 3),
        ("Betting", "cvar:0.2", 1, 8.66242, 5),
        ("Betting", "cvar:0.02", 1, 5, 9),
        ("Betting", "mean", 1, 41.61865, 5),
    ],
)
def test_optima_from_a_separate_program(name, risk, gamma, optimum, digits):
    solution = solve(f"OCE-{name}-v0", Static(risk), gamma)
    assert abs(solution.start_value - optimum) <= solution.error_bound + 0.5 * 10**-digits
    assert solution.error_bound < (1e-6 if gamma == 1 else 0.01 * optimum)


@pytest.mark.parametrize("unit", [1e-12, 1e9])
@pytest.mark.parametrize("risk", [lambda _: "cvar:0.2", lambda unit: f"mean-variance:{2 / unit}"])
def test_the_unit_of_reward_does_not_matter(unit, risk):
    mdp = random_model(1)
    scaled = dataclasses.replace(mdp, reward=mdp.reward * unit)
    one, other = (solve(x, Static(risk(u)), 0.8) for x, u in ((mdp, 1), (scaled, unit)))
    assert other.start_value / unit == pytest.approx(one.start_value, rel=1e-9)
    assert other.error_bound / unit == pytest.approx(one.error_bound, rel=1e-6)


@pytest.mark.parametrize("risk", ["static:cvar:0.1", "static:var:0.1", "static:mean-variance:3"])
def test_threads_change_nothing(risk):
    mdp = MDP.from_env(gym.make("OCE-Inventory-v0"))
    one, two = (solve(mdp, risk, 0.9, threads=n) for n in (1, 2))
    assert one.start_value == two.start_value
    assert one.to_frame().equals(two.to_frame())


@pytest.mark.parametrize("tol", [1e-7, 1e-30])
def test_a_tol_that_cannot_fit_is_refused_with_one_that_does(tol, monkeypatch):
    monkeypatch.setattr("oce_envs.solvers.static.grid.MOST_BYTES", 1e7)
    mdp = garnet(20, 2, 3)
    with pytest.raises(ValueError, match="would fit") as refusal:
        solve(mdp, "static:var:0.1", 0.9, tol=tol)
    fits = float(re.search(r"tol=(\S+) would fit", str(refusal.value))[1])
    assert solve(mdp, "static:var:0.1", 0.9, tol=fits).error_bound > 0
    with pytest.raises(ValueError, match="would fit"):
        solve(mdp, "static:var:0.1", 0.9, tol=fits / 4)


def test_a_model_without_chance_has_its_plain_value():
    for rewards in ([2, 2], [2, 1]):
        mdp = MDP.from_outcomes([0, 0], [0, 1], [0, 0], [1, 1], rewards)
        solution = solve(mdp, "static:cvar:0.1", 0.9)
        assert abs(solution.start_value - 20) <= solution.error_bound <= 0.01
        assert Mean()(*played(mdp, solution, 200)) == pytest.approx(20, abs=0.02)


def test_endless_episodes_at_gamma_1_ask_for_a_horizon_under_a_curved_utility():
    with pytest.raises(ValueError, match=r"bounded length.*horizon="):
        solve("FrozenLake-v1", "static:mean-variance:1", 1)


def test_the_worst_case_does_not_count_a_path_that_never_ends():
    waiting = one_shot({"s": {"wait": [(0.5, "s", 0), (0.5, "end", 1)]}}, "s")
    with pytest.raises(ValueError, match="horizon="):
        solve(waiting, "static:worst-case", 1)  # Every episode earns 1, but the nested value is 0.
    assert evaluate(waiting, "uniform", "static:worst-case", 1).start_value == pytest.approx(1)
    solution = solve("OCE-Betting-v0", "static:worst-case", 1)
    assert solution.start_value == 5
    assert evaluate("OCE-Betting-v0", solution, "static:worst-case", 1).start_value == 5


@pytest.mark.parametrize("seed", range(12))
def test_a_grid_that_is_cut_anywhere_encloses_a_plans_mean(seed):
    mdp, gamma, steps = random_model(seed, starts=1 + seed % 2), 0.9, 7
    plan = solve(mdp, "static:cvar:0.4", gamma, horizon=steps)
    problem = as_problem(mdp, "mean", gamma, steps, None, 1).but(gains=mdp.reward)
    grid, mean = by_curves._MeanOnGrid(Planner(problem)), Mean()(*played(mdp, plan, steps))
    cut, rng = Grid.cut, np.random.default_rng(seed)
    for ends in np.sort(plan.budget + rng.normal(size=(6, 2)) * 4):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Grid, "cut", lambda own, table, *_, ends=ends: cut(own, table, *ends))
            cell, first, lows, highs = grid.bounds(Priced.of(plan.to_policy()), 0)
        i = np.clip(int(np.ceil(plan.budget / cell)) - first, 0, lows.size - 1)
        assert lows[i] <= mean <= highs[i]
