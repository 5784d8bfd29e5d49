"""What a call came to. Decisions read these types; their texts are only for the report."""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from ..core.choices import Choice, Precision

HOST = "ComfyUI's own function"


@dataclass(frozen=True)
class Fallback:
    """Why a call went past a backend."""

    backend: str
    reason: str
    remedy: str = field(default="", compare=False)
    #: The dropdown's value that the backend belongs to. None if it is a pattern that did not apply.
    choice: Choice | None = None
    is_out_of_memory: bool = False

    def __str__(self) -> str:
        return f"{self.backend}: {self.reason}"


class Dense(Enum):
    """Why a call was dense, though the settings allow sparsity."""

    SPARSE_PATH_FAILED = "the sparse path failed"
    NO_SPARSE_KERNEL = "no backend here can skip blocks in such a call"
    WOULD_NOT_PAY = "sparsity would not pay"
    WOULD_NOT_PAY_YET = "sparsity would not pay in the first steps"
    TOO_SHORT = "too short to gain"
    ALWAYS_DENSE = "this model is always dense"
    BELOW_MIN_TOKENS = "below min_tokens"
    REQUIRED_BY_THE_MODEL = "required by the model"
    NO_VISUAL_TOKENS = "text, audio or cross-attention"
    ONLY_REFERENCES = "references"
    OTHER_KEYS = "more keys than queries"
    IN_DENSE_LAYERS = "in dense_layers"
    OUTSIDE_THE_WINDOW = "outside the sparse steps"


#: A pattern or a method gives its reason in words of its own.
WhyDense = Dense | str


def phrase(why: WhyDense) -> str:
    return why if isinstance(why, str) else why.value


class Event(Enum):
    DISABLED = "{} was disabled, and its call was redone."
    SHORT_OF_MEMORY = "{} was short of memory, and took {} heads at a time."
    NOT_TIMED = "{} could not be timed: it raised {}."
    BAD_INPUTS = "NaN or infinity arrived in q, k or v. Its cause is before attention."
    NOT_FINITE = "Heads of {}'s result held NaN or infinity, and were recomputed."
    HIGHER_PRECISION = "Heads that missed the ceiling were recomputed in higher precision."
    NO_REPAIR = "Calls wait for their checks, since none can be repaired ({})."
    GRADIENTS = "Calls that need gradients went to {} untouched."
    TOO_SHORT = "Calls too short to gain went to {}."


class Blocks(Enum):
    """Who chose the blocks that were computed."""

    ALL = auto()
    PLANNER = auto()
    PATTERN = auto()


class ErrorEstimate(NamedTuple):
    """Relative L2 errors: the mean over the heads of the worst batch item, and the worst head's."""

    mean: float
    worst: float


@dataclass(frozen=True)
class Outcome:
    #: The name of what computed the call.
    kernel: str
    #: The dropdown's value that it belongs to. None if it is the host's function.
    choice: Choice | None = None
    precision: Precision = Precision.FULL
    fallbacks: tuple[Fallback, ...] = ()
    blocks: Blocks = Blocks.ALL
    #: The mean share of blocks computed. None if that depends on a mask or on the data.
    density: float | None = 1.0
    why_dense: WhyDense | None = None
    #: Of the result that was returned, against exact dense attention.
    error: ErrorEstimate | None = None
    #: The share of the heads that was computed again, which comes on top of `density`.
    recomputed: float = 0.0

    @property
    def label(self) -> str:
        if self.blocks is not Blocks.PATTERN:
            return self.kernel + " sparse" * (self.blocks is Blocks.PLANNER)
        if self.density is None:
            return f"{self.kernel} with a block mask"
        return f"{self.kernel} at {self.density * 100:.3g}% density"
