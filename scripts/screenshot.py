"""Take the README's screenshot, of a real run of the test model at the defaults.

.dev/venv/bin/python scripts/screenshot.py [--renderer vue] [--theme light] [--out FILE]
"""

import argparse
import os
import shutil
import sys
from pathlib import Path

from browser import RENDERERS, ComfyPage, chromium
from comfy_server import has_gpu, running
from demo import TEST_MODEL
from environment import ROOT, prepare


def stage(tab: ComfyPage, size: dict[str, int]) -> None:
    tab.clear()
    test_model, image = tab.add("TestModelLoader", 385, 150), tab.add("LoadImage", 0, 720)
    tab.set(image, image="bunny.jpg")
    links = {"positive": (test_model, 2), "negative": (test_model, 2), "vae": (test_model, 1)}
    video = tab.add("WanImageToVideo", 665, 640, start_image=(image, 0), **size, **links)
    pilot = tab.add("AttentionPilot", 665, 150, model=(test_model, 0))
    links = {"positive": (video, 0), "negative": (video, 1), "latent_image": (video, 2)}
    sampler = tab.add("KSampler", 1125, 150, model=(pilot, 0), steps=8, cfg=1, **links)
    frames = tab.add("VAEDecode", 1600, 620, samples=(sampler, 0), vae=(test_model, 1))
    frame = tab.add("ImageFromBatch", 1600, 760, image=(frames, 0), batch_index=8)
    tab.add("PreviewImage", 1125, 620, images=(frame, 0))
    tab.run()  # this one compiles and times
    tab.run()
    tab.status(pilot).get_by_role("button", name="Details").click()
    tab.server.wait_for(lambda: tab.panel().locator("canvas").count(), 60)
    tab.server.wait_for(lambda: "not tested" not in tab.panel().inner_text(), 600)
    tab.dismiss_toasts()
    tab.page.mouse.move(600, 900)
    tab.page.wait_for_timeout(6000)  # for ComfyUI's "Job completed" to fade


def main() -> None:
    parser = argparse.ArgumentParser(description="Photograph the node and the panel after a run.")
    parser.add_argument("--renderer", choices=RENDERERS, default="vue")
    parser.add_argument("--theme", choices=("dark", "light"), default="dark")
    parser.add_argument("--out", type=Path, default=ROOT / "docs" / "screenshot.png")
    options = parser.parse_args()
    _, comfyui = prepare(use_this_python=True)
    if not (on_gpu := has_gpu(sys.executable)):
        os.environ["ATTENTION_PILOT_FORCE_SPARSE"] = "1"
    with running(sys.executable, comfyui, other_nodes=TEST_MODEL) as server, chromium() as browser:
        shutil.copy(TEST_MODEL / "bunny.jpg", server.folder / "input")
        size = {"width": 1420, "height": 1000}
        tab = ComfyPage(browser, server, options.renderer, options.theme, viewport=size)
        # Both reach min_tokens. A batch of four gives a GPU as many heads as a real model does.
        stage(tab, {"length": 81, "batch_size": 4} if on_gpu else {"length": 33})
        tab.page.screenshot(path=options.out)


if __name__ == "__main__":
    main()
