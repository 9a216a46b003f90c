"""CSV files as people save them. Models, policies and logs are all read through `Sheet`."""

import csv
import difflib
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from oce_envs.arrays import Bools, Floats, Ints
from oce_envs.model.domain import Label, Labels
from oce_envs.model.labels import NUMBER, ascending, find_labels, fold, guard, parse_label
from oce_envs.storage import MAX_ENTRIES, PathLike, existing_file

_SYNONYMS = {
    "idstatefrom": "state",
    "idstate": "state",
    "idaction": "action",
    "idstateto": "next_state",
    "nextstate": "next_state",
    "prob": "probability",
    "done": "terminated",
    "terminal": "terminated",
    "end": "terminated",
    "ends": "terminated",
}
_SEPARATORS = ",;\t|"
_HEADER_LINES = 100
_TRUE, _FALSE = ("1", "1.0", "true", "yes", "t", "y"), ("0", "0.0", "false", "no", "f", "n", "")
_MISSING = {"", "nan", "n/a", "#n/a"}


class Sheet:
    """The named columns of a CSV file, as text, with errors that give the line."""

    def __init__(self, path: PathLike, required: Sequence[str], optional: Sequence[str] = ()):
        self.path = existing_file(path)
        try:
            self._separator, self._header_line, header = self._find_header(required)
            names = [_column_name(cell) for cell in header]
            wanted = [name for name in (*required, *optional) if name in names]
            for name in wanted:
                if names.count(name) > 1:
                    raise ValueError(f"{path}, line {self._header_line}: two columns mean {name}")
            self.other_columns = [
                cell.strip() for cell, n in zip(header, names, strict=True) if n and n not in wanted
            ]
            self._check_spelling([name for name in optional if name not in wanted])
            self._check_length(len(required))
            self._positions = [names.index(name) for name in wanted]
            self._columns = dict(zip(wanted, self._parse(len(header)), strict=True))
        except UnicodeDecodeError:
            raise ValueError(f"{path} is not UTF-8 text; save it as 'CSV UTF-8'") from None
        except csv.Error as error:
            raise ValueError(f"{path} is not a CSV file: {error}") from None
        if len(self) == 0:
            raise ValueError(f"{path} has no rows below its header")

    def __len__(self) -> int:
        return len(next(iter(self._columns.values())))

    def __contains__(self, name: str) -> bool:
        return name in self._columns

    def _find_header(self, required: Sequence[str]) -> tuple[str, int, list[str]]:
        """The header is the first line that has every required name, under any separator."""
        fewest = list(required)
        with self.path.open(encoding="utf-8-sig", newline="") as file:
            for number in range(1, _HEADER_LINES + 1):
                line = file.readline(1 << 16)
                for separator in _SEPARATORS:
                    cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
                    names = {_column_name(cell) for cell in cells}
                    missing = [name for name in required if name not in names]
                    if not missing:
                        return separator, number, cells
                    fewest = min(fewest, missing, key=len)
        raise ValueError(
            f"{self.path} has no header with the columns {', '.join(required)} "
            f"(missing: {', '.join(fewest)})"
        )

    def _check_spelling(self, absent: Sequence[str]) -> None:
        """To pass over a misspelt optional column would silently change the result."""
        meanings = {name: name for name in absent} | {
            word: name for word, name in _SYNONYMS.items() if name in absent
        }
        for cell in self.other_columns:
            if near := difflib.get_close_matches(_column_name(cell), meanings, 1, 0.8):
                raise ValueError(
                    f"{self.path}, line {self._header_line}: is the column {cell!r} meant as "
                    f"{meanings[near[0]]!r}? Name it so, or remove it"
                )

    def _check_length(self, n_columns: int) -> None:
        if self.path.stat().st_size < 2 * n_columns * MAX_ENTRIES:
            return
        rows = -self._header_line
        with self.path.open("rb") as file:
            while block := file.read(1 << 22):
                rows += int(np.count_nonzero(np.frombuffer(block, np.uint8) == ord("\n")))
                if rows > MAX_ENTRIES:
                    raise ValueError(f"{self.path} is past the limit of {MAX_ENTRIES:,} rows")

    def _parse(self, width: int) -> list[Any]:
        def on_ragged(row: Any) -> str:
            return "error" if row.text.strip(f'{self._separator}" \t') else "skip"

        names = [str(position) for position in self._positions]
        try:
            table = pyarrow.csv.read_csv(
                pa.OSFile(str(self.path)),
                pyarrow.csv.ReadOptions(
                    skip_rows=self._header_line,
                    column_names=[str(position) for position in range(width)],
                    use_threads=False,
                ),
                pyarrow.csv.ParseOptions(
                    delimiter=self._separator,
                    newlines_in_values=True,
                    invalid_row_handler=on_ragged,
                ),
                pyarrow.csv.ConvertOptions(
                    column_types=dict.fromkeys(names, pa.string()), include_columns=names
                ),
            )
        except pa.ArrowInvalid as error:
            records = 0
            for line, cells in self._records():
                records += 1
                if len(cells) != width:
                    raise ValueError(
                        f"{self.path}, line {line}: {len(cells)} fields, but the header has {width}"
                    ) from None
            reason = error if records else "it has no rows below its header"
            raise ValueError(f"cannot read {self.path}: {reason}") from None
        # Quotes that follow a space reach us as part of the cell.
        columns = [pc.utf8_trim(column, ' \t\u00a0"') for column in table.columns]
        filled = pc.not_equal(columns[0], "")
        for column in columns[1:]:
            filled = pc.or_(filled, pc.not_equal(column, ""))
        return columns if pc.all(filled).as_py() else [c.filter(filled) for c in columns]

    def _records(self) -> Iterator[tuple[int, list[str]]]:
        """The line and the cells of each row. This is slow, and serves only error messages."""
        with self.path.open(encoding="utf-8-sig", newline="") as file:
            body = itertools.islice(file, self._header_line, None)
            reader = csv.reader(body, delimiter=self._separator)
            for cells in reader:
                short = len(cells) <= max(self._positions)
                if "".join(cells if short else (cells[i] for i in self._positions)).strip():
                    yield self._header_line + reader.line_num, cells

    def error(self, row: int, message: str) -> ValueError:
        line, _ = next(itertools.islice(self._records(), int(row), None))
        return ValueError(f"{self.path}, line {line}: {message}")

    def _refuse(self, name: str, bad: Any, reason: str) -> None:
        row = pc.index(bad, True).as_py()
        if row >= 0:
            raise self.error(row, f"{name} {self._columns[name][row].as_py()!r} {reason}")

    def numbers(self, *names: str, blank: str = "") -> list[Floats]:
        """Columns of finite numbers, which share a decimal mark. `blank` fills empty cells."""
        comma = self._has_decimal_comma()
        found = []
        for name in names:
            text = self._columns[name]
            if comma:
                text = pc.replace_substring(text, ",", ".")
            try:
                numbers = pc.cast(text, pa.float64())
            except pa.ArrowInvalid:
                text = pc.replace_substring(text, "\u2212", "-")
                text = pc.replace_substring_regex(text, r"\s*%$", "e-2")
                text = pc.if_else(pc.equal(text, ""), blank, text)
                malformed = pc.invert(pc.match_substring_regex(text, NUMBER))
                self._refuse(name, malformed, "is not a number")
                numbers = pc.cast(text, pa.float64())
            self._refuse(name, pc.invert(pc.is_finite(numbers)), "is not a finite number")
            found.append(numbers.to_numpy())
        return found

    def _has_decimal_comma(self) -> bool:
        """Refuse a file in which a mark could separate either decimals or thousands."""
        numeric = {n: c for n, c in self._columns.items() if n in ("probability", "reward")}

        def marked(mark: str) -> dict[str, Any]:
            masks = {name: pc.match_substring(text, mark) for name, text in numeric.items()}
            return {name: mask for name, mask in masks.items() if pc.any(mask).as_py()}

        commas = marked(",")
        if not commas and self._separator == ",":
            return False
        points = marked(".")
        if commas and points:
            name = next(iter(commas))
            self._refuse(name, commas[name], "has a comma, but the file also uses decimal points")
        grouped = r"^[+\-\x{2212}]?[1-9]\d{0,2}([.,]\d{3})+$"
        cells = commas or points
        if cells and all(
            pc.all(pc.match_substring_regex(numeric[name].filter(mask), grouped)).as_py()
            for name, mask in cells.items()
        ):
            name = next(iter(cells))
            self._refuse(name, cells[name], "is ambiguous: drop the mark, or add a decimal digit")
        return bool(commas)

    def flags(self, name: str) -> Bools:
        """A column of true and false. An empty cell, or an absent column, is false."""
        if name not in self:
            return np.zeros(len(self), bool)
        text = pc.utf8_lower(self._columns[name])
        unknown = pc.invert(pc.is_in(text, pa.array(_TRUE + _FALSE)))
        self._refuse(name, unknown, "must be true or false, or 1 or 0")
        return np.asarray(pc.is_in(text, pa.array(_TRUE)))

    def _encode(self, name: str) -> tuple[list[Label], Ints]:
        """A column's distinct labels, and each row's position among them."""
        encoded = pc.dictionary_encode(self._columns[name]).combine_chunks()
        texts, codes = encoded.dictionary.to_pylist(), encoded.indices.to_numpy()
        for code, text in enumerate(texts):
            if text.lower() in _MISSING:
                raise self.error(int((codes == code).argmax()), f"the {name} is missing")
        return [parse_label(text) for text in texts], codes

    def labels(self, *names: str) -> tuple[Labels, list[Ints]]:
        """The labels that these columns use, ascending, and the columns as indices into them."""
        encoded = {name: self._encode(name) for name in names}
        distinct = {label for used, _ in encoded.values() for label in used}
        labels = tuple(sorted(distinct, key=ascending))
        spellings: dict[Label, Label] = {}
        for label in labels:
            if (other := spellings.setdefault(fold(label), label)) != label:
                for name in names:
                    unsure = pc.equal(self._columns[name], str(label))
                    self._refuse(name, unsure, f"differs only in letter case from {other!r}")
        return labels, [self._look_up(name, labels, *encoded[name]) for name in names]

    def indices(self, name: str, labels: Labels) -> Ints:
        """A column as indices into known labels."""
        return self._look_up(name, labels, *self._encode(name))

    def _look_up(self, name: str, labels: Labels, used: list[Label], codes: Ints) -> Ints:
        found = np.array(find_labels(labels, used), np.int32)[codes]
        if found.min() < 0:
            row = int(found.argmin())
            known = f"{labels[0]!r} to {labels[-1]!r}"
            raise self.error(row, f"{name} {used[codes[row]]!r} is not among the model's, {known}")
        return found


def write_sheet(path: Path, columns: Mapping[str, Iterable[Any]]) -> None:
    """Write columns of Python values, in which text stays text."""
    with path.open("w", encoding="utf-8", newline="") as file:
        # Quoted text stays one cell in a spreadsheet that splits on semicolons too.
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
        for row in itertools.chain([columns], zip(*columns.values(), strict=True)):
            writer.writerow(map(guard, row))


def _column_name(cell: str) -> str:
    name = re.sub(r"[\W_]", "", cell.lower())
    return _SYNONYMS.get(name, name)
