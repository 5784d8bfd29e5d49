"""What the integrations share: replacing a module's `forward` for a while, and giving up."""

import contextlib
from collections.abc import Iterator


class Declined(ValueError):
    """Why a host runs as it would without us."""


class UnknownSeam(Declined):
    """The host is not built as in the versions that are known."""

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
