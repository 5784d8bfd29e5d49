"""FlashAttention 2, 3 and 4 (Dao et al.)."""

import importlib
import inspect
import sys
from collections.abc import Container, Iterator
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ...core.choices import Choice
from ...core.device import Device
from ...core.inputs import AttentionInputs
from ...kernels.operands import aligned
from .. import constraints
from ..base import Backend, package_paths


class FlashBackend(Backend):
    choice = Choice.FLASH
    instructions = "https://github.com/Dao-AILab/flash-attention"
    probe_tolerance = 0.01
    dims: Container[int] = range(8, 257, 8)

    def __init__(self, device: Device, package: ModuleType) -> None:
        super().__init__(device, package)
        self._attend = package.flash_attn_func

    def not_supported_reasons(self, call: AttentionInputs) -> Iterator[str]:
        yield from constraints.dims_and_dtypes(call, self.dims)
        yield from constraints.no_masks(call)
        yield from constraints.square_causal(call)
        yield from constraints.positive_scale(call)
        if call.window and call.window[1] >= call.seqlen_k:  # version 2 would cut it to that
            yield "takes no window that is wider than the keys"
        if not self.skips_blocks:
            yield from constraints.no_patterns(call)

    def run(self, call: AttentionInputs, **options: Any) -> Tensor:
        q, k, v = (aligned(x).transpose(1, 2) for x in (call.q, call.k, call.v))
        if call.window:  # both sides are given, since the versions spell "no limit" differently
            options["window_size"] = call.window
        # By keyword, since the fourth positional argument differs in every version.
        result = self._attend(q, k, v, softmax_scale=call.scale, causal=call.causal, **options)
        out: Tensor = result[0] if isinstance(result, tuple) else result
        return out.transpose(1, 2)

    def label(self, call: AttentionInputs) -> str:
        return f"{self.title} with a window" if call.window else self.title


class Flash2(FlashBackend):
    title = "Flash 2"
    module = "flash_attn"
    distributions = ("flash_attn",)
    hardware = "an NVIDIA GPU from the RTX 30 series on, or an AMD one with a ROCm build"
    priority = 20

    @classmethod
    def installed(cls) -> bool:
        # Version 4 alone makes `flash_attn` an empty namespace.
        return any((path / "__init__.py").exists() for path in package_paths(cls.module))

    @classmethod
    def supports(cls, device: Device) -> bool:
        return device.sm >= 80 or device.is_amd

    @classmethod
    def beats_pytorch(cls, device: Device, exact: bool) -> bool:
        return not device.prefers_cudnn


class Flash3(FlashBackend):
    title = "Flash 3"
    module = "flash_attn_3"
    distributions = ("flash_attn_3",)
    hardware = "an H100 or H200"
    priority = 50
    listed_everywhere = False

    def __init__(self, device: Device, package: ModuleType) -> None:
        try:
            interface = importlib.import_module("flash_attn_3.flash_attn_interface")
        except ModuleNotFoundError:  # older releases keep it at the top level
            interface = importlib.import_module("flash_attn_interface")
        super().__init__(device, interface)

    @classmethod
    def supports(cls, device: Device) -> bool:
        return device.sm == 90

    @classmethod
    def beats_pytorch(cls, device: Device, exact: bool) -> bool:
        return True


class Flash4(FlashBackend):
    title = "Flash 4"
    module = "flash_attn.cute"
    distributions = ("flash-attn-4",)
    skips_blocks = True
    priority = 60

    def __init__(self, device: Device, package: ModuleType) -> None:
        super().__init__(device, package)
        if device.sm != 90:
            self.dims = range(8, 129, 8)
        self._block_size = (256, 128) if 100 <= device.sm < 120 else (128, 128)
        self._takes_lists = "block_sparse_tensors" in inspect.signature(self._attend).parameters

    @classmethod
    def installed(cls) -> bool:
        # Version 2 carries an early draft in the same folder.
        present = any((path / "cute").is_dir() for path in package_paths(cls.module))
        return present and (cls.version() is not None or not Flash2.installed())

    @classmethod
    def beats_pytorch(cls, device: Device, exact: bool) -> bool:
        return device.prefers_cudnn

    @classmethod
    def requirement(cls, device: Device) -> str | None:
        if sys.platform != "linux" or Flash2.installed():  # it would overwrite files of version 2
            return None
        extra = "[cu13]" if str(torch.version.cuda).startswith("13") else ""
        return f"flash-attn-4{extra}>=4.0.0b11"

    def not_supported_reasons(self, call: AttentionInputs) -> Iterator[str]:
        yield from super().not_supported_reasons(call)
        if call.pattern is not None and (call.causal or call.head_dim > 128):
            yield "skips blocks only without causality, at head dims to 128"
        if call.pattern is not None and not self._takes_lists:
            yield "skips blocks only from version 4.0.0b11 on"
        yield from constraints.no_reordering(call)
        yield from constraints.block_multiples(call, self._block_size)

    def run(self, call: AttentionInputs, **options: Any) -> Tensor:
        if (blocks := call.arranged().blocks) is None:
            return super().run(call)
        kept = blocks.split(self._block_size, call.seqlen_q, call.seqlen_k)
        counts = kept.sum(3, dtype=torch.int32)
        # In rising order: only a list's last block is checked against the end of the keys.
        indices = kept.byte().argsort(dim=3, descending=True, stable=True).int().contiguous()
        sparsity = importlib.import_module(f"{self.module}.block_sparsity")
        lists = sparsity.BlockSparseTensorsTorch(
            torch.zeros_like(counts), indices, counts, indices, block_size=self._block_size
        )
        return super().run(call, block_sparse_tensors=lists, pack_gqa=False)
