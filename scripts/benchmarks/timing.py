"""Races each job against its peer or floor, and prints the ratios as Markdown."""

import functools
import inspect
import re
import resource
import sys
import time
import tracemalloc
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

Call = Callable[[], Any]
Pair = tuple[Call, Call]
"""Our call, and the one that it is set beside."""


def _clock() -> float:
    """Processor time, with that of child processes, so that other work counts less."""
    return time.process_time() + sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


class Job(NamedTuple):
    row: str
    column: str
    prepare: Callable[[], Pair]
    aim: float = 3
    """The greatest ratio that is no loss."""
    is_large: bool = False
    is_same: bool = False
    """Whether both calls return the same values. If they then disagree, the benchmark ends."""
    clock: Callable[[], float] = _clock


Table = Callable[[], Iterator[Job]]
TABLES: list[Table] = []


def table(jobs: Table) -> Table:
    """Register a table. Its docstring says what the ratios are."""
    TABLES.append(jobs)
    return jobs


def job(row: str, column: str, prepare: Callable[..., Pair], *arguments: Any, **more: Any) -> Job:
    return Job(row, column, functools.partial(prepare, *arguments), **more)


def _best(call: Call, clock: Callable[[], float]) -> tuple[float, Any]:
    times: list[float] = []
    while sum(times) <= 0.02:
        began = clock()
        result = call()
        times.append(clock() - began)
    return min(times), result


_slow: dict[Call, tuple[float, Any]] = {}


def _race(entry: Job, ours: Call, beside: Call) -> tuple[float, float]:
    """The best times, from turns. A first call may compile, so only a very slow one is final."""
    mine: list[tuple[float, Any]] = []
    theirs, began = [], _clock()
    while len(mine) < 2 or _clock() - began < 0.4:
        mine.append(_best(ours, entry.clock))
        theirs.append(_slow.get(beside) or _best(beside, entry.clock))
        if _clock() - began > 10:
            break
    best = min(theirs, key=lambda run: run[0])
    _slow.clear()
    _slow.update({beside: best} if best[0] > 0.5 else {})
    if entry.is_same and not np.allclose(mine[0][1], best[1], rtol=2e-6, atol=2e-6):
        raise SystemExit(f"{entry.row}, {entry.column}: the peer's answer is not ours")
    return min(run[0] for run in mine), best[0]


def _peak(call: Call) -> str:
    tracemalloc.start()
    call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return f", {_short(peak / 1e6)} MB"


def _short(number: float) -> str:
    return f"{number:,.0f}" if number >= 9.95 else f"{number:#.2g}"


def _print(title: str, header: list[str], rows: list[list[str]]) -> None:
    lines = (f"| {' | '.join(row)} |" for row in rows)
    print(f"{title}\n\n| {' | '.join(header)} |\n|{'---|' * len(header)}", *lines, "", sep="\n")
    sys.stdout.flush()


def run(pattern: str, quick: bool, memory: bool) -> None:
    """Each table, with its losses in bold, and then every job from the worst ratio to the best."""
    ranked = []
    for jobs in TABLES:
        cells: dict[str, dict[str, str]] = {}
        for entry in jobs():
            name = f"{jobs.__name__}: {entry.row}, {entry.column}"
            if (quick and entry.is_large) or not re.search(pattern, name):
                continue
            try:
                pair = entry.prepare()
                ours, theirs = _race(entry, *pair)
            except (ModuleNotFoundError, FileNotFoundError, ValueError) as error:
                print(f"Left out {name}: {error}", file=sys.stderr)
                continue
            ratio, cost = ours / theirs, f"{_short(1e3 * ours)} ms"
            cost += _peak(pair[0]) if memory else ""
            shown = f"**{_short(ratio)}**" if ratio > entry.aim else _short(ratio)
            cells.setdefault(entry.row, {})[entry.column] = f"{shown} ({cost})"
            ranked.append((ratio, [shown, name, cost, f"{_short(1e3 * theirs)} ms"]))
        if columns := list(dict.fromkeys(name for row in cells.values() for name in row)):
            rows = [[name, *(row.get(c, "") for c in columns)] for name, row in cells.items()]
            _print(inspect.getdoc(jobs) or "", ["", *columns], rows)
    rows = [row for _, row in sorted(ranked, reverse=True)]
    _print("From the worst ratio to the best.", ["Ratio", "Job", "Ours", "Beside"], rows)
