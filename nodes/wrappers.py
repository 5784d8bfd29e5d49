"""Put the pack's wrappers on a `ModelPatcher`."""

from collections.abc import Callable
from typing import Any

#: For the node's own wrappers, and for those of the method that is plugged into it.
NODE_KEY, METHOD_KEY = "attention_pilot", "attention_pilot_method"
#: Several parts of the node wrap `apply_model`, and a key holds one wrapper of each kind.
BLOCKS_KEY, PREFERENCES_KEY = "attention_pilot_blocks", "attention_pilot_preferences"
_KEYS = (NODE_KEY, METHOD_KEY, BLOCKS_KEY, PREFERENCES_KEY)
_POSITIONAL = ("x", "t", "c_concat", "c_crossattn", "control", "transformer_options")


def pass_inputs(*args: Any, **kwargs: Any) -> dict[str, Any]:
    """The arguments of an `apply_model` wrapper, all by name."""
    return dict(zip(_POSITIONAL, args, strict=False)) | kwargs


def set_wrapper(model: Any, kind: str, key: str, wrapper: Callable[..., Any]) -> None:
    """It replaces an earlier node's, so that of two in a row the later one counts."""
    model.remove_wrappers_with_key(kind, key)
    model.add_wrapper_with_key(kind, key, wrapper)


def remove_wrappers(model: Any, key: str) -> None:
    for kind in model.wrappers:
        model.remove_wrappers_with_key(kind, key)


def without_wrappers(options: dict[str, Any], kind: str) -> dict[str, Any]:
    """A copy of these `transformer_options`, without the pack's wrappers of this kind."""
    wrappers = options.get("wrappers", {})
    others = {key: x for key, x in wrappers.get(kind, {}).items() if key not in _KEYS}
    return options | {"wrappers": wrappers | {kind: others}}
