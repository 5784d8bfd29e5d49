"""Whole sampling runs on real activations that drift between steps.

A model of full width with random weights samples in real ComfyUI, and each self-attention call of
its video gets V-JEPA 2's activations in place of its own. The rows take turns step by step, and
every call is compared with exact attention on all its rows. It needs 40 GB on the GPU.
"""

import random
from functools import partial
from statistics import fmean
from typing import Any

import full_size
import in_turn
import torch
from contenders import KITCHEN, QUALITIES, Attend, Timed, as_override, dense_peers, rows, sol
from step_times import node
from tables import print_head, print_row
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention as exact_attention

from attention_pilot import attention, patterns
from attention_pilot.benchmarks.encoder import MODEL, Encoder, read_clip, side_by_side
from attention_pilot.kernels.reference import head_errors

HEAD_DIM = 128
#: With as many blocks as the encoder's 384 heads of 64 can serve once each.
RENDERS = {
    "wan": partial(full_size.wan, 16),
    "h3": partial(full_size.h3, 3),
    "ltx2": partial(full_size.ltx2, 6),
}
#: The share of noise in what the encoder sees at the first step, and at the last.
NOISE = (0.6, 0.03)


class Activations:
    """Those of the current step."""

    def __init__(self, clip: str, model: str | None, is_gaussian: bool) -> None:
        self._is_gaussian, self.encoder = is_gaussian, Encoder(model or MODEL)
        device = self.encoder.device
        self.clip = read_clip(clip).to(device)
        generator = torch.Generator(device).manual_seed(0)
        self._noise = torch.randn(self.clip.shape, generator=generator, device=device)
        #: For each layer: q, k, v and the exact result, laid out as Wan's are.
        self.layers: list[list[Tensor]] = []

    def move_to(self, progress: float, layers: int, heads: int, tokens: int) -> None:
        """Of the clip's first tokens, and of heads that are spread evenly over the encoder's."""
        self.layers = []
        noisy = self.clip.lerp(self._noise, NOISE[0] + (NOISE[1] - NOISE[0]) * progress)
        qkv = [side_by_side(x, HEAD_DIM) for x in self.encoder.activations(noisy)]
        qkv = [x.normal_() for x in qkv] if self._is_gaussian else qkv
        if tokens > qkv[0].shape[2]:
            raise SystemExit(f"The real set has {qkv[0].shape[2]:,} tokens, not {tokens:,}.")
        picked = torch.arange(layers * heads) * qkv[0].shape[1] // (layers * heads)
        for own in picked.split(heads):
            q, k, v = (x[:, own, :tokens].transpose(1, 2).contiguous().transpose(1, 2) for x in qkv)
            self.layers.append([q, k, v, exact_attention(q, k, v)])


class Substitute(Timed):
    """Hands the activations to the model's override, times whole steps, and judges the results."""

    def __init__(self, model: Any, activations: Activations) -> None:
        super().__init__(model)
        self._activations = activations
        self._results: list[Tensor] = []
        #: Of each call's heads, and of each step.
        self.errors: list[Tensor] = []
        self.seconds: list[float] = []

    def is_timed(self, q: Tensor, k: Tensor) -> bool:
        return q.shape == k.shape and q.shape[-2] == self._activations.layers[0][0].shape[2]

    def self_attention(self, func: Any, q: Tensor, *_: Any, **kwargs: Any) -> Tensor:
        *qkv, exact = self._activations.layers[len(self._results)]
        options = {"skip_reshape": True, "transformer_options": kwargs["transformer_options"]}
        out = super().self_attention(func, qkv[0], *qkv[1:], exact.shape[1], **options)
        self._results.append(out)
        return out.to(q.dtype)

    def step(self, denoise: in_turn.Denoise, number: int) -> None:
        """Judging waits until the step has been timed."""
        self.seconds.append(in_turn.with_seconds(denoise, number)[1])
        results, self._results = self._results, []
        if len(results) != len(self._activations.layers):
            raise SystemExit("The model's self-attention is not of the size that was expected.")
        for out, (*_, exact) in zip(results, self._activations.layers, strict=True):
            self.errors.append(head_errors(out.unflatten(2, (-1, HEAD_DIM)).transpose(1, 2), exact))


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


def print_renders(render: Any, title: str, activations: Activations, schedules: list[str]) -> None:
    models = rows(render.model) | sparse_from_the_start(render.model)
    timers = {name: Substitute(model, activations) for name, model in models.items()}

    def sample(steps: str) -> None:
        """One run of each model. "2+2" is one schedule, split over two samplers."""
        parts = [int(part) for part in steps.split("+")]
        sigmas, order, done = in_turn.schedule(render, sum(parts)), random.Random(0), 0

        def take_turns(first: int, count: int, runs: dict[str, Any]) -> None:
            for step in range(count):
                activations.move_to((first + step) / max(1, sum(parts) - 1), *render.calls)
                for name in order.sample(list(runs), len(runs)):
                    timers[name].step(runs[name], step)

        for count in parts:
            own = sigmas[done : done + count + 1]
            in_turn.open_runs(render, models, own, partial(take_turns, done, count), {})
            done += count

    sample("1+1")  # the first run compiles, and Auto times; the second confirms those timings
    for timer in timers.values():
        timer.take_milliseconds()
    for steps in schedules:
        for timer in timers.values():
            timer.errors.clear()
            timer.seconds.clear()
        sample(steps)
        print_head(
            "{}, {} blocks of {} x {:,}, {} steps".format(title, *render.calls, steps), "ms a call",
            "Speed-up", "ms a step", "Speed-up", "Error", "Worst call", "Worst head",
        )  # fmt: skip
        times = [(x.take_milliseconds(), 1000 * fmean(x.seconds)) for x in timers.values()]
        for (name, timer), own in zip(timers.items(), times, strict=True):
            errors, cells = torch.stack(timer.errors), [name]
            for milliseconds, to_beat in zip(own, times[0], strict=True):
                cells += [f"{milliseconds:.2f}", f"{to_beat / milliseconds:.2f}"]
            cells += [f"{x:.4f}" for x in (errors.mean(), errors.mean(1).max(), errors.max())]
            print_row(*cells)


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
    print_head("Through the encoder", "Error of its output")
    for name, attend in contenders.items():
        print_row(name, f"{(output(attend) - exact).norm() / exact.norm():.3f}")
