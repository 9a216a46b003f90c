"""The distribution of the return, and static evaluation, against a list of all paths."""

import dataclasses

import gymnasium as gym
import numpy as np
import pytest
from scipy.stats import binom

from oce_envs import MDP, OCE, CVaR, Static, evaluate, progress, return_distribution, solve
from oce_envs.core.memory import SETTLED, Moves
from oce_envs.risk import as_risk
from oce_envs.solvers.static import distribution


@pytest.fixture(params=["exact", "grid"])
def method(request, monkeypatch):
    if request.param == "grid":
        monkeypatch.setattr(distribution, "_MOST_AT_ONCE", 0)
    return request.param


def random_model(rng, whole=False):
    """Three states with two actions of two outcomes each, and a fourth state with no action."""
    state, action = np.repeat(np.arange(3), 4), np.tile([0, 0, 1, 1], 3)
    reward = rng.integers(-3, 4, 12) if whole else rng.normal(size=12) + rng.normal()
    following = rng.choice(4, 12, p=[0.3, 0.3, 0.3, 0.1])
    chances, ends = rng.dirichlet([2, 2], 6).ravel(), rng.random(12) < 0.1
    following[-1], ends[-1] = 3, True
    return MDP.from_outcomes(
        state, action, following, chances, reward, ends | (following == 3), [0.6, 0.4, 0, 0]
    )


def all_paths(mdp, policy, gamma, horizon):
    """The return and the probability of each path, in increasing order of return."""
    memory, found = policy.memory, []

    def walk(t, s, level, earned, chance):
        if t == horizon or s is None:
            found.append((earned, chance))
            return
        actions, chances = policy.choose(t, np.array([s]), np.array([level]))
        for a, p in zip(actions[0], chances[0], strict=True):
            row = s * mdp.n_actions + a
            for k in range(mdp.offsets[row], mdp.offsets[row + 1]) if p else ():
                r, after = mdp.reward[k], None if mdp.terminated[k] else mdp.next_state[k]
                moved = int(memory.after(t, level, Moves(r))) if memory else level
                walk(t + 1, after, moved, earned + gamma**t * r, chance * p * mdp.probability[k])

    for s in np.flatnonzero(mdp.initial):
        walk(0, s, memory.start if memory else SETTLED, 0.0, mdp.initial[s])
    return np.array(sorted(found)).T


def greatest_move(found, values, probs):
    """The greatest distance between the quantiles of two distributions."""
    ours, theirs = np.cumsum(found.probs), np.cumsum(probs)
    cuts = np.sort(np.concatenate([[0], ours, theirs]))
    levels = ((cuts[1:] + cuts[:-1]) / 2)[np.diff(cuts) > 1e-12]
    gaps = found.values[np.searchsorted(ours, levels)] - values[np.searchsorted(theirs, levels)]
    return np.abs(gaps).max()


@pytest.mark.parametrize("seed", [0, 1, 2, 3, 5, 8])
def test_policies_without_memory(seed, method):
    rng = np.random.default_rng(seed)
    gamma, whole, horizon = (0.3, 0.8, 1)[seed % 3], seed == 8, 4
    mdp = random_model(rng, whole)
    policy = ("uniform", solve(mdp, "cvar:0.5", gamma, horizon=horizon))[seed % 2]
    played = evaluate(mdp, policy, "mean", gamma, horizon=horizon).to_policy()
    values, probs = all_paths(mdp, played, gamma, horizon)
    found = return_distribution(mdp, policy, gamma, horizon=horizon)
    assert (np.diff(found.values) > 0).all()
    assert greatest_move(found, values, probs) <= found.error_bound
    assert found.error_bound <= (1e-9 if whole or method == "exact" else 1e-3 * np.ptp(values) * 2)
    for risk in ("mean", "worst-case", "cvar:0.2", "entropic:2", "var:0.3", "expectile:0.2"):
        ours = evaluate(mdp, policy, Static(risk), gamma, horizon=horizon)
        assert abs(ours.start_value - as_risk(risk)(values, probs)) <= ours.error_bound + 1e-14


