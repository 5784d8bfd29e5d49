"""A small node for each published sparse method. Their output plugs into the `pattern` input."""

from comfy_api.latest import io

from .chunk_aware import ChunkAwareNode
from .flash_vsr import FlashVSRNode
from .sliding_tile import SlidingTileNode
from .sparge import SpargeNode
from .sparge_tuner import SpargeTunerNode
from .sparse_linear import SparseLinearNode
from .video_sparse import VideoSparseNode

NODES: list[type[io.ComfyNode]] = [
    SlidingTileNode,
    VideoSparseNode,
    SparseLinearNode,
    ChunkAwareNode,
    SpargeNode,
    SpargeTunerNode,
    FlashVSRNode,
]
