"""The files that sparse methods take. A ValueError names the file, and what is wrong with it."""

from .strategy import Strategy, load_strategy
from .thresholds import load_thresholds, save_thresholds
from .weights import load_gates, load_projections

__all__ = [
    "Strategy",
    "load_gates",
    "load_projections",
    "load_strategy",
    "load_thresholds",
    "save_thresholds",
]
