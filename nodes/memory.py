"""How much memory a call could get inside ComfyUI."""

import sys
import threading
from typing import Any

import torch


def free_memory(model: Any, device: torch.device) -> float:
    """What the `ModelPatcher` can free, and the pages that the Comfy compiler holds for reuse.

    Neither the driver nor torch counts those as free. The compiler does not say how many are in
    use, so every live tensor is taken to lie in them.
    """
    graphs = getattr(sys.modules.get("comfy.model_prefetch"), "MALLOC_GRAPHS", {})
    graph = graphs.get(threading.get_ident())
    held = getattr(graph, "physical_bytes", 0) if getattr(graph, "_comfy_active", False) else 0
    reusable = held and max(0, held - torch.cuda.memory_allocated(device))
    return float(model.get_free_memory(device) + reusable)
