"""Split a call's heads to bound its scratch memory."""

from collections.abc import Iterator

from .blocks import cdiv
from .inputs import AttentionInputs


def head_groups(call: AttentionInputs, parts: int) -> Iterator[slice]:
    """The query heads in about this many equal slices, none of which splits a key head."""
    return head_slices(call, cdiv(call.k.shape[1], max(1, parts)) * call.gqa_ratio)


def head_slices(call: AttentionInputs, step: int) -> Iterator[slice]:
    """The query heads, `step` at a time."""
    for first in range(0, call.heads, step):
        yield slice(first, min(first + step, call.heads))
