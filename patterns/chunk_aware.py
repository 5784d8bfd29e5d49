"""The chunk-aware schedule and frame selection of Light Forcing, by Lv et al."""

import functools
from dataclasses import dataclass, replace
from types import ModuleType

import torch
import torch.nn.functional as F
from torch import Tensor

from ..core.blocks import cdiv
from ..core.device import upload, without_autocast
from ..core.inputs import AttentionInputs
from .checks import blocks_within, check_count, checked_block_size, checked_density
from .composed import Attend, Chosen, Composed
from .scores import products, scores_of_means


@dataclass(frozen=True)
class ChunkAware(Composed):
    """For a video of `frames` frames that is made chunk by chunk. The queries are the newest chunk,
    and the keys are the cached frames and then that chunk's.

    The first chunk is dense. Later ones fall towards `base_density`, so that the work of them all
    is `density`. Each block of queries picks its blocks from its own chunk and from `keep_frames`
    cached frames: the first `keep_sink`, the last `keep_near`, and the best of the others.
    """

    frame_tokens: int
    frames: int
    density: float = 0.12
    base_density: float = 0.02
    keep_frames: int = 6
    keep_sink: int = 1
    keep_near: int = 2
    block_size: tuple[int, int] = (128, 128)
    #: For a cache that forgets: the most frames that it holds, and the frames before this chunk.
    cache_frames: int | None = None
    past_frames: int | None = None

    def __post_init__(self) -> None:
        for name in ("density", "base_density"):
            object.__setattr__(self, name, checked_density(getattr(self, name), name))
        for name in ("frame_tokens", "frames"):
            check_count(name, getattr(self, name), least=1)
        for name in ("keep_frames", "keep_sink", "keep_near"):
            check_count(name, getattr(self, name), least=0)
        for name, least in (("cache_frames", 1), ("past_frames", 0)):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name), least)
        if self.keep_sink + self.keep_near > self.keep_frames:
            raise ValueError(
                f"keep_sink ({self.keep_sink}) and keep_near ({self.keep_near}) are together more "
                f"than keep_frames ({self.keep_frames})."
            )
        object.__setattr__(self, "block_size", checked_block_size(self.block_size))

    def why_unsupported(self, call: AttentionInputs) -> str | None:
        return (
            "cannot align causality with a key cache"
            if call.causal
            else super().why_unsupported(call)
        )

    def compute(self, call: AttentionInputs, attend: Attend) -> Tensor:
        chunk, cached = self._frames_of(call)
        blocks = cdiv(call.seqlen_k, self.block_size[1])
        past = cached if self.past_frames is None else self.past_frames
        count = blocks_within(self._density_at(past + chunk, chunk), blocks)
        if not cached or (count == blocks and cached <= self.keep_frames):
            return attend(replace(call, pattern=None))

        def kept(helpers: ModuleType) -> Tensor:
            q = helpers.block_means(call.q.detach(), self.block_size[0])
            k = helpers.block_means(call.k.detach(), self.block_size[1])
            scores = scores_of_means(call, q, k, self.block_size)
            if cached <= self.keep_frames:
                return helpers.keep_highest(scores, count)
            overlaps = _overlaps(cached + chunk, self.frame_tokens, self.block_size[1])
            frames = self._eligible_frames(call, q, k, helpers).float()
            barred = frames @ upload(overlaps, frames.device) == 0
            best = helpers.keep_highest(scores.masked_fill_(barred, -torch.inf), count)
            return best.masked_fill_(barred, False)

        # Frames that straddle blocks make a few more eligible, which only the data tells.
        eligible = cdiv((self.keep_frames + chunk) * self.frame_tokens, self.block_size[1])
        chosen = Chosen.at_once(kept, self.block_size, round(min(count, eligible) / blocks, 4))
        return attend(replace(call, pattern=chosen))

    def _frames_of(self, call: AttentionInputs) -> tuple[int, int]:
        """The frames of the chunk, and the cached ones before them."""
        size = self.frame_tokens
        if call.seqlen_q % size or call.seqlen_k % size or call.seqlen_k < call.seqlen_q:
            raise ValueError(
                f"Queries and keys must be whole frames of {size} tokens, and the keys must "
                f"include the queries' own, but there are {call.seqlen_q} and {call.seqlen_k}."
            )
        if call.seqlen_k // size > self.frames:
            raise ValueError(
                f"The keys hold {call.seqlen_k // size} frames, of only {self.frames}."
            )
        return call.seqlen_q // size, (call.seqlen_k - call.seqlen_q) // size

    def _density_at(self, frames_so_far: int, chunk: int) -> float:
        ends = list(range(2 * chunk, self.frames + 1, chunk)) or [frames_so_far]
        lengths = {end: min(end, self.cache_frames or end) for end in ends}
        weighted = sum(length / end**0.5 for end, length in lengths.items())
        slope = (self.density - self.base_density) * sum(lengths.values()) / weighted
        return float(min(1, max(0, self.base_density + slope / frames_so_far**0.5)))

    def _eligible_frames(
        self, call: AttentionInputs, q_means: Tensor, k_means: Tensor, helpers: ModuleType
    ) -> Tensor:
        """bool [batch, heads, query blocks, frames of keys]."""
        chunk, cached = self._frames_of(call)
        first, last = self.keep_sink, cached - self.keep_near
        if free := self.keep_frames - self.keep_sink - self.keep_near:
            recipe = _frames_from_blocks(first, last, self.frame_tokens, self.block_size[1])
            of_blocks, of_rows, rows = (upload(x, call.q.device) for x in recipe)
            with without_autocast(k_means):
                means = of_blocks @ k_means[:, :, : of_blocks.shape[1]]
                means += of_rows @ call.k.detach().index_select(2, rows).float()
            best = helpers.keep_highest(products(q_means * call.scale, means.mT), free)
        else:
            best = q_means.new_zeros((*q_means.shape[:3], last - first), dtype=torch.bool)
        return F.pad(best, (first, self.keep_near + chunk), value=True)


@functools.lru_cache(64)
def _overlaps(frames: int, frame: int, block: int) -> Tensor:
    """[frames, blocks]: 1 where a block holds a token of a frame."""
    with torch.inference_mode(False), torch.device("cpu"):
        firsts = torch.arange(frames)[:, None] * frame
        starts = torch.arange(0, frames * frame, block)
        return ((starts < firsts + frame) & (firsts < starts + block)).float()


@functools.lru_cache(64)
def _frames_from_blocks(first: int, last: int, frame: int, block: int) -> tuple[Tensor, ...]:
    """Weights that give the mean key of these frames, and spare a second pass over the keys.

    The first apply to the means of the leading blocks, and the second to the keys at the rows that
    come third: those between a block's start and a frame's.
    """
    with torch.inference_mode(False), torch.device("cpu"):
        bounds = torch.arange(first, last + 1)[:, None] * frame
        starts = bounds // block * block
        rows = starts + torch.arange(block)
        rows = rows[rows < bounds].unique()
        whole = (torch.arange(0, int(starts[-1]), block) < starts) * block
        before = (whole, ((starts <= rows) & (rows < bounds)).long())
        return *((each.diff(dim=0) / frame).float() for each in before), rows
