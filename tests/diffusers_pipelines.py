"""diffusers' own pipelines around tiny models. They take embeddings and return latents."""

from dataclasses import dataclass

import diffusers
import diffusers_models as models
import PIL.Image
import torch
from diffusers.modular_pipelines.minimax_h3 import modular_blocks_minimax_h3 as h3_blocks
from diffusers_models import HEADS, TEXT
from torch import randn

NO_TEXT = {"tokenizer": None, "text_encoder": None}
NO_TEXTS = NO_TEXT | {"tokenizer_2": None, "text_encoder_2": None}
MASK = (torch.arange(16) < 12)[None].long()


@dataclass
class Case:
    pipe: object
    noise: torch.Tensor
    inputs: dict

    def __call__(self, steps=2, pipe=None, **inputs):
        pipe, is_modular = pipe or self.pipe, isinstance(self.pipe, diffusers.ModularPipeline)
        given = {"latents": self.noise.clone(), "generator": torch.Generator().manual_seed(0)}
        given |= {key: x.clone() if torch.is_tensor(x) else x for key, x in self.inputs.items()}
        if is_modular:  # H3 counts the level at which its last step ends
            return pipe(num_inference_steps=steps + 1, output="latents", **given | inputs)
        return pipe(num_inference_steps=steps, output_type="latent", **given | inputs)[0]


def case(kind, transformer, parts, noise, **inputs):
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=5.0)
    parts = {"scheduler": scheduler, "vae": None, "transformer": transformer.eval()} | parts
    pipe = getattr(diffusers, kind)(**parts)
    pipe.set_progress_bar_config(disable=True)
    return Case(pipe, randn(noise), {"prompt_embeds": randn(TEXT)} | inputs)


def tiny_vae(kind, **config):
    blocks = {
        "down_block_types": ["DownEncoderBlock2D"] * 4,
        "up_block_types": ["UpDecoderBlock2D"] * 4,
    }
    return kind(
        **blocks, block_out_channels=[4] * 4, layers_per_block=1, norm_num_groups=1, **config
    )


def wan_vae(**config):
    return diffusers.AutoencoderKLWan(base_dim=4, dim_mult=[1, 1, 1, 1], num_res_blocks=1, **config)


WAN = {"height": 128, "width": 256, "num_frames": 9, "guidance_scale": 1.0}


def wan(transformer=None, **parts):
    parts = NO_TEXT | {"vae": wan_vae()} | parts
    return case("WanPipeline", transformer or models.wan()[0], parts, (1, 16, 3, 16, 32), **WAN)


def wan22():
    return wan(transformer_2=models.wan()[0].eval(), boundary_ratio=0.875)


def wan_vace():
    model = diffusers.WanVACETransformer3DModel(
        **HEADS, text_dim=24, freq_dim=16, ffn_dim=32, num_layers=2, vace_layers=[0]
    )
    parts, size = NO_TEXT | {"vae": wan_vae()}, {"height": 256, "width": 384, "num_frames": 1}
    return case("WanVACEPipeline", model, parts, (1, 16, 1, 32, 48), **WAN | size)


def hunyuan_video():
    return case(
        "HunyuanVideoPipeline", models.hunyuan_video()[0], NO_TEXTS, (1, 16, 3, 16, 32), **WAN,
        pooled_prompt_embeds=randn(1, 8), prompt_attention_mask=MASK,
    )  # fmt: skip


def hunyuan_video_15():
    model = diffusers.HunyuanVideo15Transformer3DModel(
        **HEADS, num_layers=2, num_refiner_layers=1, text_embed_dim=24, text_embed_2_dim=24,
        image_embed_dim=8, rope_axes_dim=(4, 6, 6),
    )  # fmt: skip
    vae = diffusers.AutoencoderKLHunyuanVideo15(block_out_channels=(32,) * 5, layers_per_block=1)
    parts = NO_TEXTS | {"vae": vae, "guider": diffusers.ClassifierFreeGuidance(enabled=False)}
    found = case(
        "HunyuanVideo15Pipeline", model, parts, (1, 32, 3, 8, 16), height=128, width=256,
        num_frames=9, prompt_embeds_mask=MASK, prompt_embeds_2=randn(TEXT),
        prompt_embeds_mask_2=MASK,
    )  # fmt: skip
    found.pipe.vision_num_semantic_tokens = 5
    return found


def cogvideox():
    parts = NO_TEXT | {"scheduler": diffusers.CogVideoXDDIMScheduler(timestep_spacing="trailing")}
    return case("CogVideoXPipeline", models.cogvideox()[0], parts, (1, 3, 16, 16, 32), **WAN)


IMAGE = {"height": 256, "width": 384}
REFERENCE = PIL.Image.new("RGB", (128, 64), "teal")


