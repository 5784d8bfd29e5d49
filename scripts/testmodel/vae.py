"""A linear stand-in for Wan's VAE, with its sizes, so that ComfyUI's own nodes can use it.

A video is halved in time and space. Each cube of 2 x 4 x 4 pixels is then cut to 16 principal
components. So what it decodes has half the resolution that it seems to.
"""

import comfy.latent_formats
import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

CHANNELS = 16
#: The first latent frame stands for one frame and every other for four, so the first is repeated.
_REPEATS = 3
_CUBE = {"dt": 2, "dh": 4, "dw": 4}
_AS_PIXELS, _AS_CUBES = "b c (t dt) (h dh) (w dw)", "b t h w (dt dh dw c)"


class LinearVae:
    def __init__(self, basis: Tensor) -> None:
        """`basis` is [96, CHANNELS], with orthogonal columns."""
        self.basis = basis
        self._format = comfy.latent_formats.Wan21()

    @classmethod
    def fitted_to(cls, halved: Tensor) -> "LinearVae":
        """Not centred: WanImageToVideo fills up with grey frames, which then encode as zeros."""
        cubes = rearrange(halved, f"{_AS_PIXELS} -> {_AS_CUBES}", **_CUBE).flatten(0, 3)
        power, basis = torch.linalg.eigh(cubes.T @ cubes / len(cubes))
        power, basis = power[-CHANNELS:], basis[:, -CHANNELS:]
        gain = power**-0.3  # whitened in part, so that noise covers the detail before the shapes
        return cls(basis * gain * (power * gain**2).mean().rsqrt())

    def project(self, halved: Tensor) -> Tensor:
        """From [batch, 3, frames, height, width] in -1 to 1, the latent as the model sees it."""
        cubes = rearrange(halved, f"{_AS_PIXELS} -> {_AS_CUBES}", **_CUBE)
        return (cubes @ self.basis.to(cubes)).movedim(4, 1)

    def encode(self, frames: Tensor) -> Tensor:
        """One video, [frames, height, width, 3] in 0 to 1."""
        video = torch.cat([frames[:1]] * _REPEATS + [frames]).movedim(3, 0)[None]
        latent: Tensor = self._format.process_out(self.project(F.avg_pool3d(2 * video - 1, 2)))
        return latent

    def decode(self, latent: Tensor) -> Tensor:
        """[batch, frames, height, width, 3]"""
        inverse = (self.basis / self.basis.square().sum(0)).T.to(latent)
        cubes = self._format.process_in(latent).movedim(1, 4) @ inverse
        halved = rearrange(cubes, f"{_AS_CUBES} -> {_AS_PIXELS}", **_CUBE)
        video = F.interpolate(halved, scale_factor=2, mode="trilinear")[:, :, _REPEATS:]
        return video.add_(1).div_(2).clamp_(0, 1).movedim(1, 4)
