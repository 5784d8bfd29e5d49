"""Keep a model's speed from depending on how deep in Python's stack it is called.

CPython 3.11 and later keep frames in chunks of 16 KiB, and free a chunk as soon as it is empty. A
layer that is called just past the end of one maps and unmaps memory every time, which can add a
fifth to a step that is bound by the CPU. Any wrapper moves that edge, the node's included.
"""

from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def with_room(compute: Callable[[], T]) -> T:
    """Call `compute` with no chunk's edge in the next thousand frames or so."""
    return compute()


# A chunk's size is a power of two, so a frame of just over 256 KiB leaves as much again free.
with_room.__code__ = with_room.__code__.replace(co_stacksize=1 << 15)
