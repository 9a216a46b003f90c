"""Labels as the cells of a table: all that we know of how an id is written and read.

- `spell` and `guard` write a label, and `parse_label` reads one.
- `new_labels` reads the ids that define a model. It is strict, since a slip would add a state.
- `find_labels` reads the ids of a policy or a log. They name known labels, so they may be looser.
"""

import ast
import numbers
import re
import unicodedata
import warnings
from collections.abc import Iterable, Iterator, Sequence
from decimal import Decimal
from typing import Any

import numpy as np

from oce_envs.core.frames import as_cell
from oce_envs.core.labels import Label, Labels, flat_types
from oce_envs.core.spaces import SpaceLabels

_INTEGER = re.compile(r"([+-]?[0-9]+)([.,]0{1,2})?")
_PLAIN_INTEGER = re.compile(r"0|-?[1-9][0-9]*")
_FORMULA = re.compile(r"'*[=+\-@\t\r]")
_INTEGERS = re.compile(r"\((0|-?[1-9][0-9]{0,17})(, ?(0|-?[1-9][0-9]{0,17}))+\)")
_NUMPY_SCALAR = re.compile(r"\bnp\.(?:\w+\(([^()]*)\)|(True|False)_)")
_LONGEST_TUPLE = 10_000
"""The number of characters above which text is never read as a tuple."""
UNKNOWN, AMBIGUOUS = -1, -2
NUMBER = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"
_FLOAT = re.compile(r"[+-]?[0-9]+([.,][0-9]+)?([eE][+-][0-9]{1,2})?")
_PADDED = re.compile(r"[+-]?0[0-9]")
_THOUSANDS = re.compile(r"[+-]?[1-9][0-9]{0,2}[.,]000")
_GROUPED = re.compile(r"[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}")
_THREE_DECIMALS = re.compile(r".*\.[0-9]{3}")
_DECIMAL = re.compile(r"[+-]?([0-9]+[.,]?[0-9]*|\.[0-9]+)(e[+-][0-9]{1,3})?")
_TOKEN = re.compile(r"""\s*('[^']*'|"[^"]*"|[()\[\]{},;]|[^()\[\]{},;]+)""")
_CLOSING = {"(": ")", "[": "]", "{": "}"}
_WORDS = {"true": 1, "false": 0}
_DEEPEST = 50
# Full-width characters, no-break and wide spaces, and the typographic minus.
_LOOK_ALIKES = {code + 0xFEE0: code for code in range(0x21, 0x7F)} | str.maketrans(
    "\u00a0\u3000\u2212", "  -"
)
_MISSING = {"", '"', "nan", "n/a", "#n/a"}
_SPREADSHEET_ERRORS = {"#DIV/0!", "#NAME?", "#NULL!", "#NUM!", "#REF!", "#SPILL!", "#VALUE!"}


def spell(label: Label) -> Any:
    """What a CSV file holds for a label: a number or text. A named tuple is a plain one there."""
    return label if type(label) in (int, float, str) else str(_unnamed(label))


def _unnamed(label: Label) -> Label:
    if isinstance(label, tuple):
        return tuple(map(_unnamed, label))
    return label.item() if isinstance(label, np.generic) else label


def printable(text: str) -> str:
    """The text with its control characters spelt out, for a terminal or a figure.

    Args:
        text: A user's text.
    """
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def guard(cell: Any) -> Any:
    """Text that a spreadsheet would run as a formula gets a leading quote."""
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell


def unguard(text: str) -> str:
    return text[1:] if text.startswith("'") and _FORMULA.match(text) else text


def parse_label(text: str, tuples: bool = True) -> Label:
    """The integer or the tuple that the text spells as Python does, or else `parse_name`'s text."""
    if match := _INTEGER.fullmatch(text):
        return int(match[1])
    name = parse_name(text)
    if tuples and name.startswith("(") and name.endswith(")") and len(name) <= _LONGEST_TUPLE:
        return _parse_tuple(name)
    return name


def parse_name(text: str) -> str:
    """The text in Unicode's composed form, without the quote that `guard` adds."""
    return unguard(unicodedata.normalize("NFC", text))


def _parse_tuple(text: str) -> Label:
    if _INTEGERS.fullmatch(text):
        return tuple(map(int, text[1:-1].split(",")))
    try:
        with warnings.catch_warnings(action="ignore"):  # The parser warns of odd text.
            value = ast.literal_eval(_without_numpy(text))
        hash(value)
    except (MemoryError, RecursionError, SyntaxError, TypeError, ValueError):
        return text
    return value if isinstance(value, tuple) else text


def _without_numpy(text: str) -> str:
    """`(1, 2)` for `(np.int64(1), np.int64(2))`, which is how a tuple of NumPy's numbers prints."""
    return _NUMPY_SCALAR.sub(r"\1\2", text)


def parse_number(text: str) -> Decimal | None:
    """The exact value of a number as programs print it, with either decimal mark."""
    return Decimal(text.replace(",", ".")) if _FLOAT.fullmatch(text) else None


