"""Find out whether a pattern that goes by the data leaves anything out. A report cannot tell."""

from dataclasses import replace
from threading import Event
from typing import Any

from torch import Tensor

from ...core.inputs import AttentionInputs, Pattern
from ...core.scratch import head_slices
from ...session.settings import Place, Settings
from ..blocks import Blocks
from ..method import Method


class Watched(Method):
    """Looks at a method's masks until one skips a block, which is mostly in the warm-up."""

    def __init__(self, method: Method, skipped: Event | None = None) -> None:
        self._method, self.title, self.scheduled = method, method.title, method.scheduled
        self.skipped = skipped or Event()

    def __deepcopy__(self, memo: dict[int, Any]) -> "Watched":
        return self

    @property
    def notes(self) -> list[str]:
        return self._method.notes

    def under(self, settings: Settings) -> Method:
        return Watched(self._method.under(settings), self.skipped)

    def install(self, model: Any, blocks: Blocks) -> Method:
        return Watched(self._method.install(model, blocks), self.skipped)

    def pattern(self, call: AttentionInputs, place: Place) -> Pattern | str:
        pattern = self._method.pattern(call, place)
        if isinstance(pattern, str) or self.skipped.is_set() or pattern.why_unsupported(call):
            return pattern
        if pattern.density is None:
            pattern.compute(replace(call, pattern=pattern), self._look_at)
        elif pattern.density < 1:
            self.skipped.set()
        return pattern

    def _look_at(self, call: AttentionInputs) -> Tensor:
        masks = (call.arranged(heads).blocks for heads in head_slices(call, call.gqa_ratio))
        if any(mask is not None and not mask.kept.all() for mask in masks):
            self.skipped.set()
        return call.empty_output().zero_()
