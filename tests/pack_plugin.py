"""Make the pack importable, and stop pytest from importing the repository root as a package."""

import os
import runpy
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).resolve().parents[1]

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
runpy.run_path(str(ROOT / "standalone.py"))["load_package"]()


def pytest_collect_directory(path, parent):
    return pytest.Dir.from_parent(parent, path=path) if path == ROOT else None
