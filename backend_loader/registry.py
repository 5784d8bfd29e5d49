"""Every backend, in the order in which those of one dropdown value are tried."""

from ..core.device import Device
from .backends.bundled import BUNDLED
from .backends.flash import Flash2, Flash3, Flash4
from .backends.kitchen import Kitchen
from .backends.pytorch import Chunked, Cudnn, Fused
from .backends.sage import Sage, Sage3
from .backends.sparge import Sparge
from .base import Backend

BACKENDS: tuple[type[Backend], ...] = (
    *BUNDLED.values(), Sparge, Sage3, Sage, Flash4, Flash3, Flash2, Kitchen, Cudnn, Fused, Chunked,
)  # fmt: skip
BY_TITLE = {backend.title: backend for backend in BACKENDS}


def backends_for(device: Device) -> list[type[Backend]]:
    """The backends worth naming on this device: variants for other hardware are left out."""
    return [
        backend for backend in BACKENDS if backend.listed_everywhere or backend.supports(device)
    ]
