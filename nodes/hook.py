"""Translate ComfyUI's attention hook: its arguments into inputs, and its function into a host."""

import contextlib
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..core.choices import Quality
from ..core.inputs import AttentionInputs, validated_inputs
from ..dispatch.context import Host, Progress

#: The key of `transformer_options` that holds the one attention override.
SLOT = "optimized_attention_override"
#: With `--use-sage-attention` and the like, ComfyUI's function quantises and is not among these.
_EXACT = {
    f"attention_{name}" for name in ("pytorch", "xformers", "flash", "sub_quad", "split", "basic")
}


@dataclass(frozen=True)
class HookCall:
    call: AttentionInputs
    keeps_heads: bool

    def result(self, out: Tensor) -> Tensor:
        return as_result(out, self.keeps_heads)


def as_result(out: Tensor, keeps_heads: bool) -> Tensor:
    """A backend's output in the shape that the model asked for."""
    return out if keeps_heads else out.transpose(1, 2).flatten(2)


def read_call(
    quality: Quality,
    /,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    heads: int,
    mask: Tensor | None = None,
    attn_precision: torch.dtype | None = None,
    skip_reshape: bool = False,
    skip_output_reshape: bool = False,
    **options: Any,
) -> HookCall:
    """Takes what ComfyUI's attention functions take. A ValueError means: leave it to them."""
    if not skip_reshape:
        v = v.flatten(2) if v.dim() == 4 else v  # SD3 leaves its heads apart
        if any(x.dim() != 3 for x in (q, k, v)) or q.shape[2] % heads or not q.shape[2]:
            raise ValueError("q, k and v are not [batch, tokens, heads * dim].")
        dim = q.shape[2] // heads
        if any(x.shape[2] % dim for x in (k, v)):
            raise ValueError("k or v has another head dim than q.")
        q, k, v = (x.unflatten(2, (x.shape[2] // dim, dim)).transpose(1, 2) for x in (q, k, v))
        if not options.get("enable_gqa") and k.shape[1] != heads:
            raise ValueError("k has another width than q.")
    if mask is not None and mask.dim() == 3:
        mask = mask[:, None]  # here the first axis is the batch, where PyTorch would see heads
    precise = options.get("low_precision_attention") is False or attn_precision == torch.float32
    quality = Quality.EXACT if precise else quality
    call = validated_inputs(q, k, v, quality=quality, mask=mask, scale=options.get("scale"))
    tokens_first = call.tokens_first or not skip_output_reshape
    call = replace(call, tokens_first=tokens_first, may_approximate=not precise)
    return HookCall(call, skip_output_reshape)


def as_host(func: Callable[..., Tensor], kwargs: dict[str, Any], is_next: bool) -> Host:
    """`is_next` is false when another pack's override stands between this one and `func`."""

    def run(call: AttentionInputs) -> Tensor:
        layout = {"skip_reshape": True, "skip_output_reshape": not call.tokens_first}
        rest = {name: kwargs[name] for name in kwargs.keys() - {"q", "k", "v", "heads"}}
        return func(call.q, call.k, call.v, call.heads, **rest | layout | {"mask": call.mask})

    name = getattr(func, "__name__", "")
    is_exact = is_next and name in _EXACT and not sdpa_replacement()
    return Host(name, run, is_exact, measuring=_measuring)


def sdpa_replacement() -> str | None:
    """What another pack has put in the place of PyTorch's attention, which ComfyUI calls."""
    found = torch.nn.functional.scaled_dot_product_attention
    if found is torch._C._nn.scaled_dot_product_attention:
        return None
    found = getattr(found, "func", found)  # a partial
    # `functools.wraps` would pass PyTorch's names off as the replacement's.
    module = getattr(found, "__globals__", {}).get("__name__", type(found).__module__)
    # ComfyUI names a pack's modules by their path, which would tell a report's reader of the user.
    return "code in " + re.split(r"[/\\]", module)[-1]


@contextlib.contextmanager
def _measuring() -> Iterator[Progress]:
    """Show progress on the running node. Each update also lets a cancel through."""
    import comfy.utils

    # Later ComfyUIs record a pass's allocations to replay them, and these happen only once.
    pause = getattr(sys.modules.get("comfy.model_prefetch"), "pause_malloc_graph", None)
    bar = comfy.utils.ProgressBar(1)
    with pause(sync=True) if pause else contextlib.nullcontext():
        yield bar.update_absolute
