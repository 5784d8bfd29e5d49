"""Import the pack as `attention_pilot` from any folder, for scripts that are run by path.

Use it through `runpy.run_path`, since nothing of the pack can be imported before it has run.
"""

import importlib.util
import sys
from pathlib import Path
from types import ModuleType

NAME = "attention_pilot"
ROOT = Path(__file__).resolve().parent


def load_package() -> ModuleType:
    # With the root on the path, `kernels` and `nodes` would shadow other projects' modules.
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != ROOT]
    if NAME in sys.modules:
        return sys.modules[NAME]
    spec = importlib.util.spec_from_file_location(NAME, ROOT / "__init__.py")
    assert spec is not None and spec.loader is not None
    package = sys.modules[NAME] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(package)
    return package
