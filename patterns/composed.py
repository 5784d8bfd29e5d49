"""For methods that are made of simpler calls, and for the blocks of those calls."""

import functools
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from types import ModuleType

from torch import Tensor

from ..core.blocks import BlockMask, heads_of
from ..core.inputs import AttentionInputs, Pattern, PreparedInputs
from .always_dense import no_visual_tokens
from .scores import helpers_for

Attend = Callable[[AttentionInputs], Tensor]


class Composed(Pattern):
    """A method that no backend is handed. It hands them the calls that it is made of."""

    def why_unsupported(self, call: AttentionInputs) -> str | None:
        return no_visual_tokens(call)

    def arrange(self, call: AttentionInputs, heads: slice, fused: bool) -> PreparedInputs:
        raise TypeError(f"{type(self).__name__} is more than a block mask: call its `compute`.")

    @abstractmethod
    def compute(self, call: AttentionInputs, attend: Attend) -> Tensor: ...


@dataclass(frozen=True)
class Chosen(Pattern):
    """The blocks that a function keeps. It is asked for as few heads as the backend takes."""

    #: From the dense call of some heads, their numbers and `helpers_for`, to `BlockMask.kept`.
    choose: Callable[[AttentionInputs, slice, ModuleType], Tensor]
    block_size: tuple[int, int]
    density: float | None
    #: The number that `choose` knows this call's head 0 by.
    first: int = 0

    @classmethod
    def at_once(
        cls, choose: Callable[[ModuleType], Tensor], size: tuple[int, int], density: float | None
    ) -> "Chosen":
        """For a mask small enough that all the call's heads share one set of launches."""
        kept = functools.cache(choose)
        return cls(lambda _, heads, helpers: heads_of(kept(helpers), heads), size, density)

    def for_heads(self, heads: slice) -> "Chosen":
        return replace(self, first=self.first + heads.start)

    def arrange(self, call: AttentionInputs, heads: slice, fused: bool) -> PreparedInputs:
        part = call.for_heads(heads)
        numbers = slice(self.first + heads.start, self.first + heads.stop)
        kept = self.choose(part, numbers, helpers_for(fused))
        return PreparedInputs(part, BlockMask(kept, self.block_size))
