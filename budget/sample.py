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
from ..core.layout import NO_VISUAL_TOKENS
from ..core.scratch import head_groups
from ..kernels import reference
from ..kernels.engines import TritonEngine
from ..kernels.reference import judging
from ..kernels.reference.judging import Limits
from ..patterns.always_dense import dense_token_numbers

#: PyTorch's comparison widens keys and values, and spells out blocks as a mask. It takes about this
#: many elements of each at once.
_AT_ONCE = 1 << 25
#: About how many rows are sampled, unless a planner has chosen them; and how many always-dense
#: rows are then added.
_ROWS, _ALWAYS_DENSE_ROWS = 128, 32


@dataclass(frozen=True)
class Sample:
    #: The same for every head, or [batch, heads, n] with as many `weights`.
    rows: Tensor | range
    weights: Tensor | None
    #: The part of the sample that is of visual tokens.
    visual: range
    #: The share of the rows that is left out.
    unseen: float
    #: The visual tokens, if it has enough of their rows to judge them in spans.
    tokens: range | None = None

    @classmethod
    def even(cls, call: AttentionInputs, seed: int) -> "Sample":
        """Rows that end with the last one. Each `seed` picks others."""
        spacings, layout = _spacings(call.seqlen_q), call.layout or NO_VISUAL_TOKENS
        spacing = spacings[seed % len(spacings)]
        rows = range((call.seqlen_q - 1) % spacing, call.seqlen_q, spacing)
        visual = range(bisect_left(rows, layout.start), bisect_left(rows, layout.stop))
        return cls(rows, None, visual or range(len(rows)), 1 - len(rows) / call.seqlen_q)

    @classmethod
    def weighted(cls, call: AttentionInputs, rows: Tensor, weights: Tensor) -> "Sample":
        """A planner's rows, and some always-dense ones."""
        visual = range(rows.shape[2])
        if call.layout is not None and call.has_dense_tokens:
            tokens = call.seqlen_q - call.layout.tokens
            slots = torch.arange(0, tokens, cdiv(tokens, _ALWAYS_DENSE_ROWS), device=rows.device)
            dense = dense_token_numbers(call, slots.int()).expand(*rows.shape[:2], -1)
            weights = F.pad(weights, (0, len(slots)), value=tokens / len(slots))
            rows = torch.cat([rows, dense], 2)
        start, stop = (call.layout.start, call.layout.stop) if call.layout else (0, call.seqlen_q)
        return cls(rows, weights, visual, 1, range(start, stop))

    def judge(self, squares: Tensor, limits: Limits, ops: ModuleType = judging) -> Tensor:
        """The figures of `judging.judge`, for what `compare` gave."""
        figures: Tensor = ops.judge(squares, self.visual, self.unseen, limits)
        if self.tokens and isinstance(self.rows, Tensor):
            ops.judge_spans(
                squares, self.rows.to(squares.device), self.tokens, limits.mean, figures
            )
        return figures

    @torch.no_grad()
    def compare(
        self, call: AttentionInputs, out: Tensor, engine: TritonEngine | None = None
    ) -> Tensor:
        """See `judging.compare`. The call's pattern, if any, must have chosen its blocks."""
        is_plain = not call.causal and (call.mask is None or call.masks_keys_only)
        if engine is not None and is_plain and call.q.element_size() == 2:
            return engine.compare(call, self.rows, self.weights, out)
        is_fused = call.pattern is None and describe(call.q.device).sm
        squares = []
        for heads in head_groups(call, 1 if is_fused else cdiv(call.k.numel(), _AT_ONCE)):
            rows = self.rows if isinstance(self.rows, range) else self.rows[:, heads]
            weights = None if self.weights is None else heads_of(self.weights, heads)
            work = call.arranged(heads)
            squares.append(judging.compare(work, rows, weights, out[:, heads], exact))
        return torch.cat(squares, 2)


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
    groups = head_groups(call, cdiv(call.k.numel() * call.gqa_ratio, _AT_ONCE))
    return torch.cat([reference.attend(call.part(heads)) for heads in groups], 1)


@functools.lru_cache(256)
def _spacings(queries: int) -> list[int]:
    """Primes, so that the rows do not fall in a few columns of a frame."""
    least = cdiv(queries, _ROWS)
    near = range(least, least * 3 // 2 + 1)
    return [n for n in near if all(n % d for d in range(2, math.isqrt(n) + 1))]
