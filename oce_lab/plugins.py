"""A user's own code, named by its import path."""

import pkgutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any


def import_path(path: str, folders: Sequence[str] = ()) -> Any:
    """The object at "module:name". After installed packages, look in `folders` and then here."""
    sys.path.extend(f for f in (*folders, str(Path.cwd())) if f not in sys.path)
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(f"cannot import {path!r}: {error}") from None
