"""Build this GPU's kernels and test every backend. `python install.py --help` lists the options."""

import importlib
import runpy
import sys
from pathlib import Path

if __name__ == "__main__":
    try:
        runpy.run_path(str(Path(__file__).with_name("standalone.py")))["load_package"]()
    except (ImportError, OSError) as error:
        print(f"Attention Pilot cannot start in {sys.executable!a}: {error!a}")
        print("Run install.py with the Python that runs ComfyUI.")
        sys.exit(1 if sys.argv[1:] else 0)  # ComfyUI Manager reads any other code as a failure
    sys.exit(importlib.import_module("attention_pilot.installer.command").main())
