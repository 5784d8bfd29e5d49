"""The node for WanVideoWrapper's models."""

from typing import Any

from comfy_api.latest import io

from ...integrations.seam import Declined
from ...integrations.wan_video_wrapper import KEY, Patch
from ...session.settings import Settings
from ...session.verdict import OnReport
from ..attention_pilot import AttentionPilot
from ..patch import FULLGRAPH
from .schema import patched_or_unchanged, schema, settings_inputs

_MODEL = io.Custom("WANVIDEOMODEL")


class WanVideo(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        model = _MODEL.Input("model", tooltip="From WanVideo Model Loader, or a node after it.")
        return schema(
            "WanVideo", "WanVideoWrapper",
            "Runs this model's self-attention on a faster backend, and says what ran.",
            ["wanvideo", "kijai", "wrapper"], [model, *settings_inputs()],
            _MODEL.Output(display_name="model", tooltip="Connect this to WanVideo Sampler."),
        )  # fmt: skip

    validate_inputs = vars(AttentionPilot)["validate_inputs"]

    @classmethod
    def execute(cls, model: Any, **inputs: Any) -> io.NodeOutput:
        settings = Settings(**inputs)

        def patch(on_report: OnReport) -> Any:
            if (getattr(model.model, "pipeline", {}).get("compile_args") or {}).get("fullgraph"):
                raise Declined(FULLGRAPH)
            entry = Patch(model.model.diffusion_model, settings, on_report, model.get_free_memory)
            clone = model.clone()
            clone.model_options.setdefault("transformer_options", {})[KEY] = entry
            return clone

        return patched_or_unchanged(cls, "WanVideoWrapper", model, settings, patch)
