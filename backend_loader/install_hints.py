"""What a user can do about a problem, worded for this interpreter and operating system."""

import re
import shlex
import sys
import sysconfig
from collections.abc import Sequence
from pathlib import Path

import torch
from packaging.version import Version

from ..core.device import Device
from ..core.problem import Kind, Problem
from ..kernels.jit import private_triton
from .backends.bundled import OLDEST_TORCH, OLDEST_TRITON, Bundled, Triton
from .backends.kitchen import Kitchen
from .backends.pytorch import Cudnn
from .backends.sage import Sage
from .backends.sparge import Sparge
from .base import Backend
from .child import python

_INSTALLER = Path(__file__).resolve().parents[1] / "install.py"
_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
_GET_TORCH = "https://pytorch.org/get-started/locally/"
#: Compilers speak the user's language, so these go by names. With a line number after it, Python.h
#: was found.
_NO_HEADERS = re.compile(r"Python\.h(?![:(]\d)|python3\d+\.lib|library '?python3")
_LONGEST_WINDOWS_PATH = 259
#: Stands in a command for a path that only the user knows.
PLACEHOLDER = "WHEEL_OR_FOLDER"


def quoted(command: Sequence[str]) -> str:
    """A command as the user would type it, into cmd.exe on Windows."""
    if sys.platform != "win32":
        return shlex.join(command)
    return " ".join(word if re.fullmatch(r"[\w.:\\/-]+", word) else f'"{word}"' for word in command)


def installer_command(*arguments: str) -> str:
    return quoted([*python(), str(_INSTALLER), *arguments])


def _run(*arguments: str, after: str = "") -> str:
    """The sentence that gives a command of `install.py`."""
    command = installer_command(*arguments)
    shell = " in Command Prompt" if command.startswith('"') else ""  # PowerShell would need an &
    return f"Run{shell}{after}: {command}"


def shared_triton_would_harm() -> bool:
    """torch runs some operations on any Triton that it finds, and they need Python's headers."""
    return sys.platform == "win32" and not Path(sysconfig.get_path("include"), "Python.h").exists()


def for_missing(backend: type[Backend], device: Device) -> str:
    # A CPU may stand for a GPU that torch does not see, except in a Mac.
    may_have_a_gpu = device.arch == "cpu" and sys.platform != "darwin"
    if not (backend.supports(device) or may_have_a_gpu):
        return backend.unsupported(device).problem.remedy
    if may_have_a_gpu and not (torch.version.cuda or torch.version.hip):
        return f"It needs a GPU, and this torch is built for none. With one: see {_GET_TORCH}"
    if backend is Kitchen:
        steps = "It comes with ComfyUI: update ComfyUI and install its requirements."
    elif issubclass(backend, Bundled) and (other_way := _triton_through_torch(device)):
        steps = other_way
    elif not backend.requirement(device):
        steps = _get_a_build(backend, device)
    elif issubclass(backend, Bundled) and sys.platform == "win32" and not device.is_amd:
        steps = _run()
    elif backend is Sage and not device.is_amd:  # version 2 is for NVIDIA only
        steps = _get_a_build(backend, device)
        if not shared_triton_would_harm():
            steps += " (or with --install instead, for the slower version 1)"
    else:
        steps = _from_pypi()
    return steps if device.is_gpu else f"It needs a GPU, and torch sees none. With one: {steps}"


