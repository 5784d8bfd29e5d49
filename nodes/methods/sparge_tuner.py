"""The node that tunes Sparge thresholds while a model samples, and saves them."""

import itertools
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import folder_paths
from comfy_api.latest import io

from ...core.inputs import AttentionInputs, Pattern
from ...core.problem import one_line
from ...files import save_thresholds
from ...patterns import Sparge, SpargeTuner
from ...session.settings import Place
from ..blocks import OUTSIDE, Blocks
from ..method import Method
from ..wrappers import METHOD_KEY, set_wrapper
from .folder import FOLDER
from .schema import block_size_input, output, parse_block_size, schema, share_input


@dataclass(eq=False)
class SpargeTunerMethod(Method):
    """Once installed, it learns from every run of that model, and rewrites its own file."""

    title = "Sparge tuner"
    l1: float
    block_size: tuple[int, int]
    name: str
    blocks: Blocks | None = None
    _tuners: dict[int, SpargeTuner] = field(default_factory=dict, init=False)
    _path: Path | None = field(default=None, init=False)
    _outcome: str = field(default="", init=False)

    def __post_init__(self) -> None:
        SpargeTuner(self.l1, self.block_size)
        if not re.fullmatch(r"\w[\w .-]{0,99}", self.name):
            raise ValueError(
                f"name must be a file name of letters, digits, spaces, '.', '-' and '_', "
                f"not {self.name!r}."
            )

    def __deepcopy__(self, memo: dict[int, Any]) -> "SpargeTunerMethod":
        return self  # a copy would have nothing to save

    def install(self, model: Any, blocks: Blocks) -> Method:
        installed = replace(self, blocks=blocks.for_method(self.title))
        # This wrapper runs inside the one that reports on the run, so the report can name the file.
        set_wrapper(model, "sampler_sample", METHOD_KEY, installed._around_sampling)
        return installed

    @property
    def notes(self) -> list[str]:
        saving = f"Thresholds are saved in models/{FOLDER} after each run."
        return [f"{self.title}: attention stays dense. {self._outcome or saving}"]

    def pattern(self, call: AttentionInputs, place: Place) -> Pattern | str:
        if self.blocks is None or (layer := self.blocks.now.layer) is None:
            return OUTSIDE
        tuner = self._tuners.setdefault(layer, SpargeTuner(self.l1, self.block_size))
        return tuner.for_heads(place.heads)

    def _around_sampling(self, executor: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = executor(*args, **kwargs)
        try:
            self._outcome = f"Thresholds are saved as models/{FOLDER}/{self._save().name}."
        except (OSError, ValueError) as error:  # the render is still worth having
            self._outcome = f"Nothing was saved ({one_line(error)})."
        return result

    def _save(self) -> Path:
        assert self.blocks is not None
        if not self._tuners:
            raise ValueError("no call was allowed to be sparse; see min_tokens and sparse_start")
        layers = [
            self._tuners[layer].result() if layer in self._tuners else Sparge(cdf=1.0)
            for layer in range(self.blocks.layers)
        ]
        self._path = self._path or _unused_path(self.name)
        save_thresholds(self._path, layers)
        return self._path


def _unused_path(name: str) -> Path:
    folder = Path(folder_paths.get_folder_paths(FOLDER)[0])
    folder.mkdir(parents=True, exist_ok=True)
    stem = name.removesuffix(".json")
    stems = itertools.chain([stem], (f"{stem}_{number}" for number in itertools.count(2)))
    return next(path for each in stems if not (path := folder / f"{each}.json").exists())


class SpargeTunerNode(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        inputs = [
            share_input(
                "l1", SpargeTuner.l1,
                "The relative L1 error that each head may have. Higher is sparser.",
            ),
            io.String.Input(
                "name", default="sparge",
                tooltip="The file's name in models/attention_pilot. If it is taken, a number is "
                "added. Choose the file in the Sparge node afterwards.",
            ),
            block_size_input("128x128"),
        ]  # fmt: skip
        return schema(
            "SpargeTuner", "Sparge Tuner",
            "Renders densely, finds the sparsest Sparge thresholds within a bound, and saves them.",
            ["spargeattn", "autotune", "tune", "calibrate"], inputs,
        )  # fmt: skip

    @classmethod
    def execute(cls, l1: float, name: str, block_size: str) -> io.NodeOutput:
        return output(SpargeTunerMethod(l1, parse_block_size(block_size), name.strip()))
