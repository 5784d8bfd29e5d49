"""The order of the tokens in one forward pass, and the layout that it gives each call."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from ..core.call import Call
from ..core.layout import NO_PICTURE, Layout

Grid = tuple[int, int, int]
Options = Mapping[str, Any]


@dataclass(frozen=True)
class Order:
    """Self-attention runs over `before` other tokens, then the picture, then `after` others.

    One of the two counts may be None, which stands for whatever is left of the call.
    """

    grid: Grid
    before: int | None = 0
    after: int | None = 0
    #: The lengths of the sequences that are kept apart from the picture, such as text or audio.
    apart: tuple[int, ...] = ()

    def with_given_frames(self, frames: int) -> "Order":
        """The order in which the first frames are a reference, provided that others follow."""
        total, rows, columns = self.grid
        if frames >= total:
            return self
        before = None if self.before is None else self.before + frames * rows * columns
        return replace(self, grid=(total - frames, rows, columns), before=before)

    def find(self, call: Call, options: Options) -> Layout | None:
        # Only its length tells a call apart, so one that could be text or audio is taken for that.
        if call.queries != call.keys or call.keys in self.apart:
            return NO_PICTURE
        picture = math.prod(self.grid)
        spare = call.keys - picture - (self.before or 0) - (self.after or 0)
        if spare < 0 or (spare and None not in (self.before, self.after)):
            return None
        start = spare if self.before is None else self.before
        return Layout(start, start + picture, self.grid)


class UNetOrder(Order):
    """Each level of a UNet has a grid of its own, which the block at work publishes."""

    def find(self, call: Call, options: Options) -> Layout | None:
        rows, columns = options["activations_shape"][-2:]
        return Order((1, rows, columns), apart=self.apart).find(call, options)


class PackedOrder(Order):
    """For MiniMax H3, whose own table of segments has the last word wherever it is published."""

    def following(self, table: Any) -> "PackedOrder":
        if table is None:
            return self
        stop = next(stop for _, stop, kind in table.segments if kind == "video")
        return replace(self, after=table.seq_len - stop)

    def find(self, call: Call, options: Options) -> Layout | None:
        return Order.find(self.following(options.get("minimax_h3_layout")), call, options)


class CachedOrder(Order):
    """A part of the video attends keys cached from other parts, which no layout describes."""

    def find(self, call: Call, options: Options) -> Layout | None:
        return NO_PICTURE if call.keys in self.apart else None
