"""What we need from our dependencies, from their floors in pyproject.toml upwards."""

import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest

from oce_envs import MDP
from oce_envs.adapters.environments import audit


@pytest.mark.parametrize("probability", [5e-17, 1e-15])
def test_numpy_draws_tiny_binomials_without_bias(probability):
    """NumPy 2.3 never draws the first event, and draws the second 0.8% too seldom."""
    trials, repeats = 2**53, 400_000
    mean = trials * probability
    counts = np.random.default_rng(0).binomial(trials, probability, repeats)
    assert counts.mean() == pytest.approx(mean, abs=5 * np.sqrt(mean / repeats))


@pytest.mark.parametrize(
    ("name", "arguments"),
    [("FrozenLake-v1", {}), ("CliffWalkingSlippery-v1", {}), ("Taxi-v4", {"is_rainy": True})],
)
def test_toy_text_steps_as_its_table_says(name, arguments):
    """We trust these tables without an audit, and they differ between Gymnasium's releases."""
    env = gym.make(name, **arguments).unwrapped
    audit(env, MDP.from_env(env))


def test_a_folder_named_coverage_does_not_stop_the_import(tmp_path):
    """`oce study coverage --out coverage` makes one, where Python looks for packages."""
    (tmp_path / "coverage").mkdir()
    code = "import sys, oce_envs; oce_envs.jit.load_numba(); assert 'coverage' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)


def test_reading_a_model_or_a_log_loads_no_library_that_it_does_not_use(tmp_path):
    """Arrow imports pandas on most conversions, which takes longer than the rest of a command."""
    (tmp_path / "m.csv").write_text("state,action,next_state,probability,reward,note\n0,0,0,1,2,hi")
    code = """if True:
        import sys, oce_lab.cli.planning
        from oce_envs import MDP
        MDP.load("m.csv")
        MDP.from_log(dict(state=[0], action=[0], reward=[1], next_state=[0], terminated=[1]))
        assert not {"numba", "pandas", "scipy", "matplotlib", "torch"} & set(sys.modules)
    """
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
