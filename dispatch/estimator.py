"""Estimate a result's error from a few query rows, which are computed exactly."""

import contextlib
import functools
import math
from bisect import bisect_left
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from ..backend_loader.backends.pytorch import Fused
from ..core.blocks import cdiv
from ..core.device import describe, download
from ..core.inputs import AttentionInputs
from ..core.layout import NO_VISUAL_TOKENS
from ..core.scratch import head_slices
from ..kernels import reference
from ..kernels.engines import TritonEngine
from ..patterns.always_dense import dense_token_numbers
from ..patterns.planner import Planner

#: The plain reference widens keys and values, and takes about this many elements of each at once.
_WIDENED_AT_ONCE = 1 << 24

#: About how many rows are sampled, unless a planner has chosen them; and how many always-dense
#: rows are then added.
_ROWS, _ALWAYS_DENSE_ROWS = 128, 32
#: An estimate stands if it is under the ceiling by the first of these, in standard errors. If it
#: does not, heads are redone until it is under by the second.
MARGINS = (1.0, 2.0)


@dataclass(frozen=True)
class ErrorEstimate:
    #: The relative L2 error of each head, [items, heads]. Each batch item is there twice: on its
    #: visual rows alone, and on all. The ceiling holds for every one.
    errors: NDArray[np.float64]
    #: The standard error of each item's mean.
    stderrs: NDArray[np.float64]
    #: Whether the whole result, and not only its sample, is free of NaN and infinity.
    finite: bool
    exact_is_finite: bool

    @property
    def mean(self) -> float:
        """Over the heads of the worst item."""
        return float(self.errors.mean(1).max())

    @property
    def worst(self) -> float:
        return float(self.errors.max())

    @property
    def usable(self) -> bool:
        return self.finite and self.exact_is_finite


class ErrorEstimator:
    """Compares a result with exact dense attention on some rows. Each `seed` picks others."""

    def __init__(self, call: AttentionInputs, seed: int, planner: Planner | None = None) -> None:
        self._call = call
        self._rows: Tensor | range
        self._weights: Tensor | None = None
        if planner is None:
            self._rows = rows = _even_rows(call.seqlen_q, seed)
            count, layout = len(rows), call.layout or NO_VISUAL_TOKENS
            #: The part of the sample that is of visual tokens.
            self.visual = range(bisect_left(rows, layout.start), bisect_left(rows, layout.stop))
        else:
            self._rows, self._weights = _with_dense_rows(call, planner)
            count, self.visual = self._rows.shape[2], range(planner.rows.shape[2])
        self.visual = self.visual or range(count)
        #: The share of the rows that is left out.
        self.unseen = 1 if planner else 1 - count / call.seqlen_q

    @torch.no_grad()
    def measure(self, out: Tensor, engine: TritonEngine | None = None) -> Tensor:
        """The weighted squared norms of the error and of the exact result, [2, batch, heads, rows].
        Some of a head's errors are NaN if any of its elements, sampled or not, is not finite.

        The `engine` is used where it can be. It is faster, but PyTorch is the better witness.
        """
        call = self._call
        is_plain = not (call.causal or call.window) and (call.mask is None or call.masks_keys_only)
        if engine is not None and is_plain and out.element_size() == 2:
            squares, mask = engine.compare(call, self._rows, self._weights, out), call.mask
        else:
            sampled = _only_rows(call, self._rows)
            exact, mask = _exact(sampled), sampled.mask
            pair = torch.stack([_take(out, self._rows) - exact, exact])
            # Squares of large bfloat16 values overflow float32, but not every device has float64.
            wide = torch.float64 if out.is_cuda or out.is_cpu else torch.float32
            squares = torch.linalg.vector_norm(pair, dim=4, dtype=wide).square()
            squares[0, ..., 0] += out.sum(3, dtype=torch.float32).sum(2) * 0
            if self._weights is not None:
                squares *= self._weights
        if mask is not None and mask.is_floating_point():
            # PyTorch's kernels disagree on a row whose mask is the lowest value for every key.
            is_moot = mask.amax(3) < -reference.OUT_OF_REACH
            squares.masked_fill_(is_moot & squares.isfinite(), 0)
        return squares

    @np.errstate(all="ignore")
    def read(self, out: Tensor) -> ErrorEstimate:
        """This waits for the GPU, which is then idle. NumPy's small operations are the quickest."""
        squares = download(self.measure(out))().numpy()
        spans = (squares[..., self.visual.start : self.visual.stop], squares)
        figures = zip(*(_summarise(each, self.unseen) for each in spans), strict=True)
        errors, stderrs = (np.concatenate(each) for each in figures)
        exact_is_finite = bool(np.isfinite(squares[1]).all())
        finite = bool(np.isfinite(squares[0]).all()) or not exact_is_finite
        return ErrorEstimate(errors, stderrs, finite, exact_is_finite)

    def read_reference(self) -> ErrorEstimate:
        """The error of the call's pattern itself, as PyTorch computes it on these rows."""
        assert isinstance(self._rows, range)
        out = self._call.empty_output().zero_()
        rows = torch.tensor(self._rows, device=out.device)
        out[:, :, rows] = reference.attend_rows(self._call, rows)
        return self.read(out)


