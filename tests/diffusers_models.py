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


def flux2(side=18):
    model = diffusers.Flux2Transformer2DModel(
        **HEADS, num_layers=1, num_single_layers=1, joint_attention_dim=24,
        timestep_guidance_channels=16, axes_dims_rope=(4, 4, 4, 4),
    )  # fmt: skip
    places = torch.cartesian_prod(*map(torch.arange, (2, 15, side, 1)))[None]  # and a reference
    return model, {
        "hidden_states": randn(1, 30 * side, 128),
        "img_ids": places,
        "txt_ids": torch.zeros(1, 16, 4),
    }


def qwen_image(side=18):
    model = diffusers.QwenImageTransformer2DModel(
        **HEADS, num_layers=2, joint_attention_dim=24, axes_dims_rope=(4, 6, 6)
    )
    return model, {
        "hidden_states": randn(1, 30 * side, 64),
        "img_shapes": [[(1, 26, side), (1, 4, side)]],
        "encoder_hidden_states_mask": (torch.arange(16) < 12)[None],
    }


def minimax_h3(side=18):
    model = diffusers.MiniMaxH3Transformer3DModel(
        **HEADS, hidden_size=32, num_layers=2, num_refiner_layers=1, ffn_dim=32, text_dim=24,
        freq_dim=16, time_embed_hidden_dim=16, time_embed_dim=16, rope_freq_dim=2,
    )  # fmt: skip
    text, audio, video = torch.arange(24 + 27 * side).tensor_split([16, 24])
    tags = torch.cat([text * 0 + 1, audio * 0 + 2, video * 0])
    return model, {
        "hidden_states": randn(1, len(video), 96), "audio_hidden_states": randn(1, 8, 32),
        "timestep_indices": tags * 0, "token_tags": tags, "position_ids": randn(len(tags), 3),
        "video_indices": video, "audio_indices": audio, "text_indices": text,
    }  # fmt: skip


def built(builder, **options):
    """The model, and a function from a timestep to its output."""
    torch.manual_seed(0)
    (model, inputs), text = builder(**options), randn(TEXT)

    @torch.no_grad()
    def forward(timestep=500):
        step = torch.tensor([timestep])
        return model(**inputs, encoder_hidden_states=text, timestep=step, return_dict=False)[0]

    return model.eval(), forward
