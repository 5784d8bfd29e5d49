"""Where each model has its self-attention, and how it orders the tokens there."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch.nn import Module

from ...core.layout import Span
from ...patterns.checks import is_number

#: The arguments of the model's `forward`, by name.
Inputs = Mapping[str, Any]
#: The tokens besides the text: those before the image or video being made, its own, those after.
Tokens = tuple[int, int, int]


def _timestep(inputs: Inputs) -> float | None:
    """Given frames have a lower one."""
    timestep = inputs.get("timestep")
    return None if timestep is None else float(torch.as_tensor(timestep).max())


@dataclass(frozen=True)
class Family:
    """The first four fields are the arguments of `register_diffusers_layout`."""

    attention: tuple[str, ...] = ()
    #: None if the order is unknown.
    tokens: Callable[[Any, Inputs], int | Tokens] | None = None
    text: Literal["first", "last"] | None = None
    shift: float = 1
    #: The noise level, from 1 or from 1,000 down to 0.
    timestep: Callable[[Inputs], float | None] = _timestep
    #: The layer of each attention module, if that is not its place among them.
    layers: Callable[[Any], Sequence[int]] | None = None
    #: Which of the tokens besides the text are visual references.
    references: Callable[[Inputs, Tokens], tuple[Span, ...]] = lambda inputs, tokens: ()
    #: Whether in this pass the tokens before the image have keys and no queries.
    is_cached: Callable[[Inputs], bool] = lambda inputs: False


def _on_both_sides(inputs: Inputs, tokens: Tokens) -> tuple[Span, ...]:
    before, made, after = tokens
    return (0, before), (before + made, before + made + after)


def _patches(sides: Sequence[int], patch: Sequence[int | None]) -> int:
    return math.prod(side // (size or 1) for side, size in zip(sides, patch, strict=True))


def _wan(model: Any, inputs: Inputs) -> int:
    return _patches(inputs["hidden_states"].shape[2:], model.config.patch_size)


def _after_first_frame(tokens: int, inputs: Inputs) -> Tokens:
    frames = inputs["hidden_states"].shape[2]
    first = tokens // frames if frames > 1 else 0
    return first, tokens - first, 0


def _wan_vace(model: Any, inputs: Inputs) -> Tokens:
    """A reference is the latent's first frame. No shape shows whether there is one."""
    return _after_first_frame(_wan(model, inputs), inputs)


def _hunyuan_video(model: Any, inputs: Inputs) -> int | Tokens:
    patch = (model.config.patch_size_t, model.config.patch_size, model.config.patch_size)
    tokens = _patches(inputs["hidden_states"].shape[2:], patch)
    is_guided = model.config.get("image_condition_type") == "token_replace"
    return _after_first_frame(tokens, inputs) if is_guided else tokens


def _cogvideox(model: Any, inputs: Inputs) -> int:
    (_, frames, _, *sides), patch = inputs["hidden_states"].shape, model.config.patch_size
    return _patches((frames, *sides), (model.config.patch_size_t, patch, patch))


def _flux(model: Any, inputs: Inputs) -> Tokens:
    """A reference image's first coordinate is not 0."""
    ids = inputs["img_ids"]
    (made,) = torch.where((ids[0] if ids.dim() == 3 else ids)[:, 0] == 0)
    return int(made[0]), len(made), inputs["hidden_states"].shape[1] - int(made[-1]) - 1


def _flux2(model: Any, inputs: Inputs) -> Tokens:
    """With a KV cache the references come before the image, and only in the first pass's input."""
    before, made, after = _flux(model, inputs)
    if inputs.get("kv_cache_mode") == "cached" and inputs.get("kv_cache") is not None:
        before += inputs["kv_cache"].num_ref_tokens
    return before, made, after


def _qwen_image(model: Any, inputs: Inputs) -> Tokens:
    """References follow the image. The layered model makes all but the last."""
    shapes = inputs["img_shapes"][0]
    sizes = [math.prod(each) for each in (shapes if isinstance(shapes, list) else [shapes])]
    made = sum(sizes[:-1]) if model.config.use_layer3d_rope else sizes[0]
    return 0, made, sum(sizes) - made


def _ltx_tokens(inputs: Inputs) -> tuple[int, int]:
    """The video's and the guides'. Without the video's size, they cannot be told apart."""
    total = inputs["hidden_states"].shape[1]
    video = math.prod(inputs.get(side) or 0 for side in ("num_frames", "height", "width"))
    return (video, total - video) if 0 < video < total else (total, 0)


def _minimax_h3(model: Any, inputs: Inputs) -> Tokens:
    """Text, references and audio all come before the video, whose rows are the last run."""
    rows, total = inputs["video_indices"], len(inputs["position_ids"])
    made = int((rows - torch.arange(total - len(rows), total, device=rows.device) == 0).sum())
    return total - made, made, 0


