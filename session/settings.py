"""A run's settings, and what they allow for one call: a pattern, the budget, or dense only."""

import re
from abc import ABC, abstractmethod
from collections.abc import Container, Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ..budget.attend import sparsifies
from ..core.choices import Choice, Quality, parse
from ..core.inputs import AttentionInputs, Pattern
from ..core.layout import Layout
from ..patterns import TopK
from ..patterns.checks import as_float, is_count, is_number
from ..report.records import Dense, WhyDense
from .length import has_other_keys, is_long_enough
from .window import Window


@dataclass(frozen=True)
class Settings:
    """The node's inputs, checked."""

    backend: str = Choice.AUTO.value
    quality: str = Quality.BALANCED.value
    density: float = 0.0
    sparse_start: float = 0.2
    sparse_end: float = 1.0
    dense_layers: str = ""
    min_tokens: int = 12_288
    dense_start: bool = False
    dense_references: bool = False

    def __post_init__(self) -> None:
        parse(Choice, self.backend)
        parse(Quality, self.quality)
        _spans(self.dense_layers)
        for name in ("density", "sparse_start", "sparse_end"):
            if not is_number(value := getattr(self, name), 0, 1):
                raise ValueError(f"{name} must be from 0 to 1, not {value!r:.40}.")
            object.__setattr__(self, name, as_float(value))
        if not is_count(self.min_tokens, least=0):
            raise ValueError(f"min_tokens must be a number of tokens, not {self.min_tokens!r}.")
        object.__setattr__(self, "min_tokens", int(self.min_tokens))
        for name in ("dense_start", "dense_references"):
            if not isinstance(value := getattr(self, name), bool | np.bool_):
                raise ValueError(f"{name} must be True or False, not {value!r:.40}.")
            object.__setattr__(self, name, bool(value))
        if self.sparse_start > self.sparse_end:
            raise ValueError(
                f"sparse_start ({self.sparse_start}) is after sparse_end ({self.sparse_end})."
            )

    @property
    def allows_sparsity(self) -> bool:
        """Without a pattern: by the density, or else by the error budget."""
        if self.density:
            return self.density < 1
        return sparsifies(parse(Choice, self.backend), parse(Quality, self.quality))


@dataclass(frozen=True)
class Place:
    """Where in a sampling run a call is made. Everything counts from 0."""

    step: int
    steps: int
    layer: int
    #: Which of the layer's heads the call holds.
    heads: slice
    #: Whatever else the host knows: in ComfyUI, the call's `transformer_options`.
    options: Mapping[str, Any] = field(default_factory=dict)
    #: True in a model that has no call which could be sparse, at any size.
    is_always_dense: bool = False
    #: Tells apart the passes through the model in one step, which may run in any order or at once.
    branch: Hashable = None


class SparseMethod(ABC):
    """Picks a pattern for each call of a run."""

    #: How reports name it.
    title: str = "the pattern"
    #: False for a method that a model was trained with, or that brings a schedule of its own:
    #: `sparse_start`, `sparse_end` and `min_tokens` then do not apply.
    scheduled: bool = True
    #: For a method that tunes, and is dense on purpose: a sentence on what the run has made.
    tuning_outcome: str | None = None

    @property
    def notes(self) -> list[str]:
        """What the run's report should warn of, such as a branch that is left out."""
        return []

    @abstractmethod
    def pattern(self, call: AttentionInputs, place: Place) -> Pattern | str:
        """The pattern for this call, or a short phrase that says why it stays dense."""