def for_failure(backend: type[Backend], device: Device, problem: Problem) -> str:
    """The remedy for a package that is installed and does not work."""
    text = f"{problem.detail}\n{problem.traceback}"
    if out_of_memory(problem):
        return "Free some GPU memory. It is tried again at the next run."
    if problem.kind is Kind.UNTESTED:
        return "The machine may have been busy or short of memory. Run the workflow again."
    if "Failed to find C compiler" in text:
        return _c_compiler()
    if _NO_HEADERS.search(text):
        return _headers()
    if _met_a_long_path(text):
        example = "C:\\tc, or update triton-windows" if sys.platform == "win32" else "~/tc"
        return f"Set the environment variable TRITON_CACHE_DIR to a short path, such as {example}."
    if re.search(r"Input file '[^']*\?.*' could not be opened", text):  # ptxas lost some letters
        return "Set the environment variable TEMP to a folder with a plain name, such as C:\\tmp."
    if absent := re.search(r"No module named '([\w.]+)'", problem.detail):
        name = absent[1].partition(".")[0]
        if name == "triton":
            return f"It needs Triton. {_triton_through_torch(device) or _from_pypi()}"
        if name == "einops":
            return f"It needs einops. {_run('--add', 'einops')}"
    if backend is Cudnn:
        return f"Update torch and the GPU driver: see {backend.instructions}"
    if issubclass(backend, Bundled):
        return _reinstall_triton(device)
    if re.match(r"TypeError: .* argument", problem.detail):
        return (
            f"This version of {backend.title} takes other arguments than the pack knows. "
            "Update Attention Pilot."
        )
    if backend is Kitchen:
        return "Reinstall ComfyUI's requirements."
    if backend in (Sage, Sparge) and problem.kind is Kind.BROKEN and device.sm >= 100:
        triton = Triton.version()
        if triton and Version(triton).release < OLDEST_TRITON.release:
            return f"Triton {triton} cannot compile for this GPU. {_reinstall_triton(device)}"
    version = backend.version()
    if backend is Sage and version and Version(version).release < (1, 0, 5):
        return f"Update it. {_run('--add', 'sageattention==1.0.6')}"
    if backend is Sage and device.is_amd:
        return "Choose another backend. On AMD only version 1 runs, and not on every card."
    if problem.kind is Kind.WRONG:
        cause = "This build is faulty"
    else:
        build = f"Version {version}" if version else "This build"
        cause = f"{build} may have been made for another torch or GPU"
    return f"{cause}. {_get_a_build(backend, device)}"


def out_of_memory(problem: Problem) -> bool:
    return "out of memory" in f"{problem.detail}{problem.traceback}".lower()


def may_pass(problem: Problem) -> bool:
    """Whether its cause lies outside the backend, and may be gone at the next try."""
    return problem.kind is Kind.UNTESTED or out_of_memory(problem)


def _met_a_long_path(text: str) -> bool:
    if "WinError 206" in text or "File name too long" in text:
        return True
    # More often, Windows says that such a path does not exist.
    paths = re.findall(r"FileNotFoundError: \[.*?['\"]([A-Za-z]:.*)['\"]", text)
    return any(len(path.replace("\\\\", "\\")) > _LONGEST_WINDOWS_PATH for path in paths)


def _triton_through_torch(device: Device) -> str | None:
    """The remedy where a suitable Triton comes only with another installation of torch."""
    if Version(torch.__version__).release < OLDEST_TORCH.release:
        return f"Update torch to {OLDEST_TORCH} or newer, and Triton with it."
    if device.is_amd and sys.platform == "linux":
        return f"On AMD, Triton comes with torch. Reinstall torch for ROCm: see {_GET_TORCH}"
    return None


def _reinstall_triton(device: Device) -> str:
    if other_way := _triton_through_torch(device):
        return other_way
    if private_triton.version():
        return f"Close ComfyUI, and delete the folder {private_triton.FOLDER}. {_run()}"
    if requirement := Triton.requirement(device):
        return f"Reinstall the Triton that suits torch. {_run('--add', requirement)}"
    return _get_a_build(Triton, device)


def _from_pypi() -> str:
    first = f"{_headers()}. " if shared_triton_would_harm() else ""
    return first + _run("--install")


def _get_a_build(backend: type[Backend], device: Device) -> str:
    toolkit = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
    source = backend.instructions
    if backend is Sage and device.sm == 75:  # only this fork has a kernel for Turing
        source = source.replace("thu-ml", "woct0rdho")
    elif sys.platform == "win32" and backend in (Sage, Sparge):  # the makers publish no wheels
        source += f" (Windows wheels: {source.replace('thu-ml', 'woct0rdho')}/releases)"
    return (
        f"Get a wheel for torch {torch.__version__.partition('+')[0]}, {toolkit} and Python "
        f"{_PYTHON}, or the source, as {source} describes. "
        + _run("--add", PLACEHOLDER, after=f", with its path in place of {PLACEHOLDER}")
    )


def _headers() -> str:
    if sys.platform == "win32":
        return (
            f"Triton needs Python's headers. Copy the folders 'include' and 'libs' of a full "
            f"Python {_PYTHON} into {Path(sys.executable).parent}"
        )
    return (
        f"Triton needs Python's headers in {sysconfig.get_path('include')}. "
        f"Install your distribution's python{_PYTHON}-dev or python{_PYTHON}-devel package."
    )


def _c_compiler() -> str:
    if sys.platform == "win32":
        return "Triton needs a C compiler. Update triton-windows, which brings its own."
    return "Triton needs a C compiler. Install your distribution's gcc package."