def as_keys(values: list[Any], labels: Labels) -> list[Any]:
    """Whole numbers as integers, since a frame may hold them as floats or, in a header, as text."""
    names = {label for label in labels if isinstance(label, str)}

    def key(value: Any) -> Any:
        if isinstance(value, str):
            return value if value in names else parse_label(value)
        return as_cell(value)

    return [key(value) for value in values]


def is_blank(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip())


def is_missing(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str) and cell.strip().lower() in _MISSING)


def new_labels(cells: Sequence[Any], literal: bool, tuples: bool) -> tuple[Labels, list[int]]:
    """The labels that the cells define, ascending, and the index of each cell's label.

    `literal` is for a file that we wrote, in which `1.000` is a name, since we write the number as
    `1`. Without `tuples`, text that spells a tuple stays text.
    """
    parsed = parse_cells(cells, not literal, tuples)
    labels = tuple(ascending(list(dict.fromkeys(parsed))))
    return labels, list(map(_positions(labels).__getitem__, parsed))


def parse_cells(cells: Sequence[Any], long_floats: bool = True, tuples: bool = True) -> list[Label]:
    """The labels of one set of ids. Text is parsed, and any other cell is its own label.

    A frame may hold 0.5 in one column and "0.5" in another, so text that spells a cell means it.
    """
    texts = [cell.strip() for cell in cells if isinstance(cell, str)]
    if not texts:
        return list(cells)
    values = {str(spell(cell)): cell for cell in cells if not isinstance(cell, str)}
    parsed = map(values.get, texts, _parse_texts(texts, long_floats, tuples))
    return [next(parsed) if isinstance(cell, str) else cell for cell in cells]


def _parse_texts(texts: Sequence[str], long_floats: bool, tuples: bool) -> list[Label]:
    """The labels of one set of ids, in which a spelling can depend on the others.

    `01` is the number 1, unless that would merge it with another id. With `long_floats`,
    `1.00000000` and `1.0e+00` are 1 too, unless other ids are fractions.
    """
    if all(map(_PLAIN_INTEGER.fullmatch, texts)):
        return list(map(int, texts))
    labels = [parse_label(text, tuples) for text in texts]
    if long_floats:
        for i, number in _long_floats(texts, labels).items():
            labels[i] = number
    padded = {i for i, text in enumerate(texts) if _PADDED.match(text)}
    if padded:
        spellings = {(label, texts[i] if i in padded else "") for i, label in enumerate(labels)}
        if len(spellings) > len(set(labels)):
            return [
                parse_name(texts[i]) if i in padded else label for i, label in enumerate(labels)
            ]
    return labels


def _long_floats(texts: Sequence[str], labels: Labels) -> dict[int, int]:
    """The position and the value of each whole number that `parse_label` leaves as text."""
    numbers = {
        i: number
        for i, label in enumerate(labels)
        if isinstance(label, str) and (number := parse_number(texts[i])) is not None
    }
    if any(number != int(number) for number in numbers.values()):
        return {}
    # Among ids such as 999, 1.000 is a thousand.
    three_decimals = all(text.endswith(".000") for text in texts)
    return {
        i: int(number)
        for i, number in numbers.items()
        if three_decimals or not _THOUSANDS.fullmatch(texts[i])
    }


def mistyped(labels: Labels, literal: bool) -> Iterator[tuple[int, str]]:
    """The names that would add a state or an action that nobody meant, each with the reason."""
    spellings: dict[str, Label] = {}
    known = set(labels)
    for i, label in enumerate(labels):
        if not isinstance(label, str):
            continue
        if (other := spellings.setdefault(label.casefold(), label)) != label:
            yield i, f"differs only in letter case from {other!r}"
        if literal:
            continue
        if label in _SPREADSHEET_ERRORS:
            yield i, "is a spreadsheet's error"
        if (plain := _plain_characters(label)) != label and (other := parse_label(plain)) in known:
            yield i, f"looks like {other!r}, but is typed with other characters"


def ascending(labels: Labels) -> list[Label]:
    """Numbers, then tuples as Python sorts them, then names, in which "s2" comes before "s10"."""
    return sorted(labels, key=None if flat_types(labels) == {int} else _rank)


def _rank(label: Label) -> tuple[Any, ...]:
    if not isinstance(label, str):
        return _by_value(label)
    if re.match(NUMBER, label):
        return 0, float(label), label
    parts = re.split(r"([0-9]+)", label.casefold())
    return 2, [int(part) if i % 2 else part for i, part in enumerate(parts)], label


def _by_value(label: Label) -> tuple[Any, ...]:
    if isinstance(label, int | float | numbers.Real | Decimal):
        return 0, label, ""
    if isinstance(label, tuple):
        return 1, list(map(_by_value, label))
    return 3, str(label)


