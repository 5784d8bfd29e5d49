"""A job's pictures: as files for the page, and against those of the job without the node."""

import math
import uuid
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any

import folder_paths
import numpy as np
import torch
from comfy_api.latest import InputImpl, Types
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

_SUBFOLDER = "attention_pilot"
#: A batch with no frame rate is shown as pictures up to this size, and else as a clip.
_MOST_PICTURES, _USUAL_FPS = 8, 16
#: Near lossless, so that what differs on screen is not the encoder's doing.
_CRF = 10


@dataclass(frozen=True)
class Frames:
    #: [frames, height, width, channels], from 0 to 1.
    images: Tensor
    fps: float | None = None
    audio: Any = None

    @classmethod
    def of(cls, result: Any, fps: float | None) -> "Frames":
        """From an IMAGE or a VIDEO."""
        if isinstance(result, Tensor):
            return cls(result, fps)
        parts = result.get_components()
        return cls(parts.images, float(parts.frame_rate), parts.audio)

    @property
    def size(self) -> str:
        count, height, width, _ = self.images.shape
        return f"{width} x {height}" + f", {count} frames" * (count > 1)

    def are_finite(self) -> bool:
        return all(frame.isfinite().all() for frame in self.images)

    def keep_as_reference(self) -> None:
        """On disk, since a clip takes hundreds of megabytes that the next job may need."""
        kept = np.lib.format.open_memmap(_reference(), "w+", np.uint8, tuple(self.images.shape))
        for index, frame in enumerate(self.images):
            kept[index] = _bytes(frame)
        kept.flush()

    def psnr(self) -> float | None:
        """In dB, over all frames, of 8-bit pixels before encoding. None if the sizes differ."""
        reference = np.load(_reference(), mmap_mode="r")
        if reference.shape != self.images.shape:
            return None
        error = np.mean(
            [
                np.square(_bytes(ours).astype(np.float32) - theirs).mean()
                for ours, theirs in zip(self.images, reference, strict=True)
            ]
        )
        return 10 * math.log10(255**2 / error) if error else math.inf

    def save(self) -> dict[str, Any]:
        """Into ComfyUI's temp folder. `files` holds what its /view route takes."""
        stem, count = uuid.uuid4().hex, len(self.images)
        is_clip = count > (1 if self.fps else _MOST_PICTURES)
        fps = (self.fps or _USUAL_FPS) if is_clip else None
        if fps:
            names = [f"{stem}.mp4"]
            _, height, width, _ = self.images.shape
            even = self.images[:, : height // 2 * 2, : width // 2 * 2, :3]  # as H.264 needs
            parts = Types.VideoComponents(even, Fraction(fps), self.audio)
            InputImpl.VideoFromComponents(parts).save_to(str(_folder() / names[0]), crf=_CRF)
        else:
            names = [f"{stem}_{index}.png" for index in range(count)]
            for name, frame in zip(names, self.images, strict=True):
                Image.fromarray(_bytes(frame)).save(_folder() / name, compress_level=1)
        files = [{"filename": name, "subfolder": _SUBFOLDER, "type": "temp"} for name in names]
        return {"files": files, "fps": fps, "frames": count, "has_sound": bool(self.audio)}


def _bytes(frame: Tensor) -> NDArray[np.uint8]:
    return (255 * frame.float()).nan_to_num().round().clamp(0, 255).to("cpu", torch.uint8).numpy()


def _folder() -> Path:
    folder = Path(folder_paths.get_temp_directory(), _SUBFOLDER)
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def _reference() -> Path:
    return _folder() / "reference.npy"