@pytest.mark.parametrize("seed", [0, 1, 2, 3, 4, 8])
def test_policies_with_a_budget(seed, method):
    rng = np.random.default_rng(seed)
    gamma, horizon = (0.4, 0.9, 1)[seed % 3], 6
    risk = Static(("cvar:0.3", "mean-variance:0.5")[seed % 2])
    mdp = random_model(rng, whole=seed == 8)
    best = solve(mdp, risk, gamma, horizon=horizon, tol=0.1 if seed < 3 else None)
    for played_at in (gamma, 0.7):
        values, probs = all_paths(mdp, best.to_policy(), played_at, horizon)
        found = return_distribution(mdp, best, played_at, horizon=horizon)
        assert greatest_move(found, values, probs) <= found.error_bound < 0.02
        ours = evaluate(mdp, best, risk, played_at, horizon=horizon)
        assert abs(ours.start_value - risk.risk(values, probs)) <= ours.error_bound < 0.02
        if played_at == gamma:
            assert abs(ours.start_value - best.start_value) <= ours.error_bound + best.error_bound


def test_a_random_rule_with_a_budget_in_another_model(method):
    def rule(step, states, levels):
        chance = 0.5 + 0.4 * np.sin(levels % 1000 + states + step)
        return np.tile([0, 1], (states.size, 1)), np.stack([chance, 1 - chance], axis=1)

    rng = np.random.default_rng(0)
    made_for, mdp = random_model(rng), random_model(rng)
    policy = solve(made_for, "static:cvar:0.3", 0.7, tol=0.05).to_policy()
    policy = dataclasses.replace(policy, rule=rule)
    values, probs = all_paths(mdp, policy, 0.7, 4)
    found = return_distribution(mdp, policy, 0.7, horizon=4, tol=1e-4)
    assert greatest_move(found, values, probs) <= found.error_bound < 2e-4 * np.ptp(values)
    for risk in ("mean", "worst-case", "evar:0.2", "entropic:3"):
        ours = evaluate(mdp, policy, Static(risk), 0.7, horizon=4)
        assert abs(ours.start_value - as_risk(risk)(values, probs)) <= ours.error_bound


def test_a_policy_whose_last_rule_repeats(method):
    mdp = random_model(np.random.default_rng(3))
    best = solve(mdp, "static:entropic:2", 0.3)
    found = return_distribution(mdp, best, 0.3)
    gap = as_risk("entropic:2")(found.values, found.probs) - best.start_value
    assert abs(gap) <= found.error_bound + best.error_bound
    mean = evaluate(mdp, best, "static:mean", 0.3)
    assert abs(found.values @ found.probs - mean.start_value) <= found.error_bound + 1e-7


def test_only_what_the_policy_can_reach_counts():
    """From state 0, action 0 ends with nothing, action 1 ends with 1 or 3, and action 2 loops."""
    mdp = MDP.from_outcomes(
        [0, 0, 0, 0, 1],
        [0, 1, 1, 2, 0],
        [0, 0, 0, 1, 1],
        [1, 0.5, 0.5, 1, 1],
        [0, 1, 3, 0, 1e12],
        [True, True, True, False, False],
    )
    for gamma in (0.9, 1):
        assert return_distribution(mdp, [0, 0], gamma).values.tolist() == [0]
        assert return_distribution(mdp, [1, 0], gamma).values.tolist() == [1, 3]
        for risk, value in (("mean", 2), ("worst-case", 1), ("var:0.5", 3), ("cvar:0.75", 5 / 3)):
            found = evaluate(mdp, [1, 0], Static(risk), gamma)
            assert found.start_value == pytest.approx(value)


def coin(chance=0.5, rewards=(0.0, 1.0)):
    return MDP.from_outcomes([0, 0], [0, 0], [0, 0], [chance, 1 - chance], rewards)


@pytest.mark.parametrize("tol", [None, 1e-5])
def test_fair_bits_at_gamma_one_half_are_uniform(tol):
    found = return_distribution(coin(), "uniform", 0.5, tol=tol)
    assert found.error_bound <= 2 * (tol or 1e-3)
    above = 2 * np.cumsum(found.probs)
    for quantiles in (above, above - 2 * found.probs):
        assert np.abs(found.values - quantiles).max() <= found.error_bound


def test_whole_rewards_at_gamma_one_are_exact_and_keep_the_rarest_return():
    found = return_distribution(coin(), "uniform", 1, horizon=2000)
    assert found.values == pytest.approx(np.arange(2001), abs=1e-6)
    assert found.probs @ (found.values - 1000) ** 2 == pytest.approx(500)
    assert found.error_bound < 1e-6


