"""How long work tells a listener, such as a progress bar, how far it is."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

Listener = Callable[[str, float], None]

_listener: ContextVar[Listener | None] = ContextVar("listener", default=None)


def report(task: str, fraction: float) -> None:
    """Tell the listener, if there is one, that `fraction` of `task` is done."""
    listener = _listener.get()
    if listener is not None:
        listener(task, fraction)


@contextmanager
def listening(listener: Listener | None) -> Iterator[None]:
    """Send the reports made inside the block to `listener`."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)
