"""What the cells of a model, a policy or a log mean, in a CSV file and in a data frame alike."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from oce_envs.arrays import Bools, Floats, Ints
from oce_envs.core.labels import Label, Labels
from oce_envs.core.outcomes import SIGNAL
from oce_envs.core.spelling import (
    AMBIGUOUS,
    NUMBER,
    find_labels,
    is_blank,
    is_missing,
    mistyped,
    new_labels,
    parse_cells,
    parse_number,
    unguard,
)
from oce_envs.data.headers import BUDGETS, TAILS

_FLAGS = dict.fromkeys(("true", "yes", "t", "y"), 1) | dict.fromkeys(
    ("false", "no", "f", "n", ""), 0
)
_DAY_NUMBERS = (36_526, 73_051)  # A spreadsheet's numbers for the days from 2000 to 2099.
_PROBABILITIES = ("probability", "initial")
REWARDS = ("reward", "cost")
_NO_LIMIT = r"(?i)^([+\-\x{2212}]?inf(inity)?)?$"
_FROM_A_DATE = (
    "looks like a date, which is what a spreadsheet makes of a fraction such as 1/3. "
    "Type =1/3 there, or format the column as text before you type"
)
_FRACTION = r"^(\d+)\s*/\s*(0*[1-9]\d*)$"
_GROUPED = r"^[+\-\x{2212}]?[1-9]\d{0,2}([.,]\d{3})+$"
_DATE = (
    r"^(\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4}([ T].*)?"  # 1/3/2026
    r"|\d{1,2}[-/. ]+\pL{3,9}\.?([-/ ]\d{2,4})?"  # 3-Jan
    r"|\pL{3,9}[-/. ]+\d{1,4}"  # Jan-03
    r"|\d+月\d+日)$"
)


class Table(ABC):
    """Named columns without their empty rows, and errors that say where a row is."""

    source: str
    """What a message calls the table."""
    other_columns: list[str]
    """The headings that were not read."""
    unread: list[tuple[str, list[str]]]
    """For `Layout.unread`: each heading, and the first `SAMPLE` cells that are not empty."""
    _columns: Mapping[str, Any]
    _expect_points = True
    """Whether a point, in a table with no commas in its numbers, is a decimal point."""

    def __len__(self) -> int:
        return len(next(iter(self._columns.values())))

    def __contains__(self, name: str) -> bool:
        return name in self._columns

    @property
    def signals(self) -> list[str]:
        """The names of the columns that hold signals."""
        return [name for name in self._columns if name.startswith(SIGNAL)]

    @abstractmethod
    def error(self, row: int, message: str) -> ValueError:
        """An error that says where the user can find this row."""

    @abstractmethod
    def _encode(self, name: str) -> tuple[list[Any], Ints]:
        """A column's distinct cells, and each row's position among them. None is an empty cell."""

    @abstractmethod
    def _numbers_or_text(self, name: str) -> Any:
        """A column as a NumPy array of floats if it is stored as numbers, or else as Arrow text."""

    def is_as_written(self) -> bool:
        """Whether this is a file just as `write_csv_table` spells it.

        A CSV file has no version, so this is how a saved model is known, and opened unchanged.
        """
        return False

    def _refuse(self, name: str, bad: Any, reason: str) -> None:
        """Raise an error for the first cell in the mask, if there is one."""
        mask = np.asarray(bad)
        if mask.any():
            row = int(mask.argmax())
            cells, codes = self._encode(name)
            cell = cells[codes[row]]
            fault = f"the {name} is missing" if cell is None else f"{name} {cell!r} {reason}"
            raise self.error(row, fault) from None

    @cached_property
    def _numbers(self) -> dict[str, Floats]:
        """All the columns of numbers, which share one decimal mark. An empty `initial` is 0."""
        names = *_PROBABILITIES, *REWARDS, *BUDGETS, TAILS, *self.signals
        columns = {n: self._numbers_or_text(n) for n in names if n in self}
        texts = {n: column for n, column in columns.items() if not isinstance(column, np.ndarray)}
        if "initial" in columns.keys() - texts.keys():
            columns["initial"] = np.where(np.isnan(columns["initial"]), 0.0, columns["initial"])
        try:
            comma = self._has_decimal_comma(texts)
            return columns | {n: self._parse_numbers(n, text, comma) for n, text in texts.items()}
        except ValueError as error:
            fault = error
        for name in _PROBABILITIES:
            if name in texts:
                self._refuse(name, pc.match_substring_regex(texts[name], _DATE), _FROM_A_DATE)
        raise fault

    def _parse_numbers(self, name: str, text: Any, comma: bool) -> Floats:
        """A column of text, as people and spreadsheets write numbers."""
        may_be_empty = name in (*BUDGETS, TAILS)
        if may_be_empty and pc.any(is_open := pc.match_substring_regex(text, _NO_LIMIT)).as_py():
            limits = pc.if_else(
                pc.equal(text, ""), "nan", pc.replace_substring(text, "\u2212", "-")
            )
            numbers = self._parse_numbers(name, pc.if_else(is_open, "0", text), comma)
            return numbers + _floats(pc.if_else(is_open, limits, "0"))
        if comma or name == "initial":
            text = pc.replace_substring(text, ",", ".")
        try:
            return _floats(text)
        except pa.ArrowInvalid:
            text = pc.replace_substring(text, "\u2212", "-")
        text = pc.replace_substring_regex(text, r"\s*%$", "e-2")
        if name == "initial":
            text = pc.if_else(pc.equal(text, ""), "0", text)
        denominator: Any = 1.0
        if name in _PROBABILITIES and has_any(text, b"/"):
            below = pc.replace_substring_regex(text, _FRACTION, r"\2")
            denominator = _floats(pc.if_else(pc.match_substring_regex(text, _FRACTION), below, "1"))
            text = pc.replace_substring_regex(text, _FRACTION, r"\1")
        self._refuse(name, pc.invert(pc.match_substring_regex(text, NUMBER)), "is not a number")
        return np.asarray(_floats(text) / denominator)

    def _has_decimal_comma(self, texts: Mapping[str, Any]) -> bool:
        """Refuse a table in which a mark could separate either decimals or thousands."""
        numeric = {name: text for name, text in texts.items() if name != "initial"}

        def marked(mark: str) -> dict[str, Any]:
            found = (name for name, text in numeric.items() if has_any(text, mark.encode()))
            masks = {name: pc.match_substring(numeric[name], mark) for name in found}
            return {name: mask for name, mask in masks.items() if pc.any(mask).as_py()}

        commas = marked(",")
        if not commas and self._expect_points:
            return False
        points = marked(".")
        if commas and points:
            name = next(iter(commas))
            self._refuse(name, commas[name], "has a comma, but other numbers have decimal points")
        cells = commas or points
        # A probability or a discount has no thousands, so a mark in one settles the question.
        mark = b"," if commas else b"."
        if not any(
            has_any(texts[n], mark) for n in (*_PROBABILITIES, BUDGETS[-1], TAILS) if n in texts
        ):
            for name, mask in cells.items():
                if pc.all(pc.match_substring_regex(numeric[name].filter(mask), _GROUPED)).as_py():
                    self._refuse(name, mask, "is ambiguous: drop the mark, or add a decimal digit")
        return bool(commas)

    def numbers(self, name: str) -> Floats:
        """A column of finite numbers."""
        numbers = self._numbers[name]
        self._refuse(name, ~np.isfinite(numbers), "is not a finite number")
        if name in _PROBABILITIES and numbers.max() >= _DAY_NUMBERS[0]:
            days = (numbers >= _DAY_NUMBERS[0]) & (numbers < _DAY_NUMBERS[1]) & (numbers % 1 == 0)
            self._refuse(name, days, _FROM_A_DATE)
        return numbers

    def limits(self, name: str, default: float) -> Floats:
        """A column of numbers that may be infinite. An empty cell gives the default."""
        numbers = self._numbers[name]
        return np.where(np.isnan(numbers), default, numbers)

    def rewards(self) -> Floats:
        """The column `reward`, or minus the column `cost`."""
        return 0.0 - self.numbers("cost") if "cost" in self else self.numbers("reward")

    def whole_numbers(self, name: str) -> Ints:
        """A column of whole numbers from 0. An empty cell gives -1."""
        cells, codes = self._encode(name)
        parsed = parse_cells(cells)
        found = [
            -1 if is_blank(x) else x if type(x) is int and 0 <= x < 2**31 else -2 for x in parsed
        ]
        column: Ints = np.array(found)[codes]
        self._refuse(name, column == -2, "must be a whole number from 0")
        return column

    def flags(self, name: str) -> Bools:
        """A column of true and false. An empty cell, or an absent column, is false."""
        if name not in self:
            return np.zeros(len(self), bool)
        cells, codes = self._encode(name)
        values = list(map(_flag, cells))
        bad = np.array([value not in (0, 1) for value in values])
        self._refuse(name, bad[codes], "must be true or false, or 1 or 0")
        return np.array(values, bool)[codes]

    def blanks(self, name: str) -> Bools:
        """Which cells of a column are empty."""
        cells, codes = self._encode(name)
        return np.array(list(map(is_blank, cells)))[codes]

    def _encode_ids(self, name: str) -> tuple[list[Any], Ints]:
        cells, codes = self._encode(name)
        missing = np.array(list(map(is_missing, cells)))
        if missing.any():
            raise self.error(int(missing[codes].argmax()), f"the {name} is missing")
        return cells, codes

    def texts(self, name: str) -> tuple[list[str], Ints]:
        """A column's distinct cells as text, and each row's position among them."""
        cells, codes = self._encode(name)
        return ["" if is_blank(x) else unguard(str(x).strip()) for x in cells], codes

    def groups(self, name: str) -> tuple[list[Label], Ints]:
        """A column's ids in the order in which they first appear, and each row's place there."""
        cells, codes = self._encode_ids(name)
        labels = parse_cells(cells)
        number: dict[Label, int] = {}
        for code in np.argsort(np.unique(codes, return_index=True)[1]).tolist():
            number.setdefault(labels[code], len(number))
        return list(number), np.array([number[label] for label in labels], np.int64)[codes]

    def labels(
        self, *names: str, literal: bool = False, tuples: bool = True, may_be_blank: str = ""
    ) -> tuple[Labels, list[Ints]]:
        """The `new_labels` of these columns, and the columns as indices into them.

        In the one that `may_be_blank`, an empty cell gives -1.
        """
        encoded = [self._encode(x) if x == may_be_blank else self._encode_ids(x) for x in names]
        cells = list(dict.fromkeys(itertools.chain(*(used for used, _ in encoded))))
        cells = list(itertools.filterfalse(is_missing, cells)) if may_be_blank else cells
        labels, found = new_labels(cells, literal, tuples)
        index = dict(zip(cells, found, strict=True))
        columns: list[Ints] = [
            np.array([index.get(x, -1) for x in used], np.int32)[codes] for used, codes in encoded
        ]
        for i, reason in mistyped(labels, literal):
            for name, column in zip(names, columns, strict=True):
                self._refuse(name, column == i, reason)
        return labels, columns

    def indices(self, name: str, labels: Labels, allow_blank: bool = False) -> Ints:
        """A column as indices into known labels. An empty cell that is allowed gives -1."""
        cells, codes = self._encode(name)
        found = np.array(find_labels(labels, cells), np.int32)
        bad = found < 0
        if allow_blank and bad.any():
            bad &= ~np.array(list(map(is_missing, cells)))
        if bad.any():
            row = int(bad[codes].argmax())
            if is_missing(cells[codes[row]]):
                raise self.error(row, f"the {name} is missing")
            label, known = parse_cells(cells)[codes[row]], f"{labels[0]!r} to {labels[-1]!r}"
            if found[codes[row]] == AMBIGUOUS:
                raise self.error(row, f"{name} {cells[codes[row]]!r} could mean several labels")
            raise self.error(row, f"{name} {label!r} is not among the model's, {known}")
        return found[codes]


def _flag(cell: Any) -> Any:
    if isinstance(cell, str):
        return _FLAGS.get(cell.strip().lower(), parse_number(cell.strip()))
    return cell is not None and cell


def _floats(text: Any) -> Floats:
    return np.asarray(as_numpy(pc.cast(text, pa.float64()).combine_chunks()))


def as_numpy(array: Any) -> Any:
    """A read-only view. Arrow's own conversions, to NumPy or from Python, would import pandas."""
    return np.from_dlpack(array)


def has_any(column: Any, characters: bytes) -> bool:
    """Whether any cell has one of these characters. It is far quicker than a search by cell."""
    for chunk in column.chunks:
        data = bytes(chunk.buffers()[2] or b"")
        if any(character in data for character in characters):
            return True
    return False
