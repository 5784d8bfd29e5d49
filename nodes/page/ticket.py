"""The text that a user pastes into the repository's issue form."""

import contextlib
import getpass
import importlib.metadata
import json
import os
import re
import sys
from pathlib import Path, PureWindowsPath
from typing import Any

from ...installer import doctor
from . import machine

_PACK = Path(__file__).parents[2]
#: A traceback may hold a path with either slash, or with its backslashes doubled.
_SLASH = r"[\\/]+"
#: Any account's folder, such as the short form of the user's own, or the Windows one under WSL.
_ACCOUNT = re.compile(
    r"""([\\/](?:home|Users)[\\/]+)(?:[^\\/\n:'"]+(?=[\\/])|[^\\/\s:'"]+)""", re.IGNORECASE
)


def ticket(
    status: dict[str, Any], comfyui: str, memory: str, run: dict[str, Any] | None, table: str = ""
) -> str:
    """`table` is Compare's, which then comes first."""
    toolkit = f"ROCm {status['rocm']}" if status["rocm"] else f"CUDA {status['cuda'] or 'none'}"
    parts = [table, ""] if table else []
    parts += [
        f"Attention Pilot {_version()}, in ComfyUI {comfyui}, {toolkit}",
        f"Commit {machine.commit(_PACK) or 'unknown'}, driver {machine.driver() or 'unknown'}",
        f"Memory: {memory}",
        f"Launch flags: {machine.launch_flags(sys.argv[1:])}",
    ]
    parts.append(doctor.render(status, tracebacks=True))
    if run is not None:
        report = {name: value for name, value in run["report"].items() if name != "cells"}
        facts = {"settings": run["settings"], **report}.items()
        parts.append("\nRun")
        parts += [f"  {name}: {json.dumps(value, ensure_ascii=False)}" for name, value in facts]
    home = os.path.expanduser("~")
    names = {PureWindowsPath(home).name}
    with contextlib.suppress(OSError, KeyError, ImportError):  # an account may have no name
        names.add(getpass.getuser())
    return anonymous("\n".join(parts), home, names)


def _version() -> str:
    """A clone has it in its pyproject.toml, and a pip install in its metadata."""
    with contextlib.suppress(OSError):
        project = (_PACK / "pyproject.toml").read_text("utf-8")
        if found := re.search(r'^version = "(.+)"', project, re.MULTILINE):
            return found[1]
    try:
        return importlib.metadata.version("attention-pilot")
    except importlib.metadata.PackageNotFoundError:
        return "of unknown version"


def anonymous(text: str, home: str, names: set[str]) -> str:
    """The text with `~` for the home folder, and `<user>` for each of the names."""
    folders = re.split(_SLASH, home.rstrip("\\/"))
    if len(folders) > 1:
        pattern = _SLASH.join(map(re.escape, folders))
        text = re.sub(rf"(?<!\w){pattern}(?![\w-])", "~", text, flags=re.IGNORECASE)
    if words := sorted(names - {"", "~"}, key=len, reverse=True):
        pattern = "|".join(map(re.escape, words))
        text = re.sub(rf"(?<![^\W_])(?:{pattern})(?![^\W_])", "<user>", text, flags=re.IGNORECASE)
    return _ACCOUNT.sub(r"\1<user>", text)
