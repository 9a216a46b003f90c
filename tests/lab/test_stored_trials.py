"""A study uses its stored trials only if it would get them again, and one run has its folder."""

import json
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from importlib import metadata
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import oce_lab
from oce_agents import MBOCEVI
from oce_envs import MDP, blocks
from oce_lab.studies import engines, gap, threshold

pytestmark = pytest.mark.usefixtures("no_figures")
GAP = {"measure": "gap", "grid": {"total_timesteps": [32, 64]}}
THRESHOLD = {"max_samples": 16, "levels_per_doubling": 1}
SMALL = {"risks": ["mean"], "gamma": 0.5, "delta": 0.3, "seeds": 4, "environments": ["a.csv"]}
SETTING = "--risk", "mean", "--gamma", 0.5


class Reader:
    """It plays the arm that a data file names. In a.csv arm 0 is the best, and in b.csv arm 1."""

    def __init__(self, env, risk, gamma, seed):
        self.arm = eval(Path("arm.txt").read_text(), {"env": env, "seed": seed})

    def learn(self, total_timesteps):
        pass

    def predict(self, observation):
        return int(self.arm), None


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks.lotteries([[0.5, 0.4]]).save("a.csv")
    blocks.lotteries([[0.3, 0.6]]).save("b.csv")


@pytest.fixture
def ran(monkeypatch):
    """The trials that were run."""
    found, run_batch = [], engines.run_batch
    monkeypatch.setattr(engines, "run_batch", lambda b: found.extend(b.trials) or run_batch(b))
    return found


def study(spec, out="out", unchecked=None, **keys):
    options = {"unchecked": unchecked} if unchecked else {}
    result = oce_lab.run_study(SMALL | spec | keys, out, jobs=1, **options)
    assert result["errors"] == []
    return result


def reading(arm, out="out", **keys):
    Path("arm.txt").write_text(arm)
    return study(GAP, out, **{"agents": [Reader]} | keys)


def stored():
    with closing(sqlite3.connect("out/trials.sqlite")) as database:
        return set(database.execute("SELECT * FROM trials"))


def upgrade_numpy(monkeypatch):
    # Once Dask is loaded, packages are of its backport's class, and not the standard library's.
    kind = type(next(iter(metadata.distributions(name="numpy"))))
    version = kind.version.fget
    later = property(lambda package: "99" if package.name == "numpy" else version(package))
    monkeypatch.setattr(kind, "version", later)


@pytest.mark.parametrize("seeds", [4, 6])
def test_a_changed_data_file_gives_new_trials_and_the_old_ones_return_with_it(seeds, ran):
    assert {row["gap"] for row in reading("0").rows} == {0}
    before = stored()
    result = reading("1", seeds=seeds)
    assert [row["relative_gap"] for row in result.rows] == pytest.approx([2] * 2 * seeds)
    assert "Reader no longer gives its stored trials" in result.notes[0]
    assert before < stored()
    assert Path("out/earlier/1/trials.csv").exists()
    ran.clear()
    assert {row["gap"] for row in reading("0").rows} == {0}
    assert len(ran) == 1


def test_a_change_that_shows_in_one_task_is_a_change_in_all():
    """In a.csv the change spares the worst run and the best, which are the first two."""
    keys = {"environments": ["a.csv", "b.csv"]}
    seeds = [row["seed"] for row in reading("0", "seeds", **keys).rows]
    in_a, in_b = seeds[4:8], seeds[12:]
    old, new = f"seed in {[in_a[0], in_a[2]]}", f"seed in {[in_a[0], *in_b]}"
    first = reading(old, **keys)
    assert reading(new, **keys).rows == reading(new, "fresh", **keys).rows != first.rows
    assert reading(old, **keys).rows == first.rows


