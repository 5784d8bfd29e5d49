"""Show how the ceiling holds on made-up hard cases, against float32 attention on all rows.

    python scripts/hard_cases.py [--quality balanced fast] [--seeds 12] [--cases fade]

Each seed is the first call of a `Session`. An error is the mean over heads of their relative L2
errors, on the whole call or on one frame. A CPU needs ATTENTION_PILOT_FORCE_SPARSE=1 and a small
size, such as --heads 2 --grid 8 16 16.
"""

import argparse
import runpy
from dataclasses import dataclass
from statistics import fmean

import torch
from environment import ROOT
from hard_activations import CASES, QKV, Size
from step_times import ours
from tables import print_head, print_row
from torch.nn.functional import scaled_dot_product_attention as exact_attention

#: No frame's error should be more than this many times the ceiling.
FRAME_ALLOWANCE = 2.5


@dataclass(frozen=True)
class Trial:
    error: float
    worst_frame: float
    #: What the report says of the error. None for a call that was not checked.
    estimate: float | None
    #: With the heads that were computed again. None for a dense call.
    density: float | None
    is_redone: bool


def trial(tensors: QKV, frames: int, quality: str, seed: int) -> Trial:
    q, k, v = (x.bfloat16() if x.is_cuda else x for x in tensors)
    with ours("session.session").Session(quality=quality, min_tokens=0) as session:
        out = session.attention(q, k, v, layer=seed)  # each layer samples other rows
    exact, report = exact_attention(q.float(), k.float(), v.float()), session.report
    head_errors = ours("kernels.reference").head_errors
    by_frame = zip(out.chunk(frames, 2), exact.chunk(frames, 2), strict=True)
    return Trial(
        head_errors(out, exact).mean().item(),
        torch.stack([head_errors(*frame).mean() for frame in by_frame]).max().item(),
        report["error"] and report["error"]["worst_call"],
        report["density"],
        report["recomputed_calls"] > 0,
    )


def print_table(cases: list[str], size: Size, quality: str, seeds: int) -> None:
    ceiling = ours("core.choices").Quality(quality).ceiling
    print_head(
        f"`{quality}`, ceiling {ceiling:g}, {seeds} seeds", "Worst call", "Its estimate",
        "Worst frame", "Mean density", "Sparse calls", "Calls redone", "Over the ceiling",
        f"A frame over {FRAME_ALLOWANCE} times it",
    )  # fmt: skip
    for name in cases:
        trials = [trial(CASES[name](size, n), size.grid[0], quality, n) for n in range(seeds)]
        worst = max(trials, key=lambda each: each.error)
        counts = (
            sum(each.density is not None for each in trials),
            sum(each.is_redone for each in trials),
            sum(not each.error <= ceiling for each in trials),  # NaN counts
            sum(not each.worst_frame <= FRAME_ALLOWANCE * ceiling for each in trials),
        )
        print_row(
            name,
            f"{worst.error:.4f}",
            "none" if worst.estimate is None else f"{worst.estimate:.4f}",
            f"{max(each.worst_frame for each in trials):.4f}",
            f"{fmean(each.density or 1 for each in trials):.0%}",
            *map(str, counts),
        )


@torch.inference_mode()
def main(arguments: list[str] | None = None) -> None:
    runpy.run_path(str(ROOT / "standalone.py"))["load_package"]()
    qualities = [each.value for each in ours("core.choices").Quality]
    parser = argparse.ArgumentParser(description="Show how the ceiling holds on hard cases.")
    parser.add_argument("--cases", nargs="+", choices=list(CASES), default=list(CASES))
    parser.add_argument("--quality", nargs="+", choices=qualities, default=["balanced"])
    parser.add_argument("--seeds", type=int, default=12)
    parser.add_argument("--heads", type=int, default=12)
    parser.add_argument(
        "--grid", type=int, nargs=3, default=(21, 30, 52), metavar=("FRAMES", "ROWS", "COLUMNS")
    )
    parser.add_argument("--dim", type=int, choices=(32, 64, 128), default=128)
    options = parser.parse_args(arguments)
    if min(options.seeds, options.heads, *options.grid) < 1:
        parser.error("--seeds, --heads and --grid take numbers from 1")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    size = Size(options.heads, tuple(options.grid), options.dim, device)
    print(f"{ours('core.device').local_devices()[0]}: {size.heads} x {size.tokens:,} x {size.dim}")
    for quality in options.quality:
        print_table(options.cases, size, quality, options.seeds)


if __name__ == "__main__":
    main()
