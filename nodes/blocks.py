"""Follow a model's modules, to tell what the hook cannot: which block is at work, and on what."""

import contextlib
import threading
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from ..core.inputs import AttentionInputs
from .wrappers import BLOCKS_KEY, pass_inputs, set_wrapper

#: Where models keep their main blocks, in the order in which those run.
_STACKS = (
    "double_blocks", "double_stream_blocks", "double_layers", "double_stream_layers",
    "single_blocks", "single_stream_blocks", "single_layers", "single_stream_layers",
    "blocks", "transformer_blocks", "joint_blocks", "layers", "visual_transformer_blocks",
    "patch_blocks", "pixel_blocks",
)  # fmt: skip
_HEAD_COUNTS = ("num_heads", "heads", "n_heads", "n_local_heads")
OUTSIDE = "not in one of the model's main blocks"


@dataclass
class _Visit:
    """The calls from a block's start to the next one's. So a side block, such as VACE's, counts
    with the main block before it."""

    #: None before the first block.
    layer: int | None = None
    #: By the lengths of q and k: how many calls there have been, and how many heads.
    calls: Counter[tuple[int, int]] = field(default_factory=Counter)
    heads: Counter[tuple[int, int]] = field(default_factory=Counter)
    long_calls: int = 0

    @property
    def lacks_self_attention(self) -> bool:
        """Whether at most cross-attention, or that of far fewer tokens, reached the hook."""
        longest = max((seqlen_q for seqlen_q, _ in self.calls), default=0)
        return not any(2 * min(lengths) > longest for lengths in self.calls)


class _Now(threading.local):
    """Where this thread is in the model. Each GPU of a run has a thread."""

    visit: _Visit | None = None
    is_in_a_pass = False
    #: Tells apart the runs through a model that a node makes without `apply_model`.
    batch: object = None
    #: For a method that follows the blocks: the one that is at work, and the input of its
    #: self-attention module while that is; and the frames of the latent that the model was given.
    layer: int | None = None
    hidden: Tensor | None = None
    frames: int = 0


