"""The node that tunes Sparge thresholds while a model samples, and saves them."""

import itertools
import re
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NoReturn

import folder_paths
from comfy_api.latest import io
from torch import Tensor

from ...core.inputs import AttentionInputs, Pattern
from ...core.problem import one_line
from ...files import save_thresholds
from ...patterns import Sparge, SpargeTuner
from ...session.settings import Place, Settings, parse_layers
from ..blocks import OUTSIDE, Blocks
from ..method import Method
from ..steps import Steps
from ..validation import refusal
from ..wrappers import METHOD_KEY, set_wrapper
from .folder import FOLDER
from .schema import block_size_input, output, parse_block_size, schema, share_input


@dataclass
class _Tuning:
    """What has been learnt of one model, and the file that it is saved in."""

    by_layer: dict[int, SpargeTuner] = field(default_factory=dict)
    path: Path | None = None


#: Any other job drops the node's output from ComfyUI's cache, so these are kept outside it.
_tunings: dict[Hashable, _Tuning] = {}


@dataclass(eq=False)
class SpargeTunerMethod(Method):
    """Once installed, it learns from every run of that model, and rewrites its own file."""

    title = "Sparge tuner"
    l1: float
    block_size: tuple[int, int]
    name: str
    settings: Settings = field(default_factory=Settings)
    blocks: Blocks | None = None
    tuning: _Tuning = field(default_factory=_Tuning)
    _failure: str = field(default="", init=False)

    def __post_init__(self) -> None:
        SpargeTuner(self.l1, self.block_size)
        _check_name(self.name)

    def __deepcopy__(self, memo: dict[int, Any]) -> "SpargeTunerMethod":
        return self  # a copy would have nothing to save

    def under(self, settings: Settings) -> Method:
        return replace(self, settings=settings)

    def install(self, model: Any, blocks: Blocks) -> Method:
        blocks.for_method(self.title)
        dense = parse_layers(self.settings.dense_layers, blocks.layers)
        if all(any(layer in each for each in dense) for layer in range(blocks.layers)):
            _refuse(f"dense_layers holds all {blocks.layers} layers. Take some out of it")
        key = (_folder(), self.name, self.l1, self.block_size, blocks.layers, _fingerprint(model))
        installed = replace(self, blocks=blocks, tuning=_tunings.setdefault(key, _Tuning()))
        # This wrapper runs inside the one that reports on the run, so the report can name the file.
        set_wrapper(model, "sampler_sample", METHOD_KEY, installed._around_sampling)
        set_wrapper(model, "calc_cond_batch", METHOD_KEY, installed._around_forward_pass)
        return installed

    @property
    def notes(self) -> list[str]:
        saving = f"Thresholds are saved in models/{FOLDER} after each run."
        told = f"{self.title}: attention stays dense. {self._failure or saving}"
        return [] if self.tuning_outcome else [told]

    def pattern(self, call: AttentionInputs, place: Place) -> Pattern | str:
        if self.blocks is None or (layer := self.blocks.now.layer) is None:
            return OUTSIDE
        tuner = self.tuning.by_layer.setdefault(layer, SpargeTuner(self.l1, self.block_size))
        return tuner.for_heads(place.heads)

    def _around_sampling(
        self, executor: Any, guider: Any, sigmas: Tensor, /, *args: Any, **kwargs: Any
    ) -> Any:
        assert self.blocks is not None
        self.tuning_outcome, self._failure, self.blocks.longest_call = None, "Nothing was saved.", 0
        if self.tuning.path is not None and not self.tuning.path.exists():
            self.tuning.by_layer, self.tuning.path = {}, None  # deleting the file starts afresh
        self._check_steps(guider.model_patcher, sigmas)
        _check_folder()
        result = executor(guider, sigmas, *args, **kwargs)
        try:
            self.tuning_outcome = f"Thresholds are saved as models/{FOLDER}/{self._save().name}."
        except (OSError, ValueError) as error:  # the render is still worth having
            self._failure = f"Nothing was saved ({one_line(error)})."
        return result

    def _check_steps(self, model: Any, sigmas: Tensor) -> None:
        """Of two samplers that share the model, either may have all the sparse steps."""
        start, end = self.settings.sparse_start, self.settings.sparse_end
        percent_to_sigma = model.get_model_object("model_sampling").percent_to_sigma
        may_follow = start < end and float(sigmas[-1]) > float(percent_to_sigma(end))
        steps = Steps(percent_to_sigma, sigmas)
        has_steps = any(map(steps.window(self.settings).__contains__, steps.own))
        if not (has_steps or may_follow or (self.tuning.by_layer and start < end)):
            _refuse(
                f"no step lies between sparse_start ({start:g}) and sparse_end ({end:g}). "
                "Move them apart"
            )

    def _around_forward_pass(self, executor: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Only a pass shows how many tokens the model makes of a latent."""
        result, blocks = executor(*args, **kwargs), self.blocks
        assert blocks is not None
        if blocks.visits and blocks.bypassed == blocks.visits:
            _refuse("another node takes this model's self-attention. Remove that node")
        if blocks.visits and blocks.longest_call < self.settings.min_tokens:
            _refuse(
                f"this render has {blocks.longest_call:,} tokens, and sparsity starts at "
                f"{self.settings.min_tokens:,} (min_tokens). Render larger, or lower min_tokens"
            )
        return result

    def _save(self) -> Path:
        assert self.blocks is not None
        if not (tuners := self.tuning.by_layer):
            raise ValueError("no call of this sampler was allowed to be sparse")
        layers = [
            tuners[layer].result() if layer in tuners else Sparge(cdf=1.0)
            for layer in range(self.blocks.layers)
        ]
        path = self.tuning.path or _unused_path(self.name)
        save_thresholds(path, layers)
        self.tuning.path = path
        return path


def _refuse(why: str) -> NoReturn:
    raise ValueError(f"The Sparge Tuner could tune nothing: {why}.")


def _fingerprint(model: Any) -> Hashable:
    """Tells checkpoints of one architecture apart, also after they are loaded again. Biases and
    norms are never quantised, and `backup` holds those that a LoRA has changed."""
    vectors = (
        model.backup[name].weight if name in model.backup else parameter
        for name, parameter in model.model.named_parameters()
        if parameter.dim() == 1
    )
    return tuple(tuple(vector[:8].tolist()) for vector in itertools.islice(vectors, 32))


def _check_name(name: str) -> None:
    if not re.fullmatch(r"\w[\w .-]{0,99}", name):
        raise ValueError(
            f"name must be a file name of letters, digits, spaces, '.', '-' and '_', "
            f"not {name[:120]!r}."
        )


def _folder() -> Path:
    return Path(folder_paths.get_folder_paths(FOLDER)[0])


def _check_folder() -> None:
    trial = _folder() / ".writable"
    try:
        trial.parent.mkdir(parents=True, exist_ok=True)
        trial.touch()
        trial.unlink()
    except OSError as error:
        raise ValueError(
            f"The Sparge Tuner cannot save in models/{FOLDER} ({error.strerror})."
        ) from error


def _unused_path(name: str) -> Path:
    folder, stem = _folder(), name.removesuffix(".json")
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
    def validate_inputs(cls, name: str | None = None) -> bool | str:
        return name is None or refusal(_check_name, name.strip()) or True

    @classmethod
    def execute(cls, l1: float, name: str, block_size: str) -> io.NodeOutput:
        return output(SpargeTunerMethod(l1, parse_block_size(block_size), name.strip()))