def flux():
    inputs = IMAGE | {"pooled_prompt_embeds": randn(1, 8)}
    return case("FluxPipeline", models.flux()[0], NO_TEXTS, (1, 384, 64), **inputs)


def flux_kontext():
    vae = tiny_vae(diffusers.AutoencoderKL, latent_channels=16, shift_factor=0.0)
    return case(
        "FluxKontextPipeline", models.flux()[0], NO_TEXTS | {"vae": vae}, (1, 384, 64), **IMAGE,
        pooled_prompt_embeds=randn(1, 8), image=randn(1, 16, 8, 16), max_area=256 * 384,
    )  # fmt: skip


def flux2():
    parts = NO_TEXT | {"vae": tiny_vae(diffusers.AutoencoderKLFlux2)}
    inputs = IMAGE | {"image": REFERENCE}
    return case("Flux2Pipeline", models.flux2()[0], parts, (1, 128, 16, 24), **inputs)


def qwen_image():
    inputs = IMAGE | {"prompt_embeds_mask": MASK, "true_cfg_scale": 1.0}
    return case("QwenImagePipeline", models.qwen_image()[0], NO_TEXT, (1, 384, 64), **inputs)


LTX = {"height": 256, "width": 512, "num_frames": 17, "prompt_attention_mask": MASK}


def ltx_video():
    model = models.ltx_video()[0]
    return case("LTXPipeline", model, NO_TEXT, (1, 384, 128), **LTX, guidance_scale=1.0)


def ltx2():
    model = diffusers.LTX2VideoTransformer3DModel(
        **HEADS, cross_attention_dim=32, audio_num_attention_heads=2, audio_attention_head_dim=8,
        audio_cross_attention_dim=16, num_layers=2, caption_channels=24,
    )  # fmt: skip
    sizes = {"num_attention_heads": 2, "attention_head_dim": 12, "num_layers": 1}
    sizes["num_learnable_registers"] = None
    connectors = diffusers.LTX2TextConnectors(
        caption_channels=24, text_proj_in_factor=1,
        **{f"{kind}_connector_{key}": x for kind in ("video", "audio") for key, x in sizes.items()},
    )  # fmt: skip
    vae = diffusers.AutoencoderKLLTX2Video(
        block_out_channels=(8,) * 4, decoder_block_out_channels=(16,) * 3,
        layers_per_block=(1,) * 5, decoder_layers_per_block=(1,) * 4,
        spatial_compression_ratio=32, temporal_compression_ratio=8,
    )  # fmt: skip
    audio_vae = diffusers.AutoencoderKLLTX2Audio(ch_mult=(1,), num_res_blocks=1)
    parts = NO_TEXT | {
        "vae": vae,
        "audio_vae": audio_vae,
        "connectors": connectors,
        "vocoder": None,
    }
    return case(
        "LTX2Pipeline", model, parts, (1, 384, 128), **LTX, negative_prompt_embeds=randn(TEXT),
        negative_prompt_attention_mask=MASK, spatio_temporal_guidance_blocks=[1],
    )  # fmt: skip


def minimax_h3():
    """From a first frame. It has only a modular pipeline."""
    pipe = h3_blocks.MiniMaxH3FL2VACoreDenoiseStep().init_pipeline()
    pipe.update_components(
        transformer=models.minimax_h3()[0].eval(),
        scheduler=diffusers.MiniMaxH3Scheduler(),
        audio_scheduler=diffusers.MiniMaxH3Scheduler(shift=3.0),
    )
    pipe.set_progress_bar_config(disable=True)
    return Case(pipe, randn(1, 24, 37, 6, 8), {
        "prompt_embeds": randn(TEXT), "text_token_tags": torch.ones(16, dtype=torch.long),
        "height": 96, "width": 128, "num_frames": 124, "keyframe_anchors": ("first",),
        "condition_latents": [randn(1, 24, 1, 6, 8)],
    })  # fmt: skip


def sd3():
    """A class that has no layout."""
    model = diffusers.SD3Transformer2DModel(
        **HEADS, num_layers=2, joint_attention_dim=24, caption_projection_dim=32,
        pooled_projection_dim=8,
    )  # fmt: skip
    parts = NO_TEXTS | {"tokenizer_3": None, "text_encoder_3": None}
    inputs = IMAGE | {"pooled_prompt_embeds": randn(1, 8), "guidance_scale": 1.0}
    return case("StableDiffusion3Pipeline", model, parts, (1, 16, 32, 48), **inputs)


FAMILIES = [
    wan, wan22, wan_vace, hunyuan_video, hunyuan_video_15, cogvideox, flux, flux_kontext, flux2,
    qwen_image, ltx_video, ltx2, minimax_h3,
]  # fmt: skip
