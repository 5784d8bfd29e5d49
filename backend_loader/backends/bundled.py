"""The pack's own kernels, which the dropdown calls Triton-sparse."""

import importlib.metadata
import sys
from collections.abc import Callable, Iterator
from functools import partial
from types import ModuleType
from typing import Any

import torch
from packaging.requirements import Requirement
from packaging.version import Version
from torch import Tensor

from ...core.call import Call
from ...core.choices import Choice, Quality
from ...core.device import Device
from ...core.problem import Kind, Unusable
from ...kernels import tables
from .. import constraints
from ..base import Backend

#: The first Triton with tuples, and with RTX 50 cards; and the torch that it came with.
OLDEST_TRITON, OLDEST_TORCH = Version("3.3"), Version("2.7")
#: torch names its Triton in its Linux wheels only. Other platforms go by this table.
_TRITON_FOR_TORCH_2 = {7: 3, 8: 4, 9: 5, 10: 6, 11: 6, 12: 7, 13: 7, 14: 8, 15: 9, 16: 9}


class Triton(Backend):
    title = "Triton-sparse"
    choice = Choice.TRITON
    module = "triton"
    distributions = ("triton", "triton-windows", "triton-rocm", "pytorch-triton-rocm")
    instructions = (
        "https://github.com/triton-lang/triton-windows"
        if sys.platform == "win32"
        else "https://pytorch.org/get-started/locally/"
    )
    hardware = "an NVIDIA GPU from the RTX 30 series on, or an AMD one from RDNA3 or MI200 on"
    skips_blocks = True
    probe_tolerance = 0.03

    def __init__(self, device: Device, package: ModuleType) -> None:
        super().__init__(device, package)
        if Version(package.__version__) < OLDEST_TRITON:
            detail = f"Triton {package.__version__} is older than {OLDEST_TRITON}"
            raise Unusable(Kind.NO_KERNEL, detail)
        from ...kernels import attention, portable

        table = tables.architecture(device.arch)
        assert table is not None
        self._kernels, self._portable = attention, portable.Portable
        self.engine: attention.Engine = portable.Portable(table)

    @classmethod
    def supports(cls, device: Device) -> bool:
        return tables.architecture(device.arch) is not None

    @classmethod
    def requirement(cls, device: Device) -> str | None:
        if device.is_amd or sys.platform not in ("linux", "win32"):
            return None  # AMD's Triton comes with its torch
        name = "triton-windows" if sys.platform == "win32" else "triton"
        try:
            needs = [Requirement(line) for line in importlib.metadata.requires("torch") or []]
        except importlib.metadata.PackageNotFoundError:
            needs = []
        for need in needs:
            if need.name == "triton" and sys.platform == "linux":
                return f"triton{need.specifier}"
        release = Version(torch.__version__)
        minor = _TRITON_FOR_TORCH_2.get(release.minor) if release.major == 2 else None
        return None if minor is None else f"{name}==3.{minor}.*"

    def not_supported_reasons(self, call: Call) -> Iterator[str]:
        yield from constraints.dims_and_dtypes(
            call, range(tables.MAX_DIM + 1), (*constraints.HALF, torch.float32)
        )
        yield from constraints.block_multiples(call, (tables.BLOCK_STEP, tables.BLOCK_STEP))
        if call.q.dtype == torch.float32 and call.quality is Quality.EXACT and not call.pattern:
            yield "would round float32 to 16 bits, and the call must be exact"

    def run(self, call: Call) -> Tensor:
        return self._fitted(self._kernels.attend, call)

    def redo(self, call: Call, marks: Tensor, out: Tensor) -> Tensor:
        """`out`, with the heads that are marked on the device replaced by the exact `call`'s."""
        return self._fitted(partial(self._kernels.redo, marks=marks, out=out), call)

    def _fitted(self, compute: Callable[[Any, Call], Tensor], call: Call) -> Tensor:
        """A kernel that needs more shared memory than this card has is retried with less."""
        engine = self.engine
        while True:
            try:
                out = compute(engine, call)
            except self.package.OutOfResources:
                if not isinstance(engine, self._portable):
                    raise
                eight_bit = self._kernels.uses_eight_bit(engine, call)
                if (table := engine.table.with_a_stage_less(call.dim, eight_bit)) is None:
                    raise
                engine = self._portable(table)
            else:
                self.engine = engine
                return out

    def label(self, call: Call) -> str:
        return f"{self.title} {8 if self._kernels.uses_eight_bit(self.engine, call) else 16}-bit"


class Hopper(Triton):
    title = "Triton-sparse (Hopper)"
    hardware = "an H100 or H200"

    def __init__(self, device: Device, package: ModuleType) -> None:
        super().__init__(device, package)
        from ...kernels import hopper

        self.engine = hopper.Hopper()

    @classmethod
    def supports(cls, device: Device) -> bool:
        return device.sm == 90

    def not_supported_reasons(self, call: Call) -> Iterator[str]:
        yield from super().not_supported_reasons(call)
        yield from constraints.dims_and_dtypes(call, range(tables.HOPPER_TILE + 1), [call.q.dtype])
        yield from constraints.block_multiples(call, (tables.HOPPER_TILE, tables.HOPPER_TILE))
        yield from constraints.no_causal(call)
        if not call.masks_keys_only:
            yield from constraints.no_masks(call)
