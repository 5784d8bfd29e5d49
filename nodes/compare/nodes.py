"""The two nodes that Compare puts into the jobs that it queues. The node search hides them."""

from typing import Any

from comfy_api.latest import io

from ...core.choices import Choice, Quality
from ...session.settings import Settings
from ..page import runs
from ..page.jobs import find_job, running_server
from ..patch import patch
from ..wrappers import NODE_KEY
from .frames import Frames
from .rows import STOCK, Takes
from .stopwatch import Stopwatch

#: The key of the row in the job's outputs.
ROW = "attention_pilot_row"
_takes = Takes()


def _schema(name: str, description: str, inputs: list[Any], **more: Any) -> io.Schema:
    shared = [
        io.String.Input(
            "comparison", tooltip="New for each comparison, so that no sampler is cached."
        ),
        io.Combo.Input(
            "quality",
            options=[STOCK, *(quality.value for quality in Quality)],
            tooltip="The row that this job is for. stock is without Attention Pilot.",
        ),
    ]
    return io.Schema(
        node_id=f"AttentionPilotCompare{name}",
        display_name=f"Compare {name}",
        category="model/sampling",
        description=f"{description} Used by Compare, in the Attention Pilot panel.",
        inputs=[*shared, *inputs],
        is_dev_only=True,
        **more,
    )


class CompareStopwatch(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        inputs = [
            io.Model.Input("model", tooltip="The model that a sampler or guider would get."),
            io.Combo.Input(
                "backend",
                options=[choice.value for choice in Choice],
                tooltip="For a model that has passed no Attention Pilot node.",
            ),
        ]
        hidden = [io.Hidden.unique_id, io.Hidden.dynprompt]
        return _schema(
            "Stopwatch", "Times a sampler.", inputs, outputs=[io.Model.Output()], hidden=hidden
        )

    @classmethod
    def execute(cls, comparison: str, quality: str, model: Any, backend: str) -> io.NodeOutput:
        if quality != STOCK and not model.get_wrappers("outer_sample", NODE_KEY):
            settings = Settings(backend, quality)
            model = patch(model, settings, on_report=runs.reporter(cls.hidden, settings))
        laps = _takes.running(comparison, quality).laps
        return io.NodeOutput(Stopwatch(laps.append).patch(model))


class CompareResult(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        inputs = [
            io.AnyType.Input("result", tooltip="The IMAGE or VIDEO that the workflow would save."),
            io.AnyType.Input("fps", optional=True, tooltip="The frame rate of an IMAGE batch."),
        ]
        return _schema(
            "Result", "Makes a row of the table.", inputs, is_output_node=True, is_input_list=True
        )

    @classmethod
    def execute(
        cls, comparison: list[str], quality: list[str], result: list[Any],
        fps: list[float] | None = None,
    ) -> io.NodeOutput:  # fmt: skip
        job = find_job(running_server()).id
        reports = [run["report"] for run in runs.recent() if run["job"] == job]
        frames = Frames.of(result[0], float(fps[0]) if fps else None)
        row = _takes.row(_takes.running(comparison[0], quality[0]), frames, reports)
        if len(result) > 1:
            row["warnings"].append(f"Only the first of a list of {len(result)} is compared.")
        return io.NodeOutput(ui={ROW: [row]})