def _summarise(squares: NDArray[Any], unseen: float) -> tuple[NDArray[Any], NDArray[Any]]:
    wrong, right = squares / (squares[1].sum(2, keepdims=True) + 1e-30)
    total = wrong.sum(2, keepdims=True)
    pulls = (wrong - total * right) / (total**0.5 + 1e-12) / 2  # of each row, on its head's error
    return total[..., 0] ** 0.5, ((pulls.mean(1) ** 2).sum(1) * unseen) ** 0.5


def _with_dense_rows(call: AttentionInputs, planner: Planner) -> tuple[Tensor, Tensor]:
    if call.layout is None or not call.has_dense_tokens:
        return planner.rows, planner.weights
    tokens = call.seqlen_q - call.layout.tokens
    slots = torch.arange(0, tokens, cdiv(tokens, _ALWAYS_DENSE_ROWS), device=call.q.device)
    rows = dense_token_numbers(call, slots.int()).expand(*call.q.shape[:2], -1)
    weights = F.pad(planner.weights, (0, len(slots)), value=tokens / len(slots))
    return torch.cat([planner.rows, rows], 2), weights


def _even_rows(queries: int, seed: int) -> range:
    """Rows that end with the last one. They are a view, which costs no launch."""
    spacings = _spacings(queries)
    spacing = spacings[seed % len(spacings)]
    return range((queries - 1) % spacing, queries, spacing)


@functools.lru_cache(256)
def _spacings(queries: int) -> list[int]:
    """Primes, so that the rows do not fall in a few columns of a picture."""
    least = cdiv(queries, _ROWS)
    near = range(least, least * 3 // 2 + 1)
    return [n for n in near if all(n % d for d in range(2, math.isqrt(n) + 1))]


def _take(x: Tensor, rows: Tensor | range) -> Tensor:
    if isinstance(rows, range):
        return x[:, :, rows.start : rows.stop : rows.step]
    return x.take_along_dim(rows.long()[..., None], 2)


def _only_rows(call: AttentionInputs, rows: Tensor | range) -> AttentionInputs:
    """A planner's rows come with no causality and no mask but one of keys."""
    mask = call.mask
    if mask is not None and not call.masks_keys_only:
        mask = _take(mask, rows)
    if call.causal or call.window:
        numbers = torch.arange(max(call.seqlen_q, call.seqlen_k), device=call.q.device)[None, None]
        ahead = numbers[..., None, : call.seqlen_k] - _take(numbers, rows)[..., None]
        seen = ahead <= 0
        if call.window:
            ahead = ahead - (call.seqlen_k - call.seqlen_q)
            seen = (-call.window[0] <= ahead) & (ahead <= call.window[1])
        if mask is None or mask.dtype == torch.bool:
            mask = seen if mask is None else mask & seen
        else:
            mask = torch.where(seen, mask, -torch.inf)
    q = _take(call.q, rows)
    return replace(call, q=q, mask=mask, causal=False, window=None, pattern=None, layout=None)


def _exact(call: AttentionInputs) -> Tensor:
    device = describe(call.q.device)
    if device.sm:  # elsewhere PyTorch's fused kernels may be the ones in doubt
        fused = Fused(device, torch)
        with contextlib.suppress(RuntimeError):  # its failure must not count against a backend
            if next(fused.not_supported_reasons(call), None) is None:
                return fused.run(call)
    step = call.gqa_ratio * max(1, _WIDENED_AT_ONCE // (call.k[:, 0].numel() * call.gqa_ratio))
    return torch.cat([reference.attend(call.for_heads(h)) for h in head_slices(call, step)], 1)
