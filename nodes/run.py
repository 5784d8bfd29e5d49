"""One sampling run of a patched model."""

import threading
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import Tensor

from ..core.choices import Choice, Quality, parse
from ..dispatch import dispatcher
from ..dispatch.report import Fallback, Report
from ..patterns import TopK
from .hook import read_call
from .settings import Settings
from .sparsity import Sparsity


class Run:
    def __init__(self, settings: Settings, percent_to_sigma: Callable[[float], Any]) -> None:
        self.report = Report()
        self._choice = parse(Choice, settings.backend)
        self._quality = parse(Quality, settings.quality)
        self._pattern = TopK(settings.density) if 0 < settings.density < 1 else None
        self._sparsity = Sparsity(settings, percent_to_sigma) if self._pattern else None
        self._kept_dense: Counter[str] = Counter()
        self._lock = threading.Lock()

    def attend(self, /, *args: Any, **kwargs: Any) -> Tensor | None:
        """The result for ComfyUI's arguments, or None if its own function must compute it."""
        try:
            hooked = read_call(self._quality, *args, **kwargs)
        except ValueError as error:
            reason = f"cannot read the call ({str(error).rstrip('.')})"
            self.report.count(dispatcher.HOST, [Fallback(self._choice.value, reason)])
            return None
        call = hooked.call
        if self._sparsity is not None:
            why_dense = self._sparsity.why_dense(call, kwargs.get("transformer_options") or {})
            if why_dense is None and hooked.may_approximate:
                call = replace(call, pattern=self._pattern, binding=False)
            else:
                with self._lock:
                    self._kept_dense[why_dense or "required by the model"] += 1
        out = dispatcher.attend(call, self._choice, self.report, host_can_serve=True)
        return None if out is None else hooked.result(out)

    def summary(self) -> str:
        line = f"Attention Pilot ({self._choice.value}, {self._quality.value}): "
        line += self.report.summary()
        if not self.report.calls:
            return f"{line} This model bypasses ComfyUI's attention hook, or a later node took it."
        if self._kept_dense:
            reasons = ", ".join(f"{why} x{count}" for why, count in self._kept_dense.most_common())
            return f"{line} Kept dense: {reasons}."
        if self._pattern is None and self._quality in (Quality.BALANCED, Quality.FAST):
            return f"{line} Nothing ran sparse: that needs a density between 0 and 1."
        return line
