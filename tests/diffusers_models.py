"""diffusers' own transformers, tiny and with random weights, and their inputs.

Each has 16 tokens of text, two layers, and heads of 16. `side` is the latent's width in tokens.
"""

import diffusers
import torch
from torch import randn

HEADS = {"num_attention_heads": 2, "attention_head_dim": 16}
TEXT = (1, 16, 24)


def wan(side=18, kind=diffusers.WanTransformer3DModel):
    model = kind(**HEADS, text_dim=24, freq_dim=16, ffn_dim=32, num_layers=2)
    return model, {"hidden_states": randn(1, 16, 3, 18, 2 * side)}


def hunyuan_video(side=18):
    model = diffusers.HunyuanVideoTransformer3DModel(
        **HEADS, num_layers=1, num_single_layers=1, num_refiner_layers=1, text_embed_dim=24,
        pooled_projection_dim=8, rope_axes_dim=(4, 6, 6), guidance_embeds=False,
    )  # fmt: skip
    return model, {
        "hidden_states": randn(1, 16, 3, 18, 2 * side),
        "pooled_projections": randn(1, 8),
        "encoder_attention_mask": (torch.arange(16) < 12)[None],
    }


def flux(side=18, kind=diffusers.FluxTransformer2DModel):
    model = kind(
        **HEADS, num_layers=1, num_single_layers=1, joint_attention_dim=24,
        pooled_projection_dim=8, axes_dims_rope=(4, 6, 6),
    )  # fmt: skip
    places = torch.cartesian_prod(*map(torch.arange, (1, 27, side))).float()
    return model, {
        "hidden_states": randn(1, len(places), 64),
        "pooled_projections": randn(1, 8),
        "img_ids": places,
        "txt_ids": torch.zeros(16, 3),
    }


def ltx_video(side=18):
    model = diffusers.LTXVideoTransformer3DModel(
        **HEADS, cross_attention_dim=32, num_layers=2, caption_channels=24
    )
    inputs = {
        "hidden_states": randn(1, 27 * side, 128),
        "encoder_attention_mask": torch.ones(1, 16),
    }
    return model, inputs | {"num_frames": 3, "height": 9, "width": side}


def cogvideox(side=18):
    model = diffusers.CogVideoXTransformer3DModel(
        **HEADS, num_layers=2, text_embed_dim=24, time_embed_dim=16, max_text_seq_length=16
    )
    return model, {"hidden_states": randn(1, 3, 16, 18, 2 * side)}


def built(builder, **options):
    """The model, and a function from a timestep to its output."""
    torch.manual_seed(0)
    (model, inputs), text = builder(**options), randn(TEXT)

    @torch.no_grad()
    def forward(timestep=500):
        step = torch.tensor([timestep])
        return model(**inputs, encoder_hidden_states=text, timestep=step, return_dict=False)[0]

    return model.eval(), forward
