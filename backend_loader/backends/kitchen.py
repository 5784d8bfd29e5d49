"""comfy-kitchen, which ships with ComfyUI: INT8 attention and Sol-Attn."""

import inspect
from collections.abc import Iterator
from types import ModuleType

import torch
from torch import Tensor

from ...core.blocks import cdiv
from ...core.choices import Choice, Precision
from ...core.device import Device
from ...core.inputs import AttentionInputs
from ...core.problem import Kind, Unusable
from ...kernels.operands import aligned
from .. import constraints, int32_limits
from ..base import Backend

_SOL_BLOCK = 64


class Kitchen(Backend):
    title = "Kitchen"
    choice = Choice.KITCHEN
    module = "comfy_kitchen"
    distributions = ("comfy-kitchen",)
    instructions = "https://github.com/Comfy-Org/comfy-kitchen"
    hardware = "an NVIDIA GPU from the RTX 20 series on, or an AMD one from RDNA3 on"
    always_quantises = True
    scratch = 1.5
    skips_blocks, takes_blocks = True, False
    priority = 30

    def __init__(self, device: Device, package: ModuleType) -> None:
        super().__init__(device, package)
        if not hasattr(package, "int8_attention"):
            raise Unusable(
                Kind.NO_KERNEL,
                "this version has no attention kernels",
                "Update ComfyUI and its requirements, which pin the version of comfy-kitchen.",
            )
        if not package.int8_attention_is_available(torch.device(device.where)):
            raise Unusable(
                Kind.NO_KERNEL,
                f"its compiled kernels did not load for {device}",
                "On AMD they need every visible GPU to be RDNA3 or newer."
                if device.is_amd
                else "On NVIDIA they need driver 580 or newer and a torch built for CUDA 13.",
            )

    @classmethod
    def supports(cls, device: Device) -> bool:
        return device.sm >= 75 or device.arch.startswith(("gfx11", "gfx12"))

    @classmethod
    def beats_pytorch(cls, device: Device, exact: bool) -> bool:
        return not device.prefers_cudnn

    def not_supported_reasons(self, call: AttentionInputs) -> Iterator[str]:
        yield from constraints.accuracy(call, self.precision(call))
        yield from constraints.no_causal(call)
        yield from constraints.positive_scale(call)
        yield from int32_limits.not_supported_reasons(call)
        if call.pattern is None:
            yield from constraints.dims_and_dtypes(
                call, range(8, 257, 8), (*constraints.HALF, torch.float32)
            )
            return
        if call.binding:
            yield "picks its own blocks, and takes no pattern"
        if not self._has_sol(call):
            yield f"has no sparse kernel switched on for head dim {call.head_dim}"
        yield from constraints.dims_and_dtypes(call, [call.head_dim])
        yield from constraints.no_masks(call)
        if call.seqlen_q != call.seqlen_k:
            yield "skips blocks only with as many keys as queries"
        yield from constraints.no_reordering(call)

    def _has_sol(self, call: AttentionInputs) -> bool:
        """Asked at each call: ComfyUI switches these kernels off on some builds of torch."""
        available = getattr(self.package, "sol_attn_is_available", None)
        if available is None:
            return False
        if "head_dim" in inspect.signature(available).parameters:  # from 0.2.43 on
            return bool(available(call.q.device, head_dim=call.head_dim))
        return call.head_dim == 128 and bool(available(call.q.device))

    def run(self, call: AttentionInputs) -> Tensor:
        return int32_limits.run(call, self._run)

    def _run(self, call: AttentionInputs) -> Tensor:
        out: Tensor
        if call.pattern is None:
            q, k, v = (aligned(x) for x in (call.q, call.k, call.v))
            out = self.package.int8_attention(q, k, v, scale=call.scale, attn_mask=call.mask)
            return out
        sinks, shift = _sinks(call)
        q, k, v = (aligned(x).transpose(1, 2) for x in (call.q, *call.ungrouped()))
        if shift:
            q, k, v = (x.roll(shift, 1) for x in (q, k, v))
        out = self.package.sol_attn(
            q, k, v, scale=call.scale, topk_ratio=call.pattern.density,
            sink_blocks=sinks, sink_q=sinks,
        )  # fmt: skip
        return (out.roll(-shift, 1) if shift else out).transpose(1, 2)

    def precision(self, call: AttentionInputs) -> Precision:
        return Precision.INT8

    def label(self, call: AttentionInputs) -> str:
        return "Kitchen INT8" if call.pattern is None else "Kitchen Sol"


def _sinks(call: AttentionInputs) -> tuple[list[int] | None, int]:
    """The range of blocks that Sol must keep exact, and how far to roll the tokens beforehand.

    It takes one range. So always-dense tokens on both sides of the others are rolled together.
    """
    if call.layout is None or not call.has_dense_tokens:
        return None, 0
    before, after = call.layout.start, max(0, call.seqlen_k - call.layout.stop)
    if not before:
        return [call.layout.stop // _SOL_BLOCK, cdiv(call.seqlen_k, _SOL_BLOCK)], 0
    return [0, cdiv(before + after, _SOL_BLOCK)], after
