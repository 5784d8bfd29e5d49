"""`python -m attention_pilot`, or `python PACK_FOLDER` where the pack is only a clone."""

import importlib
import runpy
import sys
from pathlib import Path

if __name__ == "__main__":
    runpy.run_path(str(Path(__file__).with_name("standalone.py")))["load_package"]()
    sys.exit(importlib.import_module("attention_pilot.cli").main())
