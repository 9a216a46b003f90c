"""Tables, JSON and the progress bar."""

import dataclasses
import json
import math
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from rich.console import Console
from rich.progress import Progress
from rich.table import Table
from rich.text import Text

from oce_envs import MDP, Solution, progress

MAX_ROWS = 50
_QUIET_SECONDS = 1.0

_bar = Progress(console=Console(stderr=True), transient=True, redirect_stdout=False)


@contextmanager
def progress_bar() -> Iterator[None]:
    """Show the library's progress reports on a terminal, once the work has taken a second."""
    began = time.monotonic()
    task = _bar.add_task("", total=1.0)

    def show(description: str, fraction: float) -> None:
        if time.monotonic() - began > _QUIET_SECONDS:
            _bar.update(task, description=description, completed=min(fraction, 0.999))
            _bar.start()

    try:
        with progress.listening(show if _bar.console.is_terminal else None):
            yield
    finally:
        _clear_bar()
        _bar.remove_task(task)


def _clear_bar() -> None:
    if _bar.live.is_started:
        _bar.stop()


def print_json(result: Any) -> None:
    """Strict JSON, in which null stands for what is not finite, such as an unavailable Q."""
    _clear_bar()
    print(json.dumps(_plain(result), allow_nan=False))


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        value = vars(value)
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [_plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def text(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:.7g}"
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(value))


def print_table(header: Sequence[str] | None, rows: Iterable[Sequence[Any]]) -> None:
    """Cells are plain text, never markup, and fold rather than lose digits."""
    table = Table(box=None, show_header=header is not None, pad_edge=False)
    for name in header or ("", ""):
        table.add_column(Text(text(name)), overflow="fold")
    for row in rows:
        table.add_row(*(Text(text(cell)) for cell in row))
    _clear_bar()
    console = Console()
    if not console.is_terminal:
        console.width = 200
    with console.capture() as capture:
        console.print(table)
    print(*(line.rstrip() for line in capture.get().splitlines()), sep="\n", end="\n\n")


def print_facts(facts: Mapping[str, Any]) -> None:
    print_table(None, ((name.replace("_", " "), value) for name, value in facts.items()))


def describe_start(mdp: MDP) -> str:
    starts = np.flatnonzero(mdp.initial)
    return f"state {mdp.state_labels[starts[0]]}" if starts.size == 1 else f"{starts.size} states"


def print_states(mdp: MDP, actions: Any, columns: Mapping[str, Any]) -> None:
    """One row a state. `actions` are elements of the action space, or probabilities."""

    def action(s: int) -> Any:
        if not mdp.has_action[s]:
            return "-"
        if actions.ndim == 1:
            return mdp.action_labels[actions[s] - mdp.first_action]
        likeliest = int(actions[s].argmax())
        return f"{mdp.action_labels[likeliest]} ({actions[s, likeliest]:.0%})"

    rows = (
        (mdp.state_labels[s], action(s), *(float(column[s]) for column in columns.values()))
        for s in range(min(mdp.n_states, MAX_ROWS))
    )
    print_table(("state", "action", *columns), rows)
    if mdp.n_states > MAX_ROWS:
        print(f"... and {mdp.n_states - MAX_ROWS:,} more states; --json has them all.\n")


def labels(mdp: MDP) -> dict[str, Any]:
    return {"state_labels": mdp.state_labels, "action_labels": mdp.action_labels}


def print_solution(mdp: MDP, solution: Solution, as_json: bool, **setting: Any) -> None:
    if as_json:
        return print_json(vars(solution) | labels(mdp))
    policy = solution.policy
    timed = policy.ndim > (1 if policy.dtype.kind == "i" else 2)
    print_states(mdp, policy[0] if timed else policy, {"value": solution.values})
    print_facts(
        {name: value for name, value in setting.items() if value is not None}
        | {"start": describe_start(mdp), "start value": solution.start_value}
        | {"error bound": f"{solution.error_bound:.1e}"}
    )
