"""Small doubles of the packs that PyPI lacks. They keep each pack's seam, and nothing else.

They follow ComfyUI-FlashVSR_Ultra_Fast at 9bd91d0, ComfyUI-WanVideoWrapper at 088128b and raylight
at c049571. raylight_doubles.py has Raylight's workers.
"""

import copy
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import nn

HEADS, DIM = 2, 32


def sdpa(q, k, v, mask=None):
    """[batch, tokens, heads, dim]."""
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2)


class BlockAttention(nn.Module):
    num_heads = HEADS

    def forward(self, q, k, v, attention_mask=None):
        mask = attention_mask
        for axis, tokens in ((2, q.shape[1]), (3, k.shape[1])):
            mask = mask.repeat_interleave(tokens // mask.shape[axis], axis)
        return sdpa(*(x.unflatten(2, (HEADS, DIM)) for x in (q, k, v)), mask).flatten(2)


class FlashVSRPipeline(nn.Module):
    """Streams three chunks, whose keys and values join a cache."""

    def __init__(self, block_k):
        super().__init__()
        self.block_k, self.calls = block_k, 0
        self.dit = nn.Module()
        self.dit.blocks = nn.ModuleList(nn.Module() for _ in range(2))
        for block in self.dit.blocks:
            block.self_attn = nn.Module()
            block.self_attn.attn = BlockAttention()

    @torch.no_grad()
    def __call__(self):
        self.calls += 1
        noise, outs, caches = torch.Generator().manual_seed(0), [], {}
        for _ in range(3):
            x = torch.randn(1, 256, HEADS * DIM, generator=noise)
            for block in self.dit.blocks:
                cache = caches[block] = torch.cat([caches.get(block, x[:, :0]), x], 1)
                mask = (
                    torch.rand(1, HEADS, 2, cache.shape[1] // self.block_k, generator=noise) < 0.4
                )
                mask[..., -1] = True
                x = x + block.self_attn.attn(x.flip(2), cache, cache, mask)
            outs.append(x)
        return torch.cat(outs)


def attention(q, k, v, k_lens=None, attention_mode="sdpa", heads=None):
    return sdpa(q, k, v) * (0.5 if attention_mode == "sageattn_ultravico" else 1)


class WanSelfAttention(nn.Module):
    attention_mode = "sdpa"

    def __init__(self):
        super().__init__()
        self.o = nn.Linear(HEADS * DIM, HEADS * DIM)

    def forward(
        self, q, k, v, seq_lens, transformer_options=None, attention_mode_override=None,
        onetoall_ref=None,
    ):  # fmt: skip
        out = attention(q, k, v, attention_mode=attention_mode_override or self.attention_mode)
        return self.o((out if onetoall_ref is None else out + onetoall_ref).flatten(2))


class WrapperWanModel(nn.Module):
    patch_size, ref_conv = (1, 1, 1), nn.Identity()

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Module() for _ in range(2))
        for block in self.blocks:
            block.self_attn = WanSelfAttention()

    def forward(
        self, x, t, last_step=False, transformer_options=None, extras=None, fun_ref=None,
        phantom_ref=None, **_,
    ):  # fmt: skip
        (latent,), skipped = x, 0 if fun_ref is None else fun_ref[0, 0].numel()
        parts = (None if fun_ref is None else fun_ref[0], latent, phantom_ref)
        x = torch.cat([each.flatten(1).T for each in parts if each is not None])[None]
        for block in self.blocks:
            q = x.unflatten(2, (HEADS, DIM))
            x = x + block.self_attn.forward(q, q.flip(3), q, [q.shape[1]], **extras or {})
        return x[0, skipped : skipped + latent[0].numel()].T.reshape(latent.shape)


@torch.no_grad()
def wrapper_sampler(patcher, timesteps, passes=2, after_step=lambda: None, inputs=None, **extras):
    options = copy.deepcopy(patcher.model_options["transformer_options"])
    x = torch.randn(HEADS * DIM, 4, 8, 16, generator=torch.Generator().manual_seed(0))
    for step, timestep in enumerate(timesteps):
        for branch in range(passes if isinstance(passes, int) else passes[step]):
            out = patcher.model.diffusion_model(
                x=[x], t=torch.tensor([timestep]), current_step=step, is_uncond=branch > 0,
                current_step_percentage=step / len(timesteps), transformer_options=options,
                last_step=step == len(timesteps) - 1, extras=extras, **inputs or {},
            )  # fmt: skip
        x = out / out.std(0)
        after_step()
    return x


class RayActor:
    """Runs each task at once, where Ray would run them in order in another process."""

    def __init__(self, model, sample, ring_degree=1):
        def task(function):
            return SimpleNamespace(remote=function)

        self.get_parallel_dict = task(lambda: {"ring_degree": ring_degree})
        self.model_function_runner_get_values = task(lambda fn, *args: fn(model, *args))
        self.common_ksampler = task(lambda: sample(model))
        self.custom_sampler = self.custom_sampler_advanced = self.common_ksampler
