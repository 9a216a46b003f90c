"""Simulation, certificates, logs, learning and comparison."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from benchmarks.files import GAMMA, RISK, on_each_shape, one_sort
from benchmarks.models import model
from benchmarks.timing import Job, Pair, job, table
from oce_agents import MBOCEVI, OfflineOCEVI
from oce_envs import MDP, certify, evaluate, evaluate_offline, interval, simulate, solve
from oce_envs.envs.garnet import garnet
from oce_lab.comparison import RISKS, compare


def _simulate(mdp: MDP) -> Pair:
    edges, generator, steps = np.cumsum(mdp.probability), np.random.default_rng(0), mdp.n_outcomes
    return (
        lambda: simulate(mdp, "uniform", GAMMA, horizon=100, episodes=steps // 100, seed=0),
        lambda: np.searchsorted(edges, generator.random(steps) * edges[-1]),
    )


def _certify(mdp: MDP) -> Pair:
    found = solve(mdp, RISK, GAMMA)
    return (
        lambda: certify(mdp, found, RISK, GAMMA, epsilon=0.1, delta=0.05, seed=0),
        lambda: [evaluate(mdp, found, RISK, GAMMA) for _ in range(3)],
    )


def _learn(mdp: MDP) -> Pair:
    rows, generator = mdp.probability.reshape(mdp.sizes.size, -1), np.random.default_rng(0)
    return (
        lambda: MBOCEVI(mdp, RISK, GAMMA, seed=0).learn(10_000 * len(rows)),
        lambda: (generator.multinomial(10_000, rows), solve(mdp, RISK, GAMMA)),
    )


@table
def sampling() -> Iterator[Job]:
    """Each job, against the floor that its row names."""
    yield from on_each_shape(
        {
            "`simulate` a step for each outcome: NumPy's draws": _simulate,
            "`MBOCEVI`: NumPy's counts and one solve": _learn,
            "`certify`: three evaluations": _certify,
        }
    )


@table
def logs() -> Iterator[Job]:
    """Each job on a log of a Garnet with 200 states, against one sort of its rows.
    The last two also get three solves of the log's own model."""
    sizes, bounds = (200, 4), (0, 1)
    jobs: dict[str, Callable[[Any], Any]] = {
        "`from_log`": MDP.from_log,
        "`interval`": lambda log: interval(log, "mean", gamma=GAMMA, value_bounds=(0, 10)),
        "`evaluate_offline`": lambda log: evaluate_offline(
            sizes, log, "uniform", RISK, GAMMA, reward_bounds=bounds
        ),
        "`OfflineOCEVI`": lambda log: OfflineOCEVI(sizes, RISK, GAMMA, reward_bounds=bounds).learn(
            log
        ),
    }

    def prepare(row: str, steps: int, noise: float) -> Pair:
        play: dict[str, Any] = {"horizon": 100, "episodes": steps // 100, "seed": 0, "log": True}
        log: Any = simulate(garnet(*sizes, 10), "uniform", GAMMA, **play)[1]
        log["reward"] += noise * (np.random.default_rng(0).random(steps) - log["reward"])
        given = {name: log[name] for name in ("state", "action", "next_state", "reward")}
        solves = [MDP.from_log(log)] * 3 * ("offline" in row.lower())
        return lambda: jobs[row](log), lambda: (
            one_sort(given),
            [solve(x, RISK, GAMMA) for x in solves],
        )

    for noise, kind in ((0.0, ""), (0.1, ", continuous rewards")):
        for size in ("1e5", "1e6"):
            for row in jobs:
                arguments = row, int(float(size)), noise
                yield job(row, f"{size} rows{kind}", prepare, *arguments, is_large=size == "1e6")


@table
def comparison() -> Iterator[Job]:
    """`compare`, against one solve for each of its risks."""

    def prepare(name: str) -> Pair:
        mdp, risks = model(name), (*RISKS, "static:cvar:0.1")
        return lambda: str(compare(mdp, {}, 0.95)), lambda: [solve(mdp, x, 0.95) for x in risks]

    for name in ("OCE-Cliff-v0", "Garnet 30", "Garnet 300", "OCE-Perishable-v0"):
        yield job("`compare`", name, prepare, name, is_large="300" in name or "Perish" in name)
