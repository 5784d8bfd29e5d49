"""The node for SpargeAttn's selection."""

from dataclasses import dataclass, field, replace
from typing import Any

from comfy_api.latest import io

from ...core.inputs import AttentionInputs, Pattern
from ...files import load_thresholds
from ...files.reading import JSON_SUFFIXES, TENSOR_SUFFIXES
from ...patterns import Sparge
from ...session.settings import Place
from ..blocks import OUTSIDE, Blocks
from ..method import Method
from . import folder
from .schema import block_size_input, output, parse_block_size, schema, share_input


@dataclass(eq=False)
class SpargeMethod(Method):
    title = "Sparge"
    untuned: Sparge
    file: str = ""
    tuned: list[Sparge] = field(default_factory=list)
    blocks: Blocks | None = None

    def install(self, model: Any, blocks: Blocks) -> Method:
        if not self.tuned:
            return self
        blocks.for_method(self.file)
        for layer in self.tuned:
            blocks.check(self.file, len(self.tuned), layer.heads)
        return replace(self, blocks=blocks)

    def pattern(self, call: AttentionInputs, place: Place) -> Pattern | str:
        if self.blocks is None:
            return "it keeps every block" if self.untuned.keeps_all else self.untuned
        if (layer := self.blocks.now.layer) is None:
            return OUTSIDE
        tuned = self.tuned[layer].for_heads(place.heads)
        return "tuned to be dense" if tuned.keeps_all else tuned


class SpargeNode(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        inputs = [
            io.Combo.Input(
                "selection", options=["top_k", "cdf"], default="top_k",
                tooltip="top_k keeps a share of the blocks. cdf keeps a share of the estimated "
                "attention, so heads that spread theirs widely keep more blocks.",
            ),
            share_input("keep", 0.5, "That share. The authors use 0.5 for top_k and 0.98 for cdf."),
            io.Float.Input(
                "similarity", default=-0.1, min=-1.0, max=1.0, step=0.01,
                tooltip="Blocks whose tokens have a mean cosine at or below this are computed in "
                "full. Below 0 none is. The authors use 0.6 with cdf.",
            ),
            folder.file_input(
                "thresholds", "use the values above", (*JSON_SUFFIXES, *TENSOR_SUFFIXES),
                "Tuned thresholds in models/attention_pilot, from the Sparge Tuner node or from "
                "SpargeAttn. They replace the other inputs.",
            ),
            block_size_input("128x128"),
        ]  # fmt: skip
        return schema(
            "Sparge", "Sparge",
            "SpargeAttn's choice of blocks, on any sparse backend. Needs no trained weights.",
            ["spargeattn", "spas sage", "top-k", "cdf"], inputs,
        )  # fmt: skip

    @classmethod
    def fingerprint_inputs(cls, thresholds: str | None = None, **_: Any) -> object:
        return folder.fingerprint(thresholds)

    @classmethod
    def execute(
        cls, selection: str, keep: float, similarity: float, thresholds: str, block_size: str
    ) -> io.NodeOutput:
        top_k, cdf = (keep if selection == name else None for name in ("top_k", "cdf"))
        untuned = Sparge(top_k, cdf, similarity, block_size=parse_block_size(block_size))
        path = folder.find(thresholds)
        return output(SpargeMethod(untuned, thresholds, load_thresholds(path) if path else []))
