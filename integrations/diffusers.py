"""diffusers' transformers, alone, under its context parallelism, and under xDiT.

All three call `scaled_dot_product_attention` last, after any exchange. A function mode catches that
call while a block's self-attention module runs, so no processor is replaced.
"""

import contextlib
import inspect
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.overrides import TorchFunctionMode

from ..core.layout import Layout
from ..core.torch_private import SDPA, eager, is_forward_ad_enabled, set_forward_ad_enabled
from ..session.session import Session
from ..session.settings import Settings
from .seam import UnknownSeam
from .ulysses import RING, Sharding

if TYPE_CHECKING:
    from typing import Self

_KNOWN = "Wan, HunyuanVideo, Flux, LTX-Video and CogVideoX in diffusers 0.43 and xfuser 0.7"
_NOT_REACHED = (
    "The model's attention does not go through PyTorch's, so it runs unchanged. In diffusers, call "
    'set_attention_backend("native"). In xDiT, pass --attention_backend sdpa.'
)
_NO_STEPS = "Without steps=, only the first step was kept dense for sparse_start."


def _patches(sides: Any, patch: Any) -> int:
    return math.prod(side // (size or 1) for side, size in zip(sides, patch, strict=True))


@dataclass(frozen=True)
class _Family:
    stacks: tuple[str, ...]
    attention: str
    text_first: bool | None
    #: The number of visual tokens, from the model's config and the shape of `hidden_states`.
    tokens: Callable[[Any, torch.Size], int]


_BOTH = ("transformer_blocks", "single_transformer_blocks")
_FAMILIES = {
    "WanTransformer3DModel": _Family(
        ("blocks",), "attn1", None, lambda c, x: _patches(x[2:], c.patch_size)
    ),
    "HunyuanVideoTransformer3DModel": _Family(
        _BOTH, "attn", False,
        lambda c, x: _patches(x[2:], (c.patch_size_t, c.patch_size, c.patch_size)),
    ),
    "FluxTransformer2DModel": _Family(_BOTH, "attn", True, lambda c, x: x[1]),
    "LTXVideoTransformer3DModel": _Family(_BOTH[:1], "attn1", None, lambda c, x: x[1]),
    "CogVideoXTransformer3DModel": _Family(
        _BOTH[:1], "attn1", True,
        lambda c, x: _patches((x[1], *x[3:]), (c.patch_size_t, c.patch_size, c.patch_size)),
    ),
}  # fmt: skip


def patch_diffusers(
    transformer: Module, backend: str = "auto", quality: str = "balanced", **options: Any
) -> "Handle":
    """Run this one model's self-attention through a `Session` for each render.

    Args:
        transformer: A pipeline's `transformer`, or xDiT's wrapper of one.
        backend, quality, options: As for `Session`. `steps` is the pipeline's
            `num_inference_steps`, which `sparse_start` and `sparse_end` are shares of.
    """
    if not isinstance(transformer, Module):
        raise ValueError(
            f"transformer must be a pipeline's transformer, not {type(transformer).__name__}."
        )
    hooks = transformer._forward_pre_hooks.values()
    if any(isinstance(getattr(hook, "__self__", None), Handle) for hook in hooks):
        raise ValueError("This transformer is patched already. Call remove() on that handle first.")
    return Handle(transformer, {"backend": backend, "quality": quality, **options})


class Handle:
    """Takes the patch off on `remove()`, or at the end of a `with` block."""

    def __init__(self, transformer: Module, options: dict[str, Any]) -> None:
        self._hooks, self._pass, self._call = (contextlib.ExitStack() for _ in range(3))
        self._sharding: Sharding | None = None
        self._timestep, self._step, self._branch = math.inf, -1, 0
        self._has_warned = self._was_reached = False
        self._options: dict[str, Any] = {"layers": 1} | options
        try:
            self._family, self._modules = _recognise(transformer)
        except UnknownSeam as unknown:
            self._session = Session(**self._options)
            self._warn(str(unknown))
            return
        self._options = {"layers": len(self._modules)} | options
        if "steps" not in options and options.get("sparse_start", Settings.sparse_start):
            self._options.setdefault("sparse_steps", range(1, sys.maxsize))
        self._session = Session(**self._options)
        self._signature = inspect.signature(type(transformer).forward)
        pairs: list[Any] = [(transformer, self._begin_pass, self._end_pass)]
        for layer, module in enumerate(self._modules):
            pairs.append((module, partial(self._begin_call, layer), self._end_call))
        for module, before, after in pairs:
            self._hooks.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
            self._hooks.enter_context(module.register_forward_hook(after, always_call=True))

    def __enter__(self) -> "Self":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.remove(finished=kind is None)

    @property
    def report(self) -> dict[str, Any]:
        """Of the latest render, as in `Session`. Under parallelism it is this rank's."""
        return self._session.report

    def remove(self, finished: bool = True) -> None:
        for stack in (self._call, self._pass, self._hooks):
            stack.close()
        self._session.close(finished)

    def _warn(self, warning: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            self._session.warn(warning)

    @eager
    def _begin_pass(self, transformer: Any, args: Any, kwargs: dict[str, Any]) -> None:
        self._call.close()  # an interrupt skips the hooks that would
        self._pass.close()
        self._sharding, self._was_reached = None, False
        if torch.is_grad_enabled() and any(x.requires_grad for x in transformer.parameters()):
            self._session.statistics.note("Forward passes with gradients were left untouched.")
            return
        inputs = self._signature.bind_partial(transformer, *args).arguments | kwargs
        latent = inputs["hidden_states"]
        self._advance(float(torch.as_tensor(inputs["timestep"]).max()))
        ulysses, ring, pads = _parallelism(transformer, self._modules[0])
        if ring > 1:
            return self._warn(RING)
        tokens = self._family.tokens(transformer.config, latent.shape)
        self._sharding = Sharding(tokens, self._family.text_first, ulysses, pads)
        self._pass.enter_context(self._session.forward_pass(latent.device))

    def _advance(self, timestep: float) -> None:
        """A lower timestep is the next step, and a higher one the next render."""
        if timestep > self._timestep:
            self._session.close()
            self._session, self._step, self._has_warned = Session(**self._options), -1, False
        is_new = timestep != self._timestep
        self._timestep, self._step = timestep, self._step + is_new
        self._branch = 0 if is_new else min(self._branch + 1, 3)
        if self._options.get("sparse_steps") == range(1, sys.maxsize):
            self._session.statistics.note(_NO_STEPS)

    @eager
    def _end_pass(self, *_: Any) -> None:
        self._sharding = None
        self._pass.close()

    @eager
    def _begin_call(self, layer: int, *_: Any) -> None:
        # Inside autograd functions, as in Ulysses, a call cannot tell that it is not training.
        if self._sharding is not None:
            infers = is_forward_ad_enabled() and not torch.is_grad_enabled()
            self._call.enter_context(_Catching(partial(self._attend, layer, infers)))

    @eager
    def _end_call(self, module: Module, args: Any, out: Any) -> None:
        self._call.close()
        if self._sharding is not None and out is not None and not self._was_reached:
            self._warn(_NOT_REACHED)

    @eager
    def _attend(
        self, layer: int, infers: bool, query: Tensor, key: Tensor, value: Tensor,
        attn_mask: Tensor | None = None, dropout_p: float = 0.0, is_causal: bool = False,
        scale: float | None = None, enable_gqa: bool = False,
    ) -> Tensor | None:  # fmt: skip
        self._was_reached = True
        if dropout_p or is_causal or self._sharding is None:
            return None
        step = min(self._step, (self._session.steps or sys.maxsize) - 1)

        def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, layout: Layout) -> Tensor:
            return self._session.attention(
                q, k, v, layer=layer, step=step, branch=self._branch, mask=mask, scale=scale,
                layout=layout,
            )  # fmt: skip

        if torch.is_autocast_enabled(device := query.device.type):
            query, key, value = (
                x.to(torch.get_autocast_dtype(device)) for x in (query, key, value)
            )
        with set_forward_ad_enabled(True) if infers else contextlib.nullcontext():
            return self._sharding.attend(attend, query, key, value, attn_mask)


class _Catching(TorchFunctionMode):
    def __init__(self, attend: Callable[..., Tensor | None]) -> None:
        self._attend = attend

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_attention = func is SDPA
        out = self._attend(*args, **kwargs or {}) if is_attention else None
        return func(*args, **kwargs or {}) if out is None else out


def _recognise(transformer: Module) -> tuple[_Family, list[Module]]:
    """The family, and each block's self-attention module. xDiT's wrappers are subclasses."""
    name = type(transformer).__name__
    known = (_FAMILIES.get(kind.__name__) for kind in type(transformer).__mro__)
    if (family := next(filter(None, known), None)) is None:
        raise UnknownSeam("diffusers model", _KNOWN, name)
    try:
        blocks = [block for stack in family.stacks for block in getattr(transformer, stack)]
        modules = [getattr(block, family.attention) for block in blocks]
    except AttributeError as error:
        raise UnknownSeam("diffusers model", _KNOWN, str(error)) from None
    if not {"hidden_states", "timestep"} <= {
        *inspect.signature(type(transformer).forward).parameters
    }:
        raise UnknownSeam("diffusers model", _KNOWN, f"{name} takes other arguments")
    return family, modules


def _parallelism(transformer: Module, attention: Module) -> tuple[int, int, bool]:
    """The degrees of Ulysses and of ring attention, and whether the engine pads."""
    if type(getattr(attention, "processor", None)).__module__.startswith("xfuser."):
        state = sys.modules["xfuser.core.distributed"]
        return state.get_ulysses_parallel_world_size(), state.get_ring_parallel_world_size(), True
    config = getattr(
        getattr(transformer, "_parallel_config", None), "context_parallel_config", None
    )
    return (config.ulysses_degree, config.ring_degree, False) if config else (1, 1, False)
