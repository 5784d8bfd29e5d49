"""Get the override into a model that was compiled without it.

ComfyUI's compile node drops every guard on `transformer_options`. So a graph from a run without
the node is reused in a run with it, and that graph holds ComfyUI's own attention.
"""

import logging
from collections.abc import Callable
from typing import Any

import torch

_log = logging.getLogger("attention_pilot")


class StaleGraphs:
    def __init__(self) -> None:
        #: Whether a call has reached the override in this run.
        self.reached = False
        self._dropped_in_vain = False

    def evaluate(
        self, compute: Callable[[], Any], options: dict[str, Any], repeatable: bool
    ) -> Any:
        """`compute` evaluates the model. If that misses the override, it is compiled anew."""
        outs = compute()
        if self.reached or self._dropped_in_vain or "torch_compile_kwargs" not in options:
            return outs
        _log.info("Attention Pilot: the model was compiled without this node. Compiling it again.")
        torch.compiler.reset()
        outs = compute() if repeatable else outs
        self._dropped_in_vain = not self.reached  # some models never use the hook
        return outs
