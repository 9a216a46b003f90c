import copy
import pickle

import numpy as np
import pytest
from scipy import sparse

from oce_envs import MDP, solve
from tests.oracles import random_mdp

COLUMNS = {
    "state": [0, 0, 1],
    "action": [0, 0, 0],
    "next_state": [0, 1, 1],
    "probability": [0.5, 0.5, 1.0],
    "reward": [0.0, 1.0, 2.0],
}


def test_dense_and_sparse_arrays_give_one_model():
    rng = np.random.default_rng(0)
    P, R = rng.dirichlet(np.ones(4), (4, 2)), rng.random((4, 2, 4))
    flat = sparse.csr_matrix(P.reshape(8, 4))
    assert MDP.from_arrays(P, R) == MDP.from_arrays(flat, sparse.coo_array(R.reshape(8, 4)))
    by_pair = MDP.from_arrays(flat, R[:, :, 0])
    assert by_pair == MDP.from_arrays(P, np.repeat(R[:, :, :1], 4, axis=2))
    assert (MDP.from_arrays(P, R).rewards_vary, by_pair.rewards_vary) == (True, False)


def test_a_million_sparse_states_need_no_square_array():
    mdp = MDP.from_arrays(sparse.eye_array(10**6), np.ones((10**6, 1)))
    assert solve(mdp, "cvar:0.5", 0.5).values == pytest.approx(2, abs=1e-8)


def test_outcomes_with_different_rewards_stay_apart_and_equal_ones_merge():
    mdp = MDP.from_outcomes([0] * 4, [0] * 4, [0] * 4, [0.25, 0.5, 0.25, 0], [1, -1, 1, -99])
    assert (mdp.reward.tolist(), mdp.probability.tolist()) == ([-1, 1], [0.5, 0.5])
    assert solve(mdp, "worst-case", 0.5).start_value == pytest.approx(-2)


def test_float32_rounding_is_renormalised():
    P = np.random.default_rng(0).dirichlet(np.ones(50), (50, 1)).astype(np.float32)
    assert solve(MDP.from_arrays(P, np.ones((50, 1))), "mean", 0.999).values == pytest.approx(
        1000, rel=1e-9
    )


def test_a_model_is_immutable_and_does_not_alias_its_input():
    columns = {name: np.array(column) for name, column in COLUMNS.items()}
    mdp = MDP.from_outcomes(**columns)
    columns["reward"][:] = 7
    assert mdp.reward.tolist() == [0, 1, 2]
    for twin in (mdp, copy.deepcopy(mdp), pickle.loads(pickle.dumps(mdp))):
        assert twin == mdp
        with pytest.raises(ValueError, match="read-only"):
            twin.reward[0] = 1
    assert mdp != random_mdp(0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"probability": [1.5, -0.5, 1]}, "state 0, action 0: the probability is -0.5"),
        ({"probability": [0.5, 0.4, 1]}, "state 0, action 0: the probabilities sum to 0.9"),
        ({"probability": [0.5, 0.5, 0]}, "state 1, action 0: the probabilities sum to 0"),
        ({"probability": [0.5, 0.5, np.nan]}, "state 1, action 0"),
        ({"reward": [0, 0, np.inf]}, "state 1, action 0: the reward is inf"),
        ({"next_state": [0, -1, 1]}, r"next_state\[1\] is -1"),
        ({"state": [0, 0.5, 1]}, r"state\[1\] is 0.5"),
        ({"next_state": [0, 2, 1]}, "state 2, which has no action.*terminated"),
        ({"next_state": [0, 2 * 10**8, 2]}, "state 200000000, which has no action"),
        ({"state": [0, 0, 2], "next_state": [0, 1, 2]}, "state 1, which has no action"),
        ({"reward": [0, 1]}, "reward has shape"),
        ({"initial": [0.5, 0.6]}, "initial sums to"),
        ({"initial": -1}, "initial state -1 is out of range"),
        ({"terminated": [0, 2, 0]}, r"terminated\[1\]"),
        ({"state": [0, 0, 10**5], "action": [0, 0, 10**5]}, "past the limit"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises(ValueError, match=message):
        MDP.from_outcomes(**COLUMNS | change)


@pytest.mark.parametrize(
    ("P", "R", "message"),
    [(np.ones((2, 3, 3)), np.ones((3, 2)), "dense P"), (np.ones((1, 2, 1)), np.ones(2), "R must")],
)
def test_wrong_shapes(P, R, message):
    with pytest.raises(ValueError, match=message):
        MDP.from_arrays(P, R)
