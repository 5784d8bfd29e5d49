"""What a user can do about a problem, worded for this interpreter and operating system."""

import re
import shlex
import sys
import sysconfig
from collections.abc import Sequence
from pathlib import Path

import torch

from ..core.device import Device
from ..core.problem import Kind, Problem
from .base import Backend
from .bundled import Triton
from .kitchen import Kitchen
from .pytorch import Cudnn
from .sage import Sage
from .sparge import Sparge
from .versions import version_of

_INSTALLER = Path(__file__).resolve().parents[1] / "install.py"


def quoted(command: Sequence[str]) -> str:
    """A command as the user would type it, into cmd.exe on Windows."""
    if sys.platform != "win32":
        return shlex.join(command)
    return " ".join(word if re.fullmatch(r"[\w.:\\/-]+", word) else f'"{word}"' for word in command)


def installer_command(*arguments: str) -> str:
    return quoted([sys.executable, str(_INSTALLER), *arguments])


def for_missing(backend: type[Backend], device: Device) -> str:
    if device.is_gpu and not backend.supports(device):
        return backend.unsupported(device).problem.remedy
    if backend is Kitchen:
        steps = "It comes with ComfyUI: update ComfyUI and install its requirements."
    elif not backend.requirement(device):
        steps = _get_a_build(backend)
    elif backend is Sage:
        steps = f"{_get_a_build(backend)} (or with --install instead, for the slower version 1)"
    else:
        steps = f"Run: {installer_command('--install')}"
    return steps if device.is_gpu else f"It needs a GPU, and torch sees none. With one: {steps}"


def for_failure(backend: type[Backend], device: Device, problem: Problem) -> str:
    """The remedy for a package that is installed and does not work."""
    text = f"{problem.detail}\n{problem.traceback}"
    if out_of_memory(problem):
        return "Free some GPU memory. It is tried again at the next run."
    if "Python.h" in text:
        return _headers()
    if "Failed to find C compiler" in text:
        return _c_compiler()
    if "WinError 206" in text or "File name too long" in text:
        return "Set the environment variable TRITON_CACHE_DIR to a short path, such as C:\\tc."
    if absent := re.search(r"No module named '([\w.]+)'", problem.detail):
        name = absent[1].partition(".")[0]
        if name == "triton":
            return f"It needs Triton. {for_missing(Triton, device)}"
        if name == "einops":
            return f"It needs einops. Run: {installer_command('--add', 'einops')}"
    if backend is Cudnn:
        return f"Update torch and the GPU driver: see {backend.instructions}"
    if backend is Kitchen:
        return "Reinstall ComfyUI's requirements."
    if issubclass(backend, Triton) and (requirement := backend.requirement(device)):
        return f"Reinstall the Triton that suits torch: {installer_command('--add', requirement)}"
    version = version_of(backend.distributions)
    if problem.kind is Kind.WRONG:
        cause = "This build is faulty"
    else:
        build = f"Version {version}" if version else "This build"
        cause = f"{build} may have been made for another torch or GPU"
    return f"{cause}. {_get_a_build(backend)}"


def out_of_memory(problem: Problem) -> bool:
    return "out of memory" in f"{problem.detail}{problem.traceback}".lower()


def _get_a_build(backend: type[Backend]) -> str:
    toolkit = f"CUDA {torch.version.cuda}" if torch.version.cuda else "your GPU"
    python = f"{sys.version_info.major}.{sys.version_info.minor}"
    source = backend.instructions
    if sys.platform == "win32" and backend in (Sage, Sparge):  # the makers publish no wheels
        source += f" (Windows wheels: {source.replace('thu-ml', 'woct0rdho')}/releases)"
    return (
        f"Get a wheel for torch {torch.__version__.partition('+')[0]}, {toolkit} and Python "
        f"{python}, or the source, as {source} describes. "
        f"Then run: {installer_command('--add', 'WHEEL_OR_FOLDER')}"
    )


def _headers() -> str:
    python = f"{sys.version_info.major}.{sys.version_info.minor}"
    if sys.platform == "win32":
        return (
            f"Triton needs Python's headers. Copy the folders 'include' and 'libs' of a full "
            f"Python {python} into {Path(sys.executable).parent}"
        )
    return (
        f"Triton needs Python's headers in {sysconfig.get_path('include')}. "
        f"Install your distribution's python{python}-dev or python{python}-devel package."
    )


def _c_compiler() -> str:
    if sys.platform == "win32":
        return "Triton needs a C compiler. Update triton-windows, which brings its own."
    return "Triton needs a C compiler. Install your distribution's gcc package."
