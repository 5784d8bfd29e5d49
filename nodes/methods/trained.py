"""What the methods share that have a second branch, which only trained weights make useful."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar

from ...files.reading import TENSOR_SUFFIXES
from ...files.weights import Linear
from ..blocks import Blocks, family_of, first_attention
from ..method import Method
from . import folder


@dataclass(eq=False, kw_only=True)
class Trained(Method):
    branch: ClassVar[str]
    layer_name: ClassVar[str]
    file: str = ""
    #: For each block. Empty if the branch is left out.
    weights: list[Linear] = field(default_factory=list)
    blocks: Blocks | None = None

    def __post_init__(self) -> None:
        self.scheduled = not self.weights

    @abstractmethod
    def weight_shape(self, attention: Any, heads: int) -> tuple[int, int]:
        """What suits this self-attention module. An AttributeError says that nothing does."""

    @classmethod
    def weights_input(cls) -> Any:
        return folder.file_input(
            "weights", f"{cls.branch} left out", TENSOR_SUFFIXES,
            f"The file with the trained {cls.layer_name} weights: usually the checkpoint itself, "
            "since ComfyUI's loader drops them. With them, every step is sparse, as in training.",
            checkpoints=True,
        )  # fmt: skip

    @staticmethod
    def read(name: str, load: Callable[[Path], list[Linear]]) -> dict[str, Any]:
        """`file` and `weights` for a value of that input. Zeros are what training starts from."""
        if (path := folder.find(name)) is None:
            return {}
        weights = load(path)
        trained = any(x is not None and x.any() for linear in weights for x in linear)
        return {"file": name, "weights": weights if trained else []}

    @property
    def notes(self) -> list[str]:
        if self.weights:
            return []
        why = f"those in {self.file} are all zero" if self.file else "no file is chosen"
        return [
            f"{self.title}: the {self.branch} is left out. "
            f"It needs trained {self.layer_name} weights, and {why}."
        ]

    def install(self, model: Any, blocks: Blocks) -> Method:
        if not self.weights:
            return self
        blocks.for_method(self.file)
        blocks.check(self.file, len(self.weights))
        try:
            shape = self.weight_shape(first_attention(model), blocks.heads)
        except AttributeError:
            raise ValueError(
                f"{self.file}: The {self.branch} of {self.title} can be added to Wan and "
                f"MiniMax H3, but not to this {family_of(model)}."
            ) from None
        for layer, (weight, _) in enumerate(self.weights):
            if weight.shape != shape:
                raise ValueError(
                    f"{self.file} is for another model: {self.layer_name} of block {layer} is "
                    f"{list(weight.shape)}, but this model needs {list(shape)}."
                )
        return replace(self, blocks=blocks)
