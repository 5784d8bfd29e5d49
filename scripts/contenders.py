"""The rows of a benchmark of whole renders: a model under each peer, and under each quality."""

import functools
from collections.abc import Callable
from typing import Any

import comfy_kitchen
from step_times import SLOT, node, overridden
from torch import Tensor

from attention_pilot.backend_loader import loader
from attention_pilot.backend_loader.backends.kitchen import Kitchen
from attention_pilot.backend_loader.backends.sage import Sage
from attention_pilot.core.clock import Clock
from attention_pilot.core.device import local_devices
from attention_pilot.nodes.hook import as_result

#: Takes q, k and v of [batch, heads, tokens, dim].
Attend = Callable[[Tensor, Tensor, Tensor], Tensor]
KITCHEN, QUALITIES = "Kitchen INT8", ("high", "balanced", "fast", "fastest")
#: The share of the steps that ComfyUI's Model Sparse Attention leaves dense by default.
_DENSE_START = 0.2
#: A call of fewer tokens is LTX-2's sound, which is left to ComfyUI as cross-attention is.
_FEWEST_TOKENS = 128


@functools.cache
def dense_peers() -> dict[str, Attend]:
    """Those that are installed, called directly. The first is the one to beat: on a GPU that stands
    in for an RTX card that is Kitchen, since Sage still runs its Hopper kernel there."""
    device, found = local_devices()[0], {}
    for name, kind, function in (("Sage", Sage, "sageattn"), (KITCHEN, Kitchen, "int8_attention")):
        if package := getattr(loader.load(kind, device), "package", None):
            found[name] = getattr(package, function)
    return dict(reversed(found.items())) if device.is_forced else found


def sol(q: Tensor, k: Tensor, v: Tensor, **options: float) -> Tensor:
    out: Tensor = comfy_kitchen.sol_attn(*(x.transpose(1, 2) for x in (q, k, v)), **options)
    return out.transpose(1, 2)


def as_override(model: Any, attend: Attend, at_the_start: Attend | None = None) -> Any:
    """The model with this as its self-attention."""
    start = model.get_model_object("model_sampling").percent_to_sigma(_DENSE_START)

    def override(func: Any, q: Tensor, k: Tensor, v: Tensor, heads: int, **options: Any) -> Any:
        if q.shape != k.shape or q.shape[-2] < _FEWEST_TOKENS:
            return func(q, k, v, heads, **options)
        if not options.get("skip_reshape"):
            q, k, v = (x.unflatten(2, (heads, -1)).transpose(1, 2) for x in (q, k, v))
        if at_the_start and options["transformer_options"]["sigmas"][0] > start:
            return as_result(at_the_start(q, k, v), False)
        return as_result(attend(q, k, v), False)

    return overridden(model, override)


def rows(model: Any) -> dict[str, Any]:
    """The first is the one to beat."""
    peers = dense_peers()
    found = {name: as_override(model, attend) for name, attend in peers.items()}
    if KITCHEN in peers:
        sparse = functools.partial(sol, tau=1.0)
        found["Kitchen Sol"] = as_override(model, sparse, peers[KITCHEN])
    return found | {quality: node(model, "Auto", quality) for quality in ("exact", *QUALITIES)}


class Timed:
    """Puts itself in front of a model's attention override, and times its self-attention."""

    def __init__(self, model: Any) -> None:
        options = model.model_options["transformer_options"]
        self._override, options[SLOT] = options[SLOT], self
        self._clock, self._calls = Clock(), 0

    def __deepcopy__(self, memo: Any) -> "Timed":
        return self

    def __call__(self, func: Any, q: Tensor, k: Tensor, *args: Any, **kwargs: Any) -> Any:
        attend = self.self_attention if self.is_timed(q, k) else self._override
        return attend(func, q, k, *args, **kwargs)

    def is_timed(self, q: Tensor, k: Tensor) -> bool:
        return q.shape == k.shape

    def self_attention(self, func: Any, q: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        self._calls += 1
        with self._clock.timing(q.device):
            out: Tensor = self._override(func, q, *args, **kwargs)
        return out

    def take_milliseconds(self) -> float:
        """The mean of the calls since this was last asked."""
        mean = 1000 * self._clock.seconds() / self._calls
        self._clock, self._calls = Clock(), 0
        return mean
