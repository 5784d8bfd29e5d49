"""Time a sampling step of Wan 1.3B at 480p and 81 frames in real ComfyUI, stock and patched.

    COMFYUI_PATH=... python scripts/wan_step.py

Run it with ComfyUI's Python. The weights are random, so this measures speed and nothing else.
"""

import importlib
import itertools
import logging
import os
import runpy
import statistics
import sys
import time
from typing import Any

import torch
from environment import DEV, ROOT

SETTINGS: dict[str, dict[str, Any]] = {
    "Auto, exact": {"quality": "exact"},
    "Auto, exact, density 0.2": {"quality": "exact", "density": 0.2},
    "Auto, balanced": {"quality": "balanced"},
    "Auto, balanced, density 0.2": {"quality": "balanced", "density": 0.2},
}
STEPS = 6
SKIPPED = 2  # they load and compile, and are the dense part of the default schedule


def step_milliseconds(model: Any, weightless: Any) -> float:
    import comfy.sample

    ends = []

    def after_step(*_: Any) -> None:
        torch.cuda.synchronize()
        ends.append(time.perf_counter())

    latent, text = weightless.latent(81, 480, 832), weightless.conditioning()
    out = comfy.sample.sample(
        model, comfy.sample.prepare_noise(latent, 0), STEPS, 1.0, "euler", "simple", text, text,
        latent, callback=after_step, disable_pbar=True,
    )  # fmt: skip
    if not out.isfinite().all():
        raise SystemExit("The sample is not finite.")
    return 1000 * statistics.median(b - a for a, b in itertools.pairwise(ends[SKIPPED - 1 :]))


@torch.inference_mode()
def main() -> None:
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a GPU, and torch sees none.")
    runpy.run_path(str(ROOT / "standalone.py"))["load_package"]()
    sys.path.insert(0, os.environ.get("COMFYUI_PATH", str(DEV / "ComfyUI")))
    import weightless

    node = importlib.import_module("attention_pilot.nodes.attention_pilot").AttentionPilot
    logging.basicConfig(format="%(message)s")
    logging.getLogger("attention_pilot").setLevel(logging.INFO)
    model = weightless.wan(heads=12, layers=30, ffn=8960)
    times = {"Stock ComfyUI": step_milliseconds(model, weightless)}
    for name, settings in SETTINGS.items():
        times[name] = step_milliseconds(node.execute(model, "Auto", **settings)[0], weightless)
    times["Stock ComfyUI again"] = step_milliseconds(model, weightless)

    stock = min(times["Stock ComfyUI"], times["Stock ComfyUI again"])
    print(f"\n| {torch.cuda.get_device_name()} | ms a step | Speed-up |\n|---|---|---|")
    for name, milliseconds in times.items():
        print(f"| {name} | {milliseconds:.0f} | {stock / milliseconds:.2f} |")


if __name__ == "__main__":
    main()
