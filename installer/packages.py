"""Decide what `install.py` installs."""

import re
import sys
from pathlib import Path
from urllib.parse import unquote

import torch
from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from ..backend_loader.backends.bundled import Triton
from ..backend_loader.backends.flash import Flash4
from ..backend_loader.backends.sage import Sage
from ..backend_loader.backends.sparge import Sparge
from ..backend_loader.base import Backend
from ..backend_loader.install_hints import PLACEHOLDER, shared_triton_would_harm
from ..core.device import Device, local_devices
from ..kernels.jit import private_triton
from . import compiler
from .pip import Installation, Refused

_TORCH = ("torch", "torchvision", "torchaudio")
#: Their makers publish nothing on PyPI, so whatever has such a name there is someone else's.
_NOT_ON_PYPI = {"spas-sage-attn": Sparge, "spargeattn": Sparge, "sageattn3": Sage}


def own_triton(gpus: list[Device]) -> Installation | None:
    """The pack's private Triton, where torch brings none and the bundled kernels could run."""
    if sys.platform != "win32" or not torch.version.cuda or Triton.installed():
        return None
    # With no GPU in sight, as while an image is built, one may be there later.
    gpu = next(filter(Triton.supports, gpus), None) if gpus else local_devices()[0]
    if gpu is None or (requirement := Triton.requirement(gpu)) is None:
        return None
    options = ("--only-binary", ":all:", "--upgrade", "--target", str(private_triton.FOLDER))
    return Installation(requirement, lambda name: False, True, options)


def install_from_pypi(gpus: list[Device], dry_run: bool) -> bool:
    """Add the backends that PyPI has ready for this machine. False if one of them failed."""
    present: set[type[Backend]] = {each for each in (Sage, Flash4) if each.installed()}
    present |= {Triton} if Triton.is_shared() else set()
    succeeded = True
    for backend in (Triton, Sage, Flash4):
        gpu = next(filter(backend.supports, gpus), None)
        if backend in present:
            print(f"{backend.title}: already installed, and left as it is.")
        elif gpu is None:
            print(f"{backend.title}: skipped, since it needs {backend.hardware}.")
        elif (requirement := backend.requirement(gpu)) is None:
            print(f"{backend.title}: PyPI has no build that suits this machine.")
        elif backend is Triton and shared_triton_would_harm():
            print("Triton: not added for other packages, which would need Python's headers.")
        elif backend is Sage and Triton not in present:
            print(f"{backend.title}: skipped, since it needs Triton.")
        elif Installation(requirement, is_pinned=lambda name: True).run(dry_run):
            present.add(backend)
        else:
            succeeded = False
    return succeeded


def named_by_user(spec: str, gpus: list[Device]) -> Installation:
    """A wheel, a source folder or archive, a URL or a requirement, without its dependencies."""
    spec = spec.strip().strip("\"'")
    if not spec or spec.startswith("-"):
        raise Refused(f"--add takes a wheel, a folder or a requirement, not {spec!r}.")
    if canonicalize_name(spec) == canonicalize_name(PLACEHOLDER):
        raise Refused(f"Replace {PLACEHOLDER} with the path of the wheel or the source folder.")
    path = Path(spec).expanduser()
    name, from_index = None, False
    if "://" in spec:
        name = match[1] if (match := re.match(r"([\w.-]+)\s*(\[.*\])?\s*@", spec)) else None
    elif path.exists():
        spec = str(path.resolve())
        if path.is_dir() and not any((path / f).exists() for f in ("setup.py", "pyproject.toml")):
            raise Refused(f"{spec} has neither a setup.py nor a pyproject.toml.")
    else:
        name, from_index = _requirement_name(spec), True
    file = unquote(re.split(r"[\\/]", spec)[-1]).partition("#")[0].partition("?")[0]
    is_wheel = file.endswith(".whl")
    name = canonicalize_name(name or (file.partition("-")[0] if is_wheel else file))
    if name in _TORCH:
        raise Refused(f"This installer never replaces {name}.")
    if from_index and name in _NOT_ON_PYPI:
        raise Refused(
            f"The makers of {name} do not publish it on PyPI. "
            f"Name a wheel or a source folder instead: see {_NOT_ON_PYPI[name].instructions}"
        )

    options: tuple[str, ...] = ()
    if not is_wheel and (not path.is_dir() or any(path.rglob("*.cu"))):
        obstacle = compiler.obstacle(gpus)
        if obstacle is None:  # an isolated build would compile against another torch
            options = ("--no-build-isolation", "--no-cache-dir")
        elif from_index:
            print(f"Only a ready wheel of {name} will do. {obstacle}")
            options = ("--only-binary", ":all:")
        else:
            raise Refused(f"Cannot compile {spec}. {obstacle}")
    environment = compiler.environment(gpus) if "--no-build-isolation" in options else {}
    return Installation(spec, _TORCH.__contains__, True, options, environment)


def _requirement_name(spec: str) -> str:
    try:
        if not spec.endswith((".whl", ".zip", ".tar.gz")):
            return Requirement(spec).name
    except InvalidRequirement:
        pass
    raise Refused(f"{spec} is not a file or folder that exists, and not a requirement.")
