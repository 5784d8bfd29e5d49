"""What every backend provides."""

import importlib
import importlib.util
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import ClassVar

from torch import Tensor

from ..core.call import Call
from ..core.choices import Choice
from ..core.device import Device
from ..core.problem import Kind, Unusable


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
    #: Where nothing has been timed, backends of higher priority are tried first.
    priority: ClassVar[int] = 0
    #: False for a variant that goes unmentioned on hardware that it does not support.
    listed_everywhere: ClassVar[bool] = True
    #: The relative error that a sound build stays under on the probe's input. None: not probed.
    probe_tolerance: ClassVar[float | None] = 0.08

    def __init__(self, device: Device, package: ModuleType) -> None:
        """Raises `Unusable` if the package lacks a kernel for the device."""
        self.device, self.package = device, package

    @classmethod
    def installed(cls) -> bool:
        return bool(package_paths(cls.module))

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
    def load(cls, device: Device) -> "Backend":
        package = importlib.import_module(cls.module)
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
    def not_supported_reasons(self, call: Call) -> Iterator[str]:
        """Why this backend cannot run the call as it stands, as phrases: "ignores masks"."""

    @abstractmethod
    def run(self, call: Call) -> Tensor:
        """Compute a supported call, leaving its tensors as they are."""

    def label(self, call: Call) -> str:
        """How reports name what ran."""
        return self.title


def package_paths(module: str) -> list[Path]:
    """The folders or file of a module's top-level package, found without importing it."""
    try:
        spec = importlib.util.find_spec(module.partition(".")[0])
    except (ImportError, ValueError):  # another pack left a stand-in with no spec in sys.modules
        return []
    if spec is None:
        return []
    return [Path(path) for path in spec.submodule_search_locations or [spec.origin or ""]]
