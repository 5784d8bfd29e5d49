"""Name the other nodes that compute a model's attention, and say which to remove."""

import inspect
import re
import sys
from typing import Any

from .blocks import Blocks

_NEVER_CALLED = "The patch was never called: "
_CORE_SPARSE = (
    "ComfyUI's Model Sparse Attention node takes the long attention calls of its steps, whichever "
    "of the two comes first, and they are not checked. "
)
#: The object patches that can take a block's self-attention.
_SELF_ATTENTION = re.compile(r"\.(self_attn|attn1?|attention)(\.forward)?$")


def who_took_the_calls(
    model: Any, later: Any, keeper: str | None, blocks: Blocks, was_reached: bool
) -> str | None:
    """A warning, if self-attention has gone past the node. `later` is the override on top of it,
    and `keeper` an earlier node whose override does more than pick a kernel."""
    if callbacks := model.get_callbacks("on_prepare_state", "block_sparse_attention"):
        return _CORE_SPARSE + _advice_on_core_sparse(callbacks[-1])
    if keeper and blocks.bypassed:
        return (
            f"Attention Pilot stood aside for {keeper}, which computes attention in its own way. "
            "Remove that only if you can do without its effect."
        )
    if was_reached and not blocks.bypassed:
        return None
    suspects = [] if later is None else [later]
    if was_reached or later is None:
        suspects += [
            patch
            for name, patch in model.object_patches.items()
            if _SELF_ATTENTION.search(name)
            and not getattr(patch, "_uses_optimized_attention", False)  # as KJNodes marks its own
        ]
    if names := " or ".join(dict.fromkeys(map(node_behind, suspects))):
        if not was_reached:
            return f"{_NEVER_CALLED}{names} takes all attention. Remove that, or else this node."
        return (
            f"This model's self-attention is taken by {names}, so Attention Pilot cannot speed it "
            "up. Remove that, or else this node."
        )
    if not was_reached:
        return f"{_NEVER_CALLED}this model bypasses ComfyUI's attention hook."
    if blocks.bypassed < blocks.visits:  # a cache leaves out some blocks' attention
        return None
    return (
        "This model's self-attention never reached Attention Pilot. If another node replaces the "
        "model's blocks or their attention, remove it."
    )


def _advice_on_core_sparse(callback: Any) -> str:
    """A model that was trained with a sparse method needs that method."""
    held = inspect.getclosurevars(callback).nonlocals if inspect.isfunction(callback) else {}
    if not (density := getattr(held.get("patch"), "topk_ratio", 0)):
        return "Remove that node, or else this one."
    method, node = "SLA", "Sparse-Linear (SLA)"
    if getattr(held["patch"], "vsa", False):
        method, node = "VSA", "Video Sparse (VSA)"
    return (
        f"It runs {method}, which a model that was trained with it needs. Keep that node, or "
        f"replace it with Attention Pilot: {node} on this node's pattern input, at density "
        f"{density:g} and with the trained file as its weights, if that has any."
    )


def is_comfyuis(function: Any) -> bool:
    return _module_of(inspect.unwrap(_plain(function))).startswith("comfy.")


def node_behind(function: Any) -> str:
    """The node that put this function on a model, as far as the function's name tells."""
    function = _plain(function)
    owner = getattr(function, "__qualname__", type(function).__qualname__).partition(".")[0]
    if owner == "ModelPatcher":
        return "the Model Attention Backend node"
    registry: Any = sys.modules.get("nodes")
    for node_id, node in getattr(registry, "NODE_CLASS_MAPPINGS", {}).items():
        if node.__module__ != _module_of(function):
            continue
        entry = getattr(node, "execute", None) or getattr(node, node.FUNCTION, None)
        names = getattr(getattr(entry, "__code__", None), "co_names", ())
        if owner == node.__name__ or owner in names:
            return f"the {registry.NODE_DISPLAY_NAME_MAPPINGS.get(node_id, node_id)} node"
    return code_behind(function)


def code_behind(function: Any) -> str:
    # ComfyUI names a pack's modules by their path, which would tell a report's reader of the user.
    return "code in " + re.split(r"[/\\]", _module_of(_plain(function)))[-1]


def _plain(function: Any) -> Any:
    return getattr(function, "func", function)  # a partial


def _module_of(function: Any) -> str:
    """`functools.wraps` would pass the wrapped function's module off as this one's."""
    return str(getattr(function, "__globals__", {}).get("__name__", type(function).__module__))
