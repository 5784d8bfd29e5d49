"""Time the error budget in a sampling run's steady state, on recorded activations.

    COMFYUI_PATH=... python scripts/budget_times.py real_set.safetensors [--head-dim 128]

Wan 1.3B samples in real ComfyUI with random weights, and each self-attention call gets the real
set, which has its width and length, in place of its own tensors. Each layer gets it at another
offset. Run this with ComfyUI's Python.
"""

import argparse
import itertools
from collections.abc import Callable
from typing import Any

import torch
from step_times import SLOT, load, node, ours, overridden
from torch import Tensor

LAYERS, STEPS, OFFSET = 30, 14, 1009
SKIPPED = 2  # these steps compile, measure, and find each head's density


class Substitute:
    """An attention override that hands the recorded tensors to `attend`, and times it."""

    def __init__(self, layers: list[list[Tensor]], attend: Callable[..., Tensor]) -> None:
        self._layers, self._attend = layers, attend
        self._calls = 0
        self._warm_up, self._steady = (ours("core.clock").Clock() for _ in range(2))
        self.last: dict[int, Tensor] = {}

    def __deepcopy__(self, memo: Any) -> "Substitute":
        return self

    def __call__(self, func: Any, q: Tensor, k: Tensor, *args: Any, **kwargs: Any) -> Any:
        if q.shape[1] != k.shape[1]:
            return func(q, k, *args, **kwargs)
        layer, options = self._calls % LAYERS, kwargs["transformer_options"]
        tensors = self._layers[layer]
        clock = self._warm_up if self._calls < SKIPPED * LAYERS else self._steady
        with clock.timing(q.device):
            out = self._attend(
                func, *tensors, tensors[0].shape[1], skip_reshape=True, transformer_options=options
            )
        self._calls += 1
        self.last[layer] = out
        return out.to(q.dtype)

    def milliseconds(self) -> float:
        """The mean call after the first steps."""
        return float(1000 * self._steady.seconds() / (self._calls - SKIPPED * LAYERS))


def in_a_session(quality: str) -> Callable[..., Tensor]:
    """As another host would call the library."""
    session = ours("session.session").Session("auto", quality, steps=STEPS, sparse_start=0.0)
    calls = itertools.count()

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Any:
        step, layer = divmod(next(calls), LAYERS)
        return session.attention(q, k, v, layer=layer, step=step)

    return attend


def rows(model: Any) -> dict[str, Any]:
    """Models whose override computes the calls. The peers and the fixed densities are unchecked."""
    found, as_result = {}, ours("nodes.hook").as_result

    def plain(name: str, attend: Callable[..., Tensor]) -> None:
        found[name] = overridden(
            model, lambda _, q, k, v, *a, **kw: as_result(attend(q, k, v), False)
        )

    sage = ours("backend_loader.backends.sage").Sage
    if sage.installed():
        plain(f"Sage {sage.version()}", __import__(sage.module).sageattn)
    kitchen = ours("backend_loader.backends.kitchen").Kitchen
    device = ours("core.device").local_devices()[0]
    if isinstance(loaded := ours("backend_loader.loader").load(kitchen, device), kitchen):
        plain("Kitchen INT8", loaded.package.int8_attention)
    for density in (0.14, 0.33):
        options = {"pattern": ours("patterns").Grouped(density), "quality": "high", "check": False}
        plain(f"Grouped, {density:.0%}", lambda *x, how=options: ours("api").attention(*x, **how))
    for quality in ("high", "balanced", "fast"):
        found[quality] = node(model, "Auto", quality, sparse_start=0.0)
    for quality in ("balanced", "fast"):
        plain(f"{quality}, through a Session", in_a_session(quality))
    return found


def sample(model: Any, render: Any) -> None:
    import comfy.sample

    latent, text = render.latent, render.conditioning
    comfy.sample.sample(
        model, comfy.sample.prepare_noise(latent, 0), STEPS, render.cfg, "euler", "simple",
        text, text, latent, disable_pbar=True,
    )  # fmt: skip


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description="Time the error budget in a sampling run.")
    parser.add_argument("real_set", help="what record_real_set.py wrote")
    parser.add_argument("--head-dim", type=int, choices=[64, 128], default=64)
    arguments = parser.parse_args()
    render = load().wan()
    q, k, v = ours("benchmarks.suites").load_real_set(arguments.real_set, arguments.head_dim)
    exact = torch.nn.functional.scaled_dot_product_attention(q.float(), k.float(), v.float())
    wide = [x.repeat(1, 3, 1, 1).transpose(1, 2).contiguous() for x in (q, k, v)]
    layers = [[x.roll(OFFSET * n, 1).transpose(1, 2) for x in wide] for n in range(LAYERS)]

    device = ours("core.device").local_devices()[0]
    print(f"\n| {device} | ms a call | Error | Worst call | Worst head |")
    print("|---" * 5 + "|")
    for name, model in rows(render.model).items():
        options = model.model_options["transformer_options"]
        timer = options[SLOT] = Substitute(layers, options[SLOT])
        sample(model, render)
        errors = torch.stack([
            ours("kernels.reference").head_errors(
                out.unflatten(2, (-1, q.shape[3])).transpose(1, 2),
                exact.repeat(1, 3, 1, 1).roll(OFFSET * layer, 2),
            )
            for layer, out in timer.last.items()
        ])  # fmt: skip
        figures = (errors.mean(), errors.mean(1).max(), errors.max())
        cells = [f"{timer.milliseconds():.3g}", *(f"{figure:.4f}" for figure in figures)]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
