"""Say so when the nodes cannot load because ComfyUI is too old."""

import contextlib
import importlib
from collections.abc import Iterator

from packaging.version import InvalidVersion, Version

OLDEST_TESTED = Version("0.30.0")


@contextlib.contextmanager
def blaming_an_old_comfyui() -> Iterator[bool]:
    """Yields whether it is old. An old one is not refused outright, since it may well work."""
    try:
        found = Version(importlib.import_module("comfyui_version").__version__)
    except (ImportError, InvalidVersion):
        found = OLDEST_TESTED
    try:
        yield found < OLDEST_TESTED
    except Exception as error:
        if found >= OLDEST_TESTED:
            raise
        raise RuntimeError(
            f"Attention Pilot needs ComfyUI {OLDEST_TESTED} or newer, and this is {found}. "
            f"Update ComfyUI. ({type(error).__name__}: {error})"
        ) from error
