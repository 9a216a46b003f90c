"""Tables, bounds, labels and risks, as the terminal, the figures and JSON show them."""

import decimal
import enum
import io
import math
import shutil
import sys
import textwrap
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from rich.console import Console
from rich.table import Table
from rich.text import Text

from oce_envs import layouts
from oce_envs.tools import PlanTable, printable

COST_NOTE = "Costs were read as negative rewards, so a value of -12 is a cost of 12."
COLLAPSE_NOTE = (
    "equals the value under --risk worst-case, though the value under --risk mean is higher. "
    "Nested risk applies at every step, so it can treat each step's worst outcome as certain. "
    "Use a milder level, such as a larger TAU in cvar:TAU, or a measure that ignores no outcome, "
    "such as entropic:BETA with a small BETA."
)
NO_LIMIT_NOTE = (
    "At gamma = 1, -inf or inf marks a value that is proven to be unbounded, and nan one for which "
    "nothing can be proven. `solve` and `evaluate` give the reason."
)


def format_cell(value: Any) -> str:
    """Control characters are shown, not sent to the terminal."""
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:.7g}"
    return printable(str(value))


def paragraph(text: str) -> str:
    return textwrap.fill(format_cell(text), 80, break_on_hyphens=False)


def round_up(bound: float, digits: int = 7) -> float:
    """To so many significant digits. Bounds are rounded outwards, so that they are still proven."""
    return float(decimal.Context(digits, decimal.ROUND_CEILING).create_decimal(bound))


def round_down(bound: float) -> float:
    return 0.0 - round_up(-bound)


def format_table(header: Sequence[str] | None, rows: Iterable[Sequence[Any]]) -> str:
    """Cells are never read as markup, and fold rather than lose digits."""
    table = Table(box=None, show_header=header is not None, pad_edge=False)
    for name in header or ("", ""):
        table.add_column(Text(format_cell(name)), overflow="fold")
    for row in rows:
        table.add_row(*(Text(format_cell(cell)) for cell in row))
    width = shutil.get_terminal_size().columns if sys.stdout.isatty() else 200
    text = io.StringIO()
    Console(file=text, width=width, color_system=None, force_jupyter=False).print(table)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def label_text(label: Any) -> str:
    """A label in full, and the same in every run. An enum has its name, and a tuple no fields."""
    return _text(label, str)


def _text(label: Any, plain: Callable[[Any], str] = repr) -> str:
    if isinstance(label, enum.Enum):
        return enum.Enum.__str__(label)
    if isinstance(label, tuple):
        return f"({', '.join(map(_text, label))}{',' * (len(label) == 1)})"
    if isinstance(label, frozenset):
        return f"{{{', '.join(sorted(map(_text, label)))}}}"
    return plain(label.item() if isinstance(label, np.generic) else label)


def text_among(labels: Sequence[Any]) -> Callable[[Any], str]:
    """`label_text` for one of `labels`. Text is quoted if it is blank or looks like another."""
    texts = set() if isinstance(labels, range) else {x for x in labels if type(x) is str}
    alike = texts and texts.intersection(label_text(x) for x in labels if type(x) is not str)

    def text(label: Any) -> str:
        unclear = type(label) is str and (label in alike or not label or label != label.strip())
        return repr(label) if unclear else label_text(label)

    return text


def action_texts(model: Any, labels: Sequence[Any]) -> Sequence[str]:
    """What to show for each action, by its index: the environment's name for it, or its label."""
    return layouts.layout_of(model).action_names or list(map(text_among(labels), labels))


def label_json(label: Any) -> Any:
    """A tuple is an array. What JSON has no form for is its text."""
    if type(label) in (int, str):
        return label
    if isinstance(label, tuple) and not isinstance(label, enum.Enum):
        return list(map(label_json, label))
    if isinstance(label, enum.Enum) or (isinstance(label, float) and math.isinf(label)):
        return label_text(label)
    return label if label is None or isinstance(label, int | float | str) else label_text(label)


def measure_of(risk: object) -> str:
    """A risk's spelling without its kind."""
    return str(risk).removeprefix("static:")


def is_chance(risk: object) -> bool:
    """Whether it is a `Chance` or its spelling, whose values are probabilities and not returns."""
    return measure_of(risk).startswith("chance:")


def risk_kind(risk: object) -> str:
    """Of a measure, a `Static`, or the spelling that either gives."""
    return "nested" if measure_of(risk) == str(risk) and not is_chance(risk) else "static"


def common_kind(risks: Iterable[object]) -> str:
    """The kind that all the risks have, or "mixed"."""
    kinds = set(map(risk_kind, risks)) or {"nested"}
    return kinds.pop() if len(kinds) == 1 else "mixed"


def risk_name(risk: object) -> str:
    """Each result names its kind, as a reader would take a bare "cvar:0.1" for the return's."""
    return measure_of(risk) if is_chance(risk) else f"{risk_kind(risk)} {measure_of(risk)}"


def cost_fields(from_costs: bool, models: Iterable[str] = ()) -> dict[str, bool | str | None]:
    """For JSON. A result that has several models names those that were given in costs."""
    names = ", ".join(dict.fromkeys(models))
    note = f"{names}: {COST_NOTE}" if names else COST_NOTE
    return {"from_costs": from_costs, "cost_note": note if from_costs else None}


def coin_sides(table: PlanTable) -> list[str]:
    """The names of a plan's two sides, with their chances. A rare side keeps its digits."""
    digits = 3 - math.floor(math.log10(min(table.tails, 1 - table.tails)))
    chances = {"heads": 1 - table.tails, "tails": table.tails}
    return [f"{side} (probability {round(p, digits)})" for side, p in chances.items()]


def budget_sentence(table: PlanTable) -> str:
    """How a plan's budget starts and moves. It is empty if there is none."""
    if table.budget is None:
        return ""
    start, gamma = table.budget
    total, each, letter = "return", "reward", "r"
    if table.signal is not None:
        total, each, letter = f"total {table.signal}", table.signal, "c"
    if np.isinf(table.lower).all():
        aim = f"The plan aims at a {total} of {start:.7g}"
        return f"{aim}. No action depends on the {table.signal or 'rewards'} so far."
    moved = f"budget - {letter}" if gamma == 1 else f"(budget - {letter})/{gamma:.10g}"
    return f"The budget starts at {start:.7g}, and each {each} {letter} makes it {moved}."
