"""Find out which kernels some calls need, without a GPU and without running any."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Protocol


class Buildable(Protocol):
    def build(self, sm: int) -> object:
        """Compile for this architecture into the disk cache, unless it is there."""


_needed: ContextVar[list[Buildable] | None] = ContextVar("needed", default=None)


@contextlib.contextmanager
def dry_run() -> Iterator[list[Buildable]]:
    """Within this, kernels are listed in the order of their first launch, and none is run."""
    needed: list[Buildable] = []
    token = _needed.set(needed)
    try:
        yield needed
    finally:
        _needed.reset(token)


def is_dry() -> bool:
    return _needed.get() is not None


def note(kernel: Buildable) -> None:
    needed = _needed.get()
    assert needed is not None
    if kernel not in needed:
        needed.append(kernel)
