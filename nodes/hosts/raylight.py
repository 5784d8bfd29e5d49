"""The node for Raylight's actors."""

from functools import partial
from typing import Any

from comfy_api.latest import io

from ...integrations.raylight import piloted
from ...session.settings import Settings
from ..attention_pilot import AttentionPilot
from .schema import patched_or_unchanged, schema, settings_inputs

_ACTORS = io.Custom("RAY_ACTORS")


class Raylight(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        actors = _ACTORS.Input("ray_actors", tooltip="From Raylight's model loader.")
        return schema(
            "Raylight", "Raylight",
            "Runs attention on a faster backend in each of Raylight's workers, and says what ran.",
            ["raylight", "multi gpu", "ulysses", "xdit"], [actors, *settings_inputs()],
            _ACTORS.Output(display_name="ray_actors", tooltip="Connect this to the sampler."),
        )  # fmt: skip

    validate_inputs = vars(AttentionPilot)["validate_inputs"]

    @classmethod
    def execute(cls, ray_actors: Any, **inputs: Any) -> io.NodeOutput:
        settings = Settings(**inputs)
        patch = partial(piloted, ray_actors, settings)
        return patched_or_unchanged(cls, "Raylight", ray_actors, settings, patch)
