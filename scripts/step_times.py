"""Time a sampling step in real ComfyUI, stock and patched.

    COMFYUI_PATH=... python scripts/step_times.py [--models wan sd15 sdxl flux] [--table NAME]

Run it with ComfyUI's Python. The weights are random, so this measures speed and nothing else.
"""

import argparse
import importlib
import itertools
import logging
import os
import runpy
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from environment import DEV, ROOT

STOCK, SLOT = "Stock ComfyUI", "optimized_attention_override"
SKIPPED = 2  # these steps load, compile and measure, and are the dense part of a short schedule
FAR_BEHIND = 1.15  # a backend that takes this much longer than Auto gets no further run


def ours(name: str) -> Any:
    return importlib.import_module(f"attention_pilot.{name}")


def node(model: Any, *choices: str, **advanced: Any) -> Any:
    return ours("nodes.patch").patch(model, ours("nodes.settings").Settings(*choices, **advanced))


def overridden(model: Any, override: Callable[..., Any]) -> Any:
    clone = model.clone()
    clone.model_options["transformer_options"][SLOT] = override
    return clone


def first_kernel(call: Any, backend: str) -> Any:
    """The first of the backend's kernels, or of their fallbacks, that takes the call."""
    kinds = ours("dispatch.auto").fixed_order(call, ours("core.choices").Choice(backend), False)
    return ours("dispatch.offer").willing(call, kinds)[0]


def bare(model: Any, backend: str) -> Any:
    """A plain override: it reads each call and runs its kernel, and nothing else."""
    read_call, high = ours("nodes.hook").read_call, ours("core.choices").Quality.HIGH
    kernels: dict[object, Any] = {}

    def override(_: Any, *args: Any, **kwargs: Any) -> Any:
        hooked = read_call(high, *args, **kwargs)
        call = hooked.call
        if (shape := (call.q.shape, call.keys)) not in kernels:
            kernels[shape] = first_kernel(call, backend)
        return hooked.result(kernels[shape].run(call))

    return overridden(model, override)


def unguarded(model: Any, backend: str) -> Any:
    """The node's own way to the kernels, once found, with no check, count or clock."""
    ways: dict[object, Any] = {}

    @torch.compiler.disable
    def override(_: Any, *args: Any, **kwargs: Any) -> Any:
        if (shape := (args[0].shape, args[1].shape)) not in ways:
            high, report = ours("core.choices").Quality.HIGH, ours("dispatch.report").Report()
            hooked = ours("nodes.hook").read_call(high, *args, **kwargs)
            kernel = first_kernel(hooked.call, backend)
            ways[shape] = ours("nodes.shortcut").Shortcut(kernel, hooked, args, kwargs, report)
        return ways[shape].serve(args, kwargs)

    return overridden(model, override)


def speed(model: Any) -> dict[str, Any]:
    """What the node gains."""
    return {
        f"Auto, {quality}, density {density}": node(model, "Auto", quality, density=density)
        for quality, density in itertools.product(("exact", "balanced"), (0.0, 0.2))
    }


def overhead(model: Any) -> dict[str, Any]:
    """What the guard, the checks and the report cost, over a plain override and over their lack."""
    rows = {}
    for backend in ("Triton-sparse", "PyTorch"):
        rows[f"{backend}, plain override"] = bare(model, backend)
        rows[f"{backend}, unguarded"] = unguarded(model, backend)
        rows[f"{backend}, high"] = node(model, backend, "high")
    return rows


def auto(model: Any) -> dict[str, Any]:
    """Auto beside each single backend. All stay dense: random weights say nothing of sparsity.

    The stock model runs a second time, to show how far equal things differ.
    """
    names = [choice.value for choice in ours("core.choices").Choice]
    rows = {name: node(model, name, density=1.0) for name in names}
    return rows | {f"{STOCK}, again": model.clone()}


TABLES: dict[str, Callable[[Any], dict[str, Any]]] = {
    table.__name__: table for table in (speed, overhead, auto)
}


def step_seconds(model: Any, render: Any) -> list[float]:
    return every_step(model, render)[SKIPPED:]


def every_step(model: Any, render: Any) -> list[float]:
    """Seconds. The first step includes setting the run up, and the last one its report."""
    import comfy.sample

    ends = [time.perf_counter()]

    def after_step(*_: Any) -> None:
        ours("core.device").wait_for(model.load_device)
        ends.append(time.perf_counter())

    latent, text = render.latent, render.conditioning
    out = comfy.sample.sample(
        model, comfy.sample.prepare_noise(latent, 0), render.steps, render.cfg, "euler", "simple",
        text, text, latent, callback=after_step, disable_pbar=True,
    )  # fmt: skip
    ends[-1] = time.perf_counter()
    if not out.isfinite().all():
        raise SystemExit("The sample is not finite.")
    return [b - a for a, b in itertools.pairwise(ends)]


def print_table(title: str, render: Any, tables: list[str]) -> None:
    """The rows take turns, and every other round is in reverse order.

    A speed-up is the median of those within each round, so that the drift of a busy CPU cancels.
    A whole run counts its first steps too, but not the first round, which compiles and measures.
    """
    models = {STOCK: render.model}
    for table in tables:
        models |= TABLES[table](render.model)
    steps: dict[str, list[float]] = {name: [] for name in models}
    runs: dict[str, list[float]] = {name: [] for name in models}
    choices = [choice.value for choice in ours("core.choices").Choice]
    for name in [*models, *reversed(models)] * (render.runs // 2):
        if name in choices and steps[name] and speed_up(steps[name], steps["Auto"]) > FAR_BEHIND:
            continue
        seconds = every_step(models[name], render)
        steps[name].append(statistics.median(seconds[SKIPPED:]))
        runs[name].append(sum(seconds))
    print(f"\n| {title} | Runs | ms a step | Speed-up | Of a whole run |\n" + "|---" * 5 + "|")
    for name, each in steps.items():
        whole = f"{speed_up(runs[STOCK][1:], runs[name][1:]):.3f}" if len(each) > 1 else ""
        step = f"{1000 * statistics.median(each):.4g} | {speed_up(steps[STOCK], each):.3f}"
        print(f"| {name} | {len(each)} | {step} | {whole} |", flush=True)


def speed_up(before: list[float], after: list[float]) -> float:
    """Over the rounds that both took part in."""
    return statistics.median(a / b for a, b in zip(before, after, strict=False))


def load() -> Any:
    """Make the pack and ComfyUI importable, and return the module of full-size models."""
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a GPU, and torch sees none.")
    runpy.run_path(str(ROOT / "standalone.py"))["load_package"]()
    sys.path.insert(0, os.environ.get("COMFYUI_PATH", str(DEV / "ComfyUI")))
    logging.basicConfig(format="%(message)s")
    logging.getLogger("attention_pilot").setLevel(logging.INFO)
    return importlib.import_module("full_size")


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description="Time a sampling step.")
    parser.add_argument("--models", nargs="+", choices=["wan", "sd15", "sdxl", "flux"])
    parser.add_argument("--table", nargs="+", choices=list(TABLES), default=["speed"])
    parser.add_argument("--runs", type=int, help="an even number of runs for each row")
    options = parser.parse_args()
    full_size = load()
    for name in options.models or ["wan"]:
        render = full_size.RENDERS[name]()
        render = replace(render, runs=options.runs or render.runs)
        print_table(f"{name} on {torch.cuda.get_device_name()}", render, options.table)


if __name__ == "__main__":
    main()
