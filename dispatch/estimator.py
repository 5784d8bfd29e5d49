"""Estimate a result's error from a few query rows, which are computed exactly."""

import contextlib
import functools
import math
from dataclasses import dataclass, replace
from statistics import fmean

import numpy as np
import torch
from torch import Tensor

from ..backend_loader.backends.pytorch import Fused
from ..core.blocks import cdiv
from ..core.device import describe, download, upload
from ..core.inputs import AttentionInputs
from ..core.scratch import head_slices
from ..kernels import reference

#: The plain reference widens keys and values, and takes about this many elements of each at once.
_WIDENED_AT_ONCE = 1 << 24


#: About how many rows are sampled. A sparse result's error may lie in a few, so it gets more:
#: this many, or a 64th of them.
_DENSE_ROWS, _SPARSE_ROWS = 128, 512
#: An estimate holds if it is under the ceiling by this many of its standard errors. It takes fewer
#: when earlier calls predicted as much.
MARGIN, MARGIN_AS_PLANNED = 1.5, 0.5


@dataclass(frozen=True)
class ErrorEstimate:
    #: The relative L2 error of each head on the sampled rows.
    errors: list[float]
    #: The standard error of each, and of their mean.
    stderrs: list[float]
    stderr: float
    #: Whether the whole result, and not only its sample, is free of NaN and infinity.
    finite: bool
    exact_is_finite: bool

    @property
    def mean(self) -> float:
        return fmean(self.errors)

    @property
    def usable(self) -> bool:
        return self.finite and math.isfinite(self.mean)


class ErrorEstimator:
    """Exact dense attention for some rows of a call. Each `seed` picks other rows."""

    @torch.no_grad()
    def __init__(self, call: AttentionInputs, seed: int, sparse: bool = False) -> None:
        self._rows: Tensor | slice = _even_rows(call.seqlen_q, seed)
        if sparse:
            count = min(call.seqlen_q, max(_SPARSE_ROWS, call.seqlen_q // 64))
            self._rows = upload(_scattered_rows(call.seqlen_q, count, seed % 64), call.q.device)
        sampled = _only_rows(call, self._rows)
        self._exact = _exact(sampled)
        #: The share of the rows that is left out.
        self.unseen = 1 - sampled.seqlen_q / call.seqlen_q
        # PyTorch's kernels disagree on a row whose mask is the lowest value for every key.
        self._moot = None
        if sampled.mask is not None and sampled.mask.is_floating_point():
            self._moot = sampled.mask.amax(3, keepdim=True) < -reference.OUT_OF_REACH

    @torch.no_grad()
    def measure(self, out: Tensor) -> tuple[Tensor, Tensor]:
        """The norms of the error and of the exact result, [2, heads, rows]; and a sum of each whole
        head, which is finite only if every element is."""
        pair = torch.stack([_take(out, self._rows) - self._exact, self._exact])
        if self._moot is not None:
            pair.masked_fill_(self._moot, 0)
        # Squares of large bfloat16 values overflow float32, but not every device has float64.
        wide = torch.float64 if out.is_cuda or out.is_cpu else torch.float32
        norms = torch.linalg.vector_norm(pair, dim=(1, 4), dtype=wide)
        return norms, out.sum(3, dtype=torch.float32).sum((0, 2))

    def read(self, out: Tensor) -> ErrorEstimate:
        """This waits for the GPU."""
        norms, sums = map(download, self.measure(out))
        return summarise(norms(), self.unseen, finite=math.isfinite(sum(sums().tolist())))


@np.errstate(all="ignore")
def summarise(norms: Tensor, unseen: float, finite: bool) -> ErrorEstimate:
    """The GPU may be idle meanwhile, and NumPy's small operations are quicker than torch's."""
    array = norms.numpy()
    squares = array**2
    wrong, right = squares / (squares[1].sum(1)[:, None] + 1e-30)
    total = wrong.sum(1)[:, None]
    errors = total**0.5
    pulls = (wrong - total * right) / (errors + 1e-12) * (unseen**0.5 / 2)  # on the head's error
    stderrs, stderr = (pulls**2).sum(1) ** 0.5, float((pulls.mean(0) ** 2).sum() ** 0.5)
    exact_is_finite = math.isfinite(array[1].sum())
    return ErrorEstimate(errors[:, 0].tolist(), stderrs.tolist(), stderr, finite, exact_is_finite)


@functools.lru_cache(256)
def _scattered_rows(queries: int, count: int, seed: int) -> Tensor:
    """One row from each of `count` equal stretches. The last row, where overflows show, is one."""
    if queries == count:
        return torch.arange(queries, device="cpu")
    jitter = torch.rand(count, generator=torch.Generator().manual_seed(seed), device="cpu")
    rows = ((torch.arange(count, device="cpu") + jitter.double()) * (queries / count)).long()
    rows[-1] = queries - 1
    return rows


def _even_rows(queries: int, seed: int) -> slice:
    """Rows that end with the last one. They are a view, which costs no launch."""
    spacings = _spacings(queries)
    spacing = spacings[seed % len(spacings)]
    return slice((queries - 1) % spacing, queries, spacing)


@functools.lru_cache(256)
def _spacings(queries: int) -> list[int]:
    """Primes, so that the rows do not fall in a few columns of a picture."""
    least = cdiv(queries, _DENSE_ROWS)
    near = range(least, least * 3 // 2 + 1)
    return [n for n in near if all(n % d for d in range(2, math.isqrt(n) + 1))]


def _take(x: Tensor, rows: Tensor | slice) -> Tensor:
    return x[:, :, rows] if isinstance(rows, slice) else x.index_select(2, rows)


def _only_rows(call: AttentionInputs, rows: Tensor | slice) -> AttentionInputs:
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
