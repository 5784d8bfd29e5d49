"""Time the integrations beside what their hosts run without them.

    python scripts/host_times.py flashvsr PACK real_set.safetensors
    COMFYUI_PATH=... python scripts/host_times.py diffusers

PACK is the folder of ComfyUI-FlashVSR_Ultra_Fast or of ComfyUI-FlashVSR_Stable.
"""

import argparse
import copy
import importlib
import itertools
import statistics
import sys
from dataclasses import replace
from functools import partial
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from step_times import STOCK, load, node, ours
from tables import print_head, print_row
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

#: At 1280 x 768, two frames of tokens are this many rows and columns of windows.
WINDOWS, HEADS, LAYERS = (6, 10), 12, 30
#: The packs' defaults.
SPARSE_RATIO, LOCAL_RANGE = 2.0, 11
#: Pairs of frames among the queries and among the keys.
CHUNKS = {"first chunk": (3, 3), "later chunks": (1, 4)}
WAN_LAYERS, RUNS, SETTINGS = 10, 2, {"density": 0.2, "sparse_start": 0.0}


def flashvsr(pack: str, real_set: str) -> None:
    """One call in the packs' default dtype, under the mask that they make for these tensors."""
    models = sys.modules["pack"] = ModuleType("pack")
    models.__path__ = [f"{pack}/src/models"]
    dit, suites = importlib.import_module("pack.wan_video_dit"), ours("benchmarks.suites")
    modules = [dit.AttentionModule(HEADS) for _ in range(LAYERS)]
    blocks = [SimpleNamespace(self_attn=SimpleNamespace(attn=each)) for each in modules]
    recorded = [x.repeat(1, 3, 1, 1).bfloat16() for x in suites.load_real_set(real_set, 128)]
    windows, turns = WINDOWS[0] * WINDOWS[1], itertools.cycle(modules)

    def table(title: str, queries: int, keys: int) -> Any:
        lengths = (128 * windows * pairs for pairs in (queries, keys, keys))
        by_head = [x[:, :, -tokens:] for x, tokens in zip(recorded, lengths, strict=True)]
        q, k, v = (x.transpose(1, 2).flatten(2) for x in by_head)
        near = dit.build_local_block_mask_shifted_vec_normal_slide(
            *WINDOWS, LOCAL_RANGE, LOCAL_RANGE, device=q.device
        )
        top_k, in_windows = int(windows**2 * SPARSE_RATIO) - 1, (-1, 128, q.shape[2])
        mask = dit.generate_draft_block_mask_sage(
            1, HEADS, queries, q.view(in_windows), k.view(in_windows), top_k, near
        )
        exact = ours("library.api").block_sparse_attention(*by_head, mask, block_size=(128, 64))

        def judge(_: str, out: Tensor) -> Any:
            out = out.unflatten(2, (HEADS, -1)).transpose(1, 2)
            return ours("kernels.reference").head_errors(out, exact).tolist()

        field = {
            "Attention Pilot": lambda: next(turns)(q, k, v, mask),
            "The pack's kernel": partial(dit.AttentionModule(HEADS), q, k, v, mask),
        }
        results = ours("benchmarks.timing").benchmark(field, judge)
        return suites.Table(f"{title}, {mask.float().mean():.0%} kept", results, q.nbytes)

    class Pipeline:
        dit = SimpleNamespace(blocks=blocks)

        def __call__(self) -> None:
            for title, pairs in CHUNKS.items():
                print(ours("benchmarks.command").render(table(title, *pairs)), flush=True)

    piloted = ours("integrations.flash_vsr").piloted
    piloted(Pipeline(), "Auto", "high", lambda report: print(report["summary"]))()


def diffusers() -> None:
    """Runs of a Wan 1.3B with fewer blocks, in diffusers and in ComfyUI, at a fixed density."""
    render = replace(importlib.import_module("full_size").wan(WAN_LAYERS), runs=RUNS)
    turns = importlib.import_module("in_turn").Turns(render, lambda *_: False)
    turns.time({STOCK: render.model, "node": node(render.model, **SETTINGS)})
    times = {"ComfyUI": (turns.steps[STOCK], turns.steps["node"])}
    times["diffusers"] = _steps_in_diffusers(render.steps)
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        times["diffusers, on ComfyUI's kernel"] = _steps_in_diffusers(render.steps)
    print_head("A step in", "Stock, ms", "Patched, ms", "Saved, ms", "Speed-up")
    for host, steps in times.items():
        stock, patched = (1000 * statistics.fmean(each) for each in steps)
        saved = [1000 * (a - b) for a, b in zip(*steps, strict=True)]
        stderr = statistics.stdev(saved) / len(saved) ** 0.5
        cells = f"{stock:.1f}", f"{patched:.1f}", f"{stock - patched:.1f} ± {stderr:.1f}"
        print_row(host, *cells, f"{stock / patched:.2f}")


def _steps_in_diffusers(steps: int) -> tuple[list[float], list[float]]:
    """The seconds of a stock and a patched model's steps, taken in turn after an untimed run."""
    with torch.device("cuda"):
        stock = importlib.import_module("diffusers").WanTransformer3DModel(
            num_attention_heads=HEADS, ffn_dim=8960, num_layers=WAN_LAYERS
        )
        latent, text = torch.randn(1, 16, 21, 60, 104).half(), torch.randn(1, 512, 4096).half()
        timesteps = torch.linspace(1000, 1, steps).repeat(1 + RUNS).split(1)
    importlib.import_module("weightless").randomise(stock, latent.device)
    models = (stock.half(), copy.deepcopy(stock))
    with_seconds = importlib.import_module("in_turn").with_seconds
    with sys.modules["attention_pilot"].patch_diffusers(models[1], **SETTINGS):
        rounds = [[with_seconds(x, latent, t, text)[1] for x in models] for t in timesteps]
    return [each[0] for each in rounds[steps:]], [each[1] for each in rounds[steps:]]


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description="Time the integrations.")
    parser.add_argument("host", choices=["flashvsr", "diffusers"])
    parser.add_argument("paths", nargs="*", help="for flashvsr: the pack, and the real set")
    options = parser.parse_args()
    if len(options.paths) != (2 if options.host == "flashvsr" else 0):
        parser.error("flashvsr takes two paths, and diffusers none")
    load()
    flashvsr(*options.paths) if options.host == "flashvsr" else diffusers()


if __name__ == "__main__":
    main()
