"""Patterns decide which blocks of the attention matrix matter."""

from ..core.call import Pattern
from .grouped import Grouped
from .top_k import TopK

__all__ = ["Grouped", "Pattern", "TopK"]
