"""The node for Light Forcing."""

from dataclasses import dataclass, replace
from typing import Any

from comfy_api.latest import io

from ...core.inputs import AttentionInputs, Pattern
from ...patterns import ChunkAware
from ...session.settings import Place
from ..blocks import Blocks, family_of, is_causal_wan
from ..method import Method
from ..validation import refusal
from .schema import block_size_input, output, parse_block_size, schema, share_input


@dataclass(eq=False)
class ChunkAwareMethod(Method):
    title, scheduled = "Light Forcing", False
    #: Its sizes are filled in for each call.
    settings: ChunkAware
    blocks: Blocks | None = None

    def install(self, model: Any, blocks: Blocks) -> Method:
        if not is_causal_wan(model):
            raise ValueError(
                f"{self.title} needs a causal Wan model, which makes a video chunk by chunk, "
                f"but this is a {family_of(model)}."
            )
        return replace(self, blocks=blocks.for_method(self.title))

    def pattern(self, call: AttentionInputs, place: Place) -> Pattern | str:
        state = place.options.get("ar_state")
        if state is None or self.blocks is None:
            return "the sampler is not the AR video one"
        if self.blocks.now.hidden is None:
            return "cross-attention"
        if call.seqlen_k == call.seqlen_q:
            return "the first chunk"
        frame_tokens = call.seqlen_q // self.blocks.now.frames
        frames = state["kv_caches"][0]["k"].shape[1] // frame_tokens  # made for the whole video
        return replace(self.settings, frame_tokens=frame_tokens, frames=frames)


class ChunkAwareNode(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        counts = {
            "keep_frames": "How many earlier frames each block of queries may pick blocks from.",
            "keep_sink": "The video's first frames that are always among those.",
            "keep_near": "The latest frames that are always among those.",
        }
        inputs = [
            share_input(
                "density", ChunkAware.density,
                "The share of blocks computed over all chunks but the first: 1 less the sparsity.",
            ),
            share_input(
                "base_density", ChunkAware.base_density,
                "What later chunks fall towards. Earlier ones get more, as their errors carry on.",
            ),
            *(
                io.Int.Input(
                    name, default=getattr(ChunkAware, name), min=0, max=999, advanced=True,
                    tooltip=tooltip,
                )
                for name, tooltip in counts.items()
            ),
            block_size_input("128x128"),
        ]  # fmt: skip
        return schema(
            "ChunkAware", "Chunk-Aware (Light Forcing)",
            "Sparse attention to earlier frames, for causal Wan with the AR video sampler.",
            ["light forcing", "self forcing", "causal forcing", "autoregressive"], inputs,
        )  # fmt: skip

    @classmethod
    def validate_inputs(
        cls, keep_frames: int | None = None, keep_sink: int | None = 0, keep_near: int | None = 0
    ) -> bool | str:
        if keep_frames is None:
            return True
        counts = {"keep_sink": keep_sink or 0, "keep_near": keep_near or 0}
        return refusal(ChunkAware, 1, 1, keep_frames=keep_frames, **counts) or True

    @classmethod
    def execute(cls, block_size: str, **settings: Any) -> io.NodeOutput:
        size = parse_block_size(block_size)
        return output(ChunkAwareMethod(ChunkAware(1, 1, block_size=size, **settings)))
