import gymnasium as gym
import numpy as np
import pytest

from oce_envs import GenerativeModel


def test_sampling_leaves_the_episode_alone():
    def episode(disturb):
        env = GenerativeModel(gym.make("FrozenLake8x8-v1"))
        states = [env.reset(seed=3)[0]]
        for _ in range(30):
            if disturb:
                env.sample(5, 1)
            states.append(env.step(3)[0])
        return states

    assert episode(True) == episode(False)


def test_samples_are_python_values_and_follow_the_seed():
    env = gym.make("OCE-HardValue-v0", q=0.5)
    result = env.sample(np.int32(0), np.array(1))
    assert list(map(type, result)) == [int, float, bool, bool, dict]
    runs = []
    for seed in (1, 1, 2):
        env.reset(seed=seed)
        runs.append([env.sample(0, 0)[0] for _ in range(60)])
    assert runs[0] == runs[1] != runs[2]


def test_counts_of_ten_trillion_draws():
    counts = GenerativeModel(gym.make("CliffWalkingSlippery-v1"), seed=0).sample_counts(
        36, 0, 10**13
    )
    assert counts.count.sum() == 10**13
    assert sorted(zip(counts.next_state, counts.reward, strict=True)) == [
        (24, -1),
        (36, -100),
        (36, -1),
    ]
    assert counts.count / 10**13 == pytest.approx(1 / 3, abs=1e-6)


@pytest.mark.parametrize(
    ("state", "action", "message"),
    [(-1, 0, "state -1"), (10, 0, "state 10"), (0, 3, "action 3"), (0.5, 0, "state must be")],
)
def test_bad_indices_are_named(state, action, message):
    env = gym.make("OCE-HardValue-v0")
    with pytest.raises(ValueError, match=message):
        env.sample(state, action)
    with pytest.raises(ValueError, match=message):
        env.sample_counts(state, action, 5)
