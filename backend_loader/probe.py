"""Find out whether a backend loads and computes the right values. Meant for a child process."""

import traceback
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from ..core.blocks import BlockMask, cdiv
from ..core.call import Arranged, Call, Pattern, checked_call
from ..core.choices import Quality
from ..core.device import Device, on_device
from ..core.problem import Kind, Problem, Unusable, one_line
from ..kernels import reference
from .base import Backend
from .registry import BY_TITLE


class _Stripes(Pattern):
    """Every second block, and none at all in the second row."""

    block_size, density = (256, 128), None

    def arrange(self, call: Call, heads: slice, fused: bool) -> Arranged:
        shape = (1, 1, cdiv(call.queries, 256), cdiv(call.keys, 128))
        kept = call.q.new_zeros(shape, dtype=torch.bool)
        kept[:, :, ::2, ::2] = True
        return Arranged(call.for_heads(heads), BlockMask(kept, self.block_size))


class _Nearly(Pattern):
    """A density so near 1 that any way of choosing blocks drops only the least important one."""

    block_size, density = (128, 128), 0.999

    def arrange(self, call: Call, heads: slice, fused: bool) -> Arranged:
        shape = (1, 1, cdiv(call.queries, 128), cdiv(call.keys, 128))
        kept = call.q.new_ones(shape, dtype=torch.bool)
        return Arranged(call.for_heads(heads), BlockMask(kept, self.block_size))


def probe(title: str, device: dict[str, str]) -> dict[str, Any] | None:
    """The backend's problem as JSON, or None if it has none."""
    target = Device(**device)
    try:
        with on_device(torch.device(target.where)):
            _check(BY_TITLE[title].load(target))
    except Unusable as unusable:
        return unusable.problem.as_json()
    except BaseException as error:  # some packages call exit() when they are imported
        return Problem(Kind.BROKEN, one_line(error), traceback=traceback.format_exc()).as_json()
    return None


def _check(backend: Backend) -> None:
    assert backend.probe_tolerance is not None
    tested = 0
    for name, exact_call in _cases(backend.device):
        labels = set()
        for quality in (Quality.EXACT, Quality.FAST):
            call = replace(exact_call, quality=quality)
            if any(backend.not_supported_reasons(call)) or backend.label(call) in labels:
                continue
            labels.add(backend.label(call))
            _compare(backend, call, name, backend.probe_tolerance)
            tested += 1
    if not tested:
        raise Unusable(Kind.NO_KERNEL, "it declines every test call", "Choose another backend.")


def _compare(backend: Backend, call: Call, name: str, tolerance: float) -> None:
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


def _cases(device: Device) -> Iterator[tuple[str, Call]]:
    """Ragged lengths, views into one fused projection, and a scale that is not the default."""
    generator = torch.Generator().manual_seed(0)

    def call(dtype: torch.dtype, dim: int, queries: int, keys: int, kv_heads: int) -> Call:
        fused = torch.randn(2, max(queries, keys), 3, 4, dim, generator=generator)
        fused[:, :, 0] *= 2
        q, k, v = fused.to(device.where, dtype).permute(2, 0, 3, 1, 4)
        k, v = k[:, :kv_heads, :keys], v[:, :kv_heads, :keys]
        return checked_call(q[:, :, :queries], k, v, scale=0.5 * dim**-0.5)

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
    square.q.add_(1)  # with the next line, this makes the last block of keys irrelevant
    square.k[:, :, 256:].sub_(3)
    yield "a call with a density", replace(square, pattern=_Nearly(), binding=False)
