"""Other kernels for STA and VSA: those of `fastvideo-kernel`, or else FlexAttention."""

import importlib
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import flex_attention

from ..core.inputs import AttentionInputs
from ..core.problem import one_line
from ..patterns import SlidingTile, VideoSparse
from ..patterns.checks import blocks_to_keep
from ..patterns.tiling import Tiling, copy_rows
from .timing import Contender

#: Ends the name of a contender that is spared the reordering, and answers in tile order.
TILED = "already tiled"


def fastvideo(call: AttentionInputs, bare: AttentionInputs, tiling: Tiling) -> dict[str, Contender]:
    """It takes tokens in tile order. Where it is charged for that, it gets our own reordering."""
    try:
        package = importlib.import_module("fastvideo_kernel")
    except Exception as error:
        print(f"  fastvideo-kernel is left out: {one_line(error)}")
        return {}
    pattern, tensors = call.pattern, [call.q, call.k, call.v]
    if isinstance(pattern, VideoSparse) and pattern.gate is not None:
        tensors.append(pattern.gate)
    sizes = tiling.sizes.int()

    def run(q: Tensor, k: Tensor, v: Tensor, gate: Tensor | None = None) -> Any:
        if isinstance(pattern, SlidingTile):
            text, canvas = pattern.margins(call)[1], "x".join(map(str, pattern.grid))
            windows = [pattern.window] * call.heads
            return package.sliding_tile_attention(q, k, v, windows, text, text > 0, canvas)
        assert isinstance(pattern, VideoSparse)
        count = blocks_to_keep(pattern.density, len(sizes))
        return package.video_sparse_attn(q, k, v, sizes, sizes, count, pattern.tile, gate)

    def whole() -> Tensor:
        out = call.empty_output()
        copy_rows(run(*map(tiling.tiled, tensors)), tiling.slots, out)
        return out

    ready = (bare.q, bare.k, bare.v, *map(tiling.tiled, tensors[3:]))
    return {"fastvideo-kernel": whole, f"fastvideo-kernel, {TILED}": partial(run, *ready)}


def flex(bare: AttentionInputs) -> Contender:
    blocks = bare.arranged().blocks
    assert blocks is not None
    side = blocks.block_size[0]
    live = (
        bare.k.new_ones(bare.seqlen_k, dtype=torch.bool)
        if bare.mask is None
        else bare.mask.flatten()
    )
    full = live.view(-1, side).all(1)
    lists = [
        table
        for kept in (blocks.kept & ~full, blocks.kept & full)
        for table in (
            kept.sum(3, dtype=torch.int32),
            kept.byte().argsort(dim=3, descending=True, stable=True).int(),
        )
    ]
    mask = flex_attention.BlockMask.from_kv_blocks(
        lists[0], lists[1], lists[2], lists[3], side, lambda batch, head, row, key: live[key]
    )
    options = {"BLOCK_M": side, "BLOCK_N": side} if side < 128 else None
    compiled: Any = torch.compile(flex_attention.flex_attention, dynamic=False)
    return partial(compiled, bare.q, bare.k, bare.v, block_mask=mask, kernel_options=options)