class Policy:
    def __init__(
        self,
        settings: Settings,
        method: Pattern | SparseMethod | None,
        window: Container[int] | None,
        layers: int | None,
    ) -> None:
        """`window` holds the steps that may be sparse. None stands for all. Only a `Window` has
        early steps."""
        self.choice = parse(Choice, settings.backend)
        self.quality = parse(Quality, settings.quality)
        self._method = method
        self._fixed = TopK(settings.density) if 0 < settings.density < 1 else None
        #: What the user has set sparsity by, if anything. The ceiling then does not hold.
        self.sparsity = None if self._fixed is None else f"density {settings.density:g}"
        #: A sentence for each setting that can have no effect.
        self.ignored: list[str] = []
        if method is not None:
            title = method.title if isinstance(method, SparseMethod) else type(method).__name__
            if self.sparsity:
                self.ignored.append(f"{self.sparsity} had no effect: {title} takes its place.")
            self.sparsity = title
        self.sets_sparsity = self.sparsity is not None
        self.allows_sparsity = method is not None or settings.allows_sparsity
        scheduled = not isinstance(method, SparseMethod) or method.scheduled
        self._window = window if scheduled else None
        is_budgeted = self.allows_sparsity and not self.sets_sparsity
        #: Whether the steps before the window may be sparse too, within the early ceiling.
        self.starts_sparse = is_budgeted and not settings.dense_start and isinstance(window, Window)
        self._dense_references = settings.dense_references
        self.min_tokens = settings.min_tokens if scheduled else 0
        self.dense_layers = parse_layers(settings.dense_layers, layers)
        if layers and self.allows_sparsity:
            self.ignored += _missing_layers(settings.dense_layers, layers)

    def is_early(self, step: int) -> bool:
        """Whether the budget may plan this step, and only within the early ceiling."""
        window = self._window
        return self.starts_sparse and isinstance(window, Window) and window.is_early(step)

    def reaches_min_tokens(self, call: AttentionInputs) -> bool:
        by_area = has_other_keys(call) and not self.sets_sparsity
        return is_long_enough(call, self.min_tokens, by_area)

    def needs_layout(self, call: AttentionInputs) -> bool:
        """Whether the call could be sparse under some layout."""
        is_long = is_long_enough(call, self.min_tokens, by_area=not self.sets_sparsity)
        return self.allows_sparsity and is_long

    def apply(self, call: AttentionInputs, place: Place) -> AttentionInputs | WhyDense:
        """Why the call must be dense; or else the call, with a pattern unless that is left to the
        error budget. For settings that allow sparsity."""
        if place.is_always_dense:
            return Dense.ALWAYS_DENSE
        if not self.reaches_min_tokens(call):
            return Dense.BELOW_MIN_TOKENS
        if not (self._window is None or place.step in self._window or self.is_early(place.step)):
            return Dense.OUTSIDE_THE_WINDOW
        if any(place.layer in layers for layers in self.dense_layers):
            return Dense.IN_DENSE_LAYERS
        if not call.may_approximate:
            return Dense.REQUIRED_BY_THE_MODEL
        layout = self._sparse_part(call)
        if isinstance(layout, Dense):
            return layout
        call = replace(call, layout=layout)
        if self._method is None:
            return replace(call, pattern=self._fixed, binding=self._fixed is None)
        pattern = (
            self._method if isinstance(self._method, Pattern) else self._method.pattern(call, place)
        )
        return pattern if isinstance(pattern, str) else replace(call, pattern=pattern)

    def _sparse_part(self, call: AttentionInputs) -> Layout | Dense | None:
        """The layout of what these settings may make sparse, or why nothing is left."""
        if (layout := call.layout) is None:
            return None
        if not _has_sparse_tokens(layout):
            return Dense.NO_VISUAL_TOKENS
        if self.sets_sparsity and layout.keys is not None:
            # Causal Wan's calls hold nothing but the video, so a pattern has nothing to protect.
            is_whole = (layout.tokens, layout.keys.tokens) == (call.seqlen_q, call.seqlen_k)
            return None if is_whole else Dense.OTHER_KEYS
        if self.sets_sparsity:
            layout = layout.for_patterns()
        elif self._dense_references:
            layout = layout.with_dense_references()
        return _with_tokens(layout) if _has_sparse_tokens(layout) else Dense.ONLY_REFERENCES


def _with_tokens(layout: Layout) -> Layout:
    """Where there are only references, as in Wan Animate 2's calls of poses, the last is what the
    call makes."""
    keys = layout.keys and _with_tokens(layout.keys)
    if layout.tokens:
        return replace(layout, keys=keys)
    return Layout(*layout.references[-1], references=layout.references[:-1], keys=keys)


def _has_sparse_tokens(layout: Layout) -> bool:
    return bool(layout.sparse_tokens and layout.of_keys.sparse_tokens)


def parse_layers(text: str, layers: int | None = None) -> list[range]:
    """Read "0, 3-5, -2--1". Negative numbers count from the end of the model's `layers`."""
    spans = _spans(text)
    if layers is None and any(number < 0 for span in spans for number in span):
        raise ValueError(
            "dense_layers counts from the end, but this model's number of layers is unknown."
        )
    ends = ([n if n >= 0 else n + (layers or 0) for n in span] for span in spans)
    return [range(first, last + 1) for first, last in ends]


def _missing_layers(text: str, layers: int) -> list[str]:
    missing = [
        str(first) if first == last else f"{first}-{last}"
        for (first, last), span in zip(_spans(text), parse_layers(text, layers), strict=True)
        if max(span.start, 0) >= min(span.stop, layers)
    ]
    told = f"dense_layers {', '.join(missing[:8])} had no effect"
    return [f"{told}: this model's layers are 0 to {layers - 1}."] if missing else []


def _spans(text: str) -> list[tuple[int, int]]:
    """Commas, semicolons and spaces all separate, and any dash joins."""
    if not isinstance(text, str):
        raise ValueError(f'dense_layers must be text such as "0, 28-29", not {text!r:.40}.')
    spans = []
    joined = " ".join(re.sub(r"[\u2010-\u2015\u2212]", "-", text).split())
    joined = re.sub(r" ?- ", "-", joined)  # "2 - 4" is a range, and "0 -1" is not
    for part in re.findall(r"[^ ,;\uff0c\u3001\[\]]+", joined):
        match = re.fullmatch(r"(-?\d{1,6})(?:-(-?\d{1,6}))?", part)
        span = (int(match[1]), int(match[2] or match[1])) if match else None
        if span is None or (span[0] < 0, span[0]) > (span[1] < 0, span[1]):
            raise ValueError(
                f"dense_layers: {part[:40]!r} is neither a layer number nor a rising range. "
                "Write something like: 0, 1, 27-28, -1"
            )
        spans.append(span)
    return spans
