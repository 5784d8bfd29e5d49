"""Find out whether a backend loads and computes the right values. Meant for a child process."""

import traceback
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from ..core.blocks import BlockMask, cdiv
from ..core.choices import Precision
from ..core.device import Device, on_device
from ..core.inputs import AttentionInputs, Pattern, PreparedInputs, validated_inputs
from ..core.problem import Kind, Problem, Unusable, one_line
from ..kernels import reference
from .base import Backend, capabilities_for
from .registry import BY_TITLE

#: Starts the line that names the capability whose test follows. Dense calls are tested before all.
TESTING = "attention-pilot is testing: "


class _Stripes(Pattern):
    """Every second block, and none at all in the second row."""

    block_size, density = (256, 128), None

    def arrange(self, call: AttentionInputs, heads: slice, fused: bool) -> PreparedInputs:
        shape = (1, 1, cdiv(call.seqlen_q, 256), cdiv(call.seqlen_k, 128))
        kept = call.q.new_zeros(shape, dtype=torch.bool)
        kept[:, :, ::2, ::2] = True
        return PreparedInputs(call.for_heads(heads), BlockMask(kept, self.block_size))


class _Nearly(Pattern):
    """A density so near 1 that any way of choosing blocks drops only the least important one."""

    block_size, density = (128, 128), 0.999

    def arrange(self, call: AttentionInputs, heads: slice, fused: bool) -> PreparedInputs:
        shape = (1, 1, cdiv(call.seqlen_q, 128), cdiv(call.seqlen_k, 128))
        kept = call.q.new_ones(shape, dtype=torch.bool)
        return PreparedInputs(call.for_heads(heads), BlockMask(kept, self.block_size))


def probe(title: str, device: dict[str, str], skipped: list[str]) -> dict[str, Any] | None:
    """The backend's first problem as JSON, or None. It leaves out the `skipped` capabilities."""
    target = Device(**device)
    try:
        with on_device(torch.device(target.where)):
            _check(BY_TITLE[title].load(target), set(skipped))
    except Unusable as unusable:
        return unusable.problem.as_json()
    except BaseException as error:  # some packages call exit() when they are imported
        return Problem(Kind.BROKEN, one_line(error), traceback=traceback.format_exc()).as_json()
    return None


def calls_for(backend: Backend) -> Iterator[AttentionInputs]:
    """Every call that the probe would run on it."""
    for _, call in _cases(backend.device):
        yield from _in_each_precision(backend, call)


def _check(backend: Backend, skipped: set[str]) -> None:
    assert backend.probe_tolerance is not None
    tested = 0
    for name, case in sorted(_cases(backend.device), key=lambda c: bool(capabilities_for(c[1]))):
        if (needs := capabilities_for(case)) & skipped:
            continue
        for capability in needs:  # said beforehand, since the case may end the process
            print(f"\n{TESTING}{capability}", flush=True)
        for call in _in_each_precision(backend, case):
            _compare(backend, call, name, backend.probe_tolerance)
            tested += 1
    if not tested:
        raise Unusable(Kind.NO_KERNEL, "it declines every test call", "Choose another backend.")


def _in_each_precision(backend: Backend, case: AttentionInputs) -> Iterator[AttentionInputs]:
    calls = [replace(case, precision=each) for each in (Precision.FP4, Precision.FULL)]
    taken = [call for call in calls if not any(backend.not_supported_reasons(call))]
    yield from {backend.precision(call): call for call in taken}.values()


def _compare(backend: Backend, call: AttentionInputs, name: str, tolerance: float) -> None:
    inputs = (call.q, call.k, call.v)
    before = [x.clone() for x in inputs]
    expected = reference.attend(call)
    out = backend.run(call)
    if not all(map(torch.equal, before, inputs)):
        raise Unusable(Kind.WRONG, f"it overwrote its inputs on {name}")
    if out.shape != expected.shape or out.dtype != expected.dtype:
        raise Unusable(Kind.WRONG, f"{out.dtype} of shape {list(out.shape)} on {name}")
    error = reference.relative_error(out, expected)
    if not error <= tolerance:
        raise Unusable(Kind.WRONG, f"error {error:.2f} on {name}")


def _cases(device: Device) -> Iterator[tuple[str, AttentionInputs]]:
    """Ragged lengths, views into one fused projection, and a scale that is not the default."""
    generator = torch.Generator().manual_seed(0)

    def call(
        dtype: torch.dtype, dim: int, queries: int, keys: int, kv_heads: int
    ) -> AttentionInputs:
        fused = torch.randn(2, max(queries, keys), 3, 4, dim, generator=generator)
        fused[:, :, 0] *= 2
        q, k, v = fused.to(device.where, dtype).permute(2, 0, 3, 1, 4)
        k, v = k[:, :kv_heads, :keys], v[:, :kv_heads, :keys]
        return validated_inputs(q[:, :, :queries], k, v, scale=0.5 * dim**-0.5)

    for dtype, dim, kv_heads in ((torch.float16, 64, 4), (torch.bfloat16, 128, 2)):
        kind = f"{str(dtype).removeprefix('torch.')}, head dim {dim}"
        yield f"a short call ({kind})", call(dtype, dim, 197, 141, kv_heads)
        longer = call(dtype, dim, 589, 319, kv_heads)
        yield f"a dense call ({kind})", longer
        yield f"a sparse call ({kind})", replace(longer, pattern=_Stripes())
    square = call(torch.bfloat16, 128, 319, 319, 2)
    padding = (torch.arange(319, device=device.where) < 200).view(1, 1, 1, -1)
    yield "a masked call", replace(square, mask=padding)
    yield "a causal call", replace(square, causal=True)
    yield "a call at head dim 256", call(torch.float16, 256, 197, 141, 4)
    uneven = call(torch.bfloat16, 128, 319, 319, 2)
    uneven.q.add_(1)  # with the next line, this makes the last block of keys irrelevant
    uneven.k[:, :, 256:].sub_(3)
    yield "a call with a density", replace(uneven, pattern=_Nearly(), binding=False)
