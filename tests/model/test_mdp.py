import copy
import pickle
from collections import Counter

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from oce_envs import MDP, solve
from oce_envs.arrays import stable_order
from oce_envs.core import domain
from oce_envs.core.outcomes import fields_from_indices, merge
from oce_envs.data.counts import OutcomeCounts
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


def test_a_further_column_stays_with_its_outcomes_and_keeps_them_apart():
    names = "state", "action", "next_state", "terminated", "reward", "cost"
    rows = np.random.default_rng(0).integers(2, size=(150, len(names)))
    pair = 2 * rows[:, 0] + rows[:, 1]
    columns = dict(zip(names, rows.T, strict=True)) | {"probability": 1 / np.bincount(pair)[pair]}
    fields = fields_from_indices(columns, None, None, None)
    pairs = np.repeat(np.arange(4), np.diff(fields["offsets"]))
    found = zip(*np.divmod(pairs, 2), *(fields[name] for name in names[2:]), strict=True)
    counts = np.rint(fields["probability"] * np.bincount(pair)[pairs])
    assert sorted(zip(found, counts, strict=True)) == sorted(Counter(map(tuple, rows)).items())


def test_every_model_can_be_saved_and_pickled_whoever_built_it(tmp_path):
    own = gym.make("OCE-RiverSwim-v0").unwrapped.mdp
    seen = own.outcome_pairs(), own.next_state, own.reward, own.terminated
    empirical = OutcomeCounts(*seen, np.ones(own.n_outcomes, int)).frequencies(own.domain)
    unsorted = MDP([0, 2], [0, 0], [0.5, 0.5], [1, 0], [False, False], [1], ["s"], ["a"])
    for mdp in (own, own.with_initial(3), empirical, unsorted):
        pickle.loads(pickle.dumps(mdp)).save(tmp_path / "model.npz")
        assert mdp.load(tmp_path / "model.npz") == mdp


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
        ({"next_state": [0, -1, 1]}, "leads to state -1, which has no action"),
        ({"state": [0, 0.5, 1]}, "state 0, action 0: the probabilities sum to 0.5"),
        ({"next_state": [0, 2, 1]}, "state 2, which has no action.*terminated"),
        ({"next_state": [0, 2 * 10**8, 2]}, "state 200000000, which has no action"),
        ({"state": [0, 0, 2], "next_state": [0, 1, 2]}, "state 1, which has no action"),
        ({"reward": [0, 1]}, "reward has shape"),
        ({"initial": [0.5, 0.6]}, "initial sums to"),
        ({"initial": -1}, "no state -1"),
        ({"terminated": [0, 2, 0]}, r"terminated\[1\]"),
        ({"state": [0, 0, 10**5], "action": [0, 0, 10**5]}, "past the limit"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises(ValueError, match=message):
        MDP.from_outcomes(**COLUMNS | change)


def each(array, convert=np.array):
    """A list with one entry for each action, from an array whose second axis is the action."""
    return [convert(array[:, a]) for a in range(array.shape[1])]


@pytest.mark.parametrize("n_actions", [1, 2, 3])
def test_every_layout_gives_the_same_model(n_actions):
    rng = np.random.default_rng(0)
    P, R = rng.dirichlet(np.ones(3), (3, n_actions)), rng.random((3, n_actions, 3))
    paid = R[:, :, 0]
    s, a, t = np.nonzero(P)
    by_outcome = MDP.from_outcomes(s, a, t, P.ravel(), R.ravel())
    by_pair = MDP.from_outcomes(s, a, t, P.ravel(), paid[s, a])
    for lay_out, axis in [
        (np.array, 1),
        (list, 1),
        (np.ndarray.tolist, 1),
        (lambda x: x.swapaxes(0, 1), 0),
        (lambda x: x.swapaxes(0, 1).tolist(), 0),
        (each, None),
        (lambda x: tuple(each(x, sparse.csr_matrix)), None),
        (lambda x: [x[:, 0], *each(x, sparse.coo_array)[1:]], 0),
        (lambda x: each(x, pd.DataFrame), None),
        (lambda x: sparse.csr_array(x.reshape(-1, 3)), None),
        (lambda x: sparse.vstack(each(x, sparse.csr_array)), 0),
    ]:
        assert MDP.from_arrays(lay_out(P), lay_out(R), action_axis=axis) == by_outcome
        for form in (paid, paid.tolist(), sparse.csr_array(paid)):
            assert MDP.from_arrays(lay_out(P), form, action_axis=axis) == by_pair
    assert MDP.from_arrays(each(P), each(R, sparse.csr_array)) == by_outcome
    if n_actions != 3:
        assert MDP.from_arrays(each(P), each(paid)) == by_pair
        assert MDP.from_arrays(P, paid) == MDP.from_arrays(P.swapaxes(0, 1), paid) == by_pair


CUBE = np.full((2, 2, 2), 0.5)


@pytest.mark.parametrize(
    ("P", "R", "axis", "message"),
    [
        (CUBE, np.ones((2, 2)), None, "ambiguous.*action_axis"),
        (CUBE.tolist(), np.ones((2, 2)), None, "ambiguous.*action_axis"),
        (CUBE, np.ones((2, 2)), 2, "action_axis must be"),
        (CUBE, np.ones((4, 2)), 0, "R must"),
        (np.ones((2, 3, 4)), np.ones((3, 2)), None, "dense P"),
        (np.ones((2, 3, 3)) / 3, np.ones((3, 2)), 1, r"dense P must have shape \(S, A, S\)"),
        (np.ones((2, 3, 3)) / 3, np.ones((2, 3)), 0, r"R must have the shape \(S, A\)"),
        (np.ones((1, 2, 1)), np.ones(2), None, "R must"),
        ([sparse.eye_array(2), sparse.eye_array(3)], np.ones((2, 2)), None, "one shape"),
        (CUBE, pd.DataFrame(np.eye(2), index=[1, 0]), 0, "by position"),
        ([pd.DataFrame(np.eye(2), [*"ab"], [*"ba"])], np.ones((2, 1)), None, "by position"),
    ],
)
def test_wrong_shapes(P, R, axis, message):
    with pytest.raises(ValueError, match=message):
        MDP.from_arrays(P, R, action_axis=axis)


FIELDS = {
    "offsets": [0, 2, 3],
    "next_state": [0, 1, 1],
    "probability": [0.5, 0.5, 1],
    "reward": [0, 1, 2],
    "terminated": [0, 0, 0],
    "initial": [1, 0],
    "state_labels": [0, 1],
    "action_labels": [0],
}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"probability": [1.5, -0.5, 1]}, "state 0, action 0: the probability is -0.5"),
        ({"probability": [1, 0, 1]}, "the probability is 0"),
        ({"probability": [0.5, 0.5, np.nan]}, "state 1, action 0: the probability is nan"),
        ({"next_state": [0, 1, 2]}, "state 1, action 0: the next state 2 is out of range"),
        ({"next_state": [0, -1, 1]}, "the next state -1 is out of range"),
        ({"next_state": np.array([0, 2**32, 1])}, r"next_state\[1\] is 4294967296"),
        ({"next_state": [0, 0.5, 1]}, r"next_state\[1\] is 0.5"),
        ({"terminated": [0, 2, 0]}, r"terminated\[1\] is 2"),
        ({"terminated": [0]}, "terminated has shape"),
        ({"reward": [[0, 1, 2]]}, "reward has shape"),
        ({"offsets": [0, 2]}, "offsets must have shape"),
        ({"offsets": [0, 2, 4]}, "offsets must rise"),
        ({"offsets": [1, 2, 3]}, "offsets must rise"),
        ({"offsets": [0, 4, 3]}, "offsets must rise"),
        ({"initial": [1]}, "initial must have shape"),
        ({"initial": [2, -1]}, "not a probability"),
        ({"initial": [0, 0]}, "initial sums to 0"),
        ({"state_labels": "aa"}, "distinct"),
        ({"first_state": 0.5}, "first_state must be an integer"),
    ],
)
def test_the_constructor_checks_all_that_kernels_trust(change, message):
    assert MDP(**FIELDS) == MDP.from_outcomes(**COLUMNS)
    with pytest.raises(ValueError, match=message):
        MDP(**FIELDS | change)


