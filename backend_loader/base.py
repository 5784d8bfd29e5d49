"""What every backend provides."""

import contextlib
import importlib
import importlib.metadata
import importlib.util
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, ClassVar

from torch import Tensor

from ..core.choices import Choice, Precision
from ..core.costs import Costs
from ..core.device import Device
from ..core.inputs import AttentionInputs
from ..core.problem import Fault, Kind, Problem, Unusable
from ..kernels.operands import Storage

if TYPE_CHECKING:
    from typing import Self


class Backend(ABC):
    """One way to compute attention. The class describes it; an instance is loaded for a device.

    Class methods other than `load` must not import the package: a bad build can end the process.
    """

    title: ClassVar[str]
    choice: ClassVar[Choice]
    module: ClassVar[str]
    #: Names under which the package may be installed.
    distributions: ClassVar[tuple[str, ...]] = ()
    #: The makers' installation instructions.
    instructions: ClassVar[str] = ""
    hardware: ClassVar[str] = "an NVIDIA GPU from the RTX 30 series or the A100 on"
    always_quantises: ClassVar[bool] = False
    skips_blocks: ClassVar[bool] = False
    #: False if, given a density, it picks blocks of its own and does not tell which.
    takes_blocks: ClassVar[bool] = True
    #: Whether patterns choose its blocks with their Triton kernels.
    has_triton: bool = False
    #: None if the error budget cannot plan for it.
    costs: ClassVar[Costs | None] = None
    #: Whether it is what other backends' results are compared with, and so is not checked itself.
    is_reference: ClassVar[bool] = False
    #: The memory that a call needs beside its output, in sizes of the larger of q and k.
    scratch: ClassVar[float] = 0.0
    #: Where nothing has been timed, backends of higher priority are tried first.
    priority: ClassVar[int] = 0
    #: False for a variant that goes unmentioned on hardware that it does not support.
    listed_everywhere: ClassVar[bool] = True
    #: The relative error that a sound build stays under on the probe's input. None: not probed.
    probe_tolerance: ClassVar[float | None] = 0.08

    def __init__(self, device: Device, package: ModuleType) -> None:
        """Raises `Unusable` if the package lacks a kernel for the device."""
        self.device, self.package = device, package
        #: What the probe found wrong with only some of its capabilities.
        self.partial_problem: Problem | None = None

    @classmethod
    def installed(cls) -> bool:
        return bool(package_paths(cls.module))

    @classmethod
    def paths(cls) -> list[Path]:
        """Where its package lies, before and after it is imported."""
        return package_paths(cls.module)

    @classmethod
    def version(cls) -> str | None:
        """Of the first of its distributions that is installed, read without importing it."""
        for name in cls.distributions:
            with contextlib.suppress(importlib.metadata.PackageNotFoundError):
                return importlib.metadata.version(name)
        return None

    @classmethod
    def supports(cls, device: Device) -> bool:
        """Whether any build of the package could run on this device."""
        return device.sm >= 80

    @classmethod
    def beats_pytorch(cls, device: Device, exact: bool) -> bool:
        """Whether long dense calls should try it before PyTorch. Only sm90's order is measured."""
        return False

    @classmethod
    def requirement(cls, device: Device) -> str | None:
        """What to ask PyPI for, if it has a ready build for this platform."""
        return None

    @classmethod
    def import_package(cls) -> ModuleType:
        return importlib.import_module(cls.module)

    @classmethod
    def load(cls, device: Device) -> "Self":
        package = cls.import_package()
        if not cls.supports(device):
            raise cls.unsupported(device)
        return cls(device, package)

    @classmethod
    def unsupported(cls, device: Device) -> Unusable:
        remedy = f"There is none. It needs {cls.hardware}."
        if device.arch == "zluda":
            remedy += " Under ZLUDA it runs on no card: AMD's need torch's ROCm build."
        return Unusable(Kind.NO_KERNEL, str(device), remedy)

    @abstractmethod
    def not_supported_reasons(self, call: AttentionInputs) -> Iterator[str]:
        """Why this backend cannot run the call as it stands, as phrases: "ignores masks"."""

    def problem_with(self, call: AttentionInputs) -> Problem | None:
        """The probe's finding, if the call needs a capability that failed."""
        problem = self.partial_problem
        return problem if problem and capabilities_for(call) & set(problem.only) else None

    @abstractmethod
    def run(self, call: AttentionInputs) -> Tensor:
        """Compute a supported call, leaving its tensors as they are."""

    def run_into(self, call: AttentionInputs, out: Tensor) -> None:
        """`run`, for a part of a larger result."""
        out.copy_(of_right_shape(self.run(call), call))

    def operands(self, call: AttentionInputs) -> AttentionInputs:
        """The call as its kernel reads it, which may be cast or have a padded head dim."""
        return call

    def precision(self, call: AttentionInputs) -> Precision:
        return Precision.FULL

    def storage(self, call: AttentionInputs) -> Storage | None:
        """How its kernel takes keys and values that a planner has quantised, if it does."""
        return None

    def heads_at_once(self, call: AttentionInputs) -> int:
        """How many query heads it takes at a time, however much memory is free."""
        return call.heads

    def scratch_bytes(self, call: AttentionInputs) -> float:
        return self.scratch * max(call.q.nbytes, call.k.nbytes)

    def label(self, call: AttentionInputs) -> str:
        """How reports name what ran."""
        return self.title


def of_right_shape(out: Tensor, call: AttentionInputs) -> Tensor:
    if out.shape != call.q.shape or out.dtype != call.q.dtype:
        raise Fault(f"returned {out.dtype} of shape {list(out.shape)}")
    return out


def capabilities_for(call: AttentionInputs) -> set[str]:
    """What the call needs beyond dense attention. A backend may fail at one and run the rest."""
    needs = {
        "sparse": call.pattern is not None,
        "masked": call.mask is not None,
        "causal": call.causal,
        "wide-head": call.head_dim > 128,
    }
    return {name for name, needed in needs.items() if needed}


def package_paths(module: str) -> list[Path]:
    """The folders or file of a module's top-level package, found without importing it."""
    try:
        spec = importlib.util.find_spec(module.partition(".")[0])
    except (ImportError, ValueError):  # another pack left a stand-in with no spec in sys.modules
        return []
    if spec is None:
        return []
    return [Path(path) for path in spec.submodule_search_locations or [spec.origin or ""]]
