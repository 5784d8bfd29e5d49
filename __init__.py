"""Attention Pilot: fast attention for ComfyUI, and the same as a library."""

from typing import Any

from . import files, patterns
from .budget.state import LayerState as Memory
from .core.inputs import validated_inputs
from .core.layout import Layout
from .dispatch.context import Host
from .integrations.diffusers.families import register_diffusers_layout
from .integrations.diffusers.patch import patch_diffusers
from .integrations.seam import UnknownSeam, replaced
from .library.api import attention, block_sparse_attention
from .library.consuming import attention_consuming
from .library.packed import packed_attention, padded_attention
from .report.report import Report
from .session.session import Session
from .session.settings import Place

__all__ = [
    "WEB_DIRECTORY",
    "Host",
    "Layout",
    "Memory",
    "Place",
    "Report",
    "Session",
    "UnknownSeam",
    "attention",
    "attention_consuming",
    "block_sparse_attention",
    "files",
    "packed_attention",
    "padded_attention",
    "patch_diffusers",
    "patterns",
    "register_diffusers_layout",
    "replaced",
    "validated_inputs",
]

__version__ = "0.1.0"
WEB_DIRECTORY = "web"


def comfy_entrypoint() -> Any:
    """Called by ComfyUI. The nodes are imported only now, so the library works without it."""
    from .nodes.host_version import blaming_an_old_comfyui

    with blaming_an_old_comfyui() as is_old:
        from .nodes.extension import NODES, Extension

        if is_old:  # ComfyUI builds the schemas later, where a failure could not be explained
            for node in NODES:
                node.define_schema()
    return Extension()
