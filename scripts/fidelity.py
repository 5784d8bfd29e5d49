"""Render the test model under each kind of attention, and compare the videos with `exact`'s."""

from dataclasses import dataclass
from typing import Any

import comfy.sample
import comfy.utils
import numpy as np
import testmodel
import torch
from comfy_extras.nodes_wan import WanImageToVideo
from contenders import Timed, rows
from PIL import Image
from tables import print_head, print_row
from torch import Tensor

#: A batch. The last video starts from a grey frame that is masked out, and so from noise alone.
FIRST_FRAMES = ("bunny", "coffee", "cat", None)


@dataclass(frozen=True)
class Size:
    width: int
    height: int
    length: int


@dataclass(frozen=True)
class Row:
    milliseconds: float
    #: In dB, for each video of each seed.
    psnr: list[float]
    #: The first video's frame at a quarter of its length, and its distance from `exact`'s.
    frame: Tensor
    difference: Tensor


def first_frame(name: str) -> Tensor:
    return torch.from_numpy(np.array(Image.open(testmodel.FOLDER / f"{name}.jpg")))[None] / 255


class Studio:
    """The test model, with a batch to render as the template for Wan 2.2 I2V would."""

    def __init__(self, size: Size, first_frames: tuple[str | None, ...] = FIRST_FRAMES) -> None:
        self.model, self._vae, ((prompt, _),) = testmodel.load()
        parts = []
        for name in first_frames:
            ((_, given),), _, empty = WanImageToVideo.execute(
                [[prompt, {}]], [], self._vae, size.width, size.height, size.length, 1,
                first_frame(name) if name else torch.full((1, 8, 8, 3), 0.5),
            ).args  # fmt: skip
            parts.append(given if name else given | {"concat_mask": given["concat_mask"] * 0 + 1})
        self._given = [[prompt, {key: torch.cat([each[key] for each in parts]) for key in given}]]
        self._empty = torch.cat([empty["samples"]] * len(parts))

    def render(self, model: Any, steps: int, seed: int = 0) -> Tensor:
        """[batch, frames, height, width, 3], on the model's device."""
        latent = comfy.sample.sample(
            model, comfy.sample.prepare_noise(self._empty, seed), steps, 1.0, "euler", "simple",
            self._given, self._given, self._empty, disable_pbar=True,
        )  # fmt: skip
        return self._vae.decode(latent.to(model.load_device))


def measure(size: Size, schedules: list[int], seeds: int) -> dict[int, dict[str, Row]]:
    """By the number of steps, and by row. The first row is the one to beat."""
    studio = Studio(size)
    models = rows(studio.model)
    timers = {name: Timed(model) for name, model in models.items()}
    for name, model in models.items():
        studio.render(model, 2)  # this compiles, and Auto measures
        timers[name].take_milliseconds()

    def row(name: str, steps: int, exact: list[Tensor]) -> Row:
        figures = []
        for seed in reversed(range(seeds)):
            videos = exact[seed] if name == "exact" else studio.render(models[name], steps, seed)
            figures += testmodel.psnr(videos, exact[seed])
        own, theirs = (each[0, size.length // 4].cpu() for each in (videos, exact[0]))
        return Row(timers[name].take_milliseconds(), figures, own, (own - theirs).abs())

    tables = {}
    for steps in schedules:
        exact = [studio.render(models["exact"], steps, seed) for seed in range(seeds)]
        tables[steps] = {name: row(name, steps, exact) for name in models}
    return tables


def print_table(steps: int, table: dict[str, Row]) -> None:
    print_head(f"{steps} steps", "ms a call", "Speed-up", "PSNR, dB", "Worst video")
    to_beat = next(iter(table.values())).milliseconds
    for name, row in table.items():
        cells = [name, f"{row.milliseconds:.2f}", f"{to_beat / row.milliseconds:.2f}"]
        cells += [f"{x:.1f}" for x in (np.mean(row.psnr), min(row.psnr))]
        print_row(*cells)
