"""Start a real ComfyUI with the pack, and render a clip with and without the node.

python scripts/demo.py [--backend NAME] [--quality NAME] [--density SHARE] [--open] [--this-python]
"""

import argparse
import contextlib
import os
import shutil
import webbrowser
from typing import Any

from comfy_server import Server, has_gpu, running
from environment import DEV, ROOT, prepare

TEST_MODEL, CLIP = ROOT / "scripts" / "testmodel", DEV / "demo.webp"
STEPS = 5
#: 32,760 tokens, and 2,100.
ON_A_GPU, ON_A_CPU = (832, 480, 81), (560, 320, 9)
_NO_GAIN = (
    "A CPU gains nothing from this pack, so expect the node to be slower. To show what it does to "
    "the picture, the demo lowers min_tokens and makes sparsity run although it saves no time."
)


def workflow(size: tuple[int, int, int], settings: dict[str, Any]) -> dict[str, Any]:
    def node(kind: str, **inputs: Any) -> dict[str, Any]:
        return {"class_type": kind, "inputs": inputs}

    def sampler(model: str) -> dict[str, Any]:
        return node(
            "KSampler", model=[model, 0], positive=["3", 0], negative=["3", 1],
            latent_image=["3", 2], seed=0, steps=STEPS, cfg=1.0, sampler_name="euler",
            scheduler="simple", denoise=1.0,
        )  # fmt: skip

    width, height, length = size
    nodes = [
        node("TestModelLoader"),
        node("LoadImage", image="bunny.jpg"),
        node(
            "WanImageToVideo", positive=["1", 2], negative=["1", 2], vae=["1", 1],
            start_image=["2", 0], width=width, height=height, length=length, batch_size=1,
        ),
        node("AttentionPilot", model=["1", 0], **settings),
        sampler("1"),
        sampler("4"),
        node("VAEDecode", samples=["5", 0], vae=["1", 1]),
        node("VAEDecode", samples=["6", 0], vae=["1", 1]),
        node(
            "ImageStitch", image1=["7", 0], image2=["8", 0], direction="right",
            match_image_size=False, spacing_width=8, spacing_color="white",
        ),
        node(
            "SaveAnimatedWEBP", images=["9", 0], filename_prefix="demo",
            fps=16 if length > 16 else 8, lossless=False, quality=95, method="fastest",
        ),
        node("TestModelPSNR", frames=["8", 0], reference=["7", 0]),
        node("PreviewAny", source=["11", 0]),
    ]  # fmt: skip
    return {str(number): each for number, each in enumerate(nodes, 1)}


def render(server: Server, size: tuple[int, int, int], settings: dict[str, Any]) -> None:
    shutil.copy(TEST_MODEL / "bunny.jpg", server.folder / "input")
    server.execute(workflow(size, settings))
    (job,), (run,) = server.request("/history").values(), server.request("/attention_pilot/runs")
    DEV.mkdir(exist_ok=True)
    shutil.copy(server.folder / "output" / job["outputs"]["10"]["images"][0]["filename"], CLIP)
    verdict = run["report"]["verdict"]
    print("", verdict["headline"], *(line["text"] for line in verdict["lines"]), "", sep="\n")
    for name, text, *_ in verdict["details"]:
        print(f"  {name:<12}{text}".replace("\u00a0", " "))
    print(f"\nPSNR of the two clips: {float(job['outputs']['12']['text'][0]):.1f} dB.")
    print("This is a test model. It ranks methods, and predicts no real model's PSNR.")
    print(f"Without the node on the left, and with it on the right: {CLIP}", flush=True)


def stay_open(server: Server) -> None:
    server.request("/settings", {"Comfy.TutorialCompleted": True})
    print(f"ComfyUI stays at {server.url}/?demo until you press Ctrl+C.", flush=True)
    webbrowser.open(f"{server.url}/?demo")
    with contextlib.suppress(KeyboardInterrupt):
        server.process.wait()


def main() -> None:
    parser = argparse.ArgumentParser(description="Render a clip with and without the node.")
    parser.add_argument("--backend", default="Auto", help="as the dropdown spells it")
    parser.add_argument("--quality", default="balanced")
    parser.add_argument(
        "--density", type=float, default=0.0,
        help="a fixed share of blocks to keep, with no ceiling; 0 lets the quality choose",
    )  # fmt: skip
    parser.add_argument("--open", action="store_true", help="then keep ComfyUI open in the browser")
    parser.add_argument("--this-python", action="store_true", help="install no packages")
    options = parser.parse_args()
    python, comfyui = prepare(options.this_python)
    settings = {name: getattr(options, name) for name in ("backend", "quality", "density")}
    size = ON_A_GPU if has_gpu(python) else ON_A_CPU
    if size == ON_A_CPU:
        print(_NO_GAIN)
        settings["min_tokens"], os.environ["ATTENTION_PILOT_FORCE_SPARSE"] = 1024, "1"
    print(f"Starting ComfyUI from {comfyui}", flush=True)
    try:
        with running(python, comfyui, other_nodes=TEST_MODEL) as server:
            device = server.request("/system_stats")["devices"][0]["name"]
            print(f"Rendering {size[2]} frames in {STEPS} steps on {device}, twice", flush=True)
            render(server, size, settings)
            if options.open:
                stay_open(server)
    except RuntimeError as error:
        raise SystemExit(str(error)) from None


if __name__ == "__main__":
    main()