@pytest.mark.parametrize("arm", ["0", "1"])
def test_a_change_for_the_better_or_the_worse_shows_among_few_values(arm):
    seed = reading("0", "seeds").rows[-2]["seed"]
    assert sum(row["gap"] > 0 for row in reading(f"seed == {seed}").rows) == 1
    assert reading(arm).rows == reading(arm, "fresh").rows


def test_a_stop_after_a_change_loses_no_new_trial(ran, monkeypatch):
    keys, run_batch = {"environments": ["a.csv", "b.csv"]}, engines.run_batch
    reading("0", **keys)

    def until_b(batch):
        if batch.trials[0].point == 1 and sum(trial.point == 0 for trial in ran) >= 4:
            raise KeyboardInterrupt
        return run_batch(batch)

    ran.clear()
    with monkeypatch.context() as patch:
        patch.setattr(engines, "run_batch", until_b)
        with pytest.raises(KeyboardInterrupt):
            reading("1", **keys)
    ran.clear()
    rows = reading("1", **keys).rows
    assert sum(trial.point == 0 for trial in ran) == 1
    assert rows == reading("1", "fresh", **keys).rows


def test_a_changed_data_file_behind_an_environment(monkeypatch):
    """The file sets what an agent of ours observes, which the environment's table does not show."""

    def make():
        env, shift = gym.make("OCE-MachineReplacement-v0"), int(Path("sensor.txt").read_text())
        space = env.observation_space
        return gym.wrappers.TransformObservation(env, lambda s: (s + shift) % space.n, space)

    monkeypatch.setitem(gym.registry, "Shift-v0", gym.envs.registration.EnvSpec("Shift-v0", make))
    spec = {"measure": "gap", "grid": {"total_timesteps": [64]}, "seeds": 2}
    spec |= {"environments": ["a.csv", "Shift-v0"], "agents": ["A2C"], "regret_readings": 2}
    Path("sensor.txt").write_text("3")
    before = study(spec)
    Path("sensor.txt").write_text("0")
    assert study(spec).rows == study(spec, "fresh").rows != before.rows


@pytest.mark.parametrize("kind", [GAP, THRESHOLD])
def test_an_upgrade_that_changes_an_agent_of_ours(kind, ran, monkeypatch):
    before = study(kind, environments=["b.csv"])
    ran.clear()
    assert (study(kind, environments=["b.csv"]).notes, ran) == ([], [])

    upgrade_numpy(monkeypatch)
    build, misleading = MBOCEVI.__init__, blocks.lotteries([[1.0, 0.0]])
    monkeypatch.setattr(
        MBOCEVI,
        "__init__",
        lambda self, env, risk, gamma, seed: build(self, misleading, risk, gamma, seed),
    )
    # With nothing to add, nothing is pooled, and the folder is read as it was made.
    again = study(kind, environments=["b.csv"])
    assert (again.rows, ran) == (before.rows, [])
    assert f"numpy {np.__version__} (now 99)" in again.notes[0]
    assert len(json.loads(Path("out/spec.json").read_text())["versions"]) == 1

    keys = {"environments": ["b.csv"], "seeds": 5}
    grown = study(kind, **keys)
    assert grown.rows == study(kind, "fresh", **keys).rows
    assert "MBOCEVI no longer gives" in repr(grown)
    versions = json.loads(Path("out/spec.json").read_text())["versions"]
    assert [found["numpy"] for found in versions] == [np.__version__, "99"]


def test_parts_that_were_run_on_either_side_of_an_upgrade_are_not_pooled(monkeypatch):
    study(THRESHOLD)
    upgrade_numpy(monkeypatch)
    error = threshold.value_error
    monkeypatch.setattr(threshold, "value_error", lambda *values: error(*values) / 2)
    study(THRESHOLD, environments=["b.csv"])
    both = {"environments": ["a.csv", "b.csv"]}
    assert study(THRESHOLD, **both).rows == study(THRESHOLD, "fresh", **both).rows


