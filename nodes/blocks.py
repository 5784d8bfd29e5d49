"""A model patch that tells a method what the hook cannot: which block is at work, and on what."""

import contextlib
import threading
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from .wrappers import METHOD_KEY, set_wrapper

#: Where models keep their blocks, in the order in which those run.
_STACKS = (
    "double_blocks", "single_blocks", "blocks", "transformer_blocks", "joint_blocks", "layers",
    "visual_transformer_blocks",
)  # fmt: skip
_HEAD_COUNTS = ("num_heads", "heads", "n_heads", "n_local_heads")
OUTSIDE = "not in one of the model's main blocks"


class _Now(threading.local):
    """Where this thread is in the model."""

    layer: int | None = None
    #: The input of the block's self-attention module, while that is at work.
    hidden: Tensor | None = None
    #: The frames of the latent that the model was given.
    frames: int = 0


class Blocks:
    """The model's modules are shared between its clones, so they are hooked for a pass only."""

    def __init__(self, model: Any, user: str) -> None:
        """Patches the `ModelPatcher` in place. `user` is what an error says needs the blocks."""
        blocks = blocks_of(model.get_model_object("diffusion_model"))
        counts = (
            getattr(module, name, None)
            for block in blocks[:1]
            for module in block.modules()
            for name in _HEAD_COUNTS
        )
        self.layers = len(blocks)
        self.heads = next((count for count in counts if isinstance(count, int)), 0)
        if not self.heads:
            raise ValueError(
                f"{user} needs a model with one stack of transformer blocks, "
                f"and none was found in this {family_of(model)}."
            )
        self.now = _Now()
        set_wrapper(model, "apply_model", METHOD_KEY, self._around_pass)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Blocks":
        return self  # a copy would follow passes that the method never asks it about

    def check(self, file: str, layers: int, heads: int | None = None) -> None:
        """Raise if the file is for a model of another size."""
        for what, stored, own in (("layers", layers, self.layers), ("heads", heads, self.heads)):
            if stored not in (None, own):
                raise ValueError(
                    f"{file} is for a model of {stored} {what}, but this one has {own}."
                )

    def _around_pass(self, executor: Any, x: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        options = args[4] if len(args) > 4 else kwargs.get("transformer_options", {})
        self.now.frames = x.shape[2] if x.dim() == 5 else 1
        with contextlib.ExitStack() as hooks:
            blocks = blocks_of(executor.class_obj.diffusion_model)  # each GPU has a copy
            for layer, block in enumerate(blocks):
                enter = partial(self._enter_block, options, layer)
                pairs: list[Any] = [(block, enter, self._leave_block)]
                if (attention := _attention_of(block)) is not None:
                    pairs.append((attention, self._enter_attention, self._leave_attention))
                for module, before, after in pairs:
                    hooks.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
                    hooks.enter_context(module.register_forward_hook(after))
            hooks.callback(self._leave_block)
            return executor(x, *args, **kwargs)

    @torch.compiler.disable
    def _enter_block(
        self, options: dict[str, Any], layer: int, block: Module, args: Any, kwargs: dict[str, Any]
    ) -> Any:
        self.now.layer = layer
        if kwargs.get("kv_cache") is None or "transformer_options" in kwargs:
            return None
        # Causal Wan hands its blocks no options, so their attention would bypass the hook.
        numbered = {"block_index": layer, "total_blocks": self.layers, "block_type": "double"}
        return args, kwargs | {"transformer_options": options | numbered}

    @torch.compiler.disable
    def _leave_block(self, *_: Any) -> None:
        self.now.layer = self.now.hidden = None

    @torch.compiler.disable
    def _enter_attention(self, attention: Module, args: Any, kwargs: dict[str, Any]) -> None:
        self.now.hidden = args[0] if args else kwargs.get("x")

    @torch.compiler.disable
    def _leave_attention(self, *_: Any) -> None:
        self.now.hidden = None


def family_of(model: Any) -> str:
    return type(model.get_model_object("diffusion_model")).__name__


def is_causal_wan(model: Any) -> bool:
    return hasattr(model.get_model_object("diffusion_model"), "init_kv_caches")


def first_attention(model: Any) -> Any:
    """The first block's self-attention module, or None."""
    return _attention_of(blocks_of(model.get_model_object("diffusion_model"))[0])


def blocks_of(network: Module) -> list[Module]:
    stacks = (getattr(network, name, None) for name in _STACKS)
    return [block for stack in stacks if isinstance(stack, Module) for block in stack.children()]


def _attention_of(block: Module) -> Module | None:
    """As Wan and MiniMax H3 name it."""
    return getattr(block, "self_attn", None) or getattr(block, "attn", None)
