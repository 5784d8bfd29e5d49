"""The attention override that a model had before the node, which gets the calls that fall back."""

import threading
from collections.abc import Callable
from typing import Any


class _Path(threading.local):
    """The earlier overrides that this thread's call is passing through."""

    through: tuple["Earlier", ...] = ()


_path = _Path()


def is_falling_back() -> bool:
    """Whether the call has been through one of these nodes, and came on by an earlier override."""
    return bool(_path.through)


class Earlier:
    """It may chain to another of these nodes, or have put itself on top of this one since."""

    def __init__(self, override: Callable[..., Any]) -> None:
        self._override = override

    def __call__(self, func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        through = _path.through
        if self in through:
            return func(*args, **kwargs)
        _path.through = (*through, self)
        try:
            return self._override(func, *args, **kwargs)
        finally:
            _path.through = through
