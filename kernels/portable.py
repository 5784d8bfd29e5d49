"""Launch the Triton attention kernel, which runs on every supported GPU."""

from dataclasses import dataclass

import triton
from packaging.version import Version
from torch import Tensor

from ..core.blocks import cdiv
from ..core.call import Arranged, Call
from .device.attention import attend_tiles
from .device.common import LOG2_E
from .launcher import launch
from .operands import bias_arguments, optional, rows
from .plan import key_bias, plan
from .quantise import quantise
from .tables import Architecture, padded_dim

#: Triton 3.3 cannot compile the loop over pieces with Hopper's matrix instructions.
_HAS_PIECES = Version(triton.__version__).release >= (3, 4)


@dataclass(frozen=True)
class Portable:
    table: Architecture

    def has_eight_bit(self, call: Call) -> bool:
        tile = self.table.eight_bit.get(padded_dim(call.dim))
        if tile is None or call.pattern is None or self.table.narrow_eight_bit:
            return tile is not None
        return call.pattern.block_size[1] % tile.keys == 0

    def run(
        self, work: Arranged, eight_bit: bool, out: Tensor, wanted: Tensor | None = None
    ) -> None:
        """With `wanted`, a uint8 for each head, only the marked heads of `out` are written."""
        call, blocks = work.call, work.blocks
        width = padded_dim(call.dim)
        tile = (self.table.eight_bit if eight_bit else self.table.sixteen_bit)[width]
        tile = tile.within(blocks.block_size if blocks else None)
        if call.mask is not None and not call.masks_keys_only:
            tile = tile.with_room_for_a_mask()
        bias = key_bias(call, blocks, tile.keys)
        padded_blocks = blocks is not None and blocks.bias is None and bias is not None
        pieces = self.table.pieces if padded_blocks and not eight_bit and _HAS_PIECES else 1
        k, v = call.k, call.v
        scales: tuple[Tensor | None, ...] = (None, None, None)
        if eight_bit:
            int8 = quantise(call, bias, tile.keys, unsigned_values=False)
            k, v, scales = int8.k8, int8.v8, (int8.statistics, int8.steps, int8.offsets)
        launch(
            attend_tiles, call.q.shape[0] * call.heads * cdiv(call.queries, tile.queries),
            *rows(call.q), *rows(k), *rows(v), *rows(out),
            *optional(call.mask if bias is None else None, 4),
            *bias_arguments(bias), *optional(work.order, 2),
            *plan(call, blocks, bias, tile.queries, tile.keys, pieces).arguments(), *scales,
            wanted, call.heads, call.group, call.queries, call.keys,
            blocks.block_size[0] if blocks else tile.queries, int(call.causal),
            call.scale * LOG2_E.value,
            DIM=call.dim, WIDTH=width, TILE_Q=tile.queries, TILE_K=tile.keys, PIECES=pieces,
            num_warps=tile.warps, num_stages=tile.stages,
        )  # fmt: skip
