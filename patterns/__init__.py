"""Patterns decide which blocks of the attention matrix matter."""

from ..core.inputs import Pattern
from .chunk_aware import ChunkAware
from .flash_vsr import FlashVSR
from .grouped import Grouped
from .sliding_tile import SlidingTile
from .sparge import Sparge
from .sparge_tuner import SpargeTuner
from .sparse_linear import SparseLinear
from .top_k import TopK
from .video_sparse import VideoSparse

__all__ = [
    "ChunkAware",
    "FlashVSR",
    "Grouped",
    "Pattern",
    "SlidingTile",
    "Sparge",
    "SpargeTuner",
    "SparseLinear",
    "TopK",
    "VideoSparse",
]
