"""In a Raylight worker: the main node's patch, and a way to it from inside Ulysses.

Raylight's attention bypasses ComfyUI's hook. It goes to xFuser, which calls an instance's
`ring_attn_fn` between its two exchanges, on all tokens of some heads.
"""

import contextlib
import inspect
import sys
from functools import partial
from typing import Any

import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from ...core.inputs import validated_inputs
from ...integrations.seam import replaced
from ...session.settings import Settings
from ..hook import SLOT
from ..layouts import INTERLEAVED
from ..patch import Override, patch
from ..wrappers import pass_inputs

_INTERLEAVED = (
    "Raylight spreads this model's text among its picture's tokens, so attention stays dense."
)
#: With other values than these, or with any of the extras, a call stays with xFuser.
_PLAIN = {"dropout_p": 0, "causal": False, "window_size": (-1, -1), "return_attn_probs": False}
_EXTRAS = ("joint_tensor_key", "alibi_slopes", "attn_layer")
#: What takes the patch off, and the reports since it was put on. A worker has one model.
_undo, _reports = contextlib.ExitStack(), list[dict[str, Any]]()


def install(model: Any, settings: dict[str, Any]) -> None:
    """The worker holds on to its own `ModelPatcher`, so that borrows from the patched clone."""
    remove(model)
    clone = patch(model, Settings(**settings), on_report=_reports.append)
    override = clone.model_options["transformer_options"][SLOT]
    clone.add_wrapper("apply_model", partial(_around_pass, override))
    for name in ("model_options", "wrappers"):
        _undo.enter_context(replaced(model, name, getattr(clone, name)))


def remove(model: Any) -> dict[str, Any] | None:
    _undo.close()
    report = _reports[-1] if _reports else None
    _reports.clear()
    return report


def _around_pass(override: Override, executor: Any, /, *args: Any, **kwargs: Any) -> Any:
    options = pass_inputs(*args, **kwargs).get("transformer_options", {})
    with contextlib.ExitStack() as patches:
        for layer in _xfuser_layers() if options.get(SLOT) is override else ():
            attend = partial(_attend, override, options, layer)
            patches.enter_context(
                replaced(layer, "ring_attn_fn", partial(attend, layer.ring_attn_fn))
            )
        return executor(*args, **kwargs)


def _xfuser_layers() -> list[Any]:
    """Each of Raylight's model files makes one when it is imported, and keeps it in a closure."""
    files = (x for name, x in sys.modules.copy().items() if name.startswith("raylight."))
    functions = (vars(file).get("xfuser_optimized_attention") for file in files)
    held = (
        inspect.getclosurevars(x).nonlocals.values() for x in functions if inspect.isfunction(x)
    )
    return list({id(x): x for each in held for x in each if hasattr(x, "ring_attn_fn")}.values())


def _attend(
    override: Override, options: dict[str, Any], layer: Any, own: Any,
    q: Tensor, k: Tensor, v: Tensor, **rest: Any,
) -> Any:  # fmt: skip
    """q, k and v are [batch, tokens, heads, dim]."""
    if any(rest.get(name, plain) not in (plain, None) for name, plain in _PLAIN.items()) or any(
        rest.get(name) is not None for name in _EXTRAS
    ):
        return own(q, k, v, **rest)

    def xfuser(q: Tensor, k: Tensor, v: Tensor, *_: Any, **options: Any) -> Any:
        out = own(*(x.transpose(1, 2) for x in (q, k, v)), **rest)
        return out.transpose(1, 2) if options["skip_output_reshape"] else out.flatten(2)

    xfuser.__name__ = f"xfuser {rest.get('attn_type')}"
    vars(xfuser)["title"] = "Raylight's own attention"
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    ranks, padding = dist.get_world_size(layer.ulysses_pg), 0
    if ranks > 1 and override.layouts.may_hold_text(validated_inputs(q, k, v)):
        options = options | {INTERLEAVED: True}
        if override.session.policy.allows_sparsity:
            override.session.statistics.note(_INTERLEAVED)
    elif q.shape[2] == k.shape[2]:
        padding = _padding(override, options, ranks, q, k, v)
        q, k, v = (x[:, :, : x.shape[2] - padding] for x in (q, k, v))
    layout = {"skip_reshape": True, "skip_output_reshape": False}
    out = override(
        xfuser, q, k, v, q.shape[1], scale=rest.get("softmax_scale"), transformer_options=options,
        **layout,
    ).unflatten(2, (q.shape[1], -1))  # fmt: skip
    return F.pad(out, (0, 0, 0, 0, 0, padding)) if padding else out


def _padding(override: Override, options: dict[str, Any], ranks: int, *qkv: Tensor) -> int:
    """Raylight pads the tokens to a multiple of the ranks, with no mask. Fewer tokens than ranks
    after the visual ones can be nothing else."""
    for padding in range(ranks):
        call = validated_inputs(*(x[:, :, : x.shape[2] - padding] for x in qkv))
        if (layout := override.layouts.find(call, options)) and layout.stop == call.seqlen_k:
            return padding
    return 0
