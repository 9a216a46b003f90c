"""Nested risk: each measure and criterion, beside other solvers."""

import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from benchmarks import peers
from benchmarks.models import model
from benchmarks.timing import Call, Job, Pair, job, table
from oce_envs import OCE, evaluate, solve

RISKS = {"Mean": "mean", "CVaR 0.5": "cvar:0.5", "CVaR 0.1": "cvar:0.1", "Entropic 1": "entropic:1"}
SHAPES = "Garnet 1e4", "Garnet 1e5", "Dense 300", "Dense 1,000", "Two products", "Queue 1e4"
LARGE = {"Garnet 1e5", "Garnet 1e6", "Queue 1e5", "Dense 1,000", "Grid", "Cliff", "Maze 1e5"}


def solving(name: str, risk: Any, gamma: float, **more: Any) -> Call:
    mdp = model(name)
    return lambda: solve(mdp, risk, gamma, **more).values


@functools.lru_cache(1)
def _quantecon(name: str, gamma: float, methods: str, horizon: int | None = None) -> Call:
    return peers.quantecon(model(name), gamma, methods.split(), horizon)


def _beside_quantecon(name: str, risk: str, gamma: float, methods: str) -> Pair:
    return solving(name, risk, gamma), _quantecon(name, gamma, methods)


def _cases(*cases: tuple[str, float, str]) -> Iterator[Job]:
    """QuantEcon's policy iteration is tried only where its factors stay sparse."""
    for name, gamma, methods in cases:
        aims = {"Garnet 3e4": (1, 1.5, 2, 3), "Walk": (1, 10, 10, 10)}.get(name, (1, 3, 3, 3))
        for (column, risk), aim in zip(RISKS.items(), aims, strict=True):
            more = {"aim": aim, "is_large": name in LARGE, "is_same": risk == "mean"}
            row = f"{name}, {gamma}"
            yield job(row, column, _beside_quantecon, name, risk, gamma, methods, **more)


@table
def discounted() -> Iterator[Job]:
    """`solve` at this gamma, against QuantEcon's time for the mean."""
    yield from _cases(
        *((f"Garnet {size}", 0.99, "mpi") for size in ("1e4", "3e4", "1e5", "1e6")),
        *(
            (name, 0.9999, "pi")
            for name in ("Queue 1e3", "Queue 1e4", "Queue 1e5", "Walk", "Cycle")
        ),
        *((name, g, "mpi") for name in ("Two products", "Cliff", "Grid") for g in (0.99, 0.9999)),
        ("ICU-Sepsis", 0.99, "mpi"),
        ("OCE-HardValue-v0", 0.9, "mpi pi"),
    )


@table
def shapes() -> Iterator[Job]:
    """The same, on models of other shapes."""
    yield from _cases(
        *(
            (name, 0.99, "mpi")
            for name in ("Long rows", "Many actions", "Dense 300", "Dense 1,000")
        ),
        *((name, 0.99, "mpi pi") for name in ("Savings", "Maze 1e4", "Tandem queues")),
        ("Maze 1e5", 0.99, "mpi"),
        ("Costly grid 2,500", 0.999, "mpi pi"),
        *((name, 0.95, "mpi pi") for name in ("population.csv", "inventory2.csv", "Taxi-v4")),
        ("OCE-Perishable-v0", 0.99, "mpi pi"),
    )


@table
def measures() -> Iterator[Job]:
    """`solve` under each other nested measure at gamma 0.99, against CVaR 0.1."""
    others = "var:0.1", "evar:0.1", "expectile:0.1", "mean-variance:1", "mean-cvar:0.1:0.5"
    risks: dict[str, Any] = {f"`{x}`": x for x in (*others, "worst-case", "wang:0.5")}
    risks |= {
        "`spectral`": "spectral:0.1,1:0.5,0.5",
        "`OCE(utility)`": OCE(lambda t: -np.expm1(-t)),
    }

    def prepare(name: str, risk: Any) -> Pair:
        return solving(name, risk, 0.99), solving(name, "cvar:0.1", 0.99)

    for name in SHAPES:
        for row, risk in risks.items():
            aim = 5 if risk == "evar:0.1" else 3
            yield job(row, name, prepare, name, risk, aim=aim, is_large=name in LARGE)


@table
def criteria() -> Iterator[Job]:
    """A horizon of 50, against QuantEcon's backward induction for the mean. `evaluate`, against
    `solve` under the same measure."""

    def horizon(name: str, risk: str) -> Pair:
        return solving(name, risk, 0.99, horizon=50), _quantecon(name, 0.99, "", 50)

    def policy(name: str, risk: str, is_uniform: bool) -> Pair:
        mdp = model(name)
        played = "uniform" if is_uniform else solve(mdp, "mean", 0.99).policy
        return lambda: evaluate(mdp, played, risk, 0.99), solving(name, risk, 0.99)

    for name in SHAPES:
        more: dict[str, Any] = {"is_large": name in LARGE}
        yield job("Horizon, mean", name, horizon, name, "mean", aim=1, is_same=True, **more)
        yield job("Horizon, CVaR 0.1", name, horizon, name, "cvar:0.1", **more)
        yield job("Horizon, entropic 1", name, horizon, name, "entropic:1", **more)
        yield job("`evaluate` actions, CVaR 0.1", name, policy, name, "cvar:0.1", False, **more)
        yield job("`evaluate` uniform, CVaR 0.1", name, policy, name, "cvar:0.1", True, **more)
        yield job("`evaluate` uniform, mean", name, policy, name, "mean", True, **more)


@table
def undiscounted() -> Iterator[Job]:
    """`solve` at gamma 1, against Storm's time for the mean, or for VaR in the last row."""

    def prepare(name: str, risk: str) -> Pair:
        mdp = model(name)
        storm = peers.storm_shortest_path(mdp, 0.1 if "static" in risk else None)
        return lambda: solve(mdp, risk, 1).start_value, storm

    for name in ("Costly grid 2,500", "Costly grid 25,000"):
        for risk in ("mean", "cvar:0.5", "entropic:0.1", "static:var:0.1"):
            is_same = risk in ("mean", "static:var:0.1")
            more = {"aim": 0.5 if is_same else 3, "is_large": "25" in name, "is_same": is_same}
            yield job(f"`{risk}`", name, prepare, name, risk, **more)


@table
def other_solvers() -> Iterator[Job]:
    """`solve` at gamma 0.99, against another solver on the same problem."""
    rivals: dict[str, tuple[str, Callable[[Any], Call]]] = {
        "Storm, CVaR 0.5": ("cvar:0.5", lambda mdp: peers.storm(mdp, 0.5, 0.99)),
        "mdpsolver, mean": ("mean", lambda mdp: peers.mdpsolver(mdp, 0.99)),
    }

    def prepare(name: str, risk: str, build: Callable[[Any], Call]) -> Pair:
        return solving(name, risk, 0.99), build(model(name))

    for name in ("Garnet 1e4", "Grid"):
        for row, rival in rivals.items():
            more = {"aim": 0.5, "is_large": name in LARGE, "is_same": True}
            yield job(row, name, prepare, name, *rival, **more)


@table
def threads() -> Iterator[Job]:
    """`solve` at gamma 0.99 on two threads, against one, by the clock on the wall."""

    def prepare(name: str, risk: str) -> Pair:
        return solving(name, risk, 0.99, threads=2), solving(name, risk, 0.99)

    for column, risk in RISKS.items():
        more = {"aim": 1, "is_large": True, "is_same": True, "clock": time.perf_counter}
        yield job("Garnet 1e5", column, prepare, "Garnet 1e5", risk, **more)
