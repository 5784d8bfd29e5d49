"""The Attention Pilot Benchmark node."""

from typing import Any

import comfy.samplers
from comfy_api.latest import io, ui

from ..method import METHOD, Method
from ..validation import refusal
from .chart import chart
from .compare import compare
from .sampling import Sampling
from .trials import check_pattern, parse_trials

_WARM_UP_STEPS = 2


class AttentionPilotBenchmark(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="AttentionPilotBenchmark",
            display_name="Attention Pilot Benchmark",
            category="model/sampling",
            description="Samples one seed with stock attention and with each setting, and charts "
            "the time against how far the result moves.",
            search_aliases=["compare attention", "sage", "sparge", "flash", "sparse"],
            inputs=[
                io.Model.Input(
                    "model", tooltip="The model with its LoRAs, before any attention node."
                ),
                io.Conditioning.Input("positive", tooltip="What the picture should show."),
                io.Conditioning.Input("negative", tooltip="What the picture should not show."),
                io.Latent.Input(
                    "latent_image",
                    tooltip="The latent to denoise. Use your real size: the gain grows with it.",
                ),
                io.Int.Input(
                    "seed",
                    default=0,
                    min=0,
                    max=2**64 - 1,
                    control_after_generate=io.ControlAfterGenerate.fixed,
                    tooltip="Every run starts from the noise of this seed.",
                ),
                io.Int.Input("steps", default=20, min=1, max=10_000, tooltip="Steps of each run."),
                io.Float.Input(
                    "cfg",
                    default=6.0,
                    min=0.0,
                    max=100.0,
                    step=0.1,
                    round=0.01,
                    tooltip="The guidance scale, as in your sampler.",
                ),
                io.Combo.Input(
                    "sampler_name",
                    options=comfy.samplers.KSampler.SAMPLERS,
                    tooltip="The sampling algorithm, as in your sampler.",
                ),
                io.Combo.Input(
                    "scheduler",
                    options=comfy.samplers.KSampler.SCHEDULERS,
                    tooltip="The noise schedule, as in your sampler.",
                ),
                io.Float.Input(
                    "denoise",
                    default=1.0,
                    min=0.01,
                    max=1.0,
                    step=0.01,
                    tooltip="How much of the latent is replaced, as in your sampler.",
                ),
                io.String.Input(
                    "settings",
                    multiline=True,
                    default="Auto high\nAuto balanced\nAuto fast\nAuto fastest",
                    tooltip="One run a line: a backend, a quality, and any advanced input of "
                    "Attention Pilot. Example: Auto balanced density=0.2",
                ),
                io.Int.Input(
                    "warm_up_steps",
                    default=_WARM_UP_STEPS,
                    min=0,
                    max=10_000,
                    optional=True,
                    advanced=True,
                    tooltip="An untimed run of this many steps comes before each timed one, to "
                    "load the model and compile kernels.",
                ),
                io.Custom(METHOD).Input(
                    "pattern",
                    optional=True,
                    tooltip="A sparse method, for the lines that name it: Auto high pattern",
                ),
                io.Model.Input(
                    "patched_model",
                    optional=True,
                    tooltip="The same model after the attention nodes that you use now, such as "
                    "Patch Sage Attention. It is timed as it is, in a row of its own.",
                ),
                io.Int.Input(
                    "run_number",
                    default=1,
                    min=1,
                    max=2**31,
                    optional=True,
                    advanced=True,
                    tooltip="ComfyUI skips a node whose inputs have not changed. Change this to "
                    "measure again, as the Run again button does.",
                ),
            ],
            outputs=[
                io.Image.Output("chart", tooltip="Time against difference from stock."),
                io.String.Output("table", tooltip="The same figures and what ran, as Markdown."),
                io.Latent.Output(
                    "latents",
                    is_output_list=True,
                    tooltip="One for each row of the table, in its order. VAE Decode takes all.",
                ),
            ],
            hidden=[io.Hidden.unique_id, io.Hidden.dynprompt],
            is_output_node=True,
        )

    @classmethod
    def validate_inputs(cls, settings: str | None = None, pattern: object = False) -> bool | str:
        """Refuses a bad line before any model loads. An input that is a link comes as None."""
        if settings is None:
            return True
        return refusal(lambda: check_pattern(parse_trials(settings), pattern is None)) or True

    @classmethod
    def execute(
        cls,
        model: Any,
        settings: str,
        warm_up_steps: int = _WARM_UP_STEPS,
        pattern: Method | None = None,
        patched_model: Any = None,
        run_number: int = 1,
        **sampling: Any,
    ) -> io.NodeOutput:
        trials = parse_trials(settings)
        results, latents = compare(
            model, Sampling(**sampling), trials, pattern, warm_up_steps, cls.hidden, patched_model
        )
        image = chart(results)
        preview = ui.PreviewImage(image, cls=cls if cls.hidden else None)
        return io.NodeOutput(image, results.table(), latents, ui=preview)
