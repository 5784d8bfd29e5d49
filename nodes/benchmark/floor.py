"""Sample with another exact kernel than stock ComfyUI's, to show what rounding alone changes."""

import contextlib
import warnings
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from comfy.ldm.modules import attention
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ...core.choices import Quality
from ..hook import SLOT, read_call

Kernel = Callable[..., Tensor]


def _memory_efficient(*args: Any, **kwargs: Any) -> Tensor:
    hooked = read_call(Quality.EXACT, *args, **kwargs)
    call = hooked.call
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        out = F.scaled_dot_product_attention(call.q, *call.ungrouped(), call.mask, scale=call.scale)
    return hooked.result(out)


#: Fastest first.
_KERNELS: dict[str, Kernel] = {
    "PyTorch": attention.attention_pytorch,
    "PyTorch memory-efficient": _memory_efficient,
    "ComfyUI sub-quadratic": attention.attention_sub_quad,
}


class OtherKernel:
    """An attention override.

    Which kernel is stock depends on flags, device and shape. So for each kind of call this takes
    the first kernel whose result is not bit for bit the stock one.
    """

    def __init__(self) -> None:
        self.calls: Counter[str] = Counter()
        self._picked: dict[object, str | None] = {}

    def __deepcopy__(self, memo: dict[int, Any]) -> "OtherKernel":
        return self

    def patch(self, model: Any) -> Any:
        clone = model.clone()
        clone.model_options.setdefault("transformer_options", {})[SLOT] = self
        return clone

    @torch.compiler.disable
    def __call__(self, func: Kernel, /, *args: Any, **kwargs: Any) -> Tensor:
        tensors = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
        kind = tuple((x.shape, x.dtype, x.device) for x in tensors)
        if kind not in self._picked:
            self._picked[kind] = self._pick(func(*args, **kwargs), args, kwargs)
        if (name := self._picked[kind]) is None:
            return func(*args, **kwargs)
        self.calls[name] += 1
        return _KERNELS[name](*args, **kwargs)

    @staticmethod
    def _pick(stock: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
        for name, kernel in _KERNELS.items():
            # PyTorch warns and raises if it has no such kernel for the call.
            with warnings.catch_warnings(), contextlib.suppress(RuntimeError, ValueError):
                warnings.simplefilter("ignore")
                out = kernel(*args, **kwargs)
                if out.shape == stock.shape and out.isfinite().all() and not out.equal(stock):
                    return name
        return None


def stock_caveat(model: Any) -> str | None:
    """Why the floor may be more than rounding, if it may."""
    if SLOT in model.model_options.get("transformer_options", {}):
        return "Stock includes another node's attention patch, so the floor includes its error."
    if "sage" in attention.optimized_attention.__name__:
        return "Stock ComfyUI runs SageAttention here, so the floor includes Sage's error."
    return None
