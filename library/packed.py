"""Batches whose samples differ in length, with causal and sliding windows."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..backend_loader.registry import backends_for
from ..budget import compute
from ..budget.attend import run
from ..budget.guard import Request
from ..budget.state import LayerState
from ..core.choices import Choice
from ..core.device import describe, on_device
from ..core.inputs import AttentionInputs, validated_inputs
from ..core.torch_private import eager
from ..dispatch.priority import supported
from ..patterns.checks import is_count
from ..report.report import Report
from . import api

Lengths = Tensor | Sequence[int]
Window = tuple[int | None, int | None]
#: A window that is spelt out as a mask is computed for this many queries at a time.
_BAND = 1024


@eager
def packed_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Lengths,
    cu_seqlens_k: Lengths | None = None,
    *,
    causal: bool = False,
    window: Window | None = None,
    backend: str = "auto",
    quality: str = "exact",
    scale: float | None = None,
    report: Report | None = None,
    check: bool = True,
) -> Tensor:
    """Attention within each of the samples that lie end to end in [tokens, heads, dim] tensors.

    Sample i has the tokens `cu_seqlens[i]` to `cu_seqlens[i + 1]`. The keys' default to the
    queries'. The other arguments are those of `padded_attention`.
    """
    for name, x in (("q", q), ("k", k), ("v", v)):
        if not isinstance(x, Tensor) or x.dim() != 3:
            found = list(x.shape) if isinstance(x, Tensor) else type(x).__name__
            raise ValueError(f"{name} must be a tensor [tokens, heads, dim], not {found}.")
    q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))
    samples = _Samples(api.request_for(backend, quality, report, check), *_reach(window, causal))
    call = validated_inputs(q, k, v, quality=samples.request.quality, scale=scale)
    rows = _spans("cu_seqlens_q", cu_seqlens_q, call.seqlen_q)
    keys = _spans(
        "cu_seqlens_k", cu_seqlens_q if cu_seqlens_k is None else cu_seqlens_k, call.seqlen_k
    )
    if len(rows) != len(keys):
        raise ValueError(f"cu_seqlens_q has {len(rows)} samples, and cu_seqlens_k {len(keys)}.")
    out = replace(call, tokens_first=True).empty_output().zero_()
    lengths = [(a.stop - a.start, b.stop - b.start) for a, b in zip(rows, keys, strict=True)]
    for alike, _ in _runs(lengths):
        part_q, part_out = (_stacked(x, rows[alike]) for x in (q, out))
        part_k, part_v = (_stacked(x, keys[alike]) for x in (k, v))
        samples.fill(part_out, replace(call, q=part_q, k=part_k, v=part_v))
    return out[0].transpose(0, 1)


@eager
def padded_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_lengths: Lengths | None = None,
    k_lengths: Lengths | None = None,
    *,
    causal: bool = False,
    window: Window | None = None,
    backend: str = "auto",
    quality: str = "exact",
    scale: float | None = None,
    report: Report | None = None,
    check: bool = True,
) -> Tensor:
    """`attention` among the first `q_lengths[i]` queries and `k_lengths[i]` keys of sample i.

    Padding is never read, and its queries give zeros. With `window=(left, right)`, a query sees
    that many keys before and after its own; -1 or None is no limit. `causal` makes `right` 0. As in
    FlashAttention, and unlike in `attention`, a sample's last query owns its last key.
    """
    samples = _Samples(api.request_for(backend, quality, report, check), *_reach(window, causal))
    call = validated_inputs(q, k, v, quality=samples.request.quality, scale=scale)
    rows = _lengths("q_lengths", q_lengths, len(q), call.seqlen_q)
    keys = _lengths("k_lengths", k_lengths, len(q), call.seqlen_k)
    out = call.empty_output().zero_()
    for alike, (queries, live) in _runs(list(zip(rows, keys, strict=True))):
        part = replace(call, q=q[alike, :, :queries], k=k[alike, :, :live], v=v[alike, :, :live])
        samples.fill(out[alike, :, :queries], part)
    return out


@dataclass
class _Samples:
    """Computes each run of equally long samples as an ordinary call, which any backend can take."""

    request: Request
    left: int | None
    right: int | None

    def fill(self, out: Tensor, call: AttentionInputs) -> None:
        """Write the rows of `out` that see a key."""
        if not call.q.numel() or not call.seqlen_k:
            return
        if self.right is not None:
            blind = max(0, call.seqlen_q - call.seqlen_k - self.right)
            out, call = out[:, :, blind:], replace(call, q=call.q[:, :, blind:])
        widest = (call.seqlen_k - 1, call.seqlen_q - 1)
        left, right = (
            most if side is None else min(side, most)
            for side, most in zip((self.left, self.right), widest, strict=True)
        )
        if (left, right) == widest:
            out.copy_(self._attend(call))
        elif (left, right) == (widest[0], 0) and call.seqlen_q == call.seqlen_k:
            out.copy_(self._attend(replace(call, causal=True)))
        elif (native := self._on_flash(call, left, right)) is not None:
            out.copy_(native)
        else:
            self._fill_by_bands(out, call, left, right)

    def _fill_by_bands(self, out: Tensor, call: AttentionInputs, left: int, right: int) -> None:
        shift, device = call.seqlen_k - call.seqlen_q, call.q.device
        for first in range(0, call.seqlen_q, _BAND):
            last = min(first + _BAND, call.seqlen_q)
            low, high = max(0, first + shift - left), min(call.seqlen_k, last + shift + right)
            own = torch.arange(first + shift, last + shift, device=device)[:, None]
            keys = torch.arange(low, high, device=device)
            k, v = call.k[:, :, low:high], call.v[:, :, low:high]
            band = replace(call, q=call.q[:, :, first:last], k=k, v=v)
            mask = (keys >= own - left) & (keys <= own + right)
            out[:, :, first:last] = self._attend(replace(band, mask=mask[None, None]))

    def _on_flash(self, call: AttentionInputs, left: int, right: int) -> Tensor | None:
        """FlashAttention takes no mask, but has windows of its own."""
        if self.request.context.choice is not Choice.FLASH:
            return None
        call = replace(call, window=(left, right))
        flash = tuple(x for x in backends_for(describe(call.q.device)) if x.choice is Choice.FLASH)
        if not any(supported(call, flash)):
            return None
        checks = self.request.checks and not call.is_captured
        request = replace(self.request, state=LayerState(), checks=checks)
        with on_device(call.q.device):
            result = run(compute.dense, call, flash, request)
        outcome = result.settle(request)
        if result.out is None:
            outcome = replace(outcome, kernel="The window as a mask")
        request.context.report.count(outcome)
        return result.out

    def _attend(self, call: AttentionInputs) -> Tensor:
        return api.run(call, replace(self.request, state=LayerState()))


def _runs(lengths: list[tuple[int, int]]) -> list[tuple[slice, tuple[int, int]]]:
    """The runs of samples with the same numbers of queries and keys, and those numbers."""
    runs, first = [], 0
    for shared, members in itertools.groupby(lengths):
        last = first + len(list(members))
        runs.append((slice(first, last), shared))
        first = last
    return runs


def _stacked(x: Tensor, spans: list[slice]) -> Tensor:
    """Neighbouring, equally long spans of [1, heads, tokens, dim], viewed as a batch."""
    tokens = x[0, :, spans[0].start : spans[-1].stop]
    return tokens.unflatten(1, (len(spans), spans[0].stop - spans[0].start)).transpose(0, 1)


def _reach(window: Window | None, causal: bool) -> Window:
    sides = (None, None) if window is None else window
    if (
        not isinstance(sides, tuple | list)
        or len(sides) != 2
        or not all(side is None or is_count(side, least=-1) for side in sides)
    ):
        raise ValueError(
            f"window must be two numbers of keys (left, right), -1 for no limit, not {window!r}."
        )
    left, right = (None if side == -1 else side for side in sides)
    return left, 0 if causal else right


def _spans(name: str, cumulative: Lengths, tokens: int) -> list[slice]:
    ends = _integers(name, cumulative)
    if not ends or ends[0] != 0 or ends != sorted(ends) or ends[-1] > tokens:
        raise ValueError(
            f"{name} must start at 0 and rise to at most the {tokens} tokens, not {_few(ends)}."
        )
    return [slice(start, stop) for start, stop in itertools.pairwise(ends)]


def _lengths(name: str, lengths: Lengths | None, batch: int, tokens: int) -> list[int]:
    found = [tokens] * batch if lengths is None else _integers(name, lengths)
    if len(found) != batch or max(found, default=0) > tokens:
        raise ValueError(
            f"{name} must hold {batch} lengths of at most {tokens}, not {_few(found)}."
        )
    return found


def _integers(name: str, values: Lengths) -> list[int]:
    """A tensor on the GPU is waited for."""
    found = values.tolist() if hasattr(values, "tolist") else values
    if not isinstance(found, Sequence) or not all(is_count(x, least=0) for x in found):
        raise ValueError(f"{name} must be a row of integers, none negative, not {_few(found)}.")
    return [int(x) for x in found]


def _few(values: object) -> str:
    text = repr(values)
    return text if len(text) <= 80 else f"{text[:60]} ... {text[-15:]}"
