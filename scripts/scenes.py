"""Endless videos for the test model to learn from: footage and photographs under a moving camera,
with two cut-outs that move in front. docs/test-model.md credits the sources."""

import av
import skimage.data
import sklearn.datasets
import torch
import torch.nn.functional as F
from torch import Tensor

_HEIGHT, _WIDTH = 384, 640
#: The footage is drawn this many times as often as one photograph.
_ODDS_OF_THE_CLIP = 4.0


class Scenes:
    def __init__(self, clip: str, device: torch.device) -> None:
        with av.open(clip) as container:
            footage = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
        photos = [
            getattr(skimage.data, name)() for name in ("astronaut", "cat", "coffee", "rocket")
        ]
        photos += sklearn.datasets.load_sample_images().images
        frames = [torch.tensor(x, device=device).permute(2, 0, 1)[None] for x in photos + footage]
        resized = [
            F.interpolate(x / 127.5 - 1, (_HEIGHT, _WIDTH), mode="bilinear", antialias=True)
            for x in frames
        ]
        self._device, self._volume = device, torch.stack(resized, 2)
        #: Of each source. Its first frame in the volume has its own number.
        self._lengths = torch.tensor([1] * len(photos) + [len(footage)], device=device)
        self._odds = torch.where(self._lengths > 1, _ODDS_OF_THE_CLIP, 1.0)

    def draw(self, batch: int, grid: tuple[int, int, int]) -> Tensor:
        """Halved videos for this many tokens: [batch, 3, frames, height, width] in -1 to 1."""
        t, y, x = (
            torch.arange(tokens * pixels, device=self._device).float()
            for tokens, pixels in zip(grid, (2, 8, 8), strict=True)
        )
        t = (t - 1).clamp_min(0).view(-1, 1, 1)  # the first latent frame is a still
        y, x = (y - y.mean()).view(-1, 1), x - x.mean()

        def layer(speed: float) -> tuple[Tensor, Tensor, Tensor]:
            u, v = (axis - speed * self._normal(batch) * t for axis in (x, y))
            return self._film(batch, t, v, u), u, v

        video = layer(0.7)[0]
        for _ in range(2):
            cut_out, u, v = layer(1.5)
            u, v = (
                (moved - self._normal(batch) * axis.max() / 2)
                / (30 * (0.3 * self._normal(batch)).exp())
                for moved, axis in ((u, x), (v, y))
            )
            video = video.lerp(cut_out, (12 * (1 - u * u - v * v)).clamp(0, 1))
        return video.clamp(-1, 1).movedim(0, 1)

    def _film(self, batch: int, t: Tensor, y: Tensor, x: Tensor) -> Tensor:
        """[3, batch, frames, height, width], each of one source: zoomed, turned and tinted."""
        source = torch.multinomial(self._odds, batch, replacement=True).view(-1, 1, 1, 1)
        last = self._lengths[source] - 1
        start = torch.rand(source.shape, device=self._device) * (last - t.max()).clamp_min(0)
        frame = source + (start + t).long().minimum(last)
        zoom = 1.5 * (0.35 * self._normal(batch) + 0.003 * self._normal(batch) * t).exp()
        turn = 0.05 * self._normal(batch) + 0.002 * self._normal(batch) * t
        u = (x * turn.cos() - y * turn.sin()) * zoom * self._normal(batch).sign() * (2 / _WIDTH)
        v = (x * turn.sin() + y * turn.cos()) * zoom * (2 / _HEIGHT)
        z = ((frame + 0.5) * (2 / self._volume.shape[2]) - 1).expand_as(u)
        places = torch.stack([u + 0.3 * self._normal(batch), v + 0.2 * self._normal(batch), z], 4)
        pixels = F.grid_sample(
            self._volume, places.flatten(0, 1)[None], padding_mode="reflection", align_corners=False
        )
        gain, offset = self._normal(6 * batch).view(2, 3, batch, 1, 1, 1)
        return pixels[0].unflatten(1, (batch, -1)) * (1 + 0.1 * gain) + 0.08 * offset

    def _normal(self, batch: int) -> Tensor:
        return torch.randn(batch, 1, 1, 1, device=self._device)
