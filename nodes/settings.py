"""The node's inputs, checked."""

import re
from dataclasses import dataclass

from ..core.choices import Choice, Quality, parse


@dataclass(frozen=True)
class Settings:
    backend: str = Choice.AUTO.value
    quality: str = Quality.BALANCED.value
    density: float = 0.0
    sparse_start: float = 0.2
    sparse_end: float = 1.0
    dense_layers: str = ""
    min_tokens: int = 12_288

    def __post_init__(self) -> None:
        parse(Choice, self.backend)
        parse(Quality, self.quality)
        parse_layers(self.dense_layers)
        for name in ("density", "sparse_start", "sparse_end"):
            if not 0 <= getattr(self, name) <= 1:
                raise ValueError(f"{name} must be from 0 to 1, not {getattr(self, name)}.")
        if self.sparse_start > self.sparse_end:
            raise ValueError(
                f"sparse_start ({self.sparse_start}) is after sparse_end ({self.sparse_end})."
            )


def parse_layers(text: str) -> list[range]:
    """Read "0, 3-5". Commas, semicolons and spaces all separate, and any dash joins."""
    layers = []
    joined = re.sub(r"[\u2010-\u2015\u2212]", "-", text)
    joined = re.sub(r"\s*-\s+", "-", joined)  # "2 - 4" is a range, and "0 -1" is not
    for part in re.findall(r"[^\s,;\uff0c\u3001\[\]]+", joined):
        match = re.fullmatch(r"(\d{1,6})(?:-(\d{1,6}))?", part)
        if match is None or int(match[1]) > int(match[2] or match[1]):
            raise ValueError(
                f"dense_layers: {part!r} is neither a layer number nor a rising range. "
                "Write something like: 0, 1, 28-29"
            )
        layers.append(range(int(match[1]), int(match[2] or match[1]) + 1))
    return layers