def test_the_default_start_has_an_action():
    assert solve(
        MDP.from_outcomes([1], [0], [0], [1], [4], [True]), "mean", 0.5
    ).start_value == pytest.approx(4)


def test_a_start_in_a_series_is_read_by_its_index():
    mdp = MDP.from_outcomes(**COLUMNS, state_labels=["new", "worn"])
    shares = pd.Series(["worn", "worn", "worn", "new"]).value_counts(normalize=True)
    assert mdp.with_initial(shares).initial.tolist() == [0.25, 0.75]
    with pytest.raises(ValueError, match="no state 'old'"):
        mdp.with_initial(pd.Series({"new": 0.5, "old": 0.5}))


def test_only_a_large_table_whose_states_share_no_actions_is_refused(monkeypatch):
    n, ids = 15_000, np.arange(15_000)
    with pytest.raises(ValueError, match="Reuse the same action names"):
        MDP.from_outcomes(ids, ids, ids, np.ones(n), ids)
    P = sparse.coo_array((np.ones(n), (ids * n + ids, ids)), shape=(n * n, n))
    with pytest.raises(ValueError, match="Reuse the same action names"):
        MDP.from_arrays(P, sparse.eye_array(n))

    # One state has all 1,000 actions, and the others have one, so no renaming would help.
    monkeypatch.setattr(domain, "_SMALL_TABLE", 10)
    state, action = np.r_[[0] * 1000, 1:1000], np.r_[:1000, [0] * 999]
    assert MDP.from_outcomes(state, action, state, np.ones(1999), action).available.sum() == 1999


