"""What plugs into the node's `pattern` input."""

from typing import Any

from ..session.settings import Settings, SparseMethod
from .blocks import Blocks

#: The socket's type.
METHOD = "ATTENTION_PATTERN"


class Method(SparseMethod):
    """A sparse method with its settings. ComfyUI caches it, and may give it to several models."""

    def under(self, settings: Settings) -> "Method":
        """The method for a node with these settings. It comes before `install`."""
        return self

    def install(self, model: Any, blocks: Blocks) -> "Method":
        """The method for this clone of a `ModelPatcher`, which it may patch.

        A ValueError says why the two do not fit, before sampling starts.
        """
        return self
