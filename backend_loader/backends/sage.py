"""SageAttention 1, 2 and 3 (Zhang et al.)."""

import contextlib
import functools
import importlib
import inspect
from collections.abc import Container, Iterator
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
from ..fp16_rescaling import with_rescaled_v

#: The extension that every build of Sage 2 needs for an architecture. On the others, upstream and
#: woct0rdho's fork differ, and the probe decides.
_EXTENSION = {80: 80, 89: 89, 90: 90, 120: 89, 121: 89}


class Sage(Backend):
    """Versions 1 and 2, which share a name and an entry point."""

    title = "Sage"
    choice = Choice.SAGE
    module = "sageattention"
    distributions = ("sageattention",)
    instructions = "https://github.com/thu-ml/SageAttention"
    hardware = "an NVIDIA GPU from the RTX 20 series on; version 1 also runs on some AMD cards"
    always_quantises = True
    scratch = 3.6
    priority = 70

    def __init__(self, device: Device, package: ModuleType) -> None:
        super().__init__(device, package)
        self._attend = package.sageattn
        self._version = 2 if hasattr(package, "sageattn_qk_int8_pv_fp8_cuda") else 1
        self._fp8 = self._version == 2 and device.sm >= 89
        if "sm_scale" not in inspect.signature(self._attend).parameters:
            raise Unusable(Kind.NO_KERNEL, "this version would ignore the scale")
        if self._version == 1:
            return
        if device.is_amd:
            raise Unusable(
                Kind.NO_KERNEL, f"Sage 2 has none for {device}", "Choose another backend."
            )
        extension = _EXTENSION.get(device.sm)
        core = importlib.import_module(f"{self.module}.core")
        if extension and not getattr(core, f"SM{extension}_ENABLED", True):
            # Sage swallowed the error that tells a broken extension from a missing one.
            with contextlib.suppress(ModuleNotFoundError):
                importlib.import_module(f"{self.module}._qattn_sm{extension}")
            raise Unusable(
                Kind.NO_KERNEL, f"this build lacks the sm{extension} kernel for {device}"
            )

    @classmethod
    def supports(cls, device: Device) -> bool:
        return device.sm >= 75 or device.is_amd

    @classmethod
    def beats_pytorch(cls, device: Device, exact: bool) -> bool:
        return device.sm == 90 or not device.prefers_cudnn

    @classmethod
    def requirement(cls, device: Device) -> str | None:
        return None if device.sm == 75 else "sageattention==1.0.6"  # the newest that PyPI has

    @functools.cached_property
    def _takes_wide_heads(self) -> bool:
        """The fork pads head dims up to 256. Upstream raises, and has the same version number."""
        x = torch.zeros(1, 1, 128, 256, dtype=torch.float16, device=self.device.where)
        try:
            self._attend(x, x, x, tensor_layout="HND")
        except (ValueError, RuntimeError, AssertionError):
            return False
        return True

    def not_supported_reasons(self, call: AttentionInputs) -> Iterator[str]:
        yield from constraints.accuracy(call, self.precision(call))
        yield from constraints.no_graph_capture(call)
        dims: Container[int] = (64, 96, 128)
        if self._version == 2:
            dims = range(257 if call.head_dim > 128 and self._takes_wide_heads else 129)
        dtypes = (torch.float16,) if self.device.sm == 75 else constraints.HALF
        yield from constraints.dims_and_dtypes(call, dims, dtypes)
        yield from constraints.no_masks(call)
        yield from constraints.no_patterns(call)
        yield from constraints.square_causal(call)
        yield from constraints.positive_scale(call)
        yield from int32_limits.not_supported_reasons(call)
        # Version 1 counts the padding of its last 64 keys as keys, which shrinks the output by
        # at most padding / keys.
        if self._version == 1 and not call.causal and -call.seqlen_k % 64 > 0.005 * call.seqlen_k:
            yield "miscounts short key sequences that are no multiple of 64"

    def run(self, call: AttentionInputs) -> Tensor:
        return int32_limits.run(call, self._run)

    def _run(self, call: AttentionInputs) -> Tensor:
        q, k, v = (x if x.shape[3] % 8 else aligned(x) for x in (call.q, call.k, call.v))
        options = {"tensor_layout": "HND", "is_causal": call.causal, "sm_scale": call.scale}
        if self._version == 1:  # it would centre the caller's keys in place
            k, options["smooth_k"] = k - k.mean(2, keepdim=True), False
        if self._fp8:  # these kernels scale v themselves
            out: Tensor = self._attend(q, k, v, **options)
            return out
        return with_rescaled_v(v, lambda v: self._attend(q, k, v, **options))

    def precision(self, call: AttentionInputs) -> Precision:
        return Precision.FP8 if self._fp8 else Precision.INT8

    def label(self, call: AttentionInputs) -> str:
        return f"Sage {self._version}"


class Sage3(Backend):
    title = "Sage 3"
    choice = Choice.SAGE
    module = "sageattn3"
    distributions = ("sageattn3",)
    instructions = "https://github.com/thu-ml/SageAttention/tree/main/sageattention3_blackwell"
    hardware = "an RTX 50 series GPU"
    always_quantises = True
    probe_tolerance = 0.3  # four bits, on noise
    listed_everywhere = False

    def __init__(self, device: Device, package: ModuleType) -> None:
        super().__init__(device, package)
        self._attend = package.sageattn3_blackwell

    @classmethod
    def supports(cls, device: Device) -> bool:
        return device.sm in (120, 121)

    def not_supported_reasons(self, call: AttentionInputs) -> Iterator[str]:
        yield from constraints.accuracy(call, self.precision(call))
        yield from constraints.dims_and_dtypes(call, (64, 128))
        yield from constraints.no_masks(call)
        yield from constraints.no_patterns(call)
        yield from constraints.square_causal(call)
        yield from constraints.no_graph_capture(call)
        yield from int32_limits.not_supported_reasons(call, self._corrections(call))

    def precision(self, call: AttentionInputs) -> Precision:
        return Precision.FP4

    @staticmethod
    def _corrections(call: AttentionInputs) -> int:
        """Its largest table has this many entries for each key: one for each block of queries."""
        return cdiv(call.seqlen_q, 128)

    def run(self, call: AttentionInputs) -> Tensor:
        return int32_limits.run(call, self._run, self._corrections(call))

    def _run(self, call: AttentionInputs) -> Tensor:
        # It takes no scale, and centres the keys in place.
        k, v = call.ungrouped()
        q = call.q * (call.scale * call.head_dim**0.5)
        out: Tensor = self._attend(q, k.clone(), v, is_causal=call.causal)
        return out