def test_an_upgrade_that_changes_nothing_keeps_the_trials_and_is_named(ran, monkeypatch):
    study(GAP)
    upgrade_numpy(monkeypatch)
    ran.clear()
    (note,) = study(GAP, seeds=5).notes
    assert f"numpy {np.__version__} (now 99)" in note
    assert [trial.repeat for trial in ran][-1] == 4
    assert len(ran) in (2, 3)  # The new trial, and one or two of the stored ones.


@pytest.mark.parametrize("unit", [1e-9, 1, 1e9])
@pytest.mark.parametrize(
    ("risk", "shift", "kept"),
    [("mean", 1e-8, 1), ("mean", 1e-3, 0), ("static:cvar:0.5", 0.9, 1), ("static:cvar:0.5", 3, 0)],
)
def test_a_gap_may_move_within_its_accuracy(risk, shift, kept, unit, monkeypatch):
    """The shift is a share of a nested gap, or of a static gap's error bound."""
    rows = {0: [(0.5, 0, unit), (0.5, 0, 0.3 * unit)], 1: [(0.5, 0, 0.1 * unit), (0.5, 0, 0)]}
    MDP.from_function(lambda _, arm: rows[arm], [0, 1], 0).save("a.csv")
    before, start_gap = reading("1", risks=[risk], seeds=1), gap.start_gap

    def moved(*solutions):
        found = start_gap(*solutions)
        if (bound := found.get("gap_error_bound")) is None:
            return {"gap": found["gap"] * (1 + shift)}
        assert bound > 1e-5 * found["gap"]
        return {"gap": found["gap"] + shift * bound, "gap_error_bound": bound / 100}

    monkeypatch.setattr(gap, "start_gap", moved)
    assert (reading("1", risks=[risk], seeds=1).rows == before.rows) == kept


class Unseeded(MBOCEVI):
    runs = 0

    def __init__(self, env, risk, gamma, seed):
        Unseeded.runs += 1
        super().__init__(blocks.lotteries([[1 / Unseeded.runs, 0.4]]), risk, gamma, seed)


def test_an_agent_that_has_changed_cannot_go_unchecked():
    for arm in "01":
        reading(arm)
    with pytest.raises(ValueError, match="only the check can tell apart"):
        reading("0", unchecked=["Reader"])


def test_an_agent_that_ignores_its_seed_is_refused_unless_it_goes_unchecked(monkeypatch):
    monkeypatch.setattr(Unseeded, "runs", 0)
    spec = {"max_samples": 4**9, "epsilon": 1e-9, "agents": {"wild": Unseeded}}
    before, trials = study(spec), stored()
    with pytest.raises(ValueError, match=r"wild is not reproducible.*--unchecked"):
        study(spec, seeds=5)
    assert stored() == trials
    with pytest.raises(ValueError, match="unchecked: 'tame' is not one of wild"):
        study(spec, unchecked=["tame"])
    grown = study(spec, seeds=5, unchecked=["wild"])
    assert (grown.rows[:4], len(grown.rows)) == (before.rows, 5)
    assert "wild were not checked" in grown.notes[0]


class Global(MBOCEVI):
    def __init__(self, env, risk, gamma, seed):
        super().__init__(env, risk, gamma, np.random.randint(2**31))  # noqa: NPY002


def test_an_agent_may_draw_from_the_global_generator():
    spec = {"max_samples": 4**9, "epsilon": 1e-9, "agents": [Global]}
    study(spec)
    grown = study(spec, seeds=5)
    assert (grown.rows, grown.notes) == (study(spec, "fresh", seeds=5).rows, [])


def test_a_stored_trial_that_now_raises_stops_the_study():
    reading("0")
    trials, table = stored(), Path("out/trials.csv").read_text()
    with pytest.raises(ValueError, match=r"Reader raised.*ZeroDivisionError"):
        reading("1 / 0")
    assert (stored(), Path("out/trials.csv").read_text()) == (trials, table)


