"""Decide what `--install` and `--add` install."""

import re
from pathlib import Path
from urllib.parse import unquote

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from ..backend_loader.backends.bundled import Triton
from ..backend_loader.backends.flash import Flash4
from ..backend_loader.backends.sage import Sage
from ..backend_loader.backends.sparge import Sparge
from ..core.device import Device
from . import compiler
from .pip import Installation, Refused

_TORCH = ("torch", "torchvision", "torchaudio")
#: Their makers publish nothing on PyPI, so whatever has such a name there is someone else's.
_NOT_ON_PYPI = {"spas-sage-attn": Sparge, "spargeattn": Sparge, "sageattn3": Sage}


def from_pypi(gpus: list[Device]) -> list[Installation]:
    """The backends that PyPI has ready for this machine and that are not installed yet."""
    chosen = []
    for backend in (Triton, Sage, Flash4):
        gpu = next(filter(backend.supports, gpus), None)
        if backend.installed():
            print(f"{backend.title}: already installed, and left as it is.")
        elif gpu is None:
            print(f"{backend.title}: skipped, since it needs {backend.hardware}.")
        elif (requirement := backend.requirement(gpu)) is None:
            print(f"{backend.title}: PyPI has no build that suits this machine.")
        else:
            chosen.append(Installation(requirement, protects=lambda name: True))
    return chosen


def named_by_user(spec: str, gpus: list[Device]) -> Installation:
    """A wheel, a source folder or archive, a URL or a requirement, without its dependencies."""
    spec = spec.strip().strip("\"'")
    if not spec or spec.startswith("-"):
        raise Refused(f"--add takes a wheel, a folder or a requirement, not {spec!r}.")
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
