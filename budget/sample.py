"""The few query rows on which a result is compared with exact attention."""

import contextlib
import functools
import math
from bisect import bisect_left
from dataclasses import dataclass
from types import ModuleType

import torch
import torch.nn.functional as F
from torch import Tensor

from ..backend_loader.backends.pytorch import Fused
from ..core.blocks import cdiv, heads_of
from ..core.device import describe
from ..core.inputs import AttentionInputs
from ..core.layout import NO_VISUAL_TOKENS, Layout
from ..core.scratch import head_groups
from ..kernels import reference
from ..kernels.engines import TritonEngine
from ..kernels.reference import judging
from ..kernels.reference.judging import Limits
from ..patterns.always_dense import numbered

#: PyTorch's comparison widens keys and values, and spells out blocks as a mask. It takes about this
#: many elements of each at once.
AT_ONCE = 1 << 25
#: About how many rows are sampled, unless a planner has chosen them; and how many always-dense
#: rows are then added.
_ROWS, _ALWAYS_DENSE_ROWS = 128, 32
#: Evenly spaced rows are blind to where the error lies, and few, so their variance counts this many
#: times. That costs little, since a dense call's error is seldom near its limit.
_CAUTION = 4


@dataclass(frozen=True)
class Sample:
    #: The same for every head, or [batch, heads, n] with as many `weights`.
    rows: Tensor | range
    weights: Tensor | None
    #: The part of the sample that is of visual tokens.
    visual: range
    #: Scales the variance: the share of the rows that is left out, times any caution.
    unseen: float
    #: Of the call, if the sample has enough rows to judge parts of it on their own.
    layout: Layout | None = None

    @classmethod
    def even(cls, call: AttentionInputs, seed: int) -> "Sample":
        rows, layout = spaced(call.seqlen_q, _ROWS, seed), call.layout or NO_VISUAL_TOKENS
        visual = range(bisect_left(rows, layout.start), bisect_left(rows, layout.stop))
        unseen = _CAUTION * (1 - len(rows) / call.seqlen_q)
        return cls(rows, None, visual or range(len(rows)), unseen)

    @classmethod
    def weighted(cls, call: AttentionInputs, rows: Tensor, weights: Tensor) -> "Sample":
        """A planner's rows, and some always-dense ones."""
        visual, layout = range(rows.shape[2]), layout_of(call)
        if among := always_dense_rows(call):
            dense = numbered(layout, call.seqlen_q, rows.device)[1][:: among.step]
            weights = F.pad(weights, (0, len(among)), value=among.stop / len(among))
            rows = torch.cat([rows, dense.expand(*rows.shape[:2], -1)], 2)
        return cls(rows, weights, visual, 1, layout)

    def judge(self, squares: Tensor, limits: Limits, ops: ModuleType = judging) -> Tensor:
        """The figures of `judging.judge`, for what `compare` gave. With references, the visual
        errors are theirs or the picture's, whichever are worse."""
        figures: Tensor = ops.judge(squares, self.visual, self.unseen, limits)
        if self.layout is None or isinstance(self.rows, range):
            return figures
        rows, visual = self.rows.to(squares.device), slice(self.visual.stop)
        if self.layout.references:
            own = squares[:, None, ..., visual] * kinds_of(rows[..., visual], self.layout)
            both = ops.judge(own.flatten(1, 2), self.visual, self.unseen, limits)
            picture, references = both.chunk(2)
            is_worse = references[:, 0].sum(1) > picture[:, 0].sum(1)
            figures[:, 0] = references[:, 0].where(is_worse[:, None], picture[:, 0])
            figures[:, 2] = figures[:, 2].maximum(picture[:, 2].maximum(references[:, 2]))
        tokens = range(self.layout.spans[0][0], self.layout.spans[-1][1])
        ops.judge_spans(squares, rows, tokens, limits.mean, figures)
        return figures

    @torch.no_grad()
    def compare(
        self, call: AttentionInputs, out: Tensor, engine: TritonEngine | None = None
    ) -> Tensor:
        """See `judging.compare`. The call's pattern, if any, must have chosen its blocks."""
        if engine is not None and is_plain(call):
            return engine.compare(call, self.rows, self.weights, out)
        is_fused = call.pattern is None and describe(call.q.device).sm
        squares = []
        for heads in head_groups(call, 1 if is_fused else cdiv(call.k.numel(), AT_ONCE)):
            rows = self.rows if isinstance(self.rows, range) else self.rows[:, heads]
            weights = None if self.weights is None else heads_of(self.weights, heads)
            work = call.arranged(heads)
            squares.append(judging.compare(work, rows, weights, out[:, heads], exact))
        return torch.cat(squares, 2)


def always_dense_rows(call: AttentionInputs) -> range:
    """Those that join a planner's sample, as places among the always-dense rows."""
    tokens = call.seqlen_q - layout_of(call).sparse_tokens
    return range(0, tokens, cdiv(tokens, _ALWAYS_DENSE_ROWS) or 1)


def is_plain(call: AttentionInputs) -> bool:
    """Whether the Triton kernel can compute sampled rows of it exactly."""
    is_unmasked = not call.causal and (call.mask is None or call.masks_keys_only)
    return is_unmasked and call.q.element_size() == 2


def layout_of(call: AttentionInputs) -> Layout:
    """For a sparse call. Without a layout, all its rows are the picture's."""
    return call.layout or Layout(0, call.seqlen_q)


def kinds_of(rows: Tensor, layout: Layout) -> Tensor:
    """bool [2, ...]: which of these visual rows are the picture's, and which are references."""
    in_picture = (layout.start <= rows) & (rows < layout.stop)
    return torch.stack([in_picture, ~in_picture])


def exact(call: AttentionInputs) -> Tensor:
    """By PyTorch."""
    device = describe(call.q.device)
    if call.window:
        return judging.attend_rows(call.arranged(), range(call.seqlen_q), exact)
    if device.sm:  # elsewhere PyTorch's fused kernels may be the ones in doubt
        fused = Fused(device, torch)
        with contextlib.suppress(RuntimeError):  # its failure must not count against a backend
            if next(fused.not_supported_reasons(call), None) is None:
                return fused.run(call)
    groups = head_groups(call, cdiv(call.k.numel() * call.gqa_ratio, AT_ONCE))
    return torch.cat([reference.attend(call.part(heads)) for heads in groups], 1)


def spaced(tokens: int, most: int, seed: int) -> range:
    """Rows that end with the last one. Each `seed` picks others."""
    spacings = _spacings(cdiv(tokens, most))
    spacing = spacings[seed % len(spacings)]
    return range((tokens - 1) % spacing, tokens, spacing)


@functools.lru_cache(256)
def _spacings(least: int) -> list[int]:
    """Primes, so that the rows do not fall in a few columns of a frame."""
    near = range(least, least * 3 // 2 + 1)
    return [n for n in near if all(n % d for d in range(2, math.isqrt(n) + 1))]
