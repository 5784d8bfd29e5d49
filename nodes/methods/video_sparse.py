"""The node for video sparse attention."""

from dataclasses import dataclass
from typing import Any

import torch.nn.functional as F
from comfy.model_management import cast_to_device
from comfy_api.latest import io

from ...core.inputs import AttentionInputs, Pattern
from ...files import load_gates
from ...patterns import VideoSparse
from ...patterns.checks import checked_density
from ...patterns.tiling import Triple
from ...session.settings import Place
from ..blocks import OUTSIDE
from . import folder
from .grid import NO_GRID, grid_of
from .schema import output, schema, share_input
from .trained import Trained

_TILES = {"4x4x4": (4, 4, 4), "4x4x8": (4, 4, 8), "4x8x8": (4, 8, 8)}


@dataclass(eq=False)
class VideoSparseMethod(Trained):
    title, branch, layer_name = "VSA", "coarse branch", "to_gate_compress"
    density: float
    tile: Triple

    def weight_shape(self, attention: Any, heads: int) -> tuple[int, int]:
        queries = getattr(attention, "q", None) or attention.qkv_proj
        return heads * attention.head_dim, queries.in_features

    def pattern(self, call: AttentionInputs, place: Place) -> Pattern | str:
        if (grid := grid_of(call)) is None:
            return NO_GRID
        if self.blocks is None:
            return VideoSparse(grid, self.density, self.tile)
        layer, hidden = self.blocks.now.layer, self.blocks.now.hidden
        if layer is None or hidden is None:
            return OUTSIDE
        # The weights come over for each call, so they take no GPU memory that ComfyUI counts on.
        rows = slice(place.heads.start * call.head_dim, place.heads.stop * call.head_dim)
        weight, bias = (
            None if x is None else cast_to_device(x[rows], hidden.device, None).to(hidden.dtype)
            for x in self.weights[layer]
        )
        assert weight is not None
        gate = F.linear(hidden, weight, bias).view(-1, call.seqlen_q, call.heads, call.head_dim)
        return VideoSparse(grid, self.density, self.tile, gate.transpose(1, 2))


class VideoSparseNode(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        inputs = [
            share_input(
                "density", 0.2,
                "The share of tiles that each tile attends: 1 less the model's VSA sparsity.",
            ),
            VideoSparseMethod.weights_input(),
            io.Combo.Input(
                "tile", options=list(_TILES), default="4x4x4", advanced=True,
                tooltip="Frames x rows x columns of a tile, in tokens, as the model was trained.",
            ),
        ]  # fmt: skip
        return schema(
            "VideoSparse", "Video Sparse (VSA)",
            "Each tile of the video attends its best tiles. For models trained with VSA.",
            ["vsa", "fastwan", "fastvideo"], inputs,
        )  # fmt: skip

    @classmethod
    def fingerprint_inputs(cls, weights: str | None = None, **_: Any) -> object:
        return folder.fingerprint(weights)

    @classmethod
    def execute(cls, density: float, weights: str, tile: str) -> io.NodeOutput:
        checked_density(density)
        return output(VideoSparseMethod(density, _TILES[tile], **Trained.read(weights, load_gates)))
