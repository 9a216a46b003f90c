"""Numba compilation that waits for the first call, so that importing the library stays quick."""

import functools
from collections import defaultdict
from collections.abc import Callable
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])

_functions: dict[str, list[Any]] = defaultdict(list)


@functools.cache
def _compile(module: str) -> dict[str, Any]:
    import numba

    njit = numba.njit(cache=True, nogil=True, error_model="numpy")
    kernels = {function.__name__: njit(function) for function in _functions[module]}
    # Kernels find one another through the module's globals.
    _functions[module][0].__globals__.update(kernels)
    return kernels


def compiled(function: Function) -> Function:
    """`numba.njit(cache=True)`, applied on first use.

    A kernel may call only kernels of its own file: numba does not see an edit to another file,
    and would serve a stale cache.
    """
    _functions[function.__module__].append(function)

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        return _compile(function.__module__)[function.__name__](*args)

    return cast(Function, call)
