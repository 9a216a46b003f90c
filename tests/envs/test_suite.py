import gymnasium as gym
import numpy as np
import pytest
from scipy.stats import poisson

from oce_envs import MDP, CVaR, evaluate, make_vec, solve

SUITE = ["Cliff", "MachineReplacement", "Inventory", "RiverSwim", "GamblersRuin", "Garnet"]


def make(name, **arguments):
    return gym.make(f"OCE-{name}-v0", **arguments)


@pytest.mark.parametrize("name", SUITE)
def test_risk_changes_the_decision_without_collapsing(name):
    env = make(name)
    neutral, worst = solve(env, "mean", 0.95), solve(env, "worst-case", 0.95).start_value
    margins = []
    for risk in map(CVaR, (0.2, 0.5, 0.8)):
        best = solve(env, risk, 0.95).start_value
        margins.append(min(best - evaluate(env, neutral, risk, 0.95).start_value, best - worst))
    assert max(margins) > 0.05


def test_a_users_map():
    env = make("Cliff", desc="\n s # g \n F . . \n", slip=0, goal_reward=5, step_reward=-1)
    assert solve(env, "mean", 1, horizon=10).start_value == 2
    assert MDP.from_env(env) == MDP.from_env(
        make("Cliff", desc=["S#G", "..."], slip=0, goal_reward=5, step_reward=-1)
    )


def test_gamblers_ruin_has_the_classical_chance():
    env, odds = make("GamblersRuin", goal=10, start=3, win_probability=0.6), 0.4 / 0.6
    value = evaluate(env, [1] * 11, "mean", 1, horizon=2000).start_value
    assert value == pytest.approx(10 * (1 - odds**3) / (1 - odds**10))


def test_one_day_of_inventory_is_a_newsvendor():
    demand = np.arange(100)
    sold = poisson.pmf(demand, 4) @ np.minimum(demand, 5)
    q = solve(make("Inventory"), "mean", 1, horizon=1).q_values
    assert q[2, 3] == pytest.approx(sold - 0.5 * 3 - 0.5 - 0.1 * (5 - sold))
    assert q[10, 2] == q[10, 12]


def test_one_run_of_a_worn_machine():
    q = solve(make("MachineReplacement"), "mean", 1, horizon=1).q_values
    assert q[[0, 9]] == pytest.approx(np.array([[1, -2], [0.8 - 0.2 * 10, -2]]))


def test_the_river_pays_at_both_ends():
    q = solve(make("RiverSwim", advance=1, setback=0), "mean", 0.5).values
    assert q[[0, 4, 5]] == pytest.approx([0.6, 1, 2])


def test_garnet_is_seeded_and_its_successors_are_distinct_and_uniform():
    one, same, other = (MDP.from_env(make("Garnet", instance=i)) for i in (1, 1, 2))
    assert one == same != other
    successors = MDP.from_env(make("Garnet", n_states=6, n_actions=5000, n_successors=3)).next_state
    assert (np.diff(successors.reshape(-1, 3)) > 0).all()
    assert np.bincount(successors) / 30_000 == pytest.approx(0.5, abs=0.015)


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("Cliff", {"desc": "S..\n.G"}, "ragged: row 2"),
        ("Cliff", {"desc": "SxG"}, "row 1.*'X'"),
        ("Cliff", {"desc": "..G"}, "no start"),
        ("Cliff", {"desc": 3}, "desc"),
        ("Cliff", {"slip": 0.6}, "slip"),
        ("Inventory", {"capacity": 10**4}, "past the limit"),
        ("Inventory", {"price": np.nan}, "price"),
        ("RiverSwim", {"advance": 0.99}, "setback"),
        ("GamblersRuin", {"start": 20}, "start"),
        ("MachineReplacement", {"n_states": 2.5}, "n_states"),
        ("Garnet", {"n_successors": 31}, "n_successors"),
        ("Garnet", {"n_states": 10**9}, "past the limit"),
    ],
)
def test_bad_arguments_are_named(name, arguments, message):
    with pytest.raises(ValueError, match=message):
        make(name, **arguments)


def test_a_file_with_unavailable_actions_offers_masks(public_models):
    path = public_models / "ruin.csv"
    env = gym.make("OCE-Tabular-v0", model=path)
    _, info = env.reset(options={"state": 2})
    assert info["action_mask"].tolist() == env.action_masks().tolist() == [1] * 3 + [0] * 8
    with pytest.raises(ValueError, match="state 3, action 4.*unavailable"):
        env.step(3)
    envs = make_vec("OCE-Tabular-v0", 2, model=path)
    assert envs.reset(options={"state": 2})[1]["action_mask"].sum(axis=1).tolist() == [3, 3]


def test_make_vec_plays_frozen_lake():
    envs, best = make_vec("FrozenLake-v1", 4000), solve(gym.make("FrozenLake-v1"), "mean", 0.99)
    states, playing, wins = envs.reset(seed=0)[0], np.ones(4000, bool), 0
    for _ in range(100):
        states, rewards, terminated, truncated, _ = envs.step(best.policy[states])
        wins += rewards[playing].sum()
        playing &= ~(terminated | truncated)
    assert not playing.any()
    assert wins / 4000 == pytest.approx(0.74, abs=0.03)  # Gymnasium's figure for the optimum.


@pytest.mark.parametrize(
    "model", ["OCE-Cliff-v0", "OCE-Inventory-v0", "OCE-HardPolicy-v0", "CliffWalking-v1", "Taxi-v4"]
)
def test_solve_plots(oce, model, tmp_path):
    assert (
        oce("solve", model, "--risk", "cvar:0.5", "--gamma", 0.9, "--plot", tmp_path / "a.png")[0]
        == 0
    )
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
