"""Time the self-attention of whole sampling runs, on real activations that drift between steps.

    COMFYUI_PATH=... python scripts/whole_renders.py bigbuckbunny.mp4 [--steps 2+2 4 8 20]

A Wan model with random weights samples in real ComfyUI, and each self-attention call gets V-JEPA
2's activations in place of its own. The rows take turns step by step, and every call is compared
with exact attention on all its rows. Run this with ComfyUI's Python. It needs 40 GB on the GPU.
"""

import argparse
import importlib
import random
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from step_times import SLOT, load, node, ours, overridden
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention as exact_attention

#: Between them, the layers get each of the encoder's 384 heads of 64 once.
LAYERS, HEADS, HEAD_DIM = 16, 12, 128
#: The share of noise in what the encoder sees at the first step, and at the last.
NOISE = (0.6, 0.03)

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


class Activations:
    """Those of the current step."""

    def __init__(self, clip: str, model: str, is_gaussian: bool) -> None:
        self._is_gaussian = is_gaussian
        self._module = ours("benchmarks.encoder")
        self.encoder = self._module.Encoder(model, "cuda")
        self.clip = self._module.read_clip(clip).cuda()
        generator = torch.Generator("cuda").manual_seed(0)
        self._noise = torch.randn(self.clip.shape, generator=generator, device="cuda")
        #: For each layer: q, k, v and the exact result, laid out as Wan's are.
        self.layers: list[list[Tensor]] = []

    def move_to(self, progress: float) -> None:
        self.layers = []
        noisy = self.clip.lerp(self._noise, NOISE[0] + (NOISE[1] - NOISE[0]) * progress)
        qkv = [self._module.side_by_side(x, HEAD_DIM) for x in self.encoder.activations(noisy)]
        qkv = [x.normal_() for x in qkv] if self._is_gaussian else qkv
        for own in zip(*(x.split(HEADS, 1) for x in qkv), strict=True):
            q, k, v = (x.transpose(1, 2).contiguous().transpose(1, 2) for x in own)
            self.layers.append([q, k, v, exact_attention(q, k, v)])


class Substitute:
    """An attention override that hands the activations to another, and times and judges it."""

    def __init__(self, activations: Activations, override: Callable[..., Tensor]) -> None:
        self._activations, self._override = activations, override
        self.reset()

    def reset(self) -> None:
        self.clock = ours("core.clock").Clock()
        #: Of each call's heads.
        self.errors: list[Tensor] = []

    def __deepcopy__(self, memo: Any) -> "Substitute":
        return self

    def __call__(self, func: Any, q: Tensor, k: Tensor, *args: Any, **kwargs: Any) -> Any:
        if q.shape[1] != k.shape[1]:
            return func(q, k, *args, **kwargs)
        *qkv, exact = self._activations.layers[len(self.errors) % LAYERS]
        options = {"skip_reshape": True, "transformer_options": kwargs["transformer_options"]}
        with self.clock.timing(q.device):
            out = self._override(func, *qkv, HEADS, **options)
        by_head = out.unflatten(2, (HEADS, HEAD_DIM)).transpose(1, 2)
        self.errors.append(ours("kernels.reference").head_errors(by_head, exact))
        return out.to(q.dtype)


def peers() -> dict[str, Attend]:
    """Those that are installed, called directly. The first is the one to beat."""
    device, found = ours("core.device").local_devices()[0], {}

    def package(module: str, name: str) -> Any:
        kind = getattr(ours(f"backend_loader.backends.{module}"), name)
        return getattr(ours("backend_loader.loader").load(kind, device), "package", None)

    def sol(q: Tensor, k: Tensor, v: Tensor, **options: float) -> Any:
        return kitchen.sol_attn(*(x.transpose(1, 2) for x in (q, k, v)), **options).transpose(1, 2)

    if not device.is_forced and (sage := package("sage", "Sage")):
        found["Sage"] = sage.sageattn
    if kitchen := package("kitchen", "Kitchen"):
        found["Kitchen INT8"] = kitchen.int8_attention
        found |= {f"Kitchen Sol, tau {tau}": partial(sol, tau=tau) for tau in (0.5, 1.0)}
        found |= {f"Kitchen Sol, {d:.0%}": partial(sol, topk_ratio=d) for d in (0.2, 0.3)}
    return found or {"PyTorch": exact_attention}


