"""Build this GPU's kernels and test every backend. `python install.py --help` lists the options."""

import importlib
import runpy
import site
import sys
from pathlib import Path

if __name__ == "__main__":
    # ComfyUI's portable build starts with -s, but the Manager runs this script without it.
    if any(Path(sys.executable).parent.glob("python*._pth")):
        users = Path(site.getusersitepackages())
        sys.path[:] = [entry for entry in sys.path if not Path(entry).is_relative_to(users)]
    try:
        runpy.run_path(str(Path(__file__).with_name("standalone.py")))["load_package"]()
    except (ImportError, OSError) as error:
        print(f"Attention Pilot cannot start in {sys.executable!a}: {error!a}")
        print("Run install.py with the Python that runs ComfyUI.")
        sys.exit(1 if sys.argv[1:] else 0)  # ComfyUI Manager reads any other code as a failure
    sys.exit(importlib.import_module("attention_pilot.installer.command").main())
