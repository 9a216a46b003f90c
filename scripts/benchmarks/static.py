"""Static risk, constraints and the frontier, at the default accuracy."""

from collections.abc import Callable, Iterator
from typing import Any

from benchmarks.models import model
from benchmarks.timing import Job, Pair, job, table
from oce_envs import MDP, AtLeast, evaluate, frontier, return_distribution, solve

RISK = "static:cvar:0.1"
CASES: dict[str, tuple[str, dict[str, Any]]] = {
    "Inventory": ("OCE-Inventory-v0", {"gamma": 0.95}),
    "Cliff": ("OCE-Cliff-v0", {"gamma": 0.95}),
    "Machine": ("OCE-MachineReplacement-v0", {"gamma": 0.99}),
    "Machine, 50 steps": ("OCE-MachineReplacement-v0", {"gamma": 1, "horizon": 50}),
    "Garnet 30": ("Garnet 30", {"gamma": 0.9}),
    "Garnet 300": ("Garnet 300", {"gamma": 0.9}),
}
Feature = Callable[[MDP, dict[str, Any]], Callable[[], Any]]


def _solving(objective: str) -> Feature:
    return lambda mdp, setting: lambda: solve(mdp, objective, **setting)


def _evaluating(planned_for: str, objective: str | None) -> Feature:
    """With no objective, it is the distribution of the return."""

    def prepare(mdp: MDP, setting: dict[str, Any]) -> Callable[[], Any]:
        policy = solve(mdp, planned_for, **setting)
        if objective is None:
            return lambda: return_distribution(mdp, policy, **setting)
        return lambda: evaluate(mdp, policy, objective, **setting)

    return prepare


def _chance(mdp: MDP, setting: dict[str, Any]) -> Callable[[], Any]:
    return _solving(f"chance:{solve(mdp, 'mean', **setting).start_value:.3g}")(mdp, setting)


def _constraint(mdp: MDP, setting: dict[str, Any]) -> Callable[[], Any]:
    """The level is half of the way from the risk-neutral optimum's CVaR to the best."""
    free, safest = _evaluating("mean", RISK)(mdp, setting)(), solve(mdp, RISK, **setting)
    asked = AtLeast(RISK, (free.start_value + safest.start_value) / 2)
    return lambda: solve(mdp, "mean", subject_to=asked, **setting)


_OTHERS = "mean-cvar:0.1:0.5", "mean-variance:1", "entropic:1", "evar:0.1", "var:0.1"
FEATURES: dict[str, Feature] = {
    **{f"`static:{name}`": _solving(f"static:{name}") for name in _OTHERS},
    "`chance:` of the best mean": _chance,
    "`evaluate` a plain policy": _evaluating("mean", RISK),
    "`evaluate` the plan": _evaluating(RISK, RISK),
    "`evaluate` the plan's mean": _evaluating(RISK, "mean"),
    "`return_distribution`, plain": _evaluating("mean", None),
    "`return_distribution`, plan": _evaluating(RISK, None),
    "A constraint": _constraint,
    "`frontier`": lambda mdp, setting: lambda: frontier(mdp, RISK, points=20, **setting),
}


@table
def static() -> Iterator[Job]:
    """Static CVaR 0.1 against nested CVaR 0.1, and then each feature against static CVaR 0.1."""

    def prepare(case: str, ours: Feature, beside: str) -> Pair:
        name, setting = CASES[case]
        return ours(model(name), setting), _solving(beside)(model(name), setting)

    for case in CASES:
        is_large = case in ("Machine", "Garnet 300")
        yield job(f"`{RISK}`", case, prepare, case, _solving(RISK), "cvar:0.1", is_large=is_large)
        for row, feature in FEATURES.items():
            aim = 10 if row in ("A constraint", "`frontier`") else 3
            yield job(row, case, prepare, case, feature, RISK, aim=aim, is_large=is_large)
