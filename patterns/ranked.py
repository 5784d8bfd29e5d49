"""What the patterns share that keep the best blocks, up to a density."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from ..core.inputs import AttentionInputs, Pattern, PreparedInputs
from ..kernels.operands import Storage
from ..kernels.reference.planning import Evidence
from .always_dense import no_visual_tokens
from .checks import checked_density


@dataclass(frozen=True)
class RankedBlocks:
    """A call's blocks in their order of merit, before it is decided how many to keep."""

    evidence: Evidence
    #: [batch, heads, queries]: the call's row for each of the evidence's queries.
    homes: Tensor
    #: From a threshold on the ranks for each head, [batch, heads], to what is computed. Once only.
    keep: Callable[[Tensor], PreparedInputs]


@dataclass(frozen=True)
class Ranked(Pattern):
    """The error budget can choose such a pattern's densities itself."""

    density: float = 0.2

    def __post_init__(self) -> None:
        object.__setattr__(self, "density", checked_density(self.density))

    def why_unsupported(self, call: AttentionInputs) -> str | None:
        return no_visual_tokens(call)

    @abstractmethod
    def rank(
        self, call: AttentionInputs, fused: bool, storage: Storage | None = None
    ) -> RankedBlocks:
        """`fused` says that Triton kernels may be used. With a `storage`, keys and values that
        must be gathered go straight into a kernel's INT8 tiles, so no other can compute them."""
