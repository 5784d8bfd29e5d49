"""Time a sampling step in real ComfyUI, stock and patched.

    COMFYUI_PATH=... python scripts/step_times.py [--models wan sd15 sdxl flux ltx] [--table NAME]

Run it with ComfyUI's Python. The weights are random, so this measures speed and nothing else.
"""

import argparse
import importlib
import itertools
import statistics
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from tables import print_head, print_row

STOCK, SLOT = "Stock ComfyUI", "optimized_attention_override"
FAR_BEHIND = 1.15  # a backend that takes this much longer than Auto gets no further step


def ours(name: str) -> Any:
    return importlib.import_module(f"attention_pilot.{name}")


def node(model: Any, *choices: str, **advanced: Any) -> Any:
    return ours("nodes.patch").patch(model, ours("session.settings").Settings(*choices, **advanced))


def overridden(model: Any, override: Callable[..., Any]) -> Any:
    clone = model.clone()
    clone.model_options["transformer_options"][SLOT] = override
    return clone


def unguarded(model: Any, backend: str) -> Any:
    """A plain override: it reads each call and runs its kernel, with no check, count or clock."""
    read_call, choices = ours("nodes.hook").read_call, ours("core.choices")
    kernels: dict[object, Any] = {}

    def override(_: Any, *args: Any, **kwargs: Any) -> Any:
        hooked = read_call(choices.Quality.HIGH, *args, **kwargs)
        call = hooked.call
        if (shape := (call.q.shape, call.seqlen_k)) not in kernels:
            kinds = ours("dispatch.priority").priority_for(call, choices.Choice(backend), False)
            kernels[shape] = next(ours("dispatch.priority").supported(call, kinds))
        return hooked.result(kernels[shape].run(call))

    return overridden(model, override)


def speed(model: Any) -> dict[str, Any]:
    """What the node gains."""
    return {
        f"Auto, {quality}, density {density}": node(
            model, "Auto", quality, density=density, sparse_start=0.0
        )
        for quality, density in itertools.product(("exact", "balanced"), (0.0, 0.2))
    }


def overhead(model: Any) -> dict[str, Any]:
    """What the guard, the checks and the report cost."""
    return {
        "Triton-sparse, unguarded": unguarded(model, "Triton-sparse"),
        "Triton-sparse, high": node(model, "Triton-sparse", "high"),
    }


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


def is_far_behind(turns: Any, name: str) -> bool:
    is_a_backend = name in [choice.value for choice in ours("core.choices").Choice]
    return is_a_backend and turns.speed_up("Auto", name) > FAR_BEHIND


def print_table(title: str, render: Any, tables: list[str]) -> None:
    """A guarded row is also compared with the unguarded one, and a backend with Auto."""
    models = {STOCK: render.model}
    for table in tables:
        models |= TABLES[table](render.model)
    turns = importlib.import_module("in_turn").Turns(render, is_far_behind)
    turns.time(models)
    print_head(title, "Steps", "First, ms", "Later, ms", "Speed-up of whole runs", "Over")
    for name in models:
        times = (1000 * statistics.median(each[name]) for each in (turns.first, turns.later))
        cells = [name, str(len(turns.steps[name])), *(f"{each:.4g}" for each in times)]
        cells.append(turns.with_its_error(name, STOCK))
        baseline = name.replace("high", "unguarded") if "," in name else "Auto"
        has_one = baseline in models and baseline != name
        cells.append(f"{baseline}: {turns.with_its_error(name, baseline)}" if has_one else "")
        print_row(*cells)


def load() -> Any:
    """Make the pack and ComfyUI importable, and return the module of full-size models."""
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a GPU, and torch sees none.")
    importlib.import_module("host")
    return importlib.import_module("full_size")


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description="Time a sampling step.")
    parser.add_argument("--models", nargs="+", choices=["wan", "sd15", "sdxl", "flux", "ltx"])
    parser.add_argument("--table", nargs="+", choices=list(TABLES), default=["speed"])
    parser.add_argument("--runs", type=int, help="how many runs each row gets")
    options = parser.parse_args()
    full_size = load()
    for name in options.models or ["wan"]:
        render = full_size.RENDERS[name]()
        render = replace(render, runs=options.runs or render.runs)
        print_table(f"{name} on {torch.cuda.get_device_name()}", render, options.table)


if __name__ == "__main__":
    main()
