"""Say so when the nodes cannot load because ComfyUI is too old."""

import contextlib
import importlib
from collections.abc import Iterator

from packaging.version import InvalidVersion, Version

OLDEST_TESTED = Version("0.30.0")


@contextlib.contextmanager
def blaming_an_old_comfyui() -> Iterator[None]:
    """An older one is not refused outright, since it may well work."""
    try:
        yield
    except Exception as error:
        try:
            found = Version(importlib.import_module("comfyui_version").__version__)
        except (ImportError, InvalidVersion):
            raise error from None
        if found >= OLDEST_TESTED:
            raise
        raise RuntimeError(
            f"Attention Pilot needs ComfyUI {OLDEST_TESTED} or newer, and this is {found}. "
            f"Update ComfyUI. ({type(error).__name__}: {error})"
        ) from error
