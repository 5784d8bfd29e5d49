"""Carry a layer's token orders to its next calls, whose tokens have hardly moved."""

from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from ..core.device import download, upload
from ..core.inputs import AttentionInputs

Pair = tuple[Tensor, Tensor]

#: Orders wait on the CPU, in 16 bits. Longer calls spend too little on grouping to need them.
_MOST_TOKENS = 1 << 16
_MOST_BYTES = 6 << 20


class PermutationCache:
    """Any order gives a valid result. An old one only needs more blocks for the same error."""

    def __init__(self) -> None:
        self._kept: dict[Hashable, Callable[[], Tensor]] = {}
        self._age = 0
        self._given_up = False

    def suit(self, call: AttentionInputs) -> bool:
        size = 2 * call.q.shape[0] * call.heads * (call.seqlen_q + call.seqlen_k)
        short = max(call.seqlen_q, call.seqlen_k) <= _MOST_TOKENS
        return short and size <= _MOST_BYTES and not self._given_up

    def begin(self, lifetime: int) -> None:
        """Count a call. Orders last `lifetime` calls, the one that made them included."""
        self._age += bool(self._kept)
        if self._age >= lifetime:
            self.forget()

    def give_up(self) -> bool:
        """For a call whose error was far off. True if its orders were old, and so the cause: the
        layer sees other tokens each time, as under context windows."""
        if not self._age:
            return False
        self._given_up = True
        self.forget()
        return True

    def forget(self) -> None:
        self._kept, self._age = {}, 0

    def recall(self, call: AttentionInputs, first_head: int) -> Pair | None:
        """The orders of queries and keys for the heads of `call`, which start at `first_head`."""
        if (kept := self._kept.get((first_head, call.q.shape, call.seqlen_k))) is None:
            return None
        both = upload(kept(), call.q.device).int()
        return both[:, :, : call.seqlen_q], both[:, :, -call.seqlen_k :]

    def keep(self, call: AttentionInputs, first_head: int, orders: Pair) -> None:
        # Unless the keys' order starts at a multiple of 16 bytes, its reader is compiled again.
        gap = orders[0].new_zeros((*call.q.shape[:2], -call.seqlen_q % 4))
        both = torch.cat([orders[0], gap, orders[1]], 2).to(torch.uint16)
        self._kept[first_head, call.q.shape, call.seqlen_k] = download(both)
