"""Writing a file without risk to an existing one, and opening one with clear errors."""

import itertools
import numbers
import os
import stat
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from oce_envs.arrays import Ints
from oce_envs.checks import PathLike
from oce_envs.core.spelling import guard

_BLOCK = 1 << 15


def writable(path: PathLike) -> Path:
    """The file that `path` leads to, if it is new, or is a regular file that may be replaced."""
    destination = Path(os.path.realpath(path))
    if Path(path).is_dir():
        fault = "it is a folder"
    elif destination.is_symlink() or (Path(path).exists() and not destination.is_file()):
        fault = "it is not a regular file"
    elif not destination.parent.is_dir():
        fault = "its folder does not exist"
    elif destination.exists() and _read_only(destination):
        fault = "it is read-only"
    elif _read_only(destination.parent):
        fault = "its folder is read-only"
    else:
        return destination
    raise ValueError(f"cannot write {path}: {fault}")


def _read_only(path: Path) -> bool:
    """The system lets root write anywhere, so the mode counts too."""
    return not (path.stat().st_mode & 0o222 and os.access(path, os.W_OK))


def check_outputs(outputs: Iterable[PathLike], inputs: Iterable[PathLike]) -> None:
    """Refuse an output that cannot be written, or is the same file as an input or another output.

    Call it before the work, whose result would otherwise be lost.
    """
    taken = {_identity(path): f"the input {path}" for path in inputs}
    for path in outputs:
        writable(path)
        if other := taken.get(_identity(path)):
            raise ValueError(
                f"cannot write {path}: it is the same file as {other}; choose another name"
            )
        taken[_identity(path)] = f"the output {path}"


def _identity(path: PathLike) -> tuple[int, int] | str:
    """What all the names of one file share, even if it does not exist yet."""
    if not Path(path).exists():
        return os.path.normcase(os.path.realpath(path))
    status = Path(path).stat()
    return status.st_dev, status.st_ino


@contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Yield a scratch path, which takes the place of `path` only if the block succeeds.

    A file that is replaced keeps its mode and, where the system allows, its owner and group.
    """
    destination = writable(path)
    scratch = destination.with_name(f".{uuid.uuid4().hex}{Path(path).suffix}")
    old = destination.stat() if destination.exists() else None
    try:
        # The contents of a private file stay private while they are written.
        scratch.touch(0o600 if old else 0o666, exist_ok=False)
        yield scratch
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
        if old:
            _copy_permissions(old, scratch)
        scratch.replace(destination)
    finally:
        scratch.unlink(missing_ok=True)


def _copy_permissions(old: os.stat_result, path: Path) -> None:
    if hasattr(os, "chown"):
        # A member of the group may set the group, but only root may set the owner.
        for owner, group in ((-1, old.st_gid), (old.st_uid, -1)):
            with suppress(OSError):
                os.chown(path, owner, group)
    if path.stat().st_mode != old.st_mode:
        path.chmod(stat.S_IMODE(old.st_mode))


class Coded(NamedTuple):
    """A column as its distinct values, and each row's position among them."""

    values: Iterable[Any]
    codes: Ints


def write_csv_table(path: Path, columns: Mapping[str, Iterable[Any]]) -> None:
    """Write columns of Python values, or NumPy's vectors. Text stays text, and None is empty."""
    cells = [_cells(column) for column in columns.values()]
    rows = map(",".join, itertools.chain([map(_cell, columns)], zip(*cells, strict=True)))
    with path.open("w", encoding="utf-8", newline="") as file:
        while block := list(itertools.islice(rows, _BLOCK)):
            file.write("\n".join(block) + "\n")


def _cells(column: Iterable[Any]) -> Iterator[str]:
    """Each distinct value of a block of numbers is spelt once. By their bits, -0.0 is not 0.0."""

    def spelt(block: Any) -> Any:
        bits, codes = np.unique(block.view(f"i{block.itemsize}"), return_inverse=True)
        return np.array([*map(repr, bits.view(block.dtype).tolist())], object)[codes]

    spell: Callable[[Any], Any] = spelt
    if isinstance(column, Coded):
        spell = np.array([*map(_cell, column.values)], "O").take
        column = column.codes
    elif not (isinstance(column, np.ndarray) and column.dtype in (np.float64, np.int64, np.int32)):
        return map(_cell, column)
    blocks = (spell(column[i : i + _BLOCK]).tolist() for i in range(0, len(column), _BLOCK))
    return itertools.chain.from_iterable(blocks)


def _cell(value: Any) -> str:
    """Quoted text stays one cell in a spreadsheet that splits on semicolons too."""
    if isinstance(value, int | float | numbers.Number | np.bool_):
        return str(value)
    return '"{}"'.format("" if value is None else str(guard(value)).replace('"', '""'))


def existing_file(path: PathLike) -> Path:
    if not Path(path).is_file():
        raise ValueError(f"there is no file {path}")
    return Path(path)


@contextmanager
def reading(path: PathLike, what: str) -> Iterator[None]:
    """Report any failure to decode a file as a ValueError that names the file.

    On damaged bytes, zipfile, its decompressors and NumPy raise a dozen unrelated types.
    """
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:
        reason = (
            str(error)[:200] if type(error) is ValueError else f"it is damaged ({error!r:.200})"
        )
        raise ValueError(f"cannot read {path} as {what}: {reason}") from error
