"""The pack's own copy of Triton, which `install.py` fetches on Windows if the user has none.

It is kept off `sys.path`, so torch and other packs do not find it as they start: without Python's
headers, which ComfyUI's portable build lacks, its launcher would fail them. It lies outside the
pack, whose folder ComfyUI Manager moves while the library is loaded.
"""

import importlib
import importlib.machinery
import importlib.metadata
import sys
import warnings
from pathlib import Path
from types import ModuleType

FOLDER = Path(sys.prefix, "attention-pilot", sys.implementation.cache_tag)


def version() -> str | None:
    """None if there is no such copy, or if the user has a Triton, which then takes its place."""
    found = next(iter(importlib.metadata.distributions(path=[str(FOLDER)])), None)
    if found is None or importlib.machinery.PathFinder.find_spec("triton"):
        return None
    return found.version


def import_triton() -> ModuleType:
    """The user's Triton, or else ours."""
    sys.path.append(str(FOLDER))
    try:
        with warnings.catch_warnings():  # it looks for CUDA's headers, which we never need
            warnings.filterwarnings("ignore", "Failed to find CUDA")
            return importlib.import_module("triton")
    finally:
        sys.path.remove(str(FOLDER))
