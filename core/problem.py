"""Why a backend cannot be used, in a form that every front end can render."""

from dataclasses import asdict, dataclass
from enum import Enum
from typing import Any


class Kind(Enum):
    MISSING = "not installed"
    BROKEN = "installed but broken"
    NO_KERNEL = "no kernel for this device"
    #: Its test could not start, was killed or was slow, which says nothing about the backend.
    UNTESTED = "could not be tested"
    WRONG = "computes wrong values"


@dataclass(frozen=True)
class Problem:
    kind: Kind
    detail: str = ""
    remedy: str = ""
    traceback: str = ""
    #: The capabilities that it is limited to, such as "sparse". Empty if it rules out every call.
    only: tuple[str, ...] = ()

    def __str__(self) -> str:
        return f"{self.kind.value} ({self.detail})" if self.detail else self.kind.value

    def as_json(self) -> dict[str, Any]:
        return {**asdict(self), "kind": self.kind.value}

    @staticmethod
    def from_json(data: dict[str, Any] | None) -> "Problem | None":
        if data is None:
            return None
        kind, only = Kind(data["kind"]), tuple(data["only"])
        return Problem(kind, data["detail"], data["remedy"], data["traceback"], only)


def is_fatal(problem: Problem | None) -> bool:
    """Whether the backend can run no call at all."""
    return problem is not None and not problem.only


class Unusable(Exception):
    """Raised while loading a backend that cannot work here."""

    def __init__(self, kind: Kind, detail: str, remedy: str = "") -> None:
        super().__init__(detail)
        self.problem = Problem(kind, detail, remedy)


class Fault(Exception):
    """A backend returned something wrong. The text is a phrase: "returned NaN or infinity"."""


def one_line(error: BaseException, limit: int = 200) -> str:
    """An exception as one short, printable line."""
    text = " ".join(f"{type(error).__name__}: {error}".split())
    text = "".join(character for character in text if character.isprintable()).rstrip(":.")
    return text if len(text) <= limit else text[: limit - 3] + "..."
