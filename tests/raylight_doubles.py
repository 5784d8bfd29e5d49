"""ComfyUI's models with their self-attention over xfuser's real Ulysses, as Raylight has them.

They follow raylight at c049571, and with `is_later` at 35344ab. Only attention is split here.
"""

import contextlib
import sys
from types import ModuleType
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
from host_doubles import sdpa
from in_comfyui import SLOT
from later_comfyui import Container, hooked


class Dispatcher:
    """Cuts the padding off the keys, and gives the call to a node's processor if there is one."""

    def __init__(self, layer):
        def dispatch(q, k, v, **rest):
            call = q, k[:, : self.length], v[:, : self.length]
            out = self._dense_ring_attn_fn(*call, **rest)
            return out if self.processor is None else self.processor(out)

        self._dense_ring_attn_fn, layer.ring_attn_fn = layer.ring_attn_fn, dispatch


def ulysses(is_later):
    """What each of Raylight's model files makes, and its layer."""
    from xfuser.core.long_ctx_attention.hybrid.attn_layer import xFuserLongContextAttention
    from yunchang.kernels import AttnType

    def attention(q, k, v, heads, length, transformer_options, **_):
        if is_later:
            dispatcher.length = length
            dispatcher.processor = transformer_options.get("raylight_inner_attention")
        return layer(None, *(x.transpose(1, 2) for x in (q, k, v))).flatten(2)

    layer = xFuserLongContextAttention(attn_type=AttnType.TORCH_FLASH)
    layer.ring_attn_fn = lambda q, k, v, **_: sdpa(q, k, v)  # yunchang's kernels need a GPU
    dispatcher = Dispatcher(layer) if is_later else None
    return attention, layer


@contextlib.contextmanager
def spread(module, seam="early", change=lambda file, layer: None):
    """Split the long calls of this file of ComfyUI's. The seams are:

    early: the padding has no mask.
    later: the dispatcher stands between the exchanges.
    hooked: also, Ulysses is within ComfyUI's hook, as for MiniMax H3.
    unsplit: also, nothing is split if the options hold an override, as for PAN2 and Flux 3.
    """

    def attention(q, k, v, heads, transformer_options, skip_reshape=False, **options):
        length = q.shape[-2]
        is_owned = seam == "unsplit" and SLOT in transformer_options
        if length < 256 or length != k.shape[-2] or is_owned:
            given = {"transformer_options": transformer_options, "skip_reshape": skip_reshape}
            return own(q, k, v, heads, **given | options)
        if not skip_reshape:
            q, k, v = (x.unflatten(2, (heads, -1)).transpose(1, 2) for x in (q, k, v))
        padded = (F.pad(x, (0, 0, 0, length % 2), value=1) for x in (q, k, v))
        shares = (x.chunk(2, 2)[dist.get_rank()] for x in padded)
        out = function(
            *(map(Container, shares) if seam == "hooked" else shares), heads, length=length,
            skip_reshape=True, transformer_options=transformer_options,
        )  # fmt: skip
        dist.all_gather(outs := [torch.empty_like(out) for _ in range(2)], out.contiguous())
        return torch.cat(outs, 1)[:, :length]

    own, file = module.optimized_attention, ModuleType("raylight.model")
    function, layer = ulysses(seam != "early")
    function = file.xfuser_optimized_attention = hooked(function) if seam == "hooked" else function
    change(file, layer)
    sys.modules[file.__name__] = file
    with mock.patch.object(module, "optimized_attention", attention):
        yield
    del sys.modules[file.__name__]