def test_a_utility_that_weighs_what_underflows_is_refused():
    steep = Static(OCE(lambda t: -np.expm1(-3 * t) / 3))
    with pytest.raises(ValueError, match="probability is below"):
        evaluate(coin(0.1), "uniform", steep, 1, horizon=200)
    ours = evaluate(coin(0.1), "uniform", "static:entropic:3", 1, horizon=200)
    exact = -20 * np.log(0.1 + 0.9 * np.exp(-3)) / 3
    assert evaluate(coin(0.1), "uniform", steep, 1, horizon=20).start_value == pytest.approx(exact)
    assert ours.start_value == pytest.approx(10 * exact)


def test_a_budget_and_an_aversion_that_weighs_what_underflows():
    best = solve(coin(1e-3), "static:cvar:0.5", 1, horizon=60)
    found = evaluate(coin(1e-3), best, "static:entropic:20", 1, horizon=60)
    assert found.start_value == pytest.approx(-3 * np.log(1e-3 + 0.999 * np.exp(-20)))


def test_progress_is_reported():
    heard = []
    with progress.listening(lambda task, fraction: heard.append(fraction)):
        return_distribution(coin(), "uniform", 0.8)
    assert heard == sorted(heard)
    assert heard[0] < 0.1 < 0.9 < heard[-1] <= 1


@pytest.mark.parametrize(
    ("name", "nested", "neutral"), [("MachineReplacement", 8.77, 7.99), ("Inventory", 12.97, 19.90)]
)
def test_simulated_figures(name, nested, neutral):
    env = gym.make(f"OCE-{name}-v0")
    for risk, simulated in (("cvar:0.1", nested), ("mean", neutral)):
        found = evaluate(env, solve(env, risk, 0.95), "static:cvar:0.1", 0.95)
        assert found.start_value == pytest.approx(simulated, abs=0.05)


def test_the_optimal_policy_earns_its_value_with_no_horizon():
    env = gym.make("OCE-MachineReplacement-v0")
    best = solve(env, "static:cvar:0.1", 0.8)
    found = return_distribution(env, best, 0.8)
    assert found.error_bound <= 1e-3 * 5 * np.ptp(env.unwrapped.mdp.reward)
    gap = CVaR(0.1)(found.values, found.probs) - best.start_value
    assert abs(gap) <= found.error_bound + best.error_bound


def test_threads_do_not_change_the_result():
    one, two = (return_distribution("OCE-Inventory-v0", "uniform", 0.7, threads=n) for n in (1, 2))
    assert np.array_equal(one.probs, two.probs)


def test_refusals():
    assert return_distribution(coin(), "uniform", 1).unresolved == 1
    with pytest.raises(ValueError, match="no meaning"):
        evaluate(coin(), "uniform", "static:cvar:0.1", 0.9, mixing="mean")
    with pytest.raises(ValueError, match=r"GB\. tol=.* would fit"):
        return_distribution(coin(), "uniform", 0.9, tol=1e-10)


def test_a_long_return_drops_only_what_has_next_to_no_mass(monkeypatch):
    monkeypatch.setattr("oce_envs.solvers.static.returns._CUT_WORK", 0)
    steps, coin = 3000, MDP.from_outcomes([0, 0], [0, 0], [0, 0], [0.7, 0.3], [0, 1])
    found = return_distribution(coin, "uniform", 1, horizon=steps)
    exact, probs = binom.pmf(np.arange(steps + 1), steps, 0.3), np.zeros(steps + 1)
    probs[np.rint(found.values).astype(int)] = found.probs
    assert probs[exact > 1e-110] == pytest.approx(exact[exact > 1e-110], rel=1e-9, abs=0)
    assert found.values[[0, -1]] == pytest.approx([0, steps], abs=found.error_bound)
    assert found.values.size < steps / 2


def test_a_measure_that_depends_on_a_dropped_tail_is_refused(monkeypatch):
    monkeypatch.setattr("oce_envs.solvers.static.returns._CUT_WORK", 0)
    steps, coin = 2000, MDP.from_outcomes([0, 0], [0, 0], [0, 0], [0.3, 0.7], [0, 1])

    def value(risk):
        return evaluate(coin, "uniform", Static(risk), 1, horizon=steps)

    mild = value(OCE(lambda t: -np.expm1(-0.1 * t) / 0.1))
    exact = -steps * np.log(0.3 + 0.7 * np.exp(-0.1)) / 0.1
    assert abs(mild.start_value - exact) <= mild.error_bound < 1e-3
    assert value("var:1e-90").start_value == pytest.approx(binom.ppf(1e-90, steps, 0.7))
    for risk in (OCE(lambda t: -np.expm1(-2 * t) / 2), "cvar:1e-160", "var:1e-160"):
        with pytest.raises(ValueError, match="probability is below 1e-110"):
            value(risk)
