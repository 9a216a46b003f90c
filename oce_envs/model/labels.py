"""Labels as text: reading, matching, ordering and writing them."""

import re
import unicodedata
from collections.abc import Iterable
from typing import Any

from oce_envs.model.domain import Label, Labels

NUMBER = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"
_INTEGER = re.compile(r"([+-]?[0-9]+)([.,]0{1,2})?")
_FORMULA = re.compile(r"'*[=+\-@\t\r]")


def parse_label(text: str) -> Label:
    """An integer if the text is one. Otherwise the text, less the guard against formulas."""
    if match := _INTEGER.fullmatch(text):
        return int(match[1])
    text = unicodedata.normalize("NFC", text)
    return text[1:] if text.startswith("'") and _FORMULA.match(text) else text


def find_labels(labels: Labels, wanted: Iterable[Label]) -> list[int]:
    """The index of each wanted label, in any letter case, or -1."""
    index = {fold(label): i for i, label in enumerate(labels)}
    index |= {label: i for i, label in enumerate(labels)}
    return [index.get(label, index.get(fold(label), -1)) for label in wanted]


def guard(cell: Any) -> Any:
    """Text that a spreadsheet would run as a formula gets a leading quote."""
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell


def fold(label: Label) -> Label:
    return parse_label(label.casefold()) if isinstance(label, str) else label


def ascending(label: Label) -> tuple[Any, ...]:
    """Numbers first, then names, in which "s2" comes before "s10"."""
    if isinstance(label, int):
        return 0, label
    if re.match(NUMBER, label):
        return 0, float(label)
    parts = re.split(r"([0-9]+)", label.casefold())
    return 1, [int(part) if i % 2 else part for i, part in enumerate(parts)], label
