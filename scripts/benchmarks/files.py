"""Building, loading and saving models and results, and each form of policy."""

import functools
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow
import pyarrow.csv
from scipy import sparse

from benchmarks.timing import Job, Pair, job, table
from oce_envs import MDP, Controller, Solution, evaluate, solve, tabulate
from oce_envs.envs.garnet import garnet

RISK, GAMMA = "cvar:0.5", 0.9
_SCRATCH = tempfile.TemporaryDirectory()
FOLDER = Path(_SCRATCH.name)
SHAPES: dict[str, Callable[[], MDP]] = {
    "Garnet, 1e5 outcomes": lambda: garnet(2500, 4, 10),
    "Garnet, 1e6": lambda: garnet(25_000, 4, 10),
    "Dense, 1e6": lambda: garnet(500, 4, 500),
    "200 actions, 1e6": lambda: garnet(1000, 200, 5),
}
pyarrow.set_cpu_count(1)


def on_each_shape(cases: dict[str, Callable[[MDP], Pair]]) -> Iterator[Job]:
    for column, build in SHAPES.items():
        once = functools.cache(build)
        for row, case in cases.items():
            yield job(row, column, lambda f, mdp: f(mdp()), case, once, is_large="1e6" in column)


def _columns(mdp: MDP) -> dict[str, Any]:
    state, action = np.divmod(mdp.outcome_pairs(), mdp.n_actions)
    rest = {name: getattr(mdp, name) for name in ("next_state", "probability", "reward")}
    return {"state": state, "action": action} | rest


def one_sort(given: dict[str, Any]) -> list[Any]:
    order = np.argsort((given["state"] << 40) | (given["action"] << 28) | given["next_state"])
    return [column[order] for column in given.values()]


def _from_outcomes(mdp: MDP) -> Pair:
    order = np.random.default_rng(0).permutation(mdp.n_outcomes)
    given = {name: x[order] for name, x in _columns(mdp).items()}
    return lambda: MDP.from_outcomes(**given), lambda: one_sort(given)


def _from_arrays(mdp: MDP) -> Pair:
    matrix = sparse.csr_array((mdp.probability, mdp.next_state, mdp.offsets))
    reward, given = np.ones(mdp.available.shape), _columns(mdp)
    return lambda: MDP.from_arrays(matrix, reward), lambda: one_sort(given)


def _load_csv(mdp: MDP) -> Pair:
    pyarrow.csv.write_csv(pyarrow.table(_columns(mdp)), path := FOLDER / "model.csv")
    return lambda: MDP.load(path), lambda: pyarrow.csv.read_csv(path)


def _save_csv(mdp: MDP) -> Pair:
    columns, path = pyarrow.table(_columns(mdp)), FOLDER / "model.csv"
    return lambda: mdp.save(path), lambda: pyarrow.csv.write_csv(columns, path)


def _archive(thing: MDP | Solution) -> Pair:
    thing.save(path := FOLDER / "stored.npz")
    arrays = dict(np.load(path))

    def floor() -> Any:
        np.savez(path, **arrays)
        return dict(np.load(path))

    return lambda: (thing.save(path), type(thing).load(path)), floor


@table
def files() -> Iterator[Job]:
    """Each job, against the floor that its row names."""
    yield from on_each_shape(
        {
            "`from_outcomes`, shuffled: one sort": _from_outcomes,
            "`from_arrays`, sparse: one sort": _from_arrays,
            "`load` a CSV: Arrow's read": _load_csv,
            "`save` a CSV: Arrow's write": _save_csv,
            "`save` and `load` an `.npz`: NumPy's": _archive,
            "The same for a solution": lambda mdp: _archive(solve(mdp, RISK, GAMMA)),
        }
    )


@table
def functions() -> Iterator[Job]:
    """`MDP.from_function`, against calling the function for every state and action."""
    demands = [(d, e) for d in range(3) for e in range(3)]

    def prepare(kind: str, size: float) -> Pair:
        n_states, levels = int(size / 40), int((size / 36) ** 0.5)

        def ring(state: int, action: int) -> Iterator[Any]:
            for k in range(10):
                yield 0.1, (7 * state + action + k) % n_states, 1.0

        def inventory(stock: tuple[int, int], order: int) -> Iterator[Any]:
            x, y = min(stock[0] + 3 * (order % 2), levels), min(stock[1] + 3 * (order // 2), levels)
            for d, e in demands:
                yield 1 / 9, (max(x - d, 0), max(y - e, 0)), min(x, d) + min(y, e) - 0.1 * (x + y)

        outcomes: Any = ring if "ring" in kind else inventory
        build = functools.partial(
            MDP.from_function, outcomes, range(4), 0 if "ring" in kind else (0, 0)
        )
        states = build().state_labels
        return build, lambda: sum(len(list(outcomes(s, a))) for s in states for a in range(4))

    for kind in ("An inventory, with tuples for states", "A ring of integers"):
        for size in ("1e6", "1e7"):
            more = {"aim": 2, "is_large": size == "1e7"}
            yield job(kind, f"{size} outcomes", prepare, kind, float(size), **more)


def _flip(memory: Any, *_: Any) -> Any:
    return 1 - memory


class _Agent:
    def __init__(self, actions: Any) -> None:
        self.actions = actions

    def predict(self, observation: Any, **_: Any) -> tuple[Any, None]:
        return self.actions[observation], None


@table
def policies() -> Iterator[Job]:
    """`evaluate` of each form of policy, against that of a table, plus any calls that it needs."""

    def saved(found: Solution) -> Path:
        found.save_policy(path := FOLDER / "policy.csv")
        return path

    def controller(actions: list[int]) -> Controller:
        return Controller(0, lambda state, _: actions[state], _flip)

    forms: dict[str, Callable[[Solution], Any]] = {
        "An array of actions": lambda found: np.array(found.policy),
        "A dict": lambda found: dict(enumerate(found.policy.tolist())),
        "A function": lambda found: found.policy.tolist().__getitem__,
        "A data frame": lambda found: pd.DataFrame(found.to_frame()[["state", "action"]]),
        "A CSV file": saved,
        "An agent with `predict`": lambda found: _Agent(found.policy),
        "A `Controller` with two memories": lambda found: controller(found.policy.tolist()),
    }

    def prepare(form: Callable[[Solution], Any], mdp: MDP) -> Pair:
        found = solve(mdp, RISK, GAMMA)
        given, ready = form(found), tabulate(mdp, found)

        def floor() -> None:
            """One call for each state or, with a memory, for each outcome that play can meet."""
            evaluate(mdp, ready, RISK, GAMMA)
            if isinstance(given, Controller):
                evaluate(mdp, ready, RISK, GAMMA)
                for state in range(2 * mdp.n_outcomes // mdp.n_actions):
                    _flip(0, state)
            elif callable(ask := getattr(given, "predict", given)):
                list(map(ask, range(mdp.n_states)))

        return lambda: evaluate(mdp, given, RISK, GAMMA), floor

    yield from on_each_shape({row: functools.partial(prepare, x) for row, x in forms.items()})