def as_override(model: Any, attend: Attend) -> Any:
    as_result = ours("nodes.hook").as_result
    return overridden(model, lambda _, q, k, v, *a, **kw: as_result(attend(q, k, v), False))


def rows(model: Any) -> dict[str, Any]:
    found = {name: as_override(model, attend) for name, attend in peers().items()}
    for quality in ("high", "balanced", "fast", "fastest"):
        found[quality] = node(model, "Auto", quality)
    found["fastest, sparse from the start"] = node(model, "Auto", "fastest", sparse_start=0.0)
    alone = partial(ours("api").attention, quality="balanced")
    return found | {"balanced, library calls with no history": as_override(model, alone)}


def sample(render: Any, models: dict[str, Any], activations: Activations, steps: str) -> None:
    """One run of each model. "2+2" is one schedule, split over two samplers."""
    in_turn, parts = importlib.import_module("in_turn"), [int(part) for part in steps.split("+")]
    sigmas, order, done = in_turn.schedule(render, sum(parts)), random.Random(0), 0

    def take_turns(first: int, count: int, runs: dict[str, Any]) -> None:
        for step in range(count):
            activations.move_to((first + step) / max(1, sum(parts) - 1))
            for name in order.sample(list(runs), len(runs)):
                runs[name](step)

    for count in parts:
        own = sigmas[done : done + count + 1]
        in_turn.open_runs(render, models, own, partial(take_turns, done, count), {})
        done += count


def print_renders(render: Any, activations: Activations, schedules: list[str]) -> None:
    models, timers = rows(render.model), {}
    for name, model in models.items():
        options = model.model_options["transformer_options"]
        timers[name] = options[SLOT] = Substitute(activations, options[SLOT])
    sample(render, models, activations, "2")  # this compiles, and Auto measures
    for steps in schedules:
        for timer in timers.values():
            timer.reset()
        sample(render, models, activations, steps)
        print(f"\n| {steps} steps | ms a call | Speed-up | Error | Worst call | Worst head |")
        print("|---" * 6 + "|")
        to_beat = next(iter(timers.values())).clock.seconds()
        for name, timer in timers.items():
            seconds, errors = timer.clock.seconds(), torch.stack(timer.errors)
            cells = [name, f"{1000 * seconds / len(errors):.2f}", f"{to_beat / seconds:.2f}"]
            cells += [f"{x:.4f}" for x in (errors.mean(), errors.mean(1).max(), errors.max())]
            print(f"| {' | '.join(cells)} |", flush=True)


def print_encoder(activations: Activations, contenders: dict[str, Attend]) -> None:
    """How far the encoder's output moves when all its 24 layers use this attention."""

    def output(attend: Attend) -> Any:
        return activations.encoder(activations.clip, lambda _, *qkv: attend(*qkv)).float()

    exact = output(exact_attention)
    print("\n| Through the encoder | Error of its output |\n|---|---|")
    for name, attend in contenders.items():
        print(f"| {name} | {(output(attend) - exact).norm() / exact.norm():.3f} |", flush=True)


def through_the_encoder() -> dict[str, Attend]:
    attention, patterns = ours("api").attention, ours("patterns")
    found = dict([next(iter(peers().items()))])
    for quality in ("high", "balanced", "fast", "fastest"):
        found[quality] = partial(attention, quality=quality)
    for kind in (patterns.Grouped, patterns.TopK):
        found[f"{kind.__name__}(0.2)"] = partial(attention, quality="high", pattern=kind(0.2))
    return found


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description="Time the self-attention of whole runs.")
    parser.add_argument("clip", help="a video of at least 83 frames")
    parser.add_argument("--steps", nargs="*", default=["2+2", "4", "8", "20"])
    parser.add_argument("--encoder", help="a folder with V-JEPA 2, to download nothing")
    parser.add_argument("--noise", action="store_true", help="use tensors that have no sparsity")
    arguments = parser.parse_args()
    render = load().wan(LAYERS)
    encoder = arguments.encoder or ours("benchmarks.encoder").MODEL
    activations = Activations(arguments.clip, encoder, arguments.noise)
    print(ours("core.device").local_devices()[0])
    print_renders(render, activations, arguments.steps)
    print_encoder(activations, through_the_encoder())


if __name__ == "__main__":
    main()
