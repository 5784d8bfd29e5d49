"""Whole sampling runs on real activations that drift between steps.

A Wan model with random weights samples in real ComfyUI, and each self-attention call gets V-JEPA
2's activations in place of its own. The rows take turns step by step, and every call is compared
with exact attention on all its rows. It needs 40 GB on the GPU.
"""

import random
from functools import partial
from typing import Any

import full_size
import in_turn
import torch
from contenders import KITCHEN, QUALITIES, Attend, Timed, as_override, dense_peers, rows, sol
from step_times import node
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention as exact_attention

from attention_pilot import attention, patterns
from attention_pilot.benchmarks.encoder import MODEL, Encoder, read_clip, side_by_side
from attention_pilot.kernels.reference import head_errors

#: Between them, the layers get each of the encoder's 384 heads of 64 once.
LAYERS, HEADS, HEAD_DIM = 16, 12, 128
#: The share of noise in what the encoder sees at the first step, and at the last.
NOISE = (0.6, 0.03)


class Activations:
    """Those of the current step."""

    def __init__(self, clip: str, model: str | None, is_gaussian: bool) -> None:
        self._is_gaussian = is_gaussian
        self.encoder, self.clip = Encoder(model or MODEL, "cuda"), read_clip(clip).cuda()
        generator = torch.Generator("cuda").manual_seed(0)
        self._noise = torch.randn(self.clip.shape, generator=generator, device="cuda")
        #: For each layer: q, k, v and the exact result, laid out as Wan's are.
        self.layers: list[list[Tensor]] = []

    def move_to(self, progress: float) -> None:
        self.layers = []
        noisy = self.clip.lerp(self._noise, NOISE[0] + (NOISE[1] - NOISE[0]) * progress)
        qkv = [side_by_side(x, HEAD_DIM) for x in self.encoder.activations(noisy)]
        qkv = [x.normal_() for x in qkv] if self._is_gaussian else qkv
        for own in zip(*(x.split(HEADS, 1) for x in qkv), strict=True):
            q, k, v = (x.transpose(1, 2).contiguous().transpose(1, 2) for x in own)
            self.layers.append([q, k, v, exact_attention(q, k, v)])


class Substitute(Timed):
    """Hands the activations to the model's override, and judges its results."""

    def __init__(self, model: Any, activations: Activations) -> None:
        super().__init__(model)
        self._activations = activations
        #: Of each call's heads.
        self.errors: list[Tensor] = []

    def self_attention(self, func: Any, q: Tensor, *_: Any, **kwargs: Any) -> Tensor:
        *qkv, exact = self._activations.layers[len(self.errors) % LAYERS]
        options = {"skip_reshape": True, "transformer_options": kwargs["transformer_options"]}
        out = super().self_attention(func, qkv[0], *qkv[1:], HEADS, **options)
        self.errors.append(head_errors(out.unflatten(2, (HEADS, HEAD_DIM)).transpose(1, 2), exact))
        return out.to(q.dtype)


def sparse_from_the_start(model: Any) -> dict[str, Any]:
    found = {"fastest, sparse from the start": node(model, "Auto", "fastest", sparse_start=0.0)}
    alone = partial(attention, quality="balanced")
    found["balanced, library calls with no history"] = as_override(model, alone)
    if KITCHEN in dense_peers():
        kinds = {f"tau {tau}": partial(sol, tau=tau) for tau in (0.5, 1.0)}
        kinds |= {f"{share:.0%}": partial(sol, topk_ratio=share) for share in (0.2, 0.3)}
        for name, attend in kinds.items():
            found[f"Kitchen Sol, {name}, sparse from the start"] = as_override(model, attend)
    return found


def sample(render: Any, models: dict[str, Any], activations: Activations, steps: str) -> None:
    """One run of each model. "2+2" is one schedule, split over two samplers."""
    parts = [int(part) for part in steps.split("+")]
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


def print_renders(activations: Activations, schedules: list[str]) -> None:
    render = full_size.wan(LAYERS)
    models = rows(render.model) | sparse_from_the_start(render.model)
    timers = {name: Substitute(model, activations) for name, model in models.items()}
    sample(render, models, activations, "2")  # this compiles, and Auto measures
    for steps in schedules:
        for timer in timers.values():
            timer.take_milliseconds()
            timer.errors.clear()
        sample(render, models, activations, steps)
        print(f"\n| {steps} steps | ms a call | Speed-up | Error | Worst call | Worst head |")
        print("|---" * 6 + "|")
        times = [timer.take_milliseconds() for timer in timers.values()]
        for (name, timer), milliseconds in zip(timers.items(), times, strict=True):
            errors = torch.stack(timer.errors)
            cells = [name, f"{milliseconds:.2f}", f"{times[0] / milliseconds:.2f}"]
            cells += [f"{x:.4f}" for x in (errors.mean(), errors.mean(1).max(), errors.max())]
            print(f"| {' | '.join(cells)} |", flush=True)


def print_encoder(activations: Activations) -> None:
    """How far the encoder's output moves when all its 24 layers use one kind of attention."""
    contenders = dict(dense_peers())
    for quality in QUALITIES:
        contenders[quality] = partial(attention, quality=quality)
    for kind in (patterns.Grouped, patterns.TopK):
        contenders[f"{kind.__name__}(0.2)"] = partial(attention, quality="high", pattern=kind(0.2))

    def output(attend: Attend) -> Any:
        return activations.encoder(activations.clip, lambda _, *qkv: attend(*qkv)).float()

    exact = output(exact_attention)
    print("\n| Through the encoder | Error of its output |\n|---|---|")
    for name, attend in contenders.items():
        print(f"| {name} | {(output(attend) - exact).norm() / exact.norm():.3f} |", flush=True)
