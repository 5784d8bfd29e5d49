"""The registry of attention engines. Each becomes a backend of the dropdown's Triton-sparse."""

from .base import Engine
from .sm80 import Sm80Engine
from .sm90 import Sm90Engine
from .triton import TritonEngine

#: A call goes to the first that runs on the device and supports it.
ENGINES: tuple[type[Engine], ...] = (
    Sm90Engine,
    Sm80Engine,
    TritonEngine,
)

__all__ = ["ENGINES", "Engine", "TritonEngine"]
