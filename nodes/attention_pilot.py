"""The Attention Pilot node."""

from typing import Any

from comfy_api.latest import io

from ..core.choices import Choice, Quality
from ..session.settings import Settings
from .method import METHOD, Method
from .page.runs import reporter, shown_id
from .patch import patch
from .validation import settings_refusal


class AttentionPilot(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        advanced: dict[str, Any] = {"optional": True, "advanced": True}
        share: dict[str, Any] = {"min": 0.0, "max": 1.0, "step": 0.01, **advanced}
        return io.Schema(
            node_id="AttentionPilot",
            # The search finds a node by its aliases, but ranks it by its names alone.
            display_name="Attention Pilot (Sage, Sparge, Flash, Sparse)",
            category="model/patch",
            description="Runs this model's attention on a faster backend, and says what ran.",
            search_aliases=[
                *("sage", "sparge", "flash", "sparse", "triton"),
                *("sage attention", "flash attention", "sparse attention", "SpargeAttn"),
            ],
            inputs=[
                io.Model.Input("model", tooltip="The model to speed up. Only a clone is patched."),
                io.Combo.Input(
                    "backend",
                    options=[choice.value for choice in Choice],
                    default=Choice.AUTO.value,
                    tooltip="What computes attention. Triton-sparse is built in. If a backend "
                    "is missing or does not support a call, the next runs, and the node says why.",
                ),
                io.Combo.Input(
                    "quality",
                    options=[quality.value for quality in Quality],
                    default=Quality.BALANCED.value,
                    tooltip="The error allowed in each attention call, checked while sampling. "
                    "exact: rounding only. high: 2%, dense. balanced: 5%. fast: 10%. "
                    "fastest: 20%. The last three go as sparse as that allows.",
                ),
                io.Float.Input(
                    "density",
                    default=Settings.density,
                    tooltip="A fixed share of attention blocks to compute, whatever the error. "
                    "0 lets quality decide, and 1 turns sparsity off.",
                    **share,
                ),
                io.Float.Input(
                    "sparse_start",
                    default=Settings.sparse_start,
                    tooltip="The steps before this share of the noise schedule set the "
                    "composition. They go sparse only within a tighter error: 2% at balanced. "
                    "With a density, a pattern or dense_start, they stay dense.",
                    **share,
                ),
                io.Float.Input(
                    "sparse_end",
                    default=Settings.sparse_end,
                    tooltip="Sparsity ends this far into the noise schedule.",
                    **share,
                ),
                io.String.Input(
                    "dense_layers",
                    default=Settings.dense_layers,
                    tooltip="Layers that are never sparse, counted from 0, or from the end "
                    "with -1. Example: 0-2, -1",
                    **advanced,
                ),
                io.Int.Input(
                    "min_tokens",
                    default=Settings.min_tokens,
                    min=0,
                    max=1 << 24,
                    tooltip="Attention over fewer tokens than this is never sparse.",
                    **advanced,
                ),
                io.Custom(METHOD).Input(
                    "pattern",
                    optional=True,
                    tooltip="A published sparse method, for models made or tuned for it. It "
                    "replaces density, and quality then decides only the arithmetic.",
                ),
                io.Boolean.Input(
                    "dense_start",
                    default=Settings.dense_start,
                    tooltip="Keep the steps before sparse_start fully dense. That is slower. "
                    "Try it if the composition differs from a render without this node.",
                    **advanced,
                ),
                io.Boolean.Input(
                    "dense_references",
                    default=Settings.dense_references,
                    tooltip="Keep reference images and videos, guides and poses fully dense. "
                    "That is slower. Try it if the result strays from a reference.",
                    **advanced,
                ),
            ],
            outputs=[io.Model.Output(tooltip="Connect this to the sampler or guider.")],
            hidden=[io.Hidden.unique_id, io.Hidden.dynprompt],
            # The patched model reports to this node, so the cache must not give it to an equal one.
            not_idempotent=True,
        )

    @classmethod
    def validate_inputs(
        cls,
        dense_layers: str | None = None,
        sparse_start: float | None = Settings.sparse_start,
        sparse_end: float | None = Settings.sparse_end,
    ) -> bool | str:
        """ComfyUI passes None for a link, whose value `execute` checks."""
        return settings_refusal(dense_layers, sparse_start, sparse_end) or True

    @classmethod
    def execute(
        cls, model: Any, backend: str, quality: str, pattern: Method | None = None, **advanced: Any
    ) -> io.NodeOutput:
        settings = Settings(backend, quality, **advanced)
        on_report = reporter(cls.hidden, settings)
        return io.NodeOutput(patch(model, settings, pattern, on_report, shown_id(cls.hidden)))
