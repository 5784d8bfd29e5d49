"""What plugs into the node's `pattern` input."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

from ..core.inputs import AttentionInputs, Pattern

#: The socket's type.
METHOD = "ATTENTION_PATTERN"


@dataclass(frozen=True)
class Place:
    """Where in a sampling run a call is made. Everything counts from 0."""

    step: int
    steps: int
    layer: int
    #: ComfyUI's `transformer_options` for this call.
    options: dict[str, Any]


class Method(ABC):
    """A sparse method with its settings. ComfyUI caches it, and may give it to several models."""

    title: ClassVar[str]
    #: False for a method that a model was trained with, or that brings a schedule of its own:
    #: `sparse_start`, `sparse_end` and `min_tokens` then do not apply.
    scheduled: bool = True

    def install(self, model: Any) -> "Method":
        """The method for this clone of a `ModelPatcher`, which it may patch.

        A ValueError says why the two do not fit, before sampling starts.
        """
        return self

    @property
    def notes(self) -> list[str]:
        """What the run's report should warn of, such as a branch that is left out."""
        return []

    @abstractmethod
    def pattern(self, call: AttentionInputs, place: Place) -> Pattern | str:
        """The pattern for this call, or a short phrase that says why it stays dense."""