def test_agents_that_differ_only_in_a_function_share_no_trials():
    class Chooser(Reader):
        def __init__(self, env, risk, gamma, seed, choose):
            self.arm = choose()

    def always(arm):
        return {"id": Chooser, "arguments": {"choose": lambda: arm}}

    rows = study(GAP, agents={"left": always(0), "right": always(1)}).rows
    assert {(row["agent"], row["gap"] > 0) for row in rows} == {("left", False), ("right", True)}
    again = study(GAP, agents={"left": always(0), "right": always(1)})
    assert (again.rows, again.notes) == (rows, [])


DEEP = {
    "arrays": "[" * 5000 + "]" * 5000,
    "tables": '{"a":' * 5000 + "1" + "}" * 5000,
    "arrays that Python can parse": "[" * 400 + "]" * 400,
}


@pytest.mark.parametrize(
    "line",
    [
        *(f"x = {text.replace(':', '=')}" for text in DEEP.values()),
        "a." * 900 + "a = 1",
        "a." * 10**6 + "a = 1",
        "[agents.arguments." + "a." * 10**6 + "a]",
    ],
    ids=range(6),
)
def test_a_deeply_nested_spec(line, oce):
    Path("s.toml").write_text(
        'risks = ["mean"]\nseeds = 1\nenvironments = ["a.csv"]\n'
        f'[[agents]]\nid = "MBOCEVI"\n[agents.arguments]\n{line}\n'
    )
    for words in (["study", "s.toml"], ["benchmark", "--suite", "s.toml"]):
        status, _, errors = oce(*words, "--out", "out")
        assert (status, "s.toml is nested more than" in errors) == (1, True)


def test_a_spec_or_an_argument_that_contains_itself():
    loop = {}
    loop |= {"left": loop, "right": loop}
    agents = [{"id": "MBOCEVI", "arguments": loop}]
    with pytest.raises(ValueError, match="nested more than"):
        study({"environments": [{"id": "OCE-Cliff-v0", "arguments": loop}]})
    with pytest.raises(ValueError, match="nested more than"):
        oce_lab.run_study(SMALL, "out", agents=agents)


@pytest.mark.parametrize("text", DEEP.values(), ids=DEEP)
def test_deeply_nested_json(text, oce):
    status, _, errors = oce("solve", "OCE-Cliff-v0", "--set", f"desc={text}", *SETTING)
    assert (status, "--set desc is nested more than" in errors) == (1, True)
    released = shutil.copytree(Path(__file__).parents[1] / "released" / "version1", "released")
    words = "study", f"{released}/gap.toml", "--out", f"{released}/gap", "--jobs", 1
    with closing(sqlite3.connect(f"{released}/gap/trials.sqlite")) as database, database:
        database.execute("UPDATE trials SET result = ?", [f'{{"seed": 1, "gap": {text}}}'])
    for name in ("trials.sqlite", "spec.json", "summary.json"):
        path = Path(released, "gap", name)
        if path.suffix == ".json":
            path.write_text(path.read_text().replace("{", f'{{"extra": {text},', 1))
        status, _, errors = oce(*words, *["--redraw"] * (name == "summary.json"))
        assert (status, name in errors, "nested more than" in errors) == (1, True, True)


def test_a_second_run_in_one_process_is_refused_and_leaves_the_lock_on():
    """The system would release a process's lock when the process closes any copy of the file."""
    code = f"import oce_lab; oce_lab.run_study({SMALL | GAP}, 'out', jobs=1)"

    class Intruder(MBOCEVI):
        def learn(self, total_timesteps):
            with pytest.raises(OSError, match="another run is using"):
                study(GAP)
            other = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
            assert "another run is using" in other.stderr
            return super().learn(total_timesteps)

    study(GAP, agents=[Intruder], seeds=1, grid={"total_timesteps": [32]})
    study(GAP)
