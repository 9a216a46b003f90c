"""Atomic writes, and the versioned archive that holds models and agents without pickle."""

import json
import math
import os
import uuid
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

PathLike = str | os.PathLike[str]
Arrays = dict[str, NDArray[Any]]

MAX_ENTRIES = 250_000_000
"""The most outcomes, and the most states x actions, that a model or a file may hold."""


def writable(path: PathLike) -> Path:
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise ValueError(f"cannot write {path}: its folder does not exist")
    if target.is_dir():
        raise ValueError(f"cannot write {path}: it is a folder")
    return target


@contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Yield a scratch path, which takes the place of `path` only if the block succeeds."""
    target = writable(path)
    scratch = target.with_name(f".{uuid.uuid4().hex}{target.suffix}")
    try:
        yield scratch
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
        scratch.replace(target)
    finally:
        scratch.unlink(missing_ok=True)


def existing_file(path: PathLike) -> Path:
    if not Path(path).is_file():
        raise ValueError(f"there is no file {path}")
    return Path(path)


def write_archive(
    path: PathLike, kind: str, version: int, header: Mapping[str, Any], arrays: Arrays
) -> None:
    """Write an .npz file of `arrays`, and a JSON header that states its kind and version."""
    text = json.dumps({"format": f"oce-envs {kind}", "version": version, **header})
    members: dict[str, Any] = {"header": np.frombuffer(text.encode(), np.uint8), **arrays}
    with replacing(path) as scratch, scratch.open("wb") as file:
        np.savez(file, **members)


def read_archive(path: PathLike, kind: str, version: int) -> tuple[dict[str, Any], Arrays]:
    """The header and the arrays of a file from `write_archive`."""
    source = existing_file(path)
    try:
        with zipfile.ZipFile(source) as archive:
            for member in archive.infolist():
                _check_size(archive, member)
        with np.load(source, allow_pickle=False) as loaded:
            header = dict(json.loads(loaded["header"].tobytes()))
            if header["format"] != f"oce-envs {kind}":
                raise ValueError(f"it holds an {header['format']}")
            if header["version"] != version:
                raise ValueError(
                    f"it has format version {header['version']} and this release reads "
                    f"version {version}; upgrade oce-envs"
                )
            return header, {name: loaded[name] for name in loaded.files if name != "header"}
    except (zipfile.BadZipFile, zlib.error, EOFError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"cannot read {path} as a saved {kind}: {error}") from None


def _check_size(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> None:
    """NumPy allocates what an array's header claims, so judge the claim first."""
    with archive.open(member) as file:
        np.lib.format.read_magic(file)
        shape, _, dtype = np.lib.format.read_array_header_1_0(file)
    size = math.prod(shape)
    if size > MAX_ENTRIES + 1:
        raise ValueError(f"{member.filename} has {size:,} entries; the limit is {MAX_ENTRIES:,}")
    if size * dtype.itemsize > member.file_size:
        raise ValueError(f"{member.filename} is cut short")
