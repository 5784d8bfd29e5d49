"""Take the README's screenshot, of a real run of the weightless Wan model.

.dev/venv/bin/python scripts/screenshot.py [--renderer vue] [--theme light] [--out FILE]
"""

import argparse
import sys
from pathlib import Path

from browser import RENDERERS, ComfyPage, chromium
from comfy_server import running, workflow
from environment import ROOT, prepare


def stage(tab: ComfyPage) -> None:
    tab.clear()
    wan = tab.add("WeightlessWan", 400, 660, layers=12)
    pilot = tab.add("AttentionPilot", 700, 150, model=(wan, 0), backend="PyTorch")
    tab.set(pilot, density=0.2, min_tokens=1024, dense_layers="0")
    links = {"positive": (wan, 1), "negative": (wan, 1), "latent_image": (wan, 2)}
    sampler = tab.add("KSampler", 1120, 620, model=(pilot, 0), steps=10, cfg=1, **links)
    tab.add("PreviewAny", 1600, 620, source=(sampler, 0))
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
    with running(sys.executable, comfyui) as server, chromium() as browser:
        # Backends are timed once for each size, which the picture should not include.
        server.execute(
            workflow(backend="PyTorch", quality="balanced", density=0.2, min_tokens=1024)
        )
        size = {"width": 1420, "height": 1000}
        tab = ComfyPage(browser, server, options.renderer, options.theme, viewport=size)
        stage(tab)
        tab.page.screenshot(path=options.out)


if __name__ == "__main__":
    main()