class Blocks:
    """The model's modules are shared between its clones, so they are hooked for a pass only."""

    def __init__(self, model: Any) -> None:
        """Patches the `ModelPatcher` in place."""
        blocks = blocks_of(model.get_model_object("diffusion_model"))
        counts = (
            getattr(module, name, None)
            for block in blocks[:1]
            for module in block.modules()
            for name in _HEAD_COUNTS
        )
        self.layers = len(blocks)
        self.heads = next((count for count in counts if isinstance(count, int)), 0)
        self._family, self._is_causal_wan = family_of(model), is_causal_wan(model)
        self._has_a_method = False
        self.now = _Now()
        #: False while no call depends on the block that makes it.
        self.is_needed = True
        #: How many blocks have run, and how many of those kept their self-attention from the hook.
        self.visits = self.bypassed = 0
        #: The most that any call has had of both queries and keys.
        self.longest_call = 0
        set_wrapper(model, "apply_model", BLOCKS_KEY, self._around_pass)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Blocks":
        return self  # a copy would follow passes that nobody asks it about

    def for_method(self, user: str) -> "Blocks":
        """Keep all of `now` up to date. `user` is what an error says needs the blocks."""
        if not self.heads or self._family == "UNetModel":
            raise ValueError(
                f"{user} needs a model with one stack of transformer blocks, "
                f"and none was found in this {self._family}."
            )
        self._has_a_method = True
        return self

    def check(self, file: str, layers: int, heads: int | None = None) -> None:
        """Raise if the file is for a model of another size."""
        for what, stored, own in (("layers", layers, self.layers), ("heads", heads, self.heads)):
            if stored not in (None, own):
                raise ValueError(
                    f"{file} is for a model of {stored} {what}, but this one has {own}."
                )

    def locate(
        self, call: AttentionInputs, is_long: bool, options: dict[str, Any]
    ) -> tuple[int, slice, Hashable]:
        """A call's layer; which of that layer's heads it holds; and what tells it from the other
        calls of its shape in a pass. Where no block is known to run, long calls are counted."""
        now, batch = self.now, options.get("uuids")
        if now.visit is None or not (now.is_in_a_pass or (batch and batch is now.batch)):
            now.visit, now.batch = _Visit(), batch
        visit, lengths = now.visit, (call.seqlen_q, call.seqlen_k)
        number, first = visit.calls[lengths], visit.heads[lengths] % (self.heads or 1)
        self.longest_call = max(self.longest_call, min(lengths))
        visit.calls[lengths] += 1
        visit.heads[lengths] += call.heads  # low-VRAM patches ask for a few at a time, in order
        first = first if first + call.heads <= self.heads else 0
        # Wan Animate 2 enters its blocks by methods that no hook sees, and numbers them itself.
        layer = options.get("block_index", 0) if visit.layer is None else visit.layer
        if not (self.layers and now.is_in_a_pass):
            layer, visit.long_calls = visit.long_calls, visit.long_calls + is_long
        return layer, slice(first, first + call.heads), (visit.layer, number)

    def _around_pass(self, executor: Any, x: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        if not self.is_needed:
            return executor(x, *args, **kwargs)
        now, options = self.now, pass_inputs(x, *args, **kwargs).get("transformer_options", {})
        now.visit, now.is_in_a_pass, now.frames = None, True, x.shape[2] if x.dim() == 5 else 1
        try:
            with contextlib.ExitStack() as hooks:
                blocks = blocks_of(executor.class_obj.diffusion_model)  # each GPU has a copy
                for layer, block in enumerate(blocks):
                    for handle in self._hook(block, layer, options):
                        hooks.enter_context(handle)
                out = executor(x, *args, **kwargs)
            self._end_visit()
            return out
        finally:
            now.visit, now.is_in_a_pass, now.layer, now.hidden = None, False, None, None

    def _hook(self, block: Module, layer: int, options: dict[str, Any]) -> list[Any]:
        before = partial(self._enter_block, options, layer)
        handles = [block.register_forward_pre_hook(before, with_kwargs=True)]
        if self._has_a_method:
            handles.append(block.register_forward_hook(self._leave_block))
            if (attention := _attention_of(block)) is not None:
                handles += [
                    attention.register_forward_pre_hook(self._enter_attention, with_kwargs=True),
                    attention.register_forward_hook(self._leave_attention),
                ]
        return handles

    def _end_visit(self) -> None:
        if (visit := self.now.visit) is not None and visit.layer is not None:
            self.visits += 1
            self.bypassed += visit.lacks_self_attention

    @torch.compiler.disable
    def _enter_block(
        self, options: dict[str, Any], layer: int, block: Module, args: Any, kwargs: dict[str, Any]
    ) -> Any:
        if not self.now.is_in_a_pass:  # another thread's run of the same modules
            return None
        self._end_visit()
        self.now.visit, self.now.layer = _Visit(layer), layer
        if not self._is_causal_wan or "transformer_options" in kwargs:
            return None
        # Causal Wan's sampler hands the blocks no options, so they would bypass the hook.
        numbered = {"block_index": layer, "total_blocks": self.layers, "block_type": "double"}
        return args, kwargs | {"transformer_options": options | numbered}

    @torch.compiler.disable
    def _leave_block(self, *_: Any) -> None:
        self.now.layer = self.now.hidden = None

    @torch.compiler.disable
    def _enter_attention(self, attention: Module, args: Any, kwargs: dict[str, Any]) -> None:
        hidden = args[0] if args else kwargs.get("x")
        # Low-VRAM patches hand it over in a list, which the module empties.
        self.now.hidden = hidden[0] if isinstance(hidden, list) else hidden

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
    """A UNet has a stack in each of its stages."""
    stages = (getattr(network, name, []) for name in ("input_blocks", "output_blocks"))
    down, up = ([module for stage in each for module in stage.children()] for each in stages)
    owners = [network, *down, *(getattr(network, "middle_block", None) or ()), *up]
    modules = (getattr(owner, "_orig_mod", owner)._modules for owner in owners)  # if compiled
    stacks = (each.get(name) for each in modules for name in _STACKS)
    return [block for stack in stacks if stack is not None for block in stack.children()]


def _attention_of(block: Module) -> Module | None:
    """As Wan and MiniMax H3 name it."""
    return getattr(block, "self_attn", None) or getattr(block, "attn", None)
