"""Static CVaR and its blends by curves, against the tree of histories and against a grid."""

import dataclasses
import pickle
import re

import gymnasium as gym
import numpy as np
import pytest

from oce_envs import (
    MDP,
    CVaR,
    Solution,
    Static,
    evaluate,
    return_distribution,
    simulate,
    solve,
)
from oce_envs.api.planning import as_problem
from oce_envs.core.memory import Thresholds
from oce_envs.envs.garnet import garnet
from oce_envs.risk import as_risk
from oce_envs.solvers.static import distribution, piecewise, plan_value, shortfall
from oce_envs.solvers.static.following import Follower
from oce_envs.solvers.unfolding import Unfolding

RISKS = ["cvar:0.3", "cvar:0.02", "piecewise-linear:0.4:3"]


def awkward_model(seed, sizes=(1e-3, 1, 1, 1, 1e3)):
    """It has ties, endings, unavailable actions, and rewards of very different sizes."""
    rng, rows = np.random.default_rng(seed), []
    pool = rng.normal(size=5) * rng.choice(sizes, 5) + rng.choice([0, 3])
    for state in range(3):
        for action in rng.permutation(3)[: rng.integers(1, 4)]:
            twin = [row for row in rows[-2:] if row[0] == state]
            is_whole = len({row[1] for row in twin}) == 1 and sum(row[3] for row in twin) == 1
            if is_whole and rng.random() < 0.4:
                rows += [(state, action, *row[2:]) for row in twin]
                continue
            for p in [(1.0,), (0.5, 0.5), (0.125, 0.875), (2**-7, 1 - 2**-7)][rng.integers(4)]:
                rows.append(
                    (state, action, rng.integers(3), p, rng.choice(pool), rng.random() < 0.1)
                )
    return MDP.from_outcomes(*zip(*rows, strict=True), initial=[[1, 0, 0], [0.3, 0.7, 0]][seed % 2])


def outcomes(mdp, state, action):
    row = state * mdp.n_actions + action
    span = slice(mdp.offsets[row], mdp.offsets[row + 1])
    columns = mdp.probability, mdp.next_state, mdp.reward, mdp.terminated
    return list(zip(*(column[span].tolist() for column in columns), strict=True))


def paths(mdp, choose, gamma, steps):
    """The returns and the probabilities. `choose(state, step, earned)` lists actions' indices."""
    going, done = [(p, s, 0.0) for s, p in enumerate(mdp.initial) if p], []
    for t in range(steps):
        before, going = going, []
        for mass, s, earned in before:
            for a in choose(s, t, earned):
                for p, successor, r, ended in outcomes(mdp, s, a):
                    (done if ended else going).append((mass * p, successor, earned + gamma**t * r))
    probs, _, values = zip(*done, *going, strict=True)
    return np.array(values), np.array(probs)


def follows(mdp, plan):
    return lambda s, t, earned: [mdp.action_labels.index(plan.action(s, step=t, earned=earned))]


def best_of_tree(mdp, risk, gamma, steps):
    """The best target is the return of some path, so every history is tried at each of those."""
    targets = np.unique(paths(mdp, lambda s, *_: np.flatnonzero(mdp.available[s]), gamma, steps)[0])

    def best(state, t, earned):
        if t == steps:
            return risk.utility(earned - targets)
        return np.max(
            [
                sum(
                    p * best(s, steps if ended else t + 1, earned + gamma**t * r)
                    for p, s, r, ended in outcomes(mdp, state, a)
                )
                for a in np.flatnonzero(mdp.available[state])
            ],
            axis=0,
        )

    return (targets + sum(p * best(s, 0, 0.0) for s, p in enumerate(mdp.initial) if p)).max()


def best_on_grid(mdp, risk, gamma, spacing, steps):
    """The optimum with each discounted reward rounded, and how far that can move any return."""
    largest = np.abs(mdp.reward).max() / (1 - gamma)
    reach = int(2 * largest / spacing) + 2 * steps
    budgets = np.arange(-reach, reach + 1)
    ended = risk.utility(-spacing * budgets)
    values = np.tile(ended, (mdp.n_states, 1))
    for t in reversed(range(steps)):
        later, values = values, np.full(values.shape, -np.inf)
        for s, a in np.argwhere(mdp.available):
            q = sum(
                p * np.roll(ended if over else later[successor], round(gamma**t * r / spacing))
                for p, successor, r, over in outcomes(mdp, s, a)
            )
            values[s] = np.maximum(values[s], q)
    inside = np.abs(budgets) <= reach / 2  # What the roll has wrapped around lies outside.
    best = (spacing * budgets + mdp.initial @ values)[inside].max()
    return best, steps * spacing / 2 + gamma**steps * largest


