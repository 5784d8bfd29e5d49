"""What a report from someone else's machine has to say, beyond `doctor`'s versions."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from torch.utils import collect_env

#: Other values may be folders, addresses or passwords.
_WITH_PLAIN_VALUES = ("--fast", "--preview-method")


def commit(pack: Path) -> str | None:
    """Of a clone. A portable ComfyUI has no git to ask."""
    git = pack / ".git"
    with contextlib.suppress(OSError):
        head = (git / "HEAD").read_text("utf-8").strip()
        if (ref := head.removeprefix("ref: ")) == head:
            return head[:10]
        if (git / ref).exists():
            return (git / ref).read_text("utf-8")[:10]
        packed = (git / "packed-refs").read_text("utf-8").splitlines()
        return next((line[:10] for line in packed if line.endswith(f" {ref}")), None)
    return None


def driver() -> str | None:
    """NVIDIA's version, as nvidia-smi gives it."""
    version: str | None = collect_env.get_nvidia_driver_version(collect_env.run)
    return version


def launch_flags(arguments: Sequence[str]) -> str:
    return " ".join(_without_private_values(arguments)) or "none"


def _without_private_values(arguments: Sequence[str]) -> Iterator[str]:
    flag = ""
    for argument in arguments:
        values = [argument]
        if argument.startswith("--"):
            flag, *values = argument.split("=", 1)
            yield flag
        for value in values:
            is_plain = flag in _WITH_PLAIN_VALUES or re.fullmatch(r"\d+(\.\d+)?", value)
            yield value if is_plain else "<hidden>"
