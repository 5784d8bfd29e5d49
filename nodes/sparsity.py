"""Decide which calls of a sampling run are sparse."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ..core.call import Call
from .settings import Settings, parse_layers

#: Samplers and `percent_to_sigma` reach the same noise level by different arithmetic.
_ROUNDING = 1 + 1e-4


@dataclass
class _Forward:
    """One pass through the model."""

    marks: tuple[object, object]
    sigma: float | None
    long_calls: int = 0
    #: The number of blocks of each type, in the order in which the types were met.
    blocks: dict[object, int] = field(default_factory=dict)


class Sparsity:
    def __init__(self, settings: Settings, percent_to_sigma: Callable[[float], Any]) -> None:
        self._settings = settings
        self._dense_layers = parse_layers(settings.dense_layers)
        start, end = settings.sparse_start, settings.sparse_end
        self._highest = float(percent_to_sigma(start)) * _ROUNDING if start else float("inf")
        self._lowest = float(percent_to_sigma(end)) * _ROUNDING if end < 1 else -1.0
        self._local = threading.local()  # each GPU of a run has a thread

    def why_dense(self, call: Call, options: dict[str, Any]) -> str | None:
        """Why the settings keep this call dense, or None if they do not."""
        forward = self._forward(options)
        forward.blocks.setdefault(options.get("block_type"), options.get("total_blocks", 0))
        if min(call.queries, call.keys) < self._settings.min_tokens:
            return "below min_tokens"
        layer = self._layer(forward, options)
        if forward.sigma is not None and not self._lowest < forward.sigma <= self._highest:
            return "outside the sparse steps"
        if any(layer in layers for layers in self._dense_layers):
            return "in dense_layers"
        return None

    def _forward(self, options: dict[str, Any]) -> _Forward:
        """ComfyUI makes new `sigmas` or `uuids` for each pass. Reading sigma waits for the GPU."""
        sigmas, uuids = marks = (options.get("sigmas"), options.get("uuids"))
        forward: _Forward | None = getattr(self._local, "forward", None)
        if forward is None or forward.marks[0] is not sigmas or forward.marks[1] is not uuids:
            sigma = None if sigmas is None else float(sigmas.max())
            forward = self._local.forward = _Forward(marks, sigma)
        return forward

    @staticmethod
    def _layer(forward: _Forward, options: dict[str, Any]) -> int:
        """The block's place in the whole model, or failing that the number of the long call."""
        forward.long_calls += 1
        if "block_index" not in options:
            return forward.long_calls - 1
        layer: int = options["block_index"]  # it restarts for each type of block
        for kind, count in forward.blocks.items():
            if kind == options.get("block_type"):
                break
            layer += count
        return layer
