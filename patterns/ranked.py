"""What the patterns share that keep the best blocks, up to a density."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean

import torch
from torch import Tensor

from ..core.device import upload
from ..core.inputs import AttentionInputs, Pattern
from .always_dense import no_visual_tokens
from .checks import blocks_to_keep, check_density
from .planner import Planner


@dataclass(frozen=True)
class Ranked(Pattern):
    density: float = 0.2
    _by_head: tuple[float, ...] = field(default=(), kw_only=True, repr=False)
    #: Chooses the densities itself, if there is one.
    planner: Planner | None = field(default=None, kw_only=True, repr=False, compare=False)

    def __post_init__(self) -> None:
        check_density(self.density)

    def by_head(self, densities: Sequence[float]) -> "Ranked":
        """This pattern with a density for each query head."""
        return replace(self, density=fmean(densities), _by_head=tuple(densities))

    def for_heads(self, heads: slice) -> "Ranked":
        if self.planner is not None:
            return replace(self, planner=self.planner.for_heads(heads))
        return self.by_head(self._by_head[heads]) if self._by_head else self

    def objection(self, call: AttentionInputs) -> str | None:
        return no_visual_tokens(call)

    def counts(self, heads: slice, blocks: int, device: torch.device) -> int | Tensor:
        """How many of `blocks` a row keeps: one number, or one for each of these heads."""
        if not self._by_head:
            return blocks_to_keep(self.density, blocks)
        counts = [blocks_to_keep(density, blocks) for density in self._by_head[heads]]
        return upload(torch.tensor(counts, dtype=torch.int32), device)
