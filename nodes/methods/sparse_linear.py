"""The node for sparse-linear attention."""

from dataclasses import dataclass, replace
from typing import Any

from comfy_api.latest import io

from ...core.inputs import AttentionInputs, Pattern
from ...files import load_projections
from ...patterns import SparseLinear
from ...patterns.sparse_linear import FEATURES
from ...session.settings import Place
from ..blocks import OUTSIDE
from . import folder
from .schema import block_size_input, output, parse_block_size, schema, share_input
from .trained import Trained


@dataclass(eq=False)
class SparseLinearMethod(Trained):
    title, branch, layer_name = "SLA", "linear branch", "proj_l"
    plain: SparseLinear

    def weight_shape(self, attention: Any, heads: int) -> tuple[int, int]:
        return attention.head_dim, attention.head_dim

    def pattern(self, call: AttentionInputs, place: Place) -> Pattern | str:
        if call.seqlen_q != call.seqlen_k:
            return "cross-attention"
        if self.blocks is None:
            return self.plain
        if (layer := self.blocks.now.layer) is None or self.blocks.now.hidden is None:
            return OUTSIDE
        return replace(self.plain, projection=self.weights[layer])


class SparseLinearNode(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        inputs = [
            share_input("density", 0.1, "The share of blocks to keep, which SLA calls top-k."),
            SparseLinearMethod.weights_input(),
            io.Combo.Input(
                "features", options=list(FEATURES), default="softmax", advanced=True,
                tooltip="The linear branch's feature map, as the model was trained.",
            ),
            block_size_input("128x64"),
        ]  # fmt: skip
        return schema(
            "SparseLinear", "Sparse-Linear (SLA)",
            "The best blocks exactly, plus linear attention. For models trained with SLA.",
            ["sla", "turbodiffusion", "turbowan", "linear attention"], inputs,
        )  # fmt: skip

    @classmethod
    def fingerprint_inputs(cls, weights: str | None = None, **_: Any) -> object:
        return folder.fingerprint(weights)

    @classmethod
    def execute(cls, density: float, weights: str, features: str, block_size: str) -> io.NodeOutput:
        plain = SparseLinear(density, parse_block_size(block_size), features)
        return output(SparseLinearMethod(plain, **Trained.read(weights, load_projections)))
