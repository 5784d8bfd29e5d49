"""Get between a model and its attention, in a way that `torch.compile` can follow.

An instance is given a subclass of its class. Hooks would not do: compiled graphs do not guard on
them, and an interrupt skips those that clean up. Nor would a new `forward`, which offloading and
caches replace and later restore.
"""

import functools
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.overrides import TorchFunctionMode

from ...core.torch_private import SDPA, eager

_BASE, _INDEX = "_attention_pilot_base", "_attention_pilot_index"


class _Thread(threading.local):
    #: Within a forward pass. Takes the module's index, q, k, v, the mask and the scale, and
    #: returns None to leave the call to PyTorch.
    attend: Callable[..., Tensor | None] | None = None


this_thread = _Thread()


def subclass(base: type, **methods: Any) -> type:
    """It passes for its base, also in the configs that diffusers saves."""
    names = {"__module__": base.__module__, "__qualname__": base.__qualname__, _BASE: base}
    return type(base.__name__, (base,), names | methods)


def intercept(instance: Any, subclass_of: Callable[[type], type]) -> None:
    release(instance)  # a copy of a patched object has its class
    object.__setattr__(instance, "__class__", subclass_of(type(instance)))


def is_intercepted(instance: Any) -> bool:
    return _BASE in vars(type(instance))


def release(instance: Any) -> None:
    vars(instance).pop(_INDEX, None)
    if is_intercepted(instance):
        object.__setattr__(instance, "__class__", vars(type(instance))[_BASE])


def around(method: Any, context: Callable[..., AbstractContextManager[Any]]) -> Any:
    """The method within `context(self, args, kwargs)`. Only the method is ever compiled."""

    @functools.wraps(method)
    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        with _Untraced(context, self, args, kwargs):
            return method(self, *args, **kwargs)

    return torch.compiler.disable(call, recursive=False)


class _Untraced:
    @eager
    def __init__(self, context: Callable[..., AbstractContextManager[Any]], *args: Any) -> None:
        self._context = context(*args)

    @eager
    def __enter__(self) -> None:
        self._context.__enter__()

    @eager
    def __exit__(self, *error: Any) -> None:
        self._context.__exit__(*error)


def catch_attention(module: Module, index: int) -> None:
    """Send the `scaled_dot_product_attention` calls of this module to `this_thread.attend`."""
    _define_operator()
    intercept(module, _catching)
    # In a tensor, the index is an input of a compiled block, so that all blocks share one graph.
    vars(module)[_INDEX] = torch.tensor([index], device="cpu")


@functools.cache
def _catching(base: Any) -> type:
    def call(self: Module, /, *args: Any, **kwargs: Any) -> Any:
        with _Catching(getattr(self, _INDEX, None)):
            return base.__call__(self, *args, **kwargs)

    return subclass(base, __call__=call)


class _Catching(TorchFunctionMode):
    def __init__(self, index: Tensor | None) -> None:
        self._index = index

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.unflatten:  # under a mode, Dynamo cannot trace the method's `super()`
            func = torch.unflatten
        is_ours = func is SDPA and self._index is not None
        out = _caught(self._index, *args, **kwargs or {}) if is_ours else None
        return func(*args, **kwargs or {}) if out is None else out


def _caught(
    index: Any, query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None,
    dropout_p: float = 0.0, is_causal: bool = False, scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | None:  # fmt: skip
    inputs = (query, key, value, attn_mask)
    needs_grad = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in inputs)
    if dropout_p or is_causal or needs_grad or query.dim() != 4:
        return None
    if torch.is_autocast_enabled(device := query.device.type):
        dtype = torch.get_autocast_dtype(device)
        query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
        if attn_mask is not None and attn_mask.is_floating_point():
            attn_mask = attn_mask.to(dtype)
    attend = torch.ops.attention_pilot.diffusers if torch.compiler.is_compiling() else _attend
    return attend(index, query, key, value, attn_mask, scale)


@eager
def _attend(index: Tensor, *call: Any) -> Tensor | None:
    return this_thread.attend and this_thread.attend(int(index), *call)


@functools.cache
def _define_operator() -> None:
    """What a compiled graph calls. No two calls do the same, so no CUDA graph may record it."""

    tag = getattr(torch.Tag, "cudagraph_unsafe", None)  # from torch 2.8
    options: dict[str, Any] = {} if tag is None else {"tags": (tag,)}

    @torch.library.custom_op("attention_pilot::diffusers", mutates_args=(), **options)
    def attend(
        index: Tensor, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float | None
    ) -> Tensor:
        if (out := _attend(index, q, k, v, mask, scale)) is None:
            out = torch.nn.functional.scaled_dot_product_attention(
                q, k, v, mask, scale=scale, enable_gqa=q.shape[1] != k.shape[1]
            )
        return out.transpose(1, 2).contiguous().transpose(1, 2)

    @attend.register_fake
    def _(index: Tensor, q: Tensor, k: Tensor, v: Tensor, *_: Any) -> Tensor:
        batch, heads, tokens, _dim = q.shape
        return q.new_empty(batch, tokens, heads, v.shape[3]).transpose(1, 2)
