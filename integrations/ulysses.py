"""Undo what sequence parallelism does to the order of the tokens.

After Ulysses' exchange a rank has a few heads of every rank's share, one share after another. Each
may hold text and padding. Nothing here communicates, so no rank can fall out of step.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ..core.blocks import cdiv
from ..core.device import upload
from ..core.layout import Layout, Span

RING = (
    "Ring attention merges partial results by their log-sum-exp, which Attention Pilot's backends "
    "do not return, so the model runs unchanged. Use Ulysses alone."
)
#: Takes q, k, v, the mask and the layout.
Attend = Callable[[Tensor, Tensor, Tensor, Tensor | None, Layout], Tensor]


@dataclass(frozen=True)
class Sharding:
    """How a forward pass's self-attention is spread. One rank is no parallelism."""

    visual: int
    #: Whether each share has its text first or last. None if self-attention has no text.
    text_first: bool | None
    ranks: int = 1
    #: Whether the engine pads the visual tokens to a multiple of the ranks, with no mask. If it
    #: does not, the first ranks have one token more.
    pads: bool = False
    #: How many of the visual tokens, at either end, are not the image or video being made.
    before: int = 0
    after: int = 0
    #: Which of those are visual references, counted without the text. The others stay dense.
    references: tuple[Span, ...] = ()
    #: Whether the tokens `before` are only among the keys, as with a KV cache.
    is_cached: bool = False

    @property
    def _padded(self) -> int:
        return cdiv(self.visual, self.ranks) * self.ranks if self.pads else self.visual

    def fits(self, q: Tensor, k: Tensor, mask: Tensor | None) -> bool:
        """Whether the call is self-attention over these tokens, and any text."""
        text = k.shape[2] - self._padded
        if self.is_cached:
            return self.ranks == 1 and text >= 0 and q.shape[2] == k.shape[2] - self.before
        return (
            (text == 0 or (text > 0 and self.text_first is not None))
            and (mask is None or self.ranks == 1 or mask.shape[-2:] == (1, k.shape[2]))
            # xDiT may give each rank all the text. Its queries then arrive once from each.
            and q.shape[2] in (k.shape[2], self._padded + self.ranks * text)
        )

    def attend(
        self, attend: Attend, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None
    ) -> Tensor:
        """A call that fits, with its visual tokens in one run and without the padding."""
        padded, visual, is_repeated = self._padded, self.visual, q.shape[2] != k.shape[2]
        text = k.shape[2] - padded
        start = text if self.text_first else 0
        references = tuple((start + first, start + stop) for first, stop in self.references)
        layout = Layout(start + self.before, start + visual - self.after, references=references)
        if self.is_cached:
            layout = Layout(start, layout.stop - self.before, keys=layout)
        if self.ranks == 1:
            return attend(q, k, v, mask, layout)
        if not text:
            mask = None if mask is None else mask[..., :visual]
            out = attend(q[:, :, :visual], k[:, :, :visual], v[:, :, :visual], mask, layout)
            return F.pad(out, (0, 0, 0, padded - visual)) if padded > visual else out
        queries, keys, back = (
            upload(order, q.device) for order in _orders(self, padded, text, is_repeated)
        )
        mask = None if mask is None else mask[..., keys]
        return attend(q[:, :, queries], k[:, :, keys], v[:, :, keys], mask, layout)[:, :, back]


@functools.lru_cache(8)
def _orders(
    sharding: Sharding, padded: int, text: int, is_repeated: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Where the tokens of one process lie among the queries and among the keys, and which of them
    each query is."""
    words = torch.arange(text) + (0 if sharding.text_first else sharding.visual)
    pictures = torch.arange(sharding.visual) + (text if sharding.text_first else 0)
    pictures = F.pad(pictures, (0, padded - sharding.visual), value=-1)

    def in_turn(word_shares: list[Tensor]) -> Tensor:
        shares = zip(word_shares, pictures.tensor_split(len(word_shares)), strict=True)
        return torch.cat(
            [x for share in shares for x in share[:: 1 if sharding.text_first else -1]]
        )

    def places(tokens: Tensor) -> Tensor:
        (real,) = torch.where(tokens >= 0)
        return torch.empty(text + sharding.visual, dtype=torch.long).scatter_(0, tokens[real], real)

    split = list(words.tensor_split(sharding.ranks))
    queries = in_turn([words] * sharding.ranks if is_repeated else split)
    keys = in_turn([words]) if is_repeated else queries
    return places(queries), places(keys), queries.clamp_min(0)
