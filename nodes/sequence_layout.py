"""The order of the tokens in one forward pass, and the layout that it gives each call."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from ..core.inputs import AttentionInputs
from ..core.layout import NO_VISUAL_TOKENS, Layout, Span

Grid = tuple[int, int, int]
Options = Mapping[str, Any]
#: In `transformer_options`: how many of a call's last tokens may be padding that a host has added.
PADDING = "attention_pilot_padding"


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
    #: The visual references, counted from the first visual token. A call may lack them all.
    references: tuple[Span, ...] = ()

    @property
    def tokens(self) -> int:
        return math.prod(self.grid)

    def with_references(self, before: int = 0, after: int = 0, gap: int = 0) -> "SequenceLayout":
        """So many tokens on either side of the visual ones are references. `gap` other tokens lie
        in front of those after."""
        first = self.tokens + gap
        spans = (span for span in ((-before, 0), (first, first + after)) if span[0] < span[1])
        return replace(self, references=tuple(sorted((*self.references, *spans))))

    def with_given_frames(self, frames: int) -> "SequenceLayout":
        """The order in which the first frames are a reference, provided that others follow."""
        total, rows, columns = self.grid
        if frames >= total:
            return self
        given = frames * rows * columns
        return replace(
            self, grid=(total - frames, rows, columns), references=_moved(self.references, -given),
            before=None if self.before is None else self.before + given,
        ).with_references(before=given)  # fmt: skip

    def find(self, call: AttentionInputs, options: Options) -> Layout | None:
        # Only its length tells a call apart, so one that could be text or audio is taken for that.
        if call.seqlen_q > call.seqlen_k or call.seqlen_k in self.apart:
            return NO_VISUAL_TOKENS
        keys = self.among(call.seqlen_k)
        if call.seqlen_q == call.seqlen_k:
            return keys
        # A cache keeps the keys of the references at the end, which then need no queries.
        if self.joint and keys and keys.references == ((call.seqlen_q, call.seqlen_k),):
            return replace(keys, references=(), keys=keys)
        return NO_VISUAL_TOKENS

    def among(self, tokens: int) -> Layout | None:
        """The layout of a sequence of this length, if that fits."""
        spare = tokens - self.tokens - (self.before or 0) - (self.after or 0)
        if spare < 0 or (spare and None not in (self.before, self.after)):
            return None
        start = spare if self.before is None else self.before
        spans = _moved(self.references, start)
        fits = all(first >= 0 and stop <= tokens for first, stop in spans)
        return Layout(start, start + self.tokens, self.grid, spans if fits else ())

    def may_hold_text(self, call: AttentionInputs) -> bool:
        return self.joint


def _moved(spans: tuple[Span, ...], by: int) -> tuple[Span, ...]:
    return tuple((start + by, stop + by) for start, stop in spans)


@dataclass(frozen=True)
class GuidedLayout(SequenceLayout):
    """For LTX, which drops some of its guides' tokens. No shape shows how many."""

    #: The most that can follow the video.
    guides: int = 0

    def find(self, call: AttentionInputs, options: Options) -> Layout | None:
        left = call.seqlen_k - self.tokens - options.get(PADDING, 0)
        return SequenceLayout.find(
            self.with_references(after=min(self.guides, left)), call, options
        )


class PrefixedLayout(SequenceLayout):
    """The keys begin with a prefix that has no queries in the call. It counts as text."""

    def find(self, call: AttentionInputs, options: Options) -> Layout | None:
        queries, keys = self.among(call.seqlen_q), self.among(call.seqlen_k)
        if queries is None or keys is None or call.seqlen_q >= call.seqlen_k:
            return NO_VISUAL_TOKENS
        return replace(queries, keys=keys)


class UNetLayout(SequenceLayout):
    """Each level of a UNet has a grid of its own, which the block at work publishes."""

    def find(self, call: AttentionInputs, options: Options) -> Layout | None:
        rows, columns = options["activations_shape"][-2:]
        return SequenceLayout((1, rows, columns), apart=self.apart).find(call, options)


@dataclass(frozen=True)
class PackedLayout(SequenceLayout):
    """For MiniMax H3, whose own table of segments has the last word wherever it is published."""

    #: What the table adds up to. For a call of another length, the model has made another.
    length: int = 0

    def following(self, table: Any) -> "PackedLayout":
        if table is None:
            return self
        start, stop = next(each[:2] for each in table.segments if each[2] == "video")
        # Keyframes, and reference images and videos. The sound of a reference has its own kind.
        spans = tuple(each[:2] for each in table.segments if each[2] in ("cond", "ref_img"))
        references = _moved(spans, -start) if stop - start == self.tokens else ()
        return replace(
            self, after=table.seq_len - stop, references=references, length=table.seq_len
        )

    def find(self, call: AttentionInputs, options: Options) -> Layout | None:
        order = self.following(options.get("minimax_h3_layout"))
        if call.seqlen_k != order.length:
            order = replace(order, references=())
        return SequenceLayout.find(order, call, options)


@dataclass(frozen=True)
class ListedLayout(TokenOrder):
    """For a model that attends a part at a time. Calls that are not listed stay dense."""

    #: By the numbers of queries and of keys.
    calls: Mapping[tuple[int, int], Layout]
    apart: tuple[int, ...] = ()
    joint: bool = True

    def find(self, call: AttentionInputs, options: Options) -> Layout | None:
        if call.seqlen_k in self.apart:
            return NO_VISUAL_TOKENS
        return self.calls.get((call.seqlen_q, call.seqlen_k), NO_VISUAL_TOKENS)

    def may_hold_text(self, call: AttentionInputs) -> bool:
        return self.joint


@dataclass(frozen=True)
class CrossAttentionLayout(TokenOrder):
    """Only cross-attention, which has one of these numbers of keys, is told from other calls."""

    apart: tuple[int, ...]

    def find(self, call: AttentionInputs, options: Options) -> Layout | None:
        return NO_VISUAL_TOKENS if call.seqlen_k in self.apart else None


@dataclass(frozen=True)
class CachedVideoLayout(CrossAttentionLayout):
    """A chunk of the video attends all that has been made before it, and itself."""

    chunk: int

    def find(self, call: AttentionInputs, options: Options) -> Layout | None:
        if self.chunk == call.seqlen_q < call.seqlen_k and call.seqlen_k not in self.apart:
            return Layout(0, self.chunk, keys=Layout(0, call.seqlen_k))
        return super().find(call, options)


class DenseLayout(TokenOrder):
    """No call has a run of visual tokens that is known among its queries and its keys."""

    def find(self, call: AttentionInputs, options: Options) -> Layout | None:
        return NO_VISUAL_TOKENS
