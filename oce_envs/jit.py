"""Numba compilation, with a cache on disk wherever one can be kept safely."""

import functools
import inspect
import os
import stat
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

if sys.platform != "win32":
    import grp
    import pwd

Function = TypeVar("Function", bound=Callable[..., Any])


def summing(function: Function) -> Function:
    """A kernel whose sums may be taken in any order, which lets the compiler vectorise them.

    The order is the same in every run on one processor, and our bounds on rounding hold for all.
    """
    return compiled(function, fastmath={"reassoc", "nsz"})


def compiled(function: Function, **options: Any) -> Function:
    """`numba.njit`. Without a safe folder for the cache, each process compiles for itself.

    A kernel may call only kernels of its own file: numba does not see an edit to another file,
    and would serve a stale cache.
    """
    return cast(Function, _Kernel(function, nogil=True, error_model="numpy", **options))


@functools.cache
def load_numba() -> Any:
    """Numba takes longer to load than all the rest, so it waits for the first kernel."""
    # Numba takes anything named `coverage` for coverage.py, and crashes on a folder of that name,
    # such as the results of our coverage study. Hide the name, unless coverage.py is in use.
    hide_coverage = sys.modules.setdefault("coverage", cast(Any, None)) is None
    try:
        import numba
    finally:
        if hide_coverage:
            sys.modules.pop("coverage", None)
    return numba


class _Kernel:
    """Stands for numba's dispatcher, also inside other kernels, and makes it when it is needed."""

    def __init__(self, function: Callable[..., Any], **options: Any) -> None:
        self.py_func, self._options = function, options

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        return self._dispatcher(*arguments, **named)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_dispatcher":  # Introspection must not load numba.
            raise AttributeError(name)
        return getattr(self._dispatcher, name)

    @functools.cached_property
    def _dispatcher(self) -> Any:
        numba, function = load_numba(), self.py_func
        njit = functools.partial(numba.njit, function, **self._options)
        try:
            kernel = njit(cache=True)
        except RuntimeError:  # Numba found no folder that it can write to.
            return njit()
        if numba.config.DISABLE_JIT:
            return function
        folder = Path(kernel.stats.cache_path)
        # Loading a cache runs the code in it. Python already runs what is in `__pycache__`.
        is_beside = folder == Path(inspect.getfile(function)).with_name("__pycache__")
        return kernel if is_beside or _is_private(folder) else njit()


def _is_private(folder: Path) -> bool:
    """Whether only this user and root can write to the folder, or put another in its place."""
    if sys.platform == "win32":  # Mode bits say nothing there, and the default is per user.
        return True
    folder = folder.resolve()
    for path in (folder, *folder.parents):
        status = path.stat()
        shared = status.st_mode & stat.S_IWOTH or (
            status.st_mode & stat.S_IWGRP and not _is_own_group(status.st_gid)
        )
        sticky = path != folder and status.st_mode & stat.S_ISVTX
        if status.st_uid not in (0, os.geteuid()) or (shared and not sticky):
            return False
    return True


def _is_own_group(group: int) -> bool:
    """Many systems give each user a group of the same name, and let it write to new folders."""
    try:
        return grp.getgrgid(group).gr_name == pwd.getpwuid(os.geteuid()).pw_name
    except KeyError:
        return False
