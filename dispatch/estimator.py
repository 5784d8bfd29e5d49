"""Estimate a result's error from a few query rows, which are computed exactly."""

import contextlib
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum
from statistics import fmean

import numpy as np
import torch
from torch import Tensor

from ..backend_loader.backends.pytorch import Fused
from ..core.blocks import cdiv
from ..core.device import describe, download, download_together, upload
from ..core.inputs import AttentionInputs
from ..core.scratch import head_slices
from ..kernels import reference

#: The plain reference widens keys and values, and takes about this many elements of each at once.
_WIDENED_AT_ONCE = 1 << 24


class Look(Enum):
    """About how many rows a sample takes."""

    #: For a layer that was well within its limits.
    BRIEF = 64
    USUAL = 128
    #: For a sparse result, whose error may lie in a few rows. A 64th of them, if that is more.
    CLOSE = 512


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
    """Exact dense attention for some rows of a call. Each `turn` picks other rows."""

    @torch.no_grad()
    def __init__(self, call: AttentionInputs, turn: int, look: Look = Look.USUAL) -> None:
        self._rows: Tensor | slice
        if look is Look.BRIEF:
            self._rows = _even_rows(call.seqlen_q, turn)
        else:
            count = max(look.value, call.seqlen_q // 64) if look is Look.CLOSE else look.value
            rows = _scattered_rows(call.seqlen_q, min(call.seqlen_q, count), turn % 64)
            self._rows = upload(rows, call.q.device)
        sampled = _only_rows(call, self._rows)
        self._exact = _exact(sampled)
        self.unseen = 1 - sampled.seqlen_q / call.seqlen_q
        # PyTorch's kernels disagree on a row whose mask is the lowest value for every key.
        self._moot = None
        if sampled.mask is not None and sampled.mask.is_floating_point():
            self._moot = sampled.mask.amax(3, keepdim=True) < -reference.OUT_OF_REACH

    def read(self, out: Tensor) -> ErrorEstimate:
        """This waits for the GPU, once."""
        return self.compare(out)()

    @torch.no_grad()
    def compare(self, out: Tensor, norms: Tensor | None = None) -> Callable[[], ErrorEstimate]:
        """Queue the comparison. The function that is returned waits for it, and holds no GPU
        memory meanwhile."""
        norms = self.norms(out) if norms is None else norms
        return functools.partial(_reading, download(norms), download(checksum(out)), self.unseen)

    @torch.no_grad()
    def glance(self, out: Tensor) -> Callable[[], ErrorEstimate]:
        """As `compare`, for less CPU time: the errors' doubts are assumed and not measured,
        and the function that is returned waits for all the GPU's work."""
        norms, spread = self._norms(out, (1, 3, 4)), (self.unseen / self._exact.shape[2]) ** 0.5 / 2
        return functools.partial(_rough_reading, download_together(norms, checksum(out)), spread)

    @torch.no_grad()
    def norms(self, out: Tensor) -> Tensor:
        """Those of the error and of the exact result, [2, heads, rows]."""
        return self._norms(out, (1, 4))

    def _norms(self, out: Tensor, over: tuple[int, ...]) -> Tensor:
        pair = torch.stack([_take(out, self._rows) - self._exact, self._exact])
        if self._moot is not None:
            pair.masked_fill_(self._moot, 0)
        # Squares of large bfloat16 values overflow float32, but not every device has float64.
        wide = torch.float64 if out.is_cuda or out.is_cpu else torch.float32
        norms: Tensor = torch.linalg.vector_norm(pair, dim=over, dtype=wide)
        return norms


def checksum(x: Tensor) -> Tensor:
    """It is finite only if every element is."""
    return x.sum(dtype=torch.float32)


def _rough_reading(figures: Callable[[], list[Tensor]], spread: float) -> ErrorEstimate:
    """`spread` is a head's doubt over its error, if squared errors scatter by their own size."""
    norms, summed = figures()
    wrong, right = norms.tolist()
    errors = [missed / (whole + 1e-15) for missed, whole in zip(wrong, right, strict=True)]
    stderrs = [spread * error for error in errors]
    finite = (math.isfinite(x) for x in (summed.item(), sum(right)))
    return ErrorEstimate(errors, stderrs, math.hypot(*stderrs) / len(stderrs), *finite)


@np.errstate(all="ignore")
def _reading(
    norms: Callable[[], Tensor], summed: Callable[[], Tensor], unseen: float
) -> ErrorEstimate:
    """The GPU may be idle meanwhile, and NumPy's small operations are quicker than torch's."""
    array = norms().numpy()
    squares = array**2
    wrong, right = squares / (squares[1].sum(1)[:, None] + 1e-30)
    total = wrong.sum(1)[:, None]
    errors = total**0.5
    pulls = (wrong - total * right) / (errors + 1e-12) * (unseen**0.5 / 2)  # on the head's error
    stderrs, stderr = (pulls**2).sum(1) ** 0.5, (pulls.mean(0) ** 2).sum() ** 0.5
    finite = (math.isfinite(x) for x in (summed(), array[1].sum()))
    return ErrorEstimate(errors[:, 0].tolist(), stderrs.tolist(), float(stderr), *finite)


@functools.lru_cache(256)
def _scattered_rows(queries: int, count: int, turn: int) -> Tensor:
    """One row from each of `count` equal stretches. The last row, where overflows show, is one."""
    if queries == count:
        return torch.arange(queries, device="cpu")
    jitter = torch.rand(count, generator=torch.Generator().manual_seed(turn), device="cpu")
    rows = ((torch.arange(count, device="cpu") + jitter.double()) * (queries / count)).long()
    rows[-1] = queries - 1
    return rows


def _even_rows(queries: int, turn: int) -> slice:
    """Rows that end with the last one. They are a view, which costs no launch."""
    spacings = _spacings(queries)
    spacing = spacings[turn % len(spacings)]
    return slice((queries - 1) % spacing, queries, spacing)


@functools.lru_cache(256)
def _spacings(queries: int) -> list[int]:
    """Primes, so that the rows do not fall in a few columns of a picture."""
    least = cdiv(queries, Look.BRIEF.value)
    near = range(least, least * 3 // 2 + 1)
    return [n for n in near if all(n % d for d in range(2, math.isqrt(n) + 1))]


def _take(x: Tensor, rows: Tensor | slice) -> Tensor:
    return x[:, :, rows] if isinstance(rows, slice) else x.index_select(2, rows)


def _only_rows(call: AttentionInputs, rows: Tensor | slice) -> AttentionInputs:
    mask = call.mask
    if mask is not None and not call.masks_keys_only:
        mask = _take(mask, rows)
    if call.causal:
        numbers = torch.arange(max(call.seqlen_q, call.seqlen_k), device=call.q.device)[
            None, None, :
        ]
        seen = numbers[..., None, : call.seqlen_k] <= _take(numbers, rows)[..., None]
        if mask is None or mask.dtype == torch.bool:
            mask = seen if mask is None else mask & seen
        else:
            mask = torch.where(seen, mask, -torch.inf)
    q = _take(call.q, rows)
    return replace(call, q=q, mask=mask, causal=False, pattern=None, layout=None)


def _exact(call: AttentionInputs) -> Tensor:
    device = describe(call.q.device)
    if device.sm:  # elsewhere PyTorch's fused kernels may be the ones in doubt
        fused = Fused(device, torch)
        with contextlib.suppress(RuntimeError):  # its failure must not count against a backend
            if next(fused.not_supported_reasons(call), None) is None:
                return fused.run(call)
    step = call.gqa_ratio * max(1, _WIDENED_AT_ONCE // (call.k[:, 0].numel() * call.gqa_ratio))
    return torch.cat([reference.attend(call.for_heads(h)) for h in head_slices(call, step)], 1)
