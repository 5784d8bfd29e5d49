"""The order of the tokens in one forward pass, and the layout that it gives each call."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from ..core.inputs import AttentionInputs
from ..core.layout import NO_VISUAL_TOKENS, Layout

Grid = tuple[int, int, int]
Options = Mapping[str, Any]


class TokenOrder(ABC):
    @abstractmethod
    def find(self, call: AttentionInputs, options: Options) -> Layout | None:
        """The call's layout, or None if that is unknown."""

    def may_hold_text(self, call: AttentionInputs) -> bool:
        """Whether there could be text in a call whose layout is unknown."""
        return False


@dataclass(frozen=True)
class SequenceLayout(TokenOrder):
    """Self-attention runs over `before` other tokens, then the visual ones, then `after` others.

    One of the two counts may be None, which stands for whatever is left of the call.
    """

    grid: Grid
    before: int | None = 0
    after: int | None = 0
    #: The lengths of the sequences that are kept apart from the visual one: text or audio.
    apart: tuple[int, ...] = ()
    #: False where text enters by cross-attention alone.
    joint: bool = True

    def with_given_frames(self, frames: int) -> "SequenceLayout":
        """The order in which the first frames are a reference, provided that others follow."""
        total, rows, columns = self.grid
        if frames >= total:
            return self
        before = None if self.before is None else self.before + frames * rows * columns
        return replace(self, grid=(total - frames, rows, columns), before=before)

    def find(self, call: AttentionInputs, options: Options) -> Layout | None:
        # Only its length tells a call apart, so one that could be text or audio is taken for that.
        if call.seqlen_q != call.seqlen_k or call.seqlen_k in self.apart:
            return NO_VISUAL_TOKENS
        visual = math.prod(self.grid)
        spare = call.seqlen_k - visual - (self.before or 0) - (self.after or 0)
        if spare < 0 or (spare and None not in (self.before, self.after)):
            return None
        start = spare if self.before is None else self.before
        return Layout(start, start + visual, self.grid)

    def may_hold_text(self, call: AttentionInputs) -> bool:
        return self.joint


class UNetLayout(SequenceLayout):
    """Each level of a UNet has a grid of its own, which the block at work publishes."""

    def find(self, call: AttentionInputs, options: Options) -> Layout | None:
        rows, columns = options["activations_shape"][-2:]
        return SequenceLayout((1, rows, columns), apart=self.apart).find(call, options)


class PackedLayout(SequenceLayout):
    """For MiniMax H3, whose own table of segments has the last word wherever it is published."""

    def following(self, table: Any) -> "PackedLayout":
        if table is None:
            return self
        stop = next(stop for _, stop, kind in table.segments if kind == "video")
        return replace(self, after=table.seq_len - stop)

    def find(self, call: AttentionInputs, options: Options) -> Layout | None:
        return SequenceLayout.find(self.following(options.get("minimax_h3_layout")), call, options)


@dataclass(frozen=True)
class CrossAttentionLayout(TokenOrder):
    """Only cross-attention, which has one of these numbers of keys, is told from other calls."""

    apart: tuple[int, ...]

    def find(self, call: AttentionInputs, options: Options) -> Layout | None:
        return NO_VISUAL_TOKENS if call.seqlen_k in self.apart else None


class DenseLayout(TokenOrder):
    """No call has one run of visual tokens that is the same among its queries and its keys."""

    def find(self, call: AttentionInputs, options: Options) -> Layout | None:
        return NO_VISUAL_TOKENS
