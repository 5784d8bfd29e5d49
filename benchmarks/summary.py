"""The last thing that `bench` prints: the machine and one short table, for a bug report."""

import platform

import torch

from ..backend_loader import loader
from ..backend_loader.backends.bundled import BUNDLED, Triton
from ..backend_loader.backends.kitchen import Kitchen
from ..backend_loader.base import Backend
from ..core.device import Device
from .suites import Table


def summary(device: Device, tables: list[Table]) -> str:
    """Markdown. Each table that has peers gives a row, with the fastest of them."""
    toolkit = f"ROCm {torch.version.hip}" if device.is_amd else f"CUDA {torch.version.cuda}"
    lines = [
        f"- {device}, {platform.system()}, {toolkit}",
        f"- torch {torch.__version__}, Triton {Triton.version()}, "
        f"comfy-kitchen {Kitchen.version() or 'not installed'}",
    ]
    for backend in BUNDLED.values():
        if backend.supports(device):
            loaded = loader.load(backend, device)
            lines.append(f"- {backend.title}: {'ready' if isinstance(loaded, Backend) else loaded}")
    lines += ["", "| Case | Ours, ms | Error | Fastest peer | ms | Error | Speed-up |"]
    lines.append("|---" * 7 + "|")
    lines += [f"| {' | '.join(_row(table))} |" for table in tables if table.ours]
    return "\n".join(lines)


def _row(table: Table) -> list[str]:
    ran = [name for name in table.peers if name in table.results]
    peer = min(ran, key=lambda name: table.results[name].milliseconds, default="none")
    own, other = table.results.get(table.ours), table.results.get(peer)
    return [
        table.title,
        *([f"{own.milliseconds:.3g}", f"{own.error:.4f}"] if own else ["failed", ""]),
        peer,
        *([f"{other.milliseconds:.3g}", f"{other.error:.4f}"] if other else ["", ""]),
        f"{other.milliseconds / own.milliseconds:.2f}" if own and other else "",
    ]
