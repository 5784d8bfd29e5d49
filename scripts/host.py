"""Import this first: it makes ComfyUI and the pack importable, for a script that samples."""

import importlib
import logging
import os
import runpy
import sys

import torch
from environment import DEV, ROOT

runpy.run_path(str(ROOT / "standalone.py"))["load_package"]()
sys.path.insert(0, os.environ.get("COMFYUI_PATH", str(DEV / "ComfyUI")))
importlib.import_module("comfy.cli_args").args.cpu = not torch.cuda.is_available()
logging.basicConfig(format="%(message)s")
logging.getLogger("attention_pilot").setLevel(logging.INFO)
