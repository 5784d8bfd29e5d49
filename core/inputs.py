"""One attention call, and the interface through which a pattern makes it sparse."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from .blocks import BlockMask, heads_of
from .choices import Precision, Quality
from .layout import Layout
from .torch_private import is_forward_ad_enabled

_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class Pattern(ABC):
    """Decides which blocks of a call are computed."""

    block_size: tuple[int, int]
    #: The share of blocks kept, where that is known without looking at the data.
    density: float | None
    #: Whether `arrange` changes the tokens, rather than only masking them.
    reorders = False

    def why_unsupported(self, call: "AttentionInputs") -> str | None:
        """Why the pattern does not apply to this call, which then runs dense."""
        return None

    @abstractmethod
    def arrange(self, call: "AttentionInputs", heads: slice, fused: bool) -> "PreparedInputs":
        """What to compute for these query heads. `fused` says that Triton kernels may be used."""

    def for_heads(self, heads: slice) -> "Pattern":
        """The pattern for a call of only these query heads. Per-head settings must follow."""
        return self

    def compute(
        self, call: "AttentionInputs", attend: Callable[["AttentionInputs"], Tensor]
    ) -> Tensor:
        """The call's result. A method that is more than a choice of blocks overrides this, and
        has `attend` compute the calls that it is made of, on whichever backend suits each."""
        return attend(call)


@dataclass(frozen=True)
class PreparedInputs:
    """A call as a kernel takes it: plain tensors, and the blocks of them to compute."""

    call: "AttentionInputs"
    blocks: BlockMask | None
    #: [batch, heads, queries]: the row of the output that each query belongs in, if not its own.
    order: Tensor | None = None
    #: An `ops.quantise.Quantised`, if k and v were gathered straight into the INT8 tiles of the
    #: kernel that will compute them. The call's k and v then only give their shape.
    quantised: Any = None

    def as_call(self) -> "AttentionInputs":
        """The same for a backend, which then has no blocks left to choose."""
        pattern = None if self.blocks is None else Prepared(self.blocks, self.order, self.quantised)
        return replace(self.call, pattern=pattern, binding=True, layout=None)


class Prepared(Pattern):
    """The blocks that another pattern has chosen, among tokens that it has put in order."""

    density = None

    def __init__(self, blocks: BlockMask, order: Tensor | None, quantised: Any = None) -> None:
        self._blocks, self._order, self._quantised = blocks, order, quantised
        self.block_size, self.reorders = blocks.block_size, order is not None

    def for_heads(self, heads: slice) -> "Prepared":
        assert self._quantised is None, "its tiles are those of one launch"
        order = None if self._order is None else self._order[:, heads]
        return Prepared(self._blocks.for_heads(heads), order)

    def arrange(self, call: "AttentionInputs", heads: slice, fused: bool) -> PreparedInputs:
        own = self if heads == slice(0, call.heads) else self.for_heads(heads)
        return PreparedInputs(call.for_heads(heads), own._blocks, own._order, own._quantised)


@dataclass(frozen=True)
class AttentionInputs:
    """The arguments of one call. Build it with `validated_inputs`."""

    q: Tensor  # [batch, heads, queries, dim]
    k: Tensor  # [batch, kv_heads, keys, dim]
    v: Tensor
    scale: float
    #: The coarsest arithmetic that may compute it.
    precision: Precision = Precision.FULL
    mask: Tensor | None = None  # [batch|1, heads|1, queries|1, keys], bool or additive
    causal: bool = False
    pattern: Pattern | None = None
    #: False when only the pattern's density matters, so a backend may pick blocks its own way.
    binding: bool = True
    #: True when the caller wants the output laid out in memory as [batch, queries, heads, dim].
    tokens_first: bool = False
    #: None when every token may be approximated.
    layout: Layout | None = None
    #: False if the model forbids quantising or skipping anything in this call.
    may_approximate: bool = True
    #: How many keys a query sees on either side of its own, where the last query owns the last
    #: key. Only FlashAttention may be given such a call.
    window: tuple[int, int] | None = None

    @property
    def heads(self) -> int:
        return self.q.shape[1]

    @property
    def gqa_ratio(self) -> int:
        """Query heads per key head."""
        return self.q.shape[1] // self.k.shape[1]

    @property
    def seqlen_q(self) -> int:
        return self.q.shape[2]

    @property
    def seqlen_k(self) -> int:
        return self.k.shape[2]

    @property
    def head_dim(self) -> int:
        return self.q.shape[3]

    @property
    def masks_keys_only(self) -> bool:
        """Whether there is a mask that is the same for every query, as one for padding is."""
        return self.mask is not None and self.mask.shape[2] == 1

    @property
    def needs_grad(self) -> bool:
        """Or will: reentrant checkpointing first runs a block without gradients, inside the
        forward of an autograd function."""
        if not torch.is_grad_enabled():
            return not (torch.is_inference_mode_enabled() or is_forward_ad_enabled())
        return any(t is not None and t.requires_grad for t in (self.q, self.k, self.v, self.mask))

    @property
    def is_captured(self) -> bool:
        """Whether a CUDA graph is being recorded, so that nothing may wait for the GPU."""
        return self.q.is_cuda and torch.cuda.is_current_stream_capturing()

    @property
    def has_dense_tokens(self) -> bool:
        """Whether some tokens must not be approximated."""
        return self.sparse_tokens != (self.seqlen_q, self.seqlen_k)

    @property
    def sparse_tokens(self) -> tuple[int, int]:
        """How many of the queries, and of the keys, may be made sparse."""
        if self.layout is None:
            return self.seqlen_q, self.seqlen_k
        return self.layout.sparse_tokens, self.layout.of_keys.sparse_tokens

    @property
    def signature(self) -> Hashable:
        """All that the choice of a backend for the dense call depends on."""
        q, mask = self.q, None if self.mask is None else (self.mask.shape, self.mask.dtype)
        modes = (self.precision, self.causal, self.scale > 0, self.needs_grad, self.is_captured)
        return q.shape, self.k.shape, q.dtype, q.device, mask, modes

    @property
    def work(self) -> int:
        """The multiply-adds of the dense scores."""
        return self.q.numel() * self.seqlen_k

    def arranged(self, heads: slice | None = None, fused: bool = False) -> PreparedInputs:
        """What to compute for these query heads (default: all)."""
        heads = heads or slice(0, self.heads)
        if self.pattern is None:
            return PreparedInputs(self.for_heads(heads), None)
        return self.pattern.arrange(self, heads, fused)

    def for_heads(self, heads: slice) -> "AttentionInputs":
        """The dense call for these query heads, which must be whole groups."""
        if heads.stop - heads.start == self.heads:
            return self if self.pattern is None else replace(self, pattern=None)
        kv = slice(heads.start // self.gqa_ratio, heads.stop // self.gqa_ratio)
        mask = None if self.mask is None else heads_of(self.mask, heads)
        return replace(
            self, q=self.q[:, heads], k=self.k[:, kv], v=self.v[:, kv], mask=mask, pattern=None
        )

    def part(self, heads: slice) -> "AttentionInputs":
        """The same, with its pattern."""
        return replace(
            self.for_heads(heads), pattern=self.pattern and self.pattern.for_heads(heads)
        )

    def for_items(self, items: slice) -> "AttentionInputs":
        """The call for these items of the batch, whose pattern must fit any batch."""
        if items.stop - items.start == len(self.q):
            return self
        mask = self.mask if self.mask is None or len(self.mask) == 1 else self.mask[items]
        return replace(self, q=self.q[items], k=self.k[items], v=self.v[items], mask=mask)

    def ungrouped(self) -> tuple[Tensor, Tensor]:
        """k and v with one head for each query head."""
        if self.gqa_ratio == 1:
            return self.k, self.v
        return self.k.repeat_interleave(self.gqa_ratio, 1), self.v.repeat_interleave(
            self.gqa_ratio, 1
        )

    def empty_output(self) -> Tensor:
        if not self.tokens_first:
            return self.q.new_empty(self.q.shape)
        return self.q.new_empty(self.q.transpose(1, 2).shape).transpose(1, 2)


def validated_inputs(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    quality: Quality = Quality.EXACT,
    mask: Tensor | None = None,
    scale: float | None = None,
    causal: bool = False,
    layout: Layout | None = None,
) -> AttentionInputs:
    """Check the arguments of a dense call. Raises a ValueError that names what is wrong."""
    _check_tensors(q, k, v)
    if scale is None:
        scale = q.shape[3] ** -0.5
    elif isinstance(scale, bool) or not isinstance(scale, Real) or not abs(scale) < 1e38:
        raise ValueError(f"scale must be a finite number below 1e38, or None, not {scale!r}.")
    if mask is not None:
        mask = _checked_mask(mask, q, k.shape[2])
    if layout is not None:
        _check_layout(layout, q.shape[2], k.shape[2])
    return AttentionInputs(
        q, k, v, float(scale), quality.precision, mask, bool(causal),
        tokens_first=q.stride(1) < q.stride(2), layout=layout,
    )  # fmt: skip


def _check_layout(layout: Layout, queries: int, keys: int) -> None:
    if not isinstance(layout, Layout):
        raise ValueError(f"layout must be a Layout(start, stop) or None, not {layout!r}.")
    last_query, last_key = layout.spans[-1][1], layout.of_keys.spans[-1][1]
    if layout.keys is not None and (last_query > queries or last_key > keys):
        raise ValueError(
            f"A layout that stops at query {last_query} and at key {last_key} does not fit "
            f"{queries} queries and {keys} keys."
        )
    if layout.keys is None and layout.sparse_tokens and not last_query <= queries == keys:
        raise ValueError(
            f"A layout that stops at token {last_query} needs self-attention over at least that "
            f"many, not {queries} queries and {keys} keys."
        )


def _check_tensors(q: Tensor, k: Tensor, v: Tensor) -> None:
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        if not isinstance(tensor, Tensor):
            raise ValueError(f"{name} must be a tensor, not {type(tensor).__name__}.")
        if tensor.dim() != 4:
            raise ValueError(
                f"{name} must have the shape [batch, heads, tokens, dim], not {list(tensor.shape)}."
            )
    if not q.dtype == k.dtype == v.dtype:
        raise ValueError(f"q, k and v must share a dtype, not {q.dtype}, {k.dtype}, {v.dtype}.")
    if q.dtype not in _DTYPES:
        raise ValueError(f"The dtype must be float16, bfloat16, float32 or float64, not {q.dtype}.")
    if not q.device == k.device == v.device:
        raise ValueError(f"q, k and v must share a device, not {q.device}, {k.device}, {v.device}.")
    if k.shape != v.shape:
        raise ValueError(f"k and v must share a shape, not {list(k.shape)} and {list(v.shape)}.")
    if q.shape[0] != k.shape[0]:
        raise ValueError(f"q has batch size {q.shape[0]} but k has {k.shape[0]}.")
    if q.shape[3] != k.shape[3] or q.shape[3] == 0:
        raise ValueError(
            f"q and k must share a head dim above 0, not {q.shape[3]} and {k.shape[3]}."
        )
    if k.shape[1] == 0 or q.shape[1] % k.shape[1]:
        raise ValueError(
            f"q's {q.shape[1]} heads must be a multiple of k's {k.shape[1]}. "
            "Is the layout [batch, heads, tokens, dim]?"
        )


def _checked_mask(mask: Tensor, q: Tensor, keys: int) -> Tensor:
    if not isinstance(mask, Tensor):
        raise ValueError(f"mask must be a tensor or None, not {type(mask).__name__}.")
    if mask.dtype != torch.bool and mask.dtype not in _DTYPES:
        raise ValueError(f"mask must be bool or floating point (additive), not {mask.dtype}.")
    if mask.device != q.device:
        raise ValueError(f"mask is on the device {mask.device} but q is on {q.device}.")
    full = (*q.shape[:3], keys)
    shape = (1,) * (4 - mask.dim()) + tuple(mask.shape)
    if len(shape) > 4 or any(size not in (1, whole) for size, whole in zip(shape, full)):  # noqa: B905
        raise ValueError(
            f"mask of shape {list(mask.shape)} does not broadcast to "
            f"[batch, heads, queries, keys] = {list(full)}."
        )
    mask = mask[(None,) * (4 - mask.dim())]
    for axis in range(3):  # undo `expand`, so that a padding mask is recognised as one
        if mask.stride(axis) == 0 and mask.shape[axis] > 1 and not mask.requires_grad:
            mask = mask.narrow(axis, 0, 1)
    return mask.expand(-1, -1, -1, keys)
