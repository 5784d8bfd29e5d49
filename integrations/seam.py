"""What the integrations share: replacing a module's `forward` for a while, and giving up."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

OnReport = Callable[[dict[str, Any]], None]


class UnknownSeam(ValueError):
    """The host is not built as in the versions that are known. It runs as it would without us."""

    def __init__(self, host: str, versions: str, found: str) -> None:
        super().__init__(
            f"This {host} is not one that Attention Pilot knows ({found}), so it runs unchanged. "
            f"The known versions are: {versions}."
        )


@contextlib.contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Set an attribute of this instance alone, and then put back what it had."""
    own = vars(owner)
    before = {name: own[name]} if name in own else {}
    own[name] = value
    try:
        yield
    finally:
        own.pop(name, None)
        own.update(before)
