"""The sources of a `Table`: a CSV file as people save it, or columns in memory."""

import csv
import functools
import itertools
import numbers
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sized
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from oce_envs.arrays import Ints
from oce_envs.checks import MAX_ENTRIES, PathLike
from oce_envs.core.frames import as_cell, is_frame, named_columns
from oce_envs.core.spelling import is_blank, spell
from oce_envs.data.files import existing_file
from oce_envs.data.headers import SAMPLE, Layout
from oce_envs.data.table import REWARDS, Table, as_numpy, has_any

_SEPARATORS = ",;\t|"
_HEADER_LINES = 100
_SPACES = " \t\u00a0"
_NUMERIC = re.compile(r'[\s"]*[+\-\u2212]?[.,]?\d[\d.,eE+\-]*(\s*/\s*\d+)?[\s%"]*')


def open_table(source: Any, layout: Layout, name: str) -> Table:
    """A CSV file, or else a data frame or a dict of columns, which messages call `name`."""
    if isinstance(source, str | os.PathLike):
        return CsvTable(source, layout)
    return FrameTable(source, layout, name)


class CsvTable(Table):
    """The named columns of a CSV file, as text, with errors that give the line."""

    def __init__(self, path: PathLike, layout: Layout):
        self.path = existing_file(path)
        self.source = str(path)
        try:
            self._separator, self._header_line, header = self._find_header(layout)
            positions, self.other_columns = layout.match(
                header, f"{path}, line {self._header_line}"
            )
            self._check_length(len(layout.required))
            self._numeric = [name for name in ("probability", *REWARDS) if name in positions]
            self._n_columns, self._positions = len(header), list(positions.values())
            unread = layout.unread(header, positions)
            columns, rest = self._read_columns(unread)
            self._columns = dict(zip(positions, columns, strict=True))
            self.unread = [(header[i], _filled(x)) for i, x in zip(unread, rest, strict=True)]
        except UnicodeDecodeError:
            raise ValueError(f"{path} is not UTF-8 text; save it as 'CSV UTF-8'") from None
        except csv.Error as error:
            raise ValueError(f"{path} is not a CSV file: {error}") from None
        self._expect_points = self._separator == ","
        if len(self) == 0:
            raise ValueError(f"{path} has no rows below its header")

    def _find_header(self, layout: Layout) -> tuple[str, int, list[str]]:
        """The header is the first line that has every required name, under any separator."""
        fewest = layout.missing([])
        with self.path.open(encoding="utf-8-sig", newline="") as file:
            for number in range(1, _HEADER_LINES + 1):
                line = file.readline(1 << 16)
                for separator in _SEPARATORS:
                    cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
                    missing = layout.missing(cells)
                    if not missing:
                        return separator, number, cells
                    fewest = min(fewest, missing, key=len)
        raise ValueError(
            f"{self.path} has no header with the columns {', '.join(layout.required)} "
            f"(missing: {', '.join(fewest)})"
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

    def _read_columns(self, others: list[int]) -> tuple[list[Any], list[Any]]:
        """The columns that are read, as trimmed text, and `others` as bytes, without empty rows."""

        def on_ragged(row: Any) -> str:
            return "error" if row.text.strip(f'{self._separator}" \t') else "skip"

        names = [str(position) for position in range(self._n_columns)]
        wanted = [names[position] for position in self._positions]
        try:
            table = pyarrow.csv.read_csv(
                pa.OSFile(str(self.path)),
                pyarrow.csv.ReadOptions(
                    skip_rows=self._header_line, column_names=names, use_threads=False
                ),
                pyarrow.csv.ParseOptions(
                    delimiter=self._separator,
                    newlines_in_values=True,
                    invalid_row_handler=on_ragged,
                ),
                pyarrow.csv.ConvertOptions(
                    column_types=dict.fromkeys(names, pa.binary())
                    | dict.fromkeys(wanted, pa.string())
                ),
            )
        except pa.ArrowInvalid as error:
            reason = error if self._check_records() else "it has no rows below its header"
            raise ValueError(f"cannot read {self.path}: {reason}") from None
        if any(has_any(column, b"\n\r") for column in table.columns):
            self._check_records()
        columns = [_trim(table[name]) for name in wanted]
        rest = [table.column(position) for position in others]
        if pc.all(_is_filled(columns[0])).as_py():
            return columns, rest
        filled = functools.reduce(pc.or_, map(_is_filled, columns))
        return [c.filter(filled) for c in columns], [c.filter(filled) for c in rest]

    def _records(self) -> Iterator[tuple[int, list[str]]]:
        """The line and the cells of each row that is not empty.

        Arrow is far faster, but knows no lines, so this serves checks and error messages.

        A quoted cell may have several lines. But a stray quote also starts such a cell, and the
        rows up to the next quote vanish into it. So a cell that takes in a row is an error.
        """
        start, rows = self._header_line + 1, 0

        def lines(body: Iterator[str]) -> Iterator[str]:
            nonlocal rows
            first = ""
            for number, line in enumerate(body, start):
                if number == start:
                    first = line
                else:
                    rows += self._is_row(line) + (number == start + 1 and self._is_row(first))
                    if rows > 1:
                        raise self._stray_quote(start)
                yield line

        with self.path.open(encoding="utf-8-sig", newline="") as file:
            body = itertools.islice(file, self._header_line, None)
            reader = csv.reader(lines(body), delimiter=self._separator)
            for cells in reader:
                short = len(cells) <= max(self._positions)
                if "".join(cells if short else (cells[i] for i in self._positions)).strip():
                    yield start, cells
                elif rows:
                    raise self._stray_quote(start)
                start, rows = self._header_line + reader.line_num + 1, 0

    def _check_records(self) -> int:
        """Refuse stray quotes and rows with too many or too few cells, and count the rows."""
        count = 0
        for line, cells in self._records():
            count += 1
            if len(cells) != self._n_columns:
                split = any(cell.count("(") > cell.count(")") for cell in cells)
                advice = '. Put a tuple in quotes, with no space before them: "(1, 2)"'
                raise ValueError(
                    f"{self.path}, line {line}: {len(cells)} fields, "
                    f"but the header has {self._n_columns}{advice if split else ''}"
                )
        return count

    def _is_row(self, line: str) -> bool:
        """Whether a line would pass for a row by itself, unlike a line of prose."""
        cells = line.split(self._separator)
        if not self._numeric:
            return len(cells) >= self._n_columns
        numbers = sum(bool(_NUMERIC.fullmatch(cell)) for cell in cells)
        return len(cells) > max(self._positions) and numbers >= len(self._numeric)

    def _stray_quote(self, line: int) -> ValueError:
        return ValueError(
            f'{self.path}, line {line}: a quote (") opens a cell that takes in the rows below '
            "it. Close the quote or, if it is a ditto mark, remove it"
        )

    def is_as_written(self) -> bool:
        """Whether the header and the numbers are spelt just as `write_csv_table` spells them."""
        with self.path.open("rb") as file:
            header = file.readline(1 << 16).rstrip(b"\r\n")
        names = (name.replace('"', '""') for name in self._columns)
        return header == ",".join(f'"{name}"' for name in names).encode() and all(
            re.fullmatch(r"-?\d+(\.\d+|(\.\d+)?e[+-]\d+)", text)
            for name in self._numeric
            for text in self._columns[name][:1000].to_pylist()
        )

    def error(self, row: int, message: str) -> ValueError:
        """An error that names the file, and the line of this row."""
        line, _ = next(itertools.islice(self._records(), int(row), None))
        return ValueError(f"{self.path}, line {line}: {message}")

    def _encode(self, name: str) -> tuple[list[Any], Ints]:
        encoded = pc.dictionary_encode(self._columns[name]).combine_chunks()
        return encoded.dictionary.to_pylist(), as_numpy(encoded.indices)

    def _numbers_or_text(self, name: str) -> Any:
        return self._columns[name]


def _is_filled(column: Any) -> Any:
    return pc.cast(pc.binary_length(column), pa.bool_())


def _filled(column: Any) -> list[str]:
    """The first cells of a column of bytes that are not empty. A note need not be UTF-8."""
    cells = column.filter(_is_filled(column))[:SAMPLE].to_pylist()
    return [cell.decode(errors="replace") for cell in cells]


def _trim(column: Any) -> Any:
    """Cells without the spaces around them. Quotes that follow a space are still in the cell."""
    if has_any(column, b'"'):
        quoted = f'^[{_SPACES}]+"(.*)"[{_SPACES}]*$'
        inside = pc.replace_substring(pc.replace_substring_regex(column, quoted, r"\1"), '""', '"')
        column = pc.if_else(pc.match_substring_regex(column, quoted), inside, column)
    return pc.utf8_trim(column, _SPACES) if has_any(column, _SPACES.encode()) else column


class FrameTable(Table):
    """A data frame of pandas or Polars, or a dict of columns.

    Each column is kept as a NumPy array, of numbers or of Python objects. NaN and null are empty.
    `to_label` gives the label of a cell that is not hashable, such as a `Dict` observation.
    """

    def __init__(
        self, frame: Any, layout: Layout, source: str, to_label: Callable[[Any], Any] | None = None
    ):
        self._to_label = to_label
        self.source = source
        self._index = frame.index if is_frame(frame) else None
        named = named_columns(frame, layout.meaning)
        headings = [heading for heading, _ in named]
        if missing := layout.missing(headings):
            raise ValueError(
                f"{source} needs the columns {', '.join(layout.required)} "
                f"(missing: {', '.join(missing)})"
            )
        positions, self.other_columns = layout.match(headings, source)
        columns = {name: named[position][1] for name, position in positions.items()}
        self._check_lengths(columns)
        self._columns = {name: _as_array(column) for name, column in columns.items()}
        self._encoded: dict[str, tuple[list[Any], Ints]] = {}
        self._rows: Ints | None = None
        self._drop_empty_rows()
        self.unread = [
            (str(headings[i]), self._filled(named[i][1]))
            for i in layout.unread(headings, positions)
        ]
        if len(self) == 0:
            raise ValueError(f"{source} has no rows")

    def _check_lengths(self, columns: Mapping[str, Any]) -> None:
        for name, column in columns.items():
            single = isinstance(column, str | Mapping | set) or getattr(column, "ndim", 1) == 0
            if single or not isinstance(column, Sized):
                raise ValueError(f"{name} must be a column of {self.source}, not {column!r:.60}")
        (first, size), *others = ((name, len(column)) for name, column in columns.items())
        for name, other in others:
            if other != size:
                raise ValueError(
                    f"{self.source}: {name} has {other:,} entries, but {first} has {size:,}"
                )
        if size > MAX_ENTRIES:
            raise ValueError(f"{self.source} is past the limit of {MAX_ENTRIES:,} rows")

    def _drop_empty_rows(self) -> None:
        if len(self) == 0 or any(c.dtype.kind in "biu" for c in self._columns.values()):
            return
        empty = np.ones(len(self), bool)
        for name, column in self._columns.items():
            empty &= np.isnan(column) if column.dtype.kind == "f" else self.blanks(name)
            if not empty.any():
                return
        self._rows = np.flatnonzero(~empty)
        self._columns = {name: column[self._rows] for name, column in self._columns.items()}
        self._encoded.clear()

    def _filled(self, column: Any) -> list[str]:
        array = _as_array(column)
        array = array if self._rows is None else array[self._rows]
        cells = map(as_cell, array[~np.isnan(array)] if array.dtype.kind == "f" else array)
        return [
            str(spell(x)) for x in itertools.islice((x for x in cells if not is_blank(x)), SAMPLE)
        ]

    def error(self, row: int, message: str) -> ValueError:
        """Rows count from 0. An index of pandas that says otherwise is given too."""
        row = int(row if self._rows is None else self._rows[row])
        key = row if self._index is None else as_cell(self._index[row])
        also = "" if key == row else f" (index {key!r})"
        return ValueError(f"row {row}{also} of {self.source}: {message}")

    def array(self, name: str) -> Any:
        """A column as it is stored."""
        return self._columns[name]

    def _encode(self, name: str) -> tuple[list[Any], Ints]:
        if name not in self._encoded:
            self._encoded[name] = self._distinct(name)
        return self._encoded[name]

    def _distinct(self, name: str) -> tuple[list[Any], Ints]:
        column = self._columns[name]
        if column.dtype.kind == "b":
            column = column.view(np.uint8)
        if column.dtype != object:
            column = np.ascontiguousarray(column, column.dtype.newbyteorder("="))
            kind, buffers = pa.from_numpy_dtype(column.dtype), [None, pa.py_buffer(column)]
            encoded = pa.Array.from_buffers(kind, column.size, buffers).dictionary_encode()
            cells = as_numpy(encoded.dictionary).astype(self._columns[name].dtype).tolist()
            is_whole = column.dtype.kind != "f"
            return cells if is_whole else list(map(as_cell, cells)), as_numpy(encoded.indices)
        index: dict[Any, int] = {}
        codes = []
        for row, given in enumerate(column):
            cell = tuple(given) if type(given) is list else given
            try:
                codes.append(index.setdefault(cell, len(index)))
            except TypeError:
                codes.append(index.setdefault(self._hashable(name, row, given), len(index)))
        return list(map(as_cell, index)), np.array(codes, np.int32)

    def _hashable(self, name: str, row: int, cell: Any) -> Any:
        try:
            hash(label := as_cell(cell))
            return label
        except TypeError:
            fault = f"{name} {cell!r:.60} is not hashable; use a number, text or a tuple"
        if self._to_label is not None:
            try:
                return self._to_label(cell)
            except ValueError as error:
                fault = str(error)
        raise self.error(row, fault) from None

    def _numbers_or_text(self, name: str) -> Any:
        column = self._columns[name]
        if column.dtype != object:
            return column.astype(np.float64, copy=False)
        cells, codes = self._encode(name)
        if all(cell is None or isinstance(cell, numbers.Real) for cell in cells):
            return np.array(cells, np.float64)[codes]
        texts = ["" if is_blank(cell) else str(cell).strip() for cell in cells]
        return pa.chunked_array([pa.array(texts).take(codes)])


def _as_array(column: Any) -> Any:
    """A vector of numbers if the column holds nothing else, and otherwise one of objects."""
    if hasattr(column, "dtype") or all(
        issubclass(kind, int | float | np.number | np.bool_) for kind in set(map(type, column))
    ):
        array = np.asarray(column)
        if array.ndim == 1 and array.dtype.kind in "biuf":
            return array.astype(np.float64, copy=False) if array.dtype.kind == "f" else array
    for method in ("to_list", "tolist"):
        if hasattr(column, method):
            return np.fromiter(getattr(column, method)(), object, len(column))
    return np.fromiter(column, object, len(column))
