"""In a Raylight worker: the main node's patch, and a way to it from inside Ulysses.

A worker that has a share of the tokens must not have the override in its options. Raylight hands an
override that share, before the exchange; or it sees one, and runs the whole model on every rank. So
calls come only from the kernel's place between xFuser's two exchanges, which has all tokens of some
heads.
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
from ...integrations.raylight import KNOWN
from ...integrations.seam import Declined, UnknownSeam, replaced
from ...integrations.ulysses import RING
from ...session.settings import Settings
from ..hook import SLOT
from ..layouts import INTERLEAVED
from ..original import Original
from ..patch import Override, patch
from ..sequence_layout import PADDING
from ..wrappers import pass_inputs

_INTERLEAVED = (
    "Raylight spreads this model's text among its picture's tokens, so attention stays dense."
)
_INNER_ATTENTION = (
    "Another node, such as Raylight's SLA node, has chosen this model's attention, so Attention "
    "Pilot stood aside."
)
#: The keywords that xFuser gives its kernel. These say nothing of what is to be computed.
_INERT = {"softmax_scale", "deterministic", "group", "attn_type"}
#: With other values than these, or with any other keyword that is set, a call stays with xFuser.
_PLAIN = {
    "dropout_p": 0, "causal": False, "window_size": (-1, -1), "return_attn_probs": False,
    "joint_strategy": "none",
}  # fmt: skip
#: What takes the patch off, and the reports since it was put on. A worker has one model.
_undo, _reports = contextlib.ExitStack(), list[dict[str, Any]]()


def install(model: Any, settings: dict[str, Any]) -> None:
    """The worker holds on to its own `ModelPatcher`, so that borrows from the patched clone."""
    remove(model)
    earlier = model.model_options["transformer_options"].get(SLOT)
    clone = patch(model, Settings(**settings), on_report=_reports.append)
    override = clone.model_options["transformer_options"][SLOT]
    clone.add_wrapper("apply_model", partial(_around_pass, override, earlier))
    for name in ("model_options", "wrappers"):
        _undo.enter_context(replaced(model, name, getattr(clone, name)))


def remove(model: Any) -> dict[str, Any] | None:
    _undo.close()
    report = _reports[-1] if _reports else None
    _reports.clear()
    return report


def _around_pass(
    override: Override, earlier: Any, executor: Any, /, *args: Any, **kwargs: Any
) -> Any:
    inputs, layers = pass_inputs(*args, **kwargs), _xfuser_layers()
    options = inputs.get("transformer_options", {})
    if options.get(SLOT) is not override or not (layers or _has_a_share()):
        return executor(*args, **kwargs)
    options = {key: value for key, value in options.items() if key != SLOT}
    options |= {} if earlier is None else {SLOT: earlier}
    try:
        if options.get("raylight_inner_attention") is not None:
            raise Declined(_INNER_ATTENTION)
        if not layers:
            raise UnknownSeam("Raylight", KNOWN, "no Ulysses layer was found")
        kernels = [(layer, *_kernel_of(layer)) for layer in layers]
    except Declined as reason:
        kernels = []
        override.stand_aside(str(reason))
    with contextlib.ExitStack() as patches:
        for layer, owner, name in kernels:
            attend = partial(_attend, override, options, layer, getattr(owner, name))
            patches.enter_context(replaced(owner, name, attend))
        inputs["transformer_options"] = options
        return executor(inputs.pop("x"), inputs.pop("t"), **inputs)


def _has_a_share() -> bool:
    xfuser = sys.modules.get("xfuser.core.distributed")
    is_parallel = xfuser is not None and xfuser.model_parallel_is_initialized()
    return bool(xfuser and is_parallel and xfuser.get_sequence_parallel_world_size() > 1)


def _held_by(function: Any) -> list[Any]:
    function = inspect.unwrap(function)
    is_plain = inspect.isfunction(function)
    return [*inspect.getclosurevars(function).nonlocals.values()] if is_plain else []


def _xfuser_layers() -> list[Any]:
    """Each of Raylight's model files makes one when it is imported, and keeps it in a closure."""
    files = (x for name, x in sys.modules.copy().items() if name.startswith("raylight."))
    held = (_held_by(vars(file).get("xfuser_optimized_attention")) for file in files)
    return list({id(x): x for each in held for x in each if hasattr(x, "ring_attn_fn")}.values())


