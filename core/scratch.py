"""Split a call's heads to bound its scratch memory."""

from collections.abc import Iterator

from .blocks import cdiv
from .call import Call


def head_groups(call: Call, parts: int) -> Iterator[slice]:
    """The query heads in about this many equal slices, none of which splits a key head."""
    return head_slices(call, cdiv(call.k.shape[1], max(1, parts)) * call.group)


def head_slices(call: Call, step: int) -> Iterator[slice]:
    """The query heads, `step` at a time."""
    for first in range(0, call.heads, step):
        yield slice(first, min(first + step, call.heads))