def _minimax_h3_references(inputs: Inputs, tokens: Tokens) -> tuple[Span, ...]:
    """The other runs of the video's rows. A reference's sound has rows of its own."""
    rows = inputs["video_indices"][: -tokens[1]].cpu()
    runs = rows.tensor_split((rows.diff() != 1).nonzero()[:, 0] + 1)
    return tuple((int(run[0]), int(run[-1]) + 1) for run in runs if len(run))


_DOUBLE, _SINGLE = "transformer_blocks.*.attn", "single_transformer_blocks.*.attn"
_SELF = "transformer_blocks.*.attn1"
#: By the name of the class, so that diffusers need not be imported; or by a class of the user's.
_FAMILIES: dict[str | type, Family] = {
    "CogVideoXTransformer3DModel": Family((_SELF,), _cogvideox, "first"),
    "FluxTransformer2DModel": Family(
        (_DOUBLE, _SINGLE), _flux, "first", 3.2, references=_on_both_sides
    ),
    "Flux2Transformer2DModel": Family(
        (_DOUBLE, _SINGLE), _flux2, "first", 7.5, references=_on_both_sides,
        is_cached=lambda inputs: inputs.get("kv_cache_mode") in ("extract", "cached"),
    ),
    "HunyuanVideoTransformer3DModel": Family(
        (_DOUBLE, _SINGLE), _hunyuan_video, "last", 7, references=_on_both_sides
    ),
    "HunyuanVideo15Transformer3DModel": Family((_DOUBLE,), _hunyuan_video, "last", 7),
    "LTXVideoTransformer3DModel": Family(
        (_SELF,), lambda _, inputs: (*_ltx_tokens(inputs)[::-1], 0), shift=10.7,
        references=_on_both_sides,
    ),
    "LTX2VideoTransformer3DModel": Family(
        (_SELF,), lambda _, inputs: (0, *_ltx_tokens(inputs)), shift=10.7,
        references=_on_both_sides,
    ),
    "MiniMaxH3Transformer3DModel": Family(
        (_DOUBLE,), _minimax_h3, shift=12, references=_minimax_h3_references,
        timestep=lambda inputs: 1 - float(inputs["timestep"][inputs["timestep_indices"][-1]]),
    ),
    "QwenImageTransformer2DModel": Family(
        (_DOUBLE,), _qwen_image, "first", 3.2, references=_on_both_sides
    ),
    "WanTransformer3DModel": Family(("blocks.*.attn1",), _wan, shift=5),
    "WanVACETransformer3DModel": Family(
        ("blocks.*.attn1", "vace_blocks.*.attn1"), _wan_vace, shift=5, references=_on_both_sides,
        layers=lambda model: [*range(len(model.blocks)), *model.config.vace_layers],
    ),
}  # fmt: skip


def family_of(model: Module) -> Family | None:
    """A subclass has its base's, as xDiT's wrappers need."""
    keys = (key for kind in type(model).__mro__ for key in (kind, kind.__name__))
    return next((_FAMILIES[key] for key in keys if key in _FAMILIES), None)


def register_diffusers_layout(
    model_class: type[Module],
    attention: str | Sequence[str],
    tokens: Callable[[Any, Inputs], int | Tokens],
    text: Literal["first", "last"] | None = None,
    shift: float = 1,
) -> None:
    """Let later calls of `patch_diffusers` make this class sparse, and its subclasses.

    Args:
        attention: The paths of its self-attention modules, such as "blocks.*.attn".
        tokens: Takes the model and the arguments of its `forward`, by name. Returns the number of
            visual tokens; or those before them, that number, and those after them, if there are
            references or audio in the sequence.
        text: Where the text is, which is whatever else a call holds. None if it has no text.
        shift: The usual shift of its flow schedule, for use without a pipeline.
    """
    if not (isinstance(model_class, type) and issubclass(model_class, Module)):
        raise ValueError(f"model_class must be a transformer's class, not {model_class!r:.60}.")
    paths = tuple(attention) if isinstance(attention, list | tuple) else (attention,)
    if not paths or not all(isinstance(path, str) and path for path in paths):
        raise ValueError(f'attention must be such as "blocks.*.attn", not {attention!r:.60}.')
    if not callable(tokens):
        raise ValueError(f"tokens must be a function of the model and its inputs, not {tokens!r}.")
    if text not in ("first", "last", None):
        raise ValueError(f'text must be "first", "last" or None, not {text!r:.60}.')
    if not is_number(shift, 0.01, 1000):
        raise ValueError(f"shift must be from 0.01 to 1000, not {shift!r:.60}.")
    _FAMILIES[model_class] = Family(paths, tokens, text, float(shift))
