"""ComfyUI's own attention function as a rival to time, and its progress bar while that is done."""

import contextlib
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ..core.inputs import AttentionInputs
from ..dispatch.context import Host, Progress

#: With `--use-sage-attention` and the like, ComfyUI's function quantises and is not among these.
_EXACT = {
    f"attention_{name}" for name in ("pytorch", "xformers", "flash", "sub_quad", "split", "basic")
}


def as_host(func: Callable[..., Tensor], kwargs: dict[str, Any], is_next: bool) -> Host:
    """`is_next` is false when another pack's override stands between this one and `func`."""

    def run(call: AttentionInputs) -> Tensor:
        layout = {"skip_reshape": True, "skip_output_reshape": not call.tokens_first}
        rest = {name: kwargs[name] for name in kwargs.keys() - {"q", "k", "v", "heads"}}
        return func(call.q, call.k, call.v, call.heads, **rest | layout | {"mask": call.mask})

    name = getattr(func, "__name__", "")
    return Host(name, run, competes=is_next and name in _EXACT and not sdpa_replacement())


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
def measuring() -> Iterator[Progress]:
    """Show progress on the running node. Each update also lets a cancel through."""
    import comfy.utils

    # Later ComfyUIs record a pass's allocations to replay them, and these happen only once.
    pause = getattr(sys.modules.get("comfy.model_prefetch"), "pause_malloc_graph", None)
    bar = comfy.utils.ProgressBar(1)
    with pause(sync=True) if pause else contextlib.nullcontext():
        yield bar.update_absolute
