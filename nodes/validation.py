"""Refuse bad inputs when a job is queued. ComfyUI then gives None for each that is a link."""

from collections.abc import Callable
from typing import Any

from ..session.settings import Settings


def refusal(check: Callable[..., object], *args: Any, **kwargs: Any) -> str | None:
    """The message of the ValueError that a check raises, if it does."""
    try:
        check(*args, **kwargs)
    except ValueError as error:
        return str(error)
    return None


def settings_refusal(
    dense_layers: str | None, sparse_start: float | None, sparse_end: float | None
) -> str | None:
    return refusal(
        Settings,
        dense_layers="" if dense_layers is None else dense_layers,
        sparse_start=0 if sparse_start is None else sparse_start,
        sparse_end=1 if sparse_end is None else sparse_end,
    )
