"""What the pack needs to know about a device."""

import contextlib
import ctypes
import functools
import os
import platform
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

#: Set to one of `_RTX_ARCHS`, it makes a Hopper GPU run what that RTX card would.
FORCE_ARCH = "ATTENTION_PILOT_FORCE_ARCH"
_RTX_ARCHS = ("sm86", "sm89", "sm120")
_FORCED_SUFFIX = " as an RTX card"


@dataclass(frozen=True)
class Device:
    where: str  # as torch spells it: "cuda:0", "cpu"
    name: str
    arch: str  # "sm89", "gfx1100", or the device type for anything else

    @property
    def sm(self) -> int:
        """NVIDIA's compute capability, 89 for 8.9. It is 0 on every other device."""
        return int(self.arch[2:]) if self.arch.startswith("sm") else 0

    @property
    def is_forced(self) -> bool:
        """Whether this is a Hopper GPU under `FORCE_ARCH`."""
        return self.name.endswith(_FORCED_SUFFIX)

    @property
    def native_sm(self) -> int:
        """The architecture whose machine code it runs."""
        return 90 if self.is_forced else self.sm

    @property
    def prefers_cudnn(self) -> bool:
        """Data-centre cards from Hopper on, whose instructions PyTorch's flash kernel lacks."""
        return 90 <= self.sm < 120

    @property
    def is_amd(self) -> bool:
        return self.arch.startswith("gfx")

    @property
    def is_gpu(self) -> bool:
        """Whether this is an NVIDIA or AMD GPU, the only devices with optional kernels."""
        return self.sm > 0 or self.is_amd

    def __str__(self) -> str:
        return f"{self.name} ({self.arch})" if self.is_gpu else self.name


def describe(device: torch.device) -> Device:
    if device.type != "cuda":
        return Device(str(device), device.type.upper(), device.type)
    return _describe_gpu(torch.cuda.current_device() if device.index is None else device.index)


@functools.cache
def _describe_gpu(index: int) -> Device:
    properties = torch.cuda.get_device_properties(index)
    if torch.version.hip:  # ROCm reports gfx1200 as "12.0", which would pass for an RTX 50
        arch = properties.gcnArchName.split(":")[0]
    elif "ZLUDA" in properties.name:  # CUDA emulated on an AMD card
        arch = "zluda"
    else:
        arch = f"sm{properties.major}{properties.minor}"
    return _forced(Device(f"cuda:{index}", properties.name, arch))


def _forced(device: Device) -> Device:
    arch = os.environ.get(FORCE_ARCH)
    if not arch or device.sm != 90:
        return device
    if arch not in _RTX_ARCHS:
        raise ValueError(f"{FORCE_ARCH} is {arch!r}. Unset it, or use {', '.join(_RTX_ARCHS)}.")
    os.environ["DISABLE_MMA_V3"] = "1"  # Triton then emits mma.sync in place of wgmma
    return Device(device.where, device.name + _FORCED_SUFFIX, arch)


def local_devices() -> list[Device]:
    """Every GPU of this machine, or else the one device that ComfyUI would use."""
    if torch.cuda.is_available():
        return [_describe_gpu(index) for index in range(torch.cuda.device_count())]
    return [describe(torch.device("mps" if torch.backends.mps.is_available() else "cpu"))]


@functools.cache
def driver_version() -> str:
    """NVIDIA's. For other GPUs, the release of the system, with which Linux's drivers come."""
    text = ctypes.create_string_buffer(96)
    with contextlib.suppress(OSError, AttributeError):
        nvml = ctypes.CDLL("nvml.dll" if sys.platform == "win32" else "libnvidia-ml.so.1")
        if nvml.nvmlInit_v2() == 0:
            nvml.nvmlSystemGetDriverVersion(text, len(text))
            nvml.nvmlShutdown()
    return text.value.decode() or platform.release()


def on_device(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Make a GPU current, and restore the previous one even if a backend changes it."""
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


def without_autocast(x: Tensor) -> contextlib.AbstractContextManager[Any]:
    kind = x.device.type
    if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
        return torch.autocast(kind, enabled=False)
    return contextlib.nullcontext()


def wait_for(device: torch.device) -> None:
    """Return when the work queued on the device is done."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    elif device.type in ("mps", "xpu"):
        getattr(torch, device.type).synchronize()


def download(x: Tensor) -> Callable[[], Tensor]:
    """Start copying `x` to the CPU. The function that is returned waits for the copy."""
    if not x.is_cuda:
        array = x.cpu().numpy().copy()  # as from a GPU, nothing stays in the device's allocator
        return lambda: torch.from_numpy(array)
    copy, done = x.to("cpu", non_blocking=True), torch.cuda.Event()
    done.record(torch.cuda.current_stream(x.device))

    def arrived() -> Tensor:
        done.synchronize()
        return copy

    return arrived


def upload(x: Tensor, device: torch.device) -> Tensor:
    """`x` on the device, without waiting for the work that is queued there."""
    if device.type == "cuda" and x.device.type == "cpu":
        return x.pin_memory().to(device, non_blocking=True)
    return x.to(device)
