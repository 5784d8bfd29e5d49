"""The node for the FlashVSR packs' pipelines."""

from functools import partial
from typing import Any

from comfy_api.latest import io

from ...core.choices import Choice, Quality
from ...integrations.flash_vsr import piloted
from ...session.settings import Settings
from ...session.verdict import OnReport
from .schema import patched_or_unchanged, schema


class FlashVSRPipeline(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        sockets = [io.Custom(name) for name in ("PIPE", "FlashVSR_SM_Model")]
        either = io.MatchType.Template("pipeline", sockets)
        inputs = [
            io.MatchType.Input("pipeline", either, tooltip="From a FlashVSR pack's loader."),
            io.Combo.Input(
                "backend", options=[x.value for x in (Choice.AUTO, Choice.SPARGE, Choice.TRITON)],
                default=Choice.AUTO.value,
                tooltip="What computes the pack's sparse attention. Triton-sparse is built in.",
            ),
            io.Combo.Input(
                "quality", options=[Quality.EXACT.value, Quality.HIGH.value],
                default=Quality.HIGH.value,
                tooltip="high computes in 8 bits, and exact in 16. The pack picks the blocks.",
            ),
        ]  # fmt: skip
        return schema(
            "FlashVSRPipeline", "FlashVSR",
            "Runs a FlashVSR pack's sparse attention on a faster kernel, which needs no build.",
            ["flashvsr", "block sparse attention", "upscale"], inputs,
            io.MatchType.Output(either, display_name="pipeline"),
        )  # fmt: skip

    @classmethod
    def execute(cls, pipeline: Any, backend: str, quality: str) -> io.NodeOutput:
        patch = partial(_patched, pipeline, backend, quality)
        return patched_or_unchanged(cls, "FlashVSR", pipeline, Settings(backend, quality), patch)


def _patched(given: Any, backend: str, quality: str, on_report: OnReport) -> Any:
    """Two of the packs pass a tuple, with the loader's settings after the pipeline."""
    if isinstance(given, tuple) and given:
        return piloted(given[0], backend, quality, on_report), *given[1:]
    return piloted(given, backend, quality, on_report)