def scale_of(values, probs, value):
    return max(abs(value), np.sqrt(probs @ (values - probs @ values) ** 2))


@pytest.mark.parametrize("seed", range(40))
def test_the_optimum_and_the_plan_agree_with_the_tree_of_histories(seed, monkeypatch):
    mdp, gamma, steps = awkward_model(seed), [1, 0.9, 0.5, 0.99][seed // 2 % 4], 3 + seed % 3 % 2
    for risk in map(as_risk, RISKS):
        best = best_of_tree(mdp, risk, gamma, steps)
        rounding = 1e-13 * np.abs(mdp.reward).max()
        for work, tol in ((3e5, None), (0, None), (0, 0.1)):
            monkeypatch.setattr(piecewise, "_EXACT_WORK", work)
            plan = solve(mdp, Static(risk), gamma, horizon=steps, tol=tol)
            values, probs = paths(mdp, follows(mdp, plan), gamma, steps)
            assert plan.method == "curves of the shortfall"
            assert abs(plan.start_value - best) <= plan.error_bound + rounding
            assert abs(plan.start_value - risk(values, probs)) <= plan.error_bound + rounding
            floor = np.abs(mdp.reward).min() / 100
            assert plan.error_bound <= (tol or 1e-4) * max(scale_of(values, probs, best), floor)


@pytest.mark.parametrize("seed", range(16))
def test_no_horizon_agrees_with_a_grid(seed):
    mdp, gamma = awkward_model(seed, sizes=[1]), [0.5, 0.7][seed // 2 % 2]
    risk = as_risk(RISKS[seed % 3])
    best, moved = best_on_grid(mdp, risk, gamma, 4e-4, 30)
    for tol in (None, 0.05):
        plan = solve(mdp, Static(risk), gamma, tol=tol)
        assert abs(plan.start_value - best) <= plan.error_bound + moved
        earned = return_distribution(mdp, plan, gamma, horizon=9)
        cut = gamma**9 * np.abs(mdp.reward).max() / (1 - gamma) + earned.error_bound
        assert abs(plan.start_value - risk(earned.values, earned.probs)) <= plan.error_bound + cut


@pytest.mark.parametrize("seed", range(12))
def test_any_plan_with_thresholds_is_valued_within_its_bound(seed):
    """It was made for another model, so it is far from the best, and its value jumps."""
    mdp, gamma, steps = awkward_model(seed, sizes=[1]), 0.8, 6
    rewards = np.random.default_rng(seed).normal(mdp.reward, 0.3)
    other = dataclasses.replace(mdp, reward=rewards)
    plan = solve(other, "static:cvar:0.2", gamma, horizon=[None, steps][seed % 2])
    for played_at in (gamma, 0.6):
        values, probs = played_paths(mdp, plan, played_at, steps)
        for risk in map(as_risk, [*RISKS, "mean", "var:0.31", "entropic:1", "expectile:0.2"]):
            found = evaluate(mdp, plan, Static(risk), played_at, horizon=steps)
            assert abs(found.start_value - risk(values, probs)) <= found.error_bound + 1e-13
            assert found.error_bound <= 2e-3 * max(np.ptp(values), abs(found.start_value))


def gambles(seed):
    """Each state has a sure reward and a better gamble, so the best plan has thresholds."""
    rng, rows = np.random.default_rng(seed), []
    for state in range(2):
        sure, (low, high) = rng.uniform(0.8, 1), rng.uniform([0, 2.2], [0.3, 3])
        rows += [(state, 0, 1 - state, 1, sure), (state, 1, 0, 0.5, low), (state, 1, 1, 0.5, high)]
    return MDP.from_outcomes(*zip(*rows, strict=True), initial=0)


@pytest.mark.parametrize("seed", range(4))
def test_a_plans_shortfall_is_enclosed_at_any_target(seed):
    mdp, gamma, steps = gambles(seed), 0.8, 8
    plan = solve(mdp, "static:cvar:0.4", gamma)
    values, probs = played_paths(mdp, plan, gamma, steps)
    planner = piecewise.Planner(as_problem(mdp, "mean", gamma, steps, None, 1, (plan, True)))
    for wanted, target in zip(
        [1, 1, 1e-3] * 2, np.linspace(values.min(), values.max(), 6), strict=True
    ):

        def utility(t, lead=plan.budget - target):
            return np.minimum(t + lead, (t + lead) / 3)

        low, high = Follower(planner).enclose(wanted, utility)[:, 0]
        assert low <= probs @ utility(values - plan.budget) <= high <= low + 2 * wanted
        low, high = Follower(planner).enclose(wanted)[:, 0]
        assert low <= probs @ values <= high <= low + 2 * wanted


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("solved", ["cvar:0.4", "mean-variance:3"])
def test_a_plan_in_doubt_is_valued_on_a_grid(seed, solved, monkeypatch):
    monkeypatch.setattr(plan_value, "_is_in_doubt", lambda _: True)
    mdp, gamma, steps = gambles(seed), 0.4, 15
    plan, cut = solve(mdp, Static(solved), gamma), 5 * gamma**steps
    values, probs = played_paths(mdp, plan, gamma, steps)
    for risk in map(as_risk, ["mean", "cvar:0.8", "mean-variance:0.5"]):
        found = evaluate(mdp, plan, Static(risk), gamma)
        assert abs(found.start_value - risk(values, probs)) <= found.error_bound + cut < 2e-3
    assert evaluate(mdp, plan, "mean", gamma).method == "interpolated budget"


@pytest.mark.parametrize("offset", [-1, 1])
@pytest.mark.parametrize("seed", range(3))
def test_the_proof_holds_for_curves_that_are_wrong(seed, offset):
    """Whatever the curves, the range must reach from them to the truth."""
    planner = piecewise.Planner(as_problem(gambles(seed), "mean", 0.8, None, None, 1))
    stage, effort, initial = planner.stage(0, 0.0), piecewise.DEFAULT_EFFORT, np.array([1.0, 0])
    right = planner.tradeoff(0.0, lambda _: 1e-4, effort)
    x, y = right.at(initial)
    moved = right.curves.y + offset * (right.curves.owners < 2)
    wrong = right._replace(curves=right.curves._replace(y=moved), low=-1.001, high=1.001)
    for found in (
        shortfall.stationary(stage, wrong.curves, 1e-3, lambda _: np.inf, effort),
        shortfall.induction([shortfall.Step(stage, np.arange(2))] * 3, 3, wrong, 1e-3, np.inf),
    ):
        error = y - np.interp(x, *found.at(initial))
        assert found.low - 1e-4 <= error.min() <= error.max() <= found.high + 1e-4
        assert found.high - found.low < 1.1


def played_paths(mdp, plan, gamma, steps):
    """The plan keeps its own discount, whatever the return's."""
    own, done = plan.criterion.gamma, []
    going = [(p, s, 0.0, 0.0) for s, p in enumerate(mdp.initial) if p]
    for t in range(steps):
        before, going = going, []
        for mass, s, earned, total in before:
            for p, successor, r, ended in outcomes(mdp, s, *follows(mdp, plan)(s, t, earned)):
                path = mass * p, successor, earned + own**t * r, total + gamma**t * r
                (done if ended else going).append(path)
    probs, _, _, values = zip(*done, *going, strict=True)
    return np.array(values), np.array(probs)


@pytest.mark.parametrize(
    ("name", "gamma", "low", "high"),
    [
        ("MachineReplacement", 0.95, 9.4087650, 9.4087847),
        ("RiverSwim", 0.95, 5.6999909, 5.7000107),
        ("GamblersRuin", 0.95, 4.9999879, 5.0000062),
        ("Inventory", 0.95, 19.9333071, 19.9334946),
        ("MachineReplacement", 0.99, 55.59166, 55.60508),
    ],
)
def test_the_intervals_of_a_separate_program(name, gamma, low, high):
    plan = solve(f"OCE-{name}-v0", "static:cvar:0.1", gamma)
    assert low - plan.error_bound <= plan.start_value <= high + plan.error_bound
    assert plan.error_bound <= 1e-4 * high


def test_an_outcome_that_is_avoided_does_not_widen_the_bound():
    for loss in (-1e6, -1e15):
        mdp = MDP.from_outcomes([0] * 4, [0, 0, 1, 2], [0] * 4, [0.5, 0.5, 1, 1], [0, 10, 4, loss])
        plan = solve(mdp, "static:cvar:0.1", 0.9)
        assert abs(plan.start_value - 40) <= plan.error_bound <= 0.004


def test_a_huge_loss_that_cannot_be_avoided_counts_in_full():
    mdp = MDP.from_outcomes([0, 0], [0, 0], [0, 0], [1e-9, 1 - 1e-9], [-1e12, 1], [True, True])
    plan = solve(mdp, "static:cvar:0.5", 0.9)
    assert abs(plan.start_value - (1 - 2e-9 * (1e12 + 1))) <= plan.error_bound < 1


def test_one_solve_serves_every_level():
    mdp = garnet(8, 2, 3)
    first = solve(mdp, "static:cvar:0.05", 0.8)
    for tau in (0.05, 0.3, 0.9):
        taken, solved = first.at_level(tau), solve(mdp, Static(CVaR(tau)), 0.8)
        assert abs(taken.start_value - solved.start_value) <= taken.error_bound + solved.error_bound
        assert taken.error_bound <= first.error_bound * 1.001
        earned = evaluate(mdp, taken, Static(CVaR(tau)), 0.8)
        assert abs(taken.start_value - earned.start_value) <= taken.error_bound + earned.error_bound


def test_a_solution_can_be_pickled():
    plan = solve(gambles(0), "static:cvar:0.1", 0.8)
    assert pickle.loads(pickle.dumps(plan)).at_level(0.3).budget == plan.at_level(0.3).budget


@pytest.mark.parametrize("seed", range(4))
def test_the_optimums_curves_bound_any_plan_that_never_changes(seed):
    mdp, gamma = gambles(seed), 0.5
    plan = solve(mdp, "static:cvar:0.4", gamma)
    policy = plan.to_policy()
    ranges = policy.rule.ranges._replace(lower=policy.rule.ranges.lower + 0.6 * seed)
    policy = dataclasses.replace(policy, rule=dataclasses.replace(policy.rule, ranges=ranges))
    plan = dataclasses.replace(plan, _policy=policy)
    problem = as_problem(mdp, "static:cvar:0.4", gamma, None, None, 1, (plan, True))
    best, rule = piecewise.Solved.of(problem.but(policy=None)), plan.to_policy().rule
    answer = plan_value._beside_optimum(piecewise.Planner(problem), rule, best)
    value = CVaR(0.4)(*played_paths(mdp, plan, gamma, 13))
    assert answer.low - 6 * gamma**13 <= value <= answer.high
    assert seed or answer.bound < 1e-3


def test_the_default_stops_with_a_note_and_a_tol_is_a_demand(monkeypatch):
    for name in ("DEFAULT_EFFORT", "MOST_EFFORT"):
        monkeypatch.setattr(piecewise, name, shortfall.Effort(600, 1e9))
    mdp = garnet(20, 2, 3)
    plan = solve(mdp, "static:cvar:0.1", 0.9)
    assert plan.error_bound > 1e-4 * plan.start_value
    assert "The default work reached" in plan.notes[-1]
    with pytest.raises(ValueError, match="out of reach") as refusal:
        solve(mdp, "static:cvar:0.1", 0.9, tol=1e-4)
    fits = float(re.search(r"tol=(\S+) would do", str(refusal.value))[1])
    found = solve(mdp, "static:cvar:0.1", 0.9, tol=fits)
    assert found.error_bound <= fits * found.start_value


@pytest.mark.parametrize("horizon", [None, 30])
def test_every_way_to_play_a_plan_takes_the_same_actions(horizon, tmp_path):
    env = gym.make("OCE-MachineReplacement-v0")
    plan = solve(env, "static:cvar:0.1", 0.95, horizon=horizon)
    plan.save(tmp_path / "plan.npz")
    loaded, wrapped, seen = Solution.load(tmp_path / "plan.npz"), plan.wrap(env), set()
    assert isinstance(loaded.to_policy().rule, Thresholds)
    for seed in range(20):
        observation, earned = wrapped.reset(seed=seed)[0], 0.0
        for step in range(horizon or 60):
            state, action = observation["observation"], loaded.predict(observation)[0]
            assert action == plan.action(state, step=step, earned=earned)
            seen.add((state, int(action)))
            observation, reward, *_ = wrapped.step(action)
            earned += 0.95**step * reward
    assert len(seen) > len({state for state, _ in seen})
    returns = simulate(env, loaded, 0.95, horizon=horizon, episodes=40_000, seed=0)
    error = np.maximum(plan.budget - returns, 0).std() / 0.1 / np.sqrt(returns.size)
    assert CVaR(0.1)(returns) == pytest.approx(plan.start_value, abs=4 * error)


@pytest.mark.parametrize("risk", ["static:cvar:0.1", "static:var:0.1"])
def test_a_plans_table_has_the_bound_of_its_solve(risk):
    plan = solve("OCE-MachineReplacement-v0", risk, 0.9, horizon=40)
    found = evaluate("OCE-MachineReplacement-v0", plan.to_frame(), risk, 0.9, horizon=40)
    assert (found.start_value, found.error_bound) == (plan.start_value, plan.error_bound)


def model(*rows):
    return MDP.from_outcomes(*zip(*rows, strict=True), initial=0)


def test_the_wrapper_tells_thresholds_apart_beside_a_huge_reward():
    first = (0, 0, 1, 0.5, 0, False), (0, 0, 1, 0.499, 2, False), (0, 0, 1, 0.001, 1e12, True)
    mdp = model(*first, (1, 0, 1, 1, 1, True), (1, 1, 1, 0.5, 0, True), (1, 1, 1, 0.5, 3, True))
    plan, seen = solve(mdp, "static:cvar:0.6", 0.9), {}
    wrapped = plan.wrap(mdp)
    for seed in range(12):
        wrapped.reset(seed=seed)
        observation, reward, *_ = wrapped.step(0)
        seen[reward] = plan.predict(observation)[0]
    assert seen == {0: 1, 2: 0} == {r: plan.action(1, step=1, earned=r) for r in (0, 2)}


@pytest.mark.parametrize("horizon", [None, 5])
@pytest.mark.parametrize("first", [[], [(1, 0, 0, 1, -100)]])
def test_a_state_that_play_cannot_reach_plays_for_the_mean(first, horizon, tmp_path):
    mdp = model((0, 0, 0, 0.5, 1), (0, 0, 0, 0.5, 0), (0, 1, 0, 1, 0.4), (1, 1, 0, 1, 1), *first)
    solve(mdp, "static:cvar:0.5", 0.9, horizon=horizon).save(tmp_path / "plan.npz")
    assert Solution.load(tmp_path / "plan.npz").action(1, step=1, earned=0) == 1


def test_a_shortfall_with_a_kink_for_each_step_of_waiting():
    """Waiting earns 0, and any chance of the gamble puts a loss in the tail."""
    mdp = model((0, 0, 0, 1, 0, False), (0, 1, 0, 0.5, -1, True), (0, 1, 0, 0.5, 3, True))
    plan = solve(mdp, "static:cvar:0.1", 0.97)
    assert abs(plan.start_value) <= plan.error_bound <= 1e-4


def test_a_network_sees_only_the_grid():
    env = gym.make("OCE-MachineReplacement-v0")
    wrapped = solve(env, "static:cvar:0.1", 0.95).wrap(env)
    wrapped.reset(seed=0)
    for _ in range(40):
        shown = wrapped.step(wrapped.action_space.sample())[0]["budget"]
        plain = wrapped.budget_features.of(wrapped._recall.steps, wrapped._recall.levels)[0]
        assert (shown != plain).any()
        assert np.array_equal(shown.astype(np.float32), plain.astype(np.float32))


@pytest.mark.parametrize("kind", ["plan", "uniform", "steps"])
@pytest.mark.parametrize("seed", range(4))
def test_the_return_from_a_state_and_an_action(seed, kind):
    mdp, gamma, steps = awkward_model(seed, sizes=[1]), 0.8, 5
    risk, horizon = ("static:cvar:0.2", None) if kind == "plan" else ("cvar:0.2", steps)
    policy = "uniform" if kind == "uniform" else solve(mdp, risk, gamma, horizon=horizon)
    for s, a in [*np.argwhere(mdp.available), (2, None)]:

        def walk(state, t, earned, first=None):
            if t == steps or state is None:
                return [(earned, 1.0)]
            actions = np.flatnonzero(mdp.available[state])
            if first is not None or kind != "uniform":
                actions = follows(mdp, policy)(state, t, earned) if first is None else [first]
            return [
                (total, chance * p / len(actions))
                for action in actions
                for p, later, r, ended in outcomes(mdp, state, action)
                for total, chance in walk(None if ended else later, t + 1, earned + gamma**t * r)
            ]

        values, probs = np.array(walk(s, 0, 0.0, a)).T
        label = None if a is None else mdp.action_labels[a]
        found = return_distribution(mdp, policy, gamma, horizon=steps, start=s, first_action=label)
        for measure in (CVaR(1), CVaR(0.3), CVaR(0.01)):
            assert measure(found.values, found.probs) == pytest.approx(measure(values, probs))


def test_a_first_action_must_be_available():
    mdp = MDP.from_outcomes(["a", "b"], ["go", "stay"], ["b", "b"], [1, 1], [1, 2])
    found = return_distribution(mdp, "uniform", 0.5, start="b", first_action="stay")
    assert found.values == pytest.approx([4])
    with pytest.raises(ValueError, match="unavailable"):
        return_distribution(mdp, "uniform", 0.5, start="b", first_action="go")


@pytest.mark.parametrize("seed", range(6))
def test_paths_that_straddle_a_threshold_are_enclosed(seed, monkeypatch):
    """Many paths are put in doubt: by wide bins, or by blurring the budget alone."""
    mdp, gamma, steps = gambles(seed), 0.9, 9
    plan = solve(mdp, "static:cvar:0.3", gamma, horizon=[None, steps][seed % 2])
    values, probs = played_paths(mdp, plan, gamma, steps)
    nested = evaluate(mdp, plan, "cvar:0.5", gamma, horizon=steps)
    monkeypatch.setattr(distribution, "_MOST_AT_ONCE", 0)
    budgets = Unfolding._budgets
    if seed < 4:
        monkeypatch.setattr(Unfolding, "_density", lambda *_: 4.0)
    else:
        monkeypatch.setattr(Unfolding, "_budgets", lambda *x: np.add(budgets(*x), [[-3], [3]]))
    found = return_distribution(mdp, plan, gamma, horizon=steps)
    for risk in map(
        as_risk, ["mean", "worst-case", "cvar:0.3", "cvar:0.02", "var:0.41", "entropic:3"]
    ):
        assert abs(risk(found.values, found.probs) - risk(values, probs)) <= found.error_bound
        ours = evaluate(mdp, plan, Static(risk), gamma, horizon=steps)
        assert abs(ours.start_value - risk(values, probs)) <= ours.error_bound + 1e-13
    coarse = evaluate(mdp, plan, "cvar:0.5", gamma, horizon=steps)
    assert abs(coarse.start_value - nested.start_value) <= coarse.error_bound + nested.error_bound


def test_a_reward_that_play_cannot_reach_does_not_widen_the_bound():
    outcomes = [0, 0, 0, 1, 1, 1, 2], [0, 0, 1, 0, 0, 1, 0], [1, 0, 1, 0, 1, 0, 2]
    chances = [0.5, 0.5, 1, 0.3, 0.7, 1, 1]
    whole, odd = (
        solve(
            MDP.from_outcomes(*outcomes, chances, [0, 10, 4, -3, 7, 2, unreached]),
            "static:cvar:0.3",
            1,
            horizon=30,
        )
        for unreached in (3, np.pi)
    )
    assert odd.error_bound < 1e-4 * whole.start_value
    assert abs(odd.start_value - whole.start_value) <= odd.error_bound + whole.error_bound


def test_a_plan_far_from_the_best_gets_the_work_for_a_tight_bound():
    plan = solve("OCE-Inventory-v0", "static:cvar:0.2", 0.9)
    found = evaluate("OCE-Inventory-v0", plan, "static:cvar:0.5", 0.9)
    assert found.error_bound < 1.5 * piecewise.TOL * found.start_value
