"""Which blocks of the attention matrix are computed."""

from dataclasses import dataclass

from torch import Tensor


def cdiv(length: int, block: int) -> int:
    """The number of blocks that cover `length`."""
    return -(-length // block)


def heads_of(tensor: Tensor, heads: slice) -> Tensor:
    """Some heads of a [batch, heads|1, ...] tensor; a broadcast head axis stays as it is."""
    return tensor if tensor.shape[1] == 1 else tensor[:, heads]


@dataclass(frozen=True)
class BlockMask:
    """`kept` is bool [batch|1, heads|1, query blocks, key blocks]. Last blocks may be short."""

    kept: Tensor
    block_size: tuple[int, int]
    #: fp32 [batch, heads, query blocks, n], added to the scores of the first n keys (whole blocks).
    bias: Tensor | None = None

    def for_heads(self, heads: slice) -> "BlockMask":
        bias = None if self.bias is None else self.bias[:, heads]
        return BlockMask(heads_of(self.kept, heads), self.block_size, bias)

    def split(self, block_size: tuple[int, int], queries: int, keys: int) -> Tensor:
        """The same mask over smaller blocks, whose sides must divide this mask's."""
        kept = self.kept
        for axis, old, new, length in zip(
            (2, 3), self.block_size, block_size, (queries, keys), strict=True
        ):
            if old != new:
                kept = kept.repeat_interleave(old // new, axis).narrow(axis, 0, cdiv(length, new))
        return kept
