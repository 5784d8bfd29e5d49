"""What the kernels compute, in plain PyTorch. Runs on any device, in bounded memory."""

from .attention import (
    OUT_OF_REACH,
    additive,
    attend,
    block_bias,
    head_errors,
    relative_error,
)
from .selection import block_means, keep_highest

__all__ = [
    "OUT_OF_REACH", "additive", "attend", "block_bias", "block_means",
    "head_errors", "keep_highest", "relative_error",
]  # fmt: skip
