"""PyTorch's own kernels, and the plain version that computes whatever no kernel does."""

import contextlib
import threading
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.backends import cuda
from torch.nn.attention import SDPBackend, sdpa_kernel

from ...core.choices import Choice
from ...core.costs import Costs
from ...core.device import Device, without_autocast
from ...core.inputs import AttentionInputs
from ...kernels import reference
from .. import constraints
from ..base import Backend

_CAN_USE = {
    SDPBackend.CUDNN_ATTENTION: cuda.can_use_cudnn_attention,
    SDPBackend.FLASH_ATTENTION: cuda.can_use_flash_attention,
    SDPBackend.EFFICIENT_ATTENTION: cuda.can_use_efficient_attention,
}
#: PyTorch's switches for its kernels belong to the process. Two threads that each saved and
#: restored them would leave some off for good.
_switches = threading.Lock()


@contextlib.contextmanager
def _only(kernels: tuple[SDPBackend, ...]) -> Iterator[None]:
    with _switches, sdpa_kernel(list(kernels)):
        yield


class _Torch(Backend):
    choice = Choice.PYTORCH
    module = "torch"
    distributions = ("torch",)
    instructions = "https://pytorch.org/get-started/locally/"
    probe_tolerance: ClassVar[float | None] = None
    is_reference = True

    @classmethod
    def supports(cls, device: Device) -> bool:
        return True


class Fused(_Torch):
    """The flash or memory-efficient kernel on a GPU, and PyTorch's own pick elsewhere."""

    title = "PyTorch"
    kernels: tuple[SDPBackend, ...] = (SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION)

    def not_supported_reasons(self, call: AttentionInputs) -> Iterator[str]:
        yield from constraints.no_patterns(call)
        yield from constraints.positive_scale(call)
        if call.mask is not None and call.causal:
            yield "cannot combine a mask with causality"
        if call.mask is not None and call.mask.dtype not in (torch.bool, call.q.dtype):
            yield "would have to round the mask to the dtype of q"
        if call.q.is_cuda:
            # Grouped heads are judged by one of each group, and repeated if no kernel takes them.
            one_each = slice(None, None, call.gqa_ratio)
            mask = None if call.mask is None else call.mask[:, one_each]
            if not self._usable(call.q[:, one_each], call, mask):
                yield "has no fused kernel for this call"

    def run(self, call: AttentionInputs) -> Tensor:
        if call.q.is_cuda:
            call = _addressable(call)
        k, v = call.k, call.v
        if call.gqa_ratio > 1 and not (call.q.is_cuda and self._usable(call.q, call, call.mask)):
            k, v = call.ungrouped()
        # Given a bool mask, cuDNN gets a finite bias, and a row that sees no key comes out wrong.
        mask = None if call.mask is None else reference.additive(call.mask, call.q.dtype)
        only_ours = _only(self.kernels) if call.q.is_cuda else contextlib.nullcontext()
        with only_ours, without_autocast(call.q):
            # Not the one in torch.nn.functional, which some packs replace with Sage.
            out: Tensor = torch.ops.aten.scaled_dot_product_attention(
                call.q, k, v, mask,
                is_causal=call.causal, scale=call.scale, enable_gqa=k.shape[1] != call.heads,
            )  # fmt: skip
        return out

    def _usable(self, q: Tensor, call: AttentionInputs, mask: Tensor | None) -> bool:
        grouped = q.shape[1] != call.k.shape[1]
        params = cuda.SDPAParams(q, call.k, call.v, mask, 0.0, call.causal, grouped)
        with _switches:
            return any(_CAN_USE[kernel](params) for kernel in self.kernels)


def _addressable(call: AttentionInputs) -> AttentionInputs:
    """PyTorch does not check alignment, and a misaligned read destroys the CUDA context."""
    tensors = {"q": call.q, "k": call.k, "v": call.v, "mask": call.mask}
    copies: dict[str, Any] = {
        name: x.clone(memory_format=torch.contiguous_format)
        for name, x in tensors.items()
        if x is not None and not _is_aligned(x)
    }
    return replace(call, **copies) if copies else call


def _is_aligned(x: Tensor) -> bool:
    """Whether every row starts at a multiple of 16 bytes, or as near as a copy would bring it."""
    batch, head, row, _ = x.stride()
    fit = 16 // x.element_size()
    rows_fit = x.is_contiguous() if x.shape[3] % fit else (batch | head | row) % fit == 0
    return rows_fit and x.data_ptr() % 16 == 0


class Cudnn(Fused):
    title = "PyTorch cuDNN"
    kernels = (SDPBackend.CUDNN_ATTENTION,)
    probe_tolerance = 0.01
    is_reference = listed_everywhere = False

    @classmethod
    def supports(cls, device: Device) -> bool:
        return device.sm >= 80 and not device.is_forced  # it would still run its Hopper kernel


class Chunked(_Torch):
    title = "PyTorch chunked"
    skips_blocks = True
    costs = Costs(blocks=4.5, planning=1.3, streaming_keys=0, redo=1.0)  # on a CPU: never pays

    def not_supported_reasons(self, call: AttentionInputs) -> Iterator[str]:
        # A GPU spends longer gathering the kept blocks than it saves on the others.
        if call.pattern is not None and not call.binding and self.device.arch != "cpu":
            yield "cannot skip blocks any faster than it computes them"

    def run(self, call: AttentionInputs) -> Tensor:
        return reference.attend(call)
