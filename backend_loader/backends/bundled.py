"""The pack's own engines, one backend each, which the dropdown calls Triton-sparse."""

import importlib.metadata
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import ClassVar

import torch
from packaging.version import Version
from torch import Tensor

from ...core.choices import Choice, Precision
from ...core.device import Device
from ...core.inputs import AttentionInputs
from ...core.problem import Kind, Unusable
from ...kernels.engines import ENGINES, Engine, TritonEngine
from ...kernels.engines.base import launchable
from ...kernels.jit import private_triton
from ...kernels.operands import Storage
from .. import constraints
from ..base import Backend

#: The first Triton with tuples, and with RTX 50 cards; and the torch that it came with.
OLDEST_TRITON, OLDEST_TORCH = Version("3.3"), Version("2.7")
#: torch names its Triton in its Linux wheels only. Other platforms go by this table.
_TRITON_FOR_TORCH_2 = {7: 3, 8: 4, 9: 5, 10: 6, 11: 6, 12: 7, 13: 7, 14: 8, 15: 9, 16: 9}


class Bundled(Backend):
    """Every engine needs Triton, whose kernels quantise its inputs and list its tiles."""

    engine_type: ClassVar[type[Engine]]
    choice = Choice.TRITON
    module = "triton"
    distributions = ("triton", "triton-windows", "triton-rocm", "pytorch-triton-rocm")
    instructions = (
        "https://github.com/triton-lang/triton-windows"
        if sys.platform == "win32"
        else "https://pytorch.org/get-started/locally/"
    )
    skips_blocks = has_triton = True
    probe_tolerance = 0.03
    priority = 100

    def __init__(self, device: Device, package: ModuleType) -> None:
        super().__init__(device, package)
        if Version(package.__version__) < OLDEST_TRITON:
            detail = f"Triton {package.__version__} is older than {OLDEST_TRITON}"
            raise Unusable(Kind.NO_KERNEL, detail)
        self.engine = self.engine_type(device)

    @classmethod
    def installed(cls) -> bool:
        return cls.is_shared() or private_triton.version() is not None

    @classmethod
    def is_shared(cls) -> bool:
        """Whether there is a Triton that other packages can import."""
        return super().installed() and private_triton.version() is None

    @classmethod
    def paths(cls) -> list[Path]:
        return [private_triton.FOLDER / "triton"] if private_triton.version() else super().paths()

    @classmethod
    def version(cls) -> str | None:
        return super().version() or private_triton.version()

    @classmethod
    def import_package(cls) -> ModuleType:
        return private_triton.import_triton()

    @classmethod
    def supports(cls, device: Device) -> bool:
        return cls.engine_type.supports(device)

    @classmethod
    def beats_pytorch(cls, device: Device, exact: bool) -> bool:
        return cls.engine_type.beats_pytorch(device, exact)

    @classmethod
    def requirement(cls, device: Device) -> str | None:
        from packaging.requirements import Requirement  # slow to import, and rarely needed

        if sys.platform != "win32" and (device.is_amd or sys.platform != "linux"):
            return None  # on Linux, AMD's Triton comes with its torch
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
        if sys.platform == "win32" and release.release >= (2, 15):
            # No build matches these yet. pip takes one as soon as it does, and else the newest.
            return f"{name}>=3.8" + (f",<3.{minor + 1}" if minor else "")
        return None if minor is None else f"{name}==3.{minor}.*"

    def not_supported_reasons(self, call: AttentionInputs) -> Iterator[str]:
        engine, dtypes = self.engine, (*constraints.HALF, torch.float32)
        yield from constraints.dims_and_dtypes(call, range(engine.max_head_dim + 1), dtypes)
        yield from constraints.block_multiples(call, engine.block_multiples)
        yield from constraints.accuracy(call, self.precision(call))
        if not engine.general_masks:
            yield from constraints.no_causal(call)
            if not call.masks_keys_only:
                yield from constraints.no_masks(call)

    def run(self, call: AttentionInputs) -> Tensor:
        return self.engine.attend(call)

    def run_into(self, call: AttentionInputs, out: Tensor) -> None:
        self.engine.attend(call, out)

    def operands(self, call: AttentionInputs) -> AttentionInputs:
        return launchable(call)

    def precision(self, call: AttentionInputs) -> Precision:
        return self.engine.precision(call)

    def storage(self, call: AttentionInputs) -> Storage | None:
        return self.engine.storage(call)

    def heads_at_once(self, call: AttentionInputs) -> int:
        return self.engine.heads_at_once(call)

    def scratch_bytes(self, call: AttentionInputs) -> float:
        return self.engine.scratch_bytes(call)

    def label(self, call: AttentionInputs) -> str:
        return f"{self.title} {8 if self.precision(call) is Precision.INT8 else 16}-bit"


def _backend_for(engine: type[Engine]) -> type[Bundled]:
    class EngineBackend(Bundled):
        engine_type, title, hardware = engine, engine.title, engine.hardware
        always_quantises, costs = engine.always_quantises, engine.costs
        listed_everywhere = engine is TritonEngine

    return EngineBackend


BUNDLED = {engine: _backend_for(engine) for engine in ENGINES}
#: The one that takes every call, and so stands for the family.
Triton = BUNDLED[TritonEngine]
