"""The command, in a new process each time, and the first call after installing."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from benchmarks.files import FOLDER
from benchmarks.timing import Call, Job, Pair, job, table
from oce_envs import simulate
from oce_envs.envs.garnet import garnet

_MAIN_JOB = str(Path(__file__).resolve().parents[1] / "main_job.py")
_OCE = "from oce_lab.cli import main; raise SystemExit(main())"
_NESTED, _STATIC = "'cvar:0.5', 0.9", "'static:cvar:0.1', 0.9"
_JOBS = {
    "solve": ("solve m.npz --risk cvar:0.5", f"solve('m.npz', {_NESTED})"),
    "solve --json": ("solve m.csv --risk cvar:0.5 --json", f"solve('m.csv', {_NESTED})"),
    "solve --horizon --save-policy": (
        "solve m.npz --risk cvar:0.5 --horizon 20 --save-policy p.csv",
        f"solve('m.npz', {_NESTED}, horizon=20).save_policy('p.csv')",
    ),
    "evaluate": (
        "evaluate m.npz uniform --risk cvar:0.5",
        f"evaluate('m.npz', 'uniform', {_NESTED})",
    ),
    "evaluate --episodes": (
        "evaluate m.npz uniform --risk mean --episodes 10000 --horizon 50 --value-bounds 0 10",
        "simulate('m.npz', 'uniform', 0.9, episodes=10000, horizon=50, seed=0)",
    ),
    "evaluate --log": (
        "evaluate m.npz uniform --risk cvar:0.5 --log log.csv",
        f"evaluate_offline(MDP.load('m.npz'), 'log.csv', 'uniform', {_NESTED})",
    ),
    "learn": (
        "learn m.npz --risk cvar:0.5 --epsilon 0.1 --delta 0.05",
        f"import oce_agents; oce_agents.MBOCEVI('m.npz', {_NESTED}).learn(epsilon=0.1, delta=0.05)",
    ),
    "solve --risk static:": ("solve s.npz --risk static:cvar:0.1", f"solve('s.npz', {_STATIC})"),
    "frontier": ("frontier s.npz --risk static:cvar:0.1", f"frontier('s.npz', {_STATIC})"),
    "compare": (
        "compare s.npz",
        "from oce_lab.comparison import compare; compare('s.npz', {}, 0.9)",
    ),
}
_QUANTECON = "import quantecon; quantecon.markov.random_discrete_dp(50, 4, 0.9, 5).solve()"


def _python(code: str, words: str = "", cold: bool = False) -> Call:
    def run() -> None:
        with tempfile.TemporaryDirectory() as empty:
            settings = os.environ | ({"NUMBA_CACHE_DIR": empty} if cold else {})
            line = sys.executable, "-c", code, *words.split()
            subprocess.run(line, cwd=FOLDER, env=settings, check=True, stdout=subprocess.DEVNULL)

    return run


@table
def command() -> Iterator[Job]:
    """Each command, against a script that does the same. Static ones get 1/250 of the states."""

    def prepare(words: str, code: str, n_states: int) -> Pair:
        mdp = garnet(n_states, 4, 10)
        mdp.save(FOLDER / "m.npz")
        mdp.save(FOLDER / "m.csv")
        garnet(n_states // 250, 2, 3).save(FOLDER / "s.npz")
        _, log = simulate(mdp, "uniform", 0.9, horizon=40, episodes=n_states, seed=0, log=True)
        pd.DataFrame(log).to_csv(FOLDER / "log.csv", index=False) if "log" in words else None
        return _python(_OCE, f"{words} --gamma 0.9"), _python(f"from oce_envs import *; {code}")

    for n_states in (2500, 25_000):
        for row, calls in _JOBS.items():
            more = {"aim": 2, "is_large": n_states > 2500}
            yield job(f"`oce {row}`", f"{n_states:,} states", prepare, *calls, n_states, **more)


@table
def first_call() -> Iterator[Job]:
    """A new process, against one in which QuantEcon solves a model of 50 states."""
    lines = {
        "`oce solve`, nested": (_OCE, "solve OCE-Cliff-v0 --risk cvar:0.2 --gamma 0.95"),
        "`oce solve`, static": (_OCE, "solve OCE-Cliff-v0 --risk static:cvar:0.2 --gamma 0.95"),
        "`make run`": (f"import runpy; runpy.run_path({_MAIN_JOB!r}, run_name='__main__')", ""),
    }

    def prepare(code: str, words: str, cold: bool) -> Pair:
        return _python(code, words, cold), _python(_QUANTECON, cold=cold)

    for row, line in lines.items():
        yield job(row, "After installing", prepare, *line, True, aim=1)
        yield job(row, "Later", prepare, *line, False, aim=1)