@pytest.mark.parametrize("n_actions", [1, 3, 256])
def test_a_state_has_an_action_if_any_is_available(n_actions):
    available = np.random.default_rng(0).random((40, n_actions)) < 1 / n_actions
    available[0], available[1] = True, False
    state, action = np.nonzero(available)
    ones = np.ones(state.size)
    mdp = MDP.from_outcomes(state, action, state, ones, ones, state_labels=range(40))
    assert mdp.has_action is mdp.domain.has_action
    assert mdp.has_action.tolist() == [any(row) for row in available]


def test_models_differ_if_their_labels_or_spaces_do():
    mdp = MDP.from_outcomes(**COLUMNS)
    assert mdp == MDP.from_outcomes(**COLUMNS, state_labels=[0, 1])
    assert mdp != MDP.from_outcomes(**COLUMNS, state_labels=[0, 2])
    assert mdp != MDP.from_outcomes(**COLUMNS, action_labels=["go"])
    assert mdp != mdp.with_spaces(1, 0)
    assert mdp != mdp.with_spaces(0, 1)


@pytest.mark.parametrize("size", [0, 1, 2, 4096])
def test_the_stable_order_is_that_of_lexsort(size):
    generator = np.random.default_rng(0)
    floats = [-np.inf, -1e300, -1, -1 + 2**-53, -5e-324, -0.0, 0.0, 5e-324, 1, 1 + 2**-52, np.inf]
    whole = [0, 1, 2**50, 2**51, 2**51 + 1, 2**63 - 1]
    keys = [generator.choice(x, size) for x in (np.int32([0, 3]), [0], floats, whole)]
    for chosen in (keys, keys[::-1], keys[1:2]):
        assert np.array_equal(stable_order(*chosen), np.lexsort(chosen[::-1]))


@pytest.mark.parametrize("size", [2, 30, 300, 3000])
def test_merging_adds_up_equal_outcomes_and_sorts_the_rest(size):
    generator, totals = np.random.default_rng(size), {}
    names = {"pair": 9, "next_state": 7, "terminated": 2, "reward": 3, "signal:cost": 2}
    columns = {name: generator.integers(n, size=size) for name, n in names.items()}
    columns |= {"reward": columns["reward"] - 1.5, "counts": generator.integers(99, size=size)}
    for *outcome, count in zip(*columns.values(), strict=True):
        totals[*outcome] = totals.get((*outcome,), 0) + count
    merged = zip(*merge(columns, "counts").values(), strict=True)
    assert list(merged) == [(*outcome, totals[outcome]) for outcome in sorted(totals)]
