"""Time `install.py` from empty caches, and count what the first renders still compile.

    COMFYUI_PATH=... python scripts/cold_start.py [--cores 2] [--models wan flux ltx]

Run it with ComfyUI's Python, on Linux. No program is on the PATH, so no C compiler can be found.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from environment import ROOT
from step_times import load, node


def render(names: list[str], cache: Path) -> bool:
    """Whether four steps of each model, at the node's defaults, needed no further kernel."""
    full_size = load()
    import comfy.model_management
    import comfy.sample

    built = set(cache.glob("cubin-*"))
    for name in names:
        with torch.inference_mode():
            each = full_size.RENDERS[name]()
            noise, text = torch.randn_like(each.latent), each.conditioning
            comfy.sample.sample(
                node(each.model), noise, 4, 1.0, "euler", "simple", text, text, each.latent,
                disable_pbar=True,
            )  # fmt: skip
            comfy.model_management.unload_all_models()
        print(f"After {name}: {len(set(cache.glob('cubin-*')) - built)} more kernels compiled.")
    return set(cache.glob("cubin-*")) == built


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cores", type=int, help="use only this many")
    parser.add_argument("--models", nargs="*", default=["wan", "flux", "ltx"])
    options = parser.parse_args()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: options.cores])
    os.environ.pop("CC", None)
    with tempfile.TemporaryDirectory() as cache:
        os.environ.update(PATH="", ATTENTION_PILOT_CACHE=cache, TRITON_CACHE_DIR=f"{cache}/triton")
        start = time.monotonic()
        subprocess.run([sys.executable, ROOT / "install.py"], check=True)
        cores = len(os.sched_getaffinity(0))
        print(f"install.py took {time.monotonic() - start:.0f} s on {cores} cores.", flush=True)
        return 0 if not options.models or render(options.models, Path(cache)) else 1


if __name__ == "__main__":
    sys.exit(main())