def _kernel_of(layer: Any) -> tuple[Any, str]:
    """The attribute that holds the layer's kernel. Raylight's dispatcher, which leaves out padded
    keys, stays in front of it. Any other wrapper may do more than attention."""
    if dist.get_world_size(layer.ring_pg) > 1:
        raise Declined(RING)
    for each in _held_by(layer.ring_attn_fn):
        if hasattr(each, "_dense_ring_attn_fn"):
            return each, "_dense_ring_attn_fn"
    if not inspect.isfunction(layer.ring_attn_fn) or layer.ring_attn_fn.__closure__:
        raise UnknownSeam("Raylight", KNOWN, "something has wrapped xFuser's kernel")
    return layer, "ring_attn_fn"


def _attend(
    override: Override, options: dict[str, Any], layer: Any, own: Any,
    q: Tensor, k: Tensor, v: Tensor, *args: Any, **rest: Any,
) -> Any:  # fmt: skip
    """q, k and v are [batch, tokens, heads, dim]."""
    given = ((name, x) for name, x in rest.items() if x is not None and name not in _INERT)
    if args or any(name not in _PLAIN or x != _PLAIN[name] for name, x in given):
        return own(q, k, v, *args, **rest)

    def xfuser(q: Tensor, k: Tensor, v: Tensor, *_: Any, **options: Any) -> Any:
        out = own(*(x.transpose(1, 2) for x in (q, k, v)), **rest)
        return out.transpose(1, 2) if options["skip_output_reshape"] else out.flatten(2)

    name = f"xfuser {getattr(own, '__name__', '')} {rest.get('attn_type')}"
    original = Original(xfuser, None, name, "Raylight's own attention")
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    ranks, padding = dist.get_world_size(layer.ulysses_pg), 0
    if q.shape[2] == k.shape[2]:
        options = options | {PADDING: ranks - 1}
    if ranks > 1 and override.layouts.has_text_apart(validated_inputs(q, k, v)):
        options = options | {INTERLEAVED: True}
        if override.session.policy.allows_sparsity:
            override.session.statistics.note(_INTERLEAVED)
    elif padding := _padding(override, options, ranks, q, k, v):
        q, k, v = (x[:, :, : q.shape[2] - padding] for x in (q, k, v))
    hooked = {
        "scale": rest.get("softmax_scale"), "transformer_options": options,
        "skip_reshape": True, "skip_output_reshape": False,
    }  # fmt: skip
    out = override.compute(original, (q, k, v, q.shape[1]), hooked)
    out = (xfuser(q, k, v, **hooked) if out is None else out).unflatten(2, (q.shape[1], -1))
    return F.pad(out, (0, 0, 0, 0, 0, padding)) if padding else out


def _padding(
    override: Override, options: dict[str, Any], ranks: int, q: Tensor, k: Tensor, v: Tensor
) -> int:
    """Raylight pads self-attention's tokens to a multiple of the ranks. Later versions cut the
    padding off the keys. In earlier ones, fewer tokens than ranks after the visual ones and their
    references can be nothing else."""
    cut = q.shape[2] - k.shape[2]
    fitting = {}
    for padding in (each for each in range(ranks) if cut in (0, each)):
        call = validated_inputs(*(x[:, :, : q.shape[2] - padding] for x in (q, k, v)))
        layout = override.layouts.find(call, options)
        if layout and layout.tokens and (cut or layout.spans[-1][1] == call.seqlen_k):
            fitting[padding] = layout.sparse_tokens
    # References are named only at the length that they account for.
    return max(fitting, key=fitting.__getitem__, default=0)
