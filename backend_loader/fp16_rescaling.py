"""Keep large values from overflowing in other projects' fp16 kernels."""

from collections.abc import Callable

import torch
from torch import Tensor


def with_rescaled_v(v: Tensor, attend: Callable[[Tensor], Tensor]) -> Tensor:
    """`attend(v)` for a kernel that holds v, or sums a tile of it, in fp16.

    v is divided by a power of two until no sum of 128 values can overflow, and the output is
    multiplied by the same, which loses nothing. Ordinary values are divided by 1.
    """
    largest = torch.linalg.vector_norm(v, torch.inf).float()
    factor = (largest / 256).clamp_min(1).log2().ceil().exp2().to(v.dtype)
    return attend(v / factor) * factor