def find_labels(labels: Labels, cells: Sequence[Any]) -> list[int]:
    """The index of the label that each cell names, or else `UNKNOWN` or `AMBIGUOUS`.

    A label that equals the cell, or that is spelt just like its text, comes first. Failing that,
    letter case and the way in which a number or a tuple is written may differ.
    """
    if isinstance(labels, SpaceLabels):
        return [_find_in_space(labels, cell) for cell in cells]
    texts = [cell for cell in cells if isinstance(cell, str)]
    equal = _positions(labels) if len(texts) < len(cells) else {}
    spelt = _positions(str(spell(label)) for label in labels) if texts else {}
    found = [spelt.get(parse_name(c)) if isinstance(c, str) else equal.get(c) for c in cells]
    if None not in found:
        return [i for i in found if i is not None]
    loose = _positions(map(_loose_key, labels))
    printed = _positions(map(str, labels))  # A named tuple prints with the names of its fields.
    three_decimals = all(map(_THREE_DECIMALS.fullmatch, texts))

    def match(cell: Any) -> int:
        if not isinstance(cell, str):
            return UNKNOWN if cell is None else loose.get(_loose_key(cell), UNKNOWN)
        text = cell.strip()
        if not text:
            return UNKNOWN
        if text in printed:
            return printed[text]
        keys = [_loose_key(text), _split_tuple(text)]
        # Among ids such as 999, 1.250 may be a number above a thousand.
        if _GROUPED.fullmatch(text) and not three_decimals:
            if _THOUSANDS.fullmatch(text) or int(re.sub("[.,]", "", text)) in loose:
                return AMBIGUOUS if keys[0] in loose else UNKNOWN
            del keys[1]
        fits = {loose[key] for key in keys if key in loose}
        return AMBIGUOUS if len(fits) > 1 else max(fits, default=UNKNOWN)

    return [match(cell) if i is None else i for i, cell in zip(found, cells, strict=True)]


def _find_in_space(labels: SpaceLabels, cell: Any) -> int:
    """A space may have millions of labels, so they are not listed."""
    keys = (_loose_key(cell), _split_tuple(cell)) if isinstance(cell, str) else (cell,)
    return next((i for i in map(labels.find, keys) if i is not None), UNKNOWN)


def _positions(keys: Iterable[Any]) -> dict[Any, int]:
    """Where each key is, or `AMBIGUOUS` for one that is in several places."""
    positions: dict[Any, int] = {}
    for i, key in enumerate(keys):
        positions[key] = AMBIGUOUS if key in positions else i
    return positions


def _loose_key(label: Label) -> Any:
    """A label without letter case, the kind of its brackets, or a float's last few digits."""
    if isinstance(label, int):
        return label
    if isinstance(label, float):
        # A spreadsheet keeps 15 digits, and pandas reads the last of them inexactly.
        return label if label.is_integer() else float(f"{label:.13g}")
    if isinstance(label, tuple):
        return tuple(map(_part_key, label))
    if isinstance(label, frozenset):
        return frozenset(map(_part_key, label))
    text = _plain_characters(parse_name(str(label).strip()))
    if text.startswith((*_CLOSING, "frozenset(")) and len(parts := _parse(text) or []) == 1:
        return parts[0]
    return _word_key(text.casefold())


def _split_tuple(text: str) -> Any:
    """The key of the tuple in text such as `1,2`, which has no brackets, or else None."""
    parts = _parse(text) if "," in text or ";" in text else None
    return tuple(parts) if parts else None


def _part_key(part: Label) -> Any:
    if isinstance(part, int | float | tuple | frozenset):
        return _loose_key(part)
    return _word_key(str(part).strip().casefold())


def _word_key(text: str) -> Any:
    word = parse_label(_plain_characters(text), tuples=False)
    if isinstance(word, str) and _DECIMAL.fullmatch(word):
        return _loose_key(float(word.replace(",", ".")))
    return _WORDS.get(word, word)


def _parse(text: str) -> list[Any] | None:
    """The keys of the items in a list such as `1, (2, a)`, or None if it is not such a list."""
    if len(text) > _LONGEST_TUPLE:
        return None
    text = re.sub(r"frozenset\((\{[^{}]*\})\)", r"\1", _without_numpy(text))
    opened: list[str] = []
    lists: list[list[Any]] = [[]]
    expects_item = True
    for token in map(str.strip, _TOKEN.findall(text)):
        if token in (",", ";"):
            if expects_item:
                return None
            expects_item = True
        elif token in _CLOSING.values():
            if not opened or _CLOSING[opened.pop()] != token:
                return None
            items = lists.pop()
            lists[-1].append(frozenset(items) if token == "}" else tuple(items))
            expects_item = False
        elif token in _CLOSING and len(opened) < _DEEPEST:
            opened.append(token)
            lists.append([])
            expects_item = True
        elif token:
            if not expects_item:
                return None
            lists[-1] += _words(token)
            expects_item = False
    return None if opened else lists[0]


def _words(token: str) -> list[Any]:
    """One item or, as NumPy prints an array, several numbers with only spaces between them."""
    if token[0] in "'\"" and token[0] == token[-1]:
        return [_part_key(token[1:-1])]
    words = token.split()
    return list(map(_part_key, words if all(map(_DECIMAL.fullmatch, words)) else [token]))


def _plain_characters(text: str) -> str:
    """The text with ASCII in place of the characters that only look like it."""
    return text if text.isascii() else text.translate(_LOOK_ALIKES)
