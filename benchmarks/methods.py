"""Each published method as a whole call, beside the bare kernel and beside its authors' kernels."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from ..core.blocks import cdiv
from ..core.choices import Quality
from ..core.inputs import AttentionInputs, Pattern, validated_inputs
from ..core.layout import Layout
from ..kernels import reference
from ..patterns import ChunkAware, FlashVSR, SlidingTile, Sparge, SparseLinear, VideoSparse
from ..patterns.fixed import Fixed
from ..patterns.tiled import Tiled
from ..patterns.tiling import Triple
from . import contenders, method_peers
from .suites import Table
from .timing import Contender, benchmark


@dataclass(frozen=True)
class Video:
    heads: int
    grid: Triple
    text: int = 0
    dim: int = 128
    device: str = "cuda"

    def call(self) -> AttentionInputs:
        torch.manual_seed(0)
        tokens = math.prod(self.grid)
        shape = (1, self.heads, tokens + self.text, self.dim)
        q, k, v = (torch.randn(shape, device=self.device, dtype=torch.bfloat16) for _ in "qkv")
        return validated_inputs(q, k, v, layout=Layout(0, tokens) if self.text else None)


LARGE = Video(40, (21, 45, 80))  # Wan 14B at 720p
HUNYUAN = Video(24, (30, 48, 80), text=256)


def overhead(video: Video = LARGE) -> Iterator[Table]:
    """The first row is the bare kernel, so each ratio is what a method adds to it."""
    for title, part, pattern, branched in _cases(video.call(), video.grid):
        bare = _bare(replace(part, pattern=pattern))
        assert bare.pattern is not None
        size, density = bare.pattern.block_size, bare.pattern.density or 0.0
        field = {"bare kernel, random mask": _random(part, size, density)}
        field["bare kernel, the method's own blocks"] = bare
        field["whole call"] = replace(part, pattern=pattern)
        if branched is not None:
            field["whole call with the trained branch"] = replace(part, pattern=branched)
        expected = {name: _first_head(each) for name, each in field.items()}
        for precision, quality in contenders.PRECISIONS.items():
            runs = {name: _ours(each, quality) for name, each in field.items()}
            results = benchmark(runs, lambda name, out: _errors(out, expected[name]))  # noqa: B023
            blocks = f"{density:.1%} of {size[0]} x {size[1]} blocks"
            yield Table(f"{title}, {blocks}, {precision}", results, part.q.nbytes)


def peers(sta: Video = HUNYUAN, vsa: Video = LARGE) -> Iterator[Table]:
    """Ours always starts from raster order. The first row is ours in 16 bits, as the peers are."""
    title = f"STA 3 x 3 x 3 on {sta.grid} and {sta.text} of text"
    yield _beside_peers(title, sta.call(), SlidingTile(sta.grid))
    call = vsa.call()
    gated = VideoSparse(vsa.grid, 0.1, gate=torch.randn_like(call.q))
    yield _beside_peers(f"VSA at 10% on {vsa.grid}, with its coarse branch", call, gated)


def _cases(
    call: AttentionInputs, grid: Triple
) -> Iterator[tuple[str, AttentionInputs, Pattern, Pattern | None]]:
    """A title, the tensors, a method, and the same with its trained branch."""
    yield "STA", call, SlidingTile(grid), None
    yield "VSA", call, VideoSparse(grid), VideoSparse(grid, gate=torch.randn_like(call.q))
    projection = (call.q.new_empty((call.head_dim, call.head_dim)).normal_(0, 0.1), None)
    yield "SLA", call, SparseLinear(), SparseLinear(projection=projection)
    frame = grid[1] * grid[2]
    last_chunk = replace(call, q=call.q[:, :, -3 * frame :])
    yield "Light Forcing, last chunk", last_chunk, ChunkAware(frame, grid[0]), None
    yield "Sparge top-k", call, Sparge(top_k=0.2), None
    # Noise has a similarity of 1/128, so the test runs and forces no block.
    yield "Sparge CDF with the similarity test", call, Sparge(cdf=0.3, similarity=0.001), None
    yield "FlashVSR", call, FlashVSR(grid), None


def _beside_peers(title: str, call: AttentionInputs, pattern: Tiled) -> Table:
    call = replace(call, pattern=pattern)
    tiling = pattern.tilings(call)[0].to(call.q.device)
    field: dict[str, Contender] = {
        f"ours, {name}": _ours(call, contenders.PRECISIONS[name]) for name in ("16-bit", "8-bit")
    }
    bare = _bare(call)
    field |= method_peers.fastvideo(call, bare, tiling) or {
        f"FlexAttention, ready mask, no branch, {method_peers.TILED}": method_peers.flex(bare)
    }
    whole, sparse_only = _first_head(call), _first_head(bare).index_select(2, tiling.slots)

    def errors_of(name: str, out: Tensor) -> list[float]:
        if name.endswith(method_peers.TILED):
            out = out[:, :1].index_select(2, tiling.slots)
        return _errors(out, sparse_only if name.startswith("Flex") else whole)

    return Table(title, benchmark(field, errors_of), call.q.nbytes)


def _bare(call: AttentionInputs) -> AttentionInputs:
    """What a method hands the kernel, with its mask already made."""
    assert call.pattern is not None
    parts = []

    def note(part: AttentionInputs) -> Tensor:
        parts.append(part.arranged())
        return part.empty_output().zero_()

    call.pattern.compute(call, note)
    q, k, v = (torch.cat([getattr(each.call, name) for each in parts], 1) for name in "qkv")
    masks = [each.blocks.kept.expand(-1, each.call.heads, -1, -1) for each in parts if each.blocks]
    return _fixed(
        replace(parts[0].call, q=q, k=k, v=v), torch.cat(masks, 1), call.pattern.block_size
    )


def _random(call: AttentionInputs, block_size: tuple[int, int], density: float) -> AttentionInputs:
    shape = (1, call.heads, cdiv(call.seqlen_q, block_size[0]), cdiv(call.seqlen_k, block_size[1]))
    scores = torch.rand(shape, device=call.q.device)
    return _fixed(call, reference.keep_highest(scores, round(density * shape[3])), block_size)


def _fixed(call: AttentionInputs, kept: Tensor, block_size: tuple[int, int]) -> AttentionInputs:
    pattern: Pattern = Fixed(call, kept, block_size)
    pattern.density = int(kept.count_nonzero()) / kept.numel()
    return replace(call, pattern=pattern, layout=None)


def _ours(call: AttentionInputs, quality: Quality) -> Contender:
    options = {"pattern": call.pattern, "mask": call.mask, "layout": call.layout}
    return partial(contenders.bundled, call.q, call.k, call.v, quality, **options)


def _first_head(call: AttentionInputs) -> Tensor:
    """The same method in fp32, so the error that is reported is that of arithmetic alone."""
    head = call.part(slice(0, 1))
    head = replace(head, q=head.q.float(), k=head.k.float(), v=head.v.float())
    assert head.pattern is not None
    return head.pattern.compute(head, reference.attend)


def _errors(out: Tensor, expected: Tensor) -> list[float]:
    return reference.head_errors(out[:, :1], expected).tolist()
