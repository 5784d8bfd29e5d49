"""Tiny models with random weights, and inputs for them, for the families whose layout is known.

Sizes differ on every axis, and are odd wherever the model pads them.
"""

from contextvars import ContextVar
from dataclasses import dataclass, field
from types import SimpleNamespace

import comfy.model_management
import comfy.model_patcher
import comfy.nested_tensor
import comfy.sample
import comfy.samplers
import comfy.supported_models
import torch
from torch import randn

TEXT = 24  # the width of most text embeddings here
IMAGE, VIDEO = (1, 16, 9, 13), (1, 16, 3, 7, 9)
EVEN_VIDEO = (1, 16, 3, 8, 10)
PATCHES = (1, 128, 5, 7)  # a latent with a token at each position
_ENLARGING = ContextVar("enlarging", default=False)


@dataclass
class Case:
    model: object
    latent: torch.Tensor
    text: torch.Tensor
    extras: dict = field(default_factory=dict)  # the rest of the conditioning
    #: Tensors within `extras` that become the tokens of visual references.
    references: list = field(default_factory=list)
    audio: torch.Tensor | None = None
    #: The frames of `latent` that are the picture. The others are references.
    frames: slice = field(default_factory=lambda: slice(None))
    noise_mask: torch.Tensor | None = None
    #: False where ComfyUI cannot run the two prompts of a step as one batch.
    batches: bool = True
    #: Tensors within `extras` that become always-dense tokens: features, more text, or sound.
    others: list = field(default_factory=list)

    def sample(self, model=None, steps=1, cfg=1.0):
        """`latent` serves as the noise too, so it reaches the model whatever the noise mask."""
        latent, mask = self.latent.clone(), self.noise_mask
        if self.audio is not None:
            latent = comfy.nested_tensor.NestedTensor([latent, self.audio.clone()])
        positive, negative = [[self.text, self.extras]], [[-self.text, self.extras]]
        model = model or self.model
        schedule = model.get_model_object("model_sampling")
        sigmas = comfy.samplers.calculate_sigmas(schedule, "simple", steps)
        with torch.inference_mode():
            out = comfy.sample.sample_custom(
                model, latent, cfg, comfy.samplers.ksampler("euler"), sigmas, positive, negative,
                latent, noise_mask=mask, disable_pbar=True, seed=0,
            )  # fmt: skip
        return out if self.audio is None else torch.cat([x.flatten() for x in out.unbind()])


def build(family, wide=None, half=torch.bfloat16, **config):
    """A `ModelPatcher` for the class of this name in `comfy.supported_models`.

    `wide` is what changes in the config, and `half` is the dtype, when the model is `enlarged`.
    """
    config |= wide if _ENLARGING.get() else {}
    supported = getattr(comfy.supported_models, family)(config)
    supported.unet_config.update(config)  # over the family's fixed head sizes
    supported.set_inference_dtype(half if _ENLARGING.get() else torch.float32, None)
    cpu = torch.device("cpu")
    model = supported.get_model({}, device=cpu)
    for name, parameter in model.diffusion_model.named_parameters():
        if parameter.dim() > 1:
            parameter.data.normal_(0, parameter[0].numel() ** -0.5)
        else:
            parameter.data.normal_(0 if name.endswith("bias") else 1, 0.02)
    for name, buffer in model.diffusion_model.named_buffers():
        if name.endswith(("pos_embed", "inv_freq")):  # these too come from the checkpoint
            buffer.uniform_()
    return comfy.model_patcher.ModelPatcher(model, comfy.model_management.get_torch_device(), cpu)


def enlarged(builder, times=5):
    """The case as GPU kernels take it: in 16 bits, with head dim 64 or 128, and with a picture of
    several blocks, this many times as high and as wide."""

    def grown(x):
        if isinstance(x, list):
            return [grown(each) for each in x]
        return randn(*x.shape[:-2], x.shape[-2] * times, x.shape[-1] * times) * x.std()

    token = _ENLARGING.set(True)
    try:
        case = builder()
    finally:
        _ENLARGING.reset(token)
    case.latent, case.references = grown(case.latent), []
    for name in (
        "reference_latents", "ref_latent", "concat_latent_image", "time_dim_concat",
        "time_dim_replace", "vace_frames", "camera_conditions", "pose_video_latent",
        "reference_motion",
    ):  # fmt: skip
        if name in case.extras:
            case.extras[name] = grown(case.extras[name])
    if case.noise_mask is not None:
        case.noise_mask = case.noise_mask.repeat(1, 1, 1, times, times)
        case.extras["keyframe_idxs"] = case.extras["keyframe_idxs"].repeat(1, 1, times**2, 1)
    return case


def text(tokens=11, width=TEXT):
    return randn(1, tokens, width)


def padding_mask(tokens=11):
    return (torch.arange(tokens) < tokens - 3).long()[None]


def pooled(width=8):
    return {"pooled_output": randn(1, width)}


def vision(width, tokens=5):
    states = randn(1, tokens, width)
    return SimpleNamespace(penultimate_hidden_states=states, last_hidden_state=states)


def unet(family, **config):
    return build(
        family, image_size=32, in_channels=4, out_channels=4, model_channels=32, context_dim=TEXT,
        num_res_blocks=[1, 1, 1], channel_mult=[1, 2, 2], transformer_depth_middle=1,
        use_spatial_transformer=True, legacy=False, half=torch.float16,
        wide={"model_channels": 64, "num_heads": -1, "num_head_channels": 64}, **config,
    )  # fmt: skip


def sd15():
    model = unet(
        "SD15", transformer_depth=[1, 1, 0], transformer_depth_output=[1, 1, 1, 1, 0, 0],
        num_heads=2,
    )  # fmt: skip
    return Case(model, randn(1, 4, 9, 13), text())


def sdxl():
    model = unet(
        "SDXL", transformer_depth=[0, 1, 2], transformer_depth_output=[0, 0, 1, 1, 2, 2],
        num_head_channels=32, use_linear_in_transformer=True, num_classes="sequential",
        adm_in_channels=8 + 6 * 256,
    )  # fmt: skip
    return Case(model, randn(1, 4, 9, 13), text(), pooled())


def sd3():
    embedder = {"target": "torch.nn.Linear", "params": {"in_features": TEXT, "out_features": 128}}
    model = build(
        "SD3", in_channels=16, depth=2, adm_in_channels=8, context_embedder_config=embedder,
        pos_embed_max_size=8, num_patches=64, x_block_self_attn_layers=[0], input_size=None,
        half=torch.float16, wide={"pos_embed_max_size": 40, "num_patches": 1600},
    )  # fmt: skip
    return Case(model, randn(IMAGE), text(), pooled())


def streams(family, **config):
    """A model of Flux's double and single blocks."""
    shared = {
        "in_channels": 16, "out_channels": 16, "vec_in_dim": 8, "context_in_dim": TEXT,
        "hidden_size": 32, "mlp_ratio": 2.0, "num_heads": 2, "depth": 1, "depth_single_blocks": 1,
        "axes_dim": [4, 6, 6], "theta": 10000, "patch_size": 2, "qkv_bias": True,
        "wide": {"hidden_size": 256, "axes_dim": [16, 56, 56]},
    }  # fmt: skip
    return build(family, **shared | config)


def flux():
    model = streams("Flux", guidance_embed=True, txt_ids_dims=[])
    return Case(model, randn(IMAGE), text(), pooled())


def with_references(case, *shapes):
    case.references = [randn(shape) for shape in shapes]
    case.extras["reference_latents"] = list(case.references)
    return case


def flux_kontext():
    return with_references(flux(), (1, 16, 5, 7), (1, 16, 6, 4))


def flux_style_patch():
    """As with ComfyUI's USO node, a patch puts style tokens in front of the text."""
    case = flux_kontext()
    style = randn(1, 6, case.model.model.diffusion_model.hidden_size)

    def prepend(inputs):
        tokens, ids = inputs["txt"], inputs["txt_ids"]
        ids = torch.cat([ids.new_zeros(len(ids), 6, 3), ids], 1)
        tokens = torch.cat([style.to(tokens).expand(len(tokens), -1, -1), tokens], 1)
        return inputs | {"txt": tokens, "txt_ids": ids}

    case.model.set_model_post_input_patch(prepend)
    case.others.append(style)
    return case


def flux_kv_cache():
    from comfy_extras.nodes_flux import FluxKVCache

    case = flux2()
    case.model = FluxKVCache.execute(case.model)[0]
    return case


def flux2():
    model = streams(
        "Flux2", in_channels=128, out_channels=128, patch_size=1, axes_dim=[4, 4, 4, 4],
        vec_in_dim=None, guidance_embed=True, txt_ids_dims=[3], global_modulation=True,
        mlp_silu_act=True, default_ref_method="index",
        wide={"hidden_size": 256, "axes_dim": [32] * 4},
    )  # fmt: skip
    return with_references(Case(model, randn(PATCHES), text()), (1, 128, 3, 4))


def chroma():
    model = streams(
        "Chroma", in_channels=64, out_channels=64, in_dim=64, out_dim=32, hidden_dim=32,
        n_layers=1, txt_ids_dims=[],
        wide={"hidden_size": 256, "out_dim": 256, "axes_dim": [16, 56, 56]},
    )  # fmt: skip
    return Case(model, randn(IMAGE), text(), {"reference_latents": [randn(IMAGE)]})


def qwen_image():
    model = build(
        "QwenImage", num_layers=2, attention_head_dim=16, num_attention_heads=2,
        joint_attention_dim=TEXT, axes_dims_rope=(4, 6, 6),
        wide={"attention_head_dim": 128, "axes_dims_rope": (16, 56, 56)},
    )  # fmt: skip
    return Case(model, randn(1, 16, 1, 9, 13), text(), {"attention_mask": padding_mask()})


def qwen_image_edit():
    return with_references(qwen_image(), (1, 16, 1, 5, 7), (1, 16, 1, 6, 4))


def aura_flow():
    model = build(
        "AuraFlow", dim=32, n_layers=2, n_double_layers=1, n_heads=2, global_conddim=32,
        cond_seq_dim=TEXT, max_seq=64,
    )  # fmt: skip
    return Case(model, randn(1, 4, 9, 13), text())


def mage_flow():
    model = build(
        "MageFlow", num_layers=1, attention_head_dim=16, num_attention_heads=2,
        joint_attention_dim=TEXT, axes_dims_rope=(4, 6, 6),
    )  # fmt: skip
    return with_references(Case(model, randn(PATCHES), text()), (1, 128, 3, 4), (1, 128, 2, 3))


def krea2():
    """No method is set for the reference, so the model ignores it."""
    model = build(
        "Krea2", features=64, tdim=16, txtdim=8, heads=2, kvheads=1, multiplier=2, layers=1,
        txtlayers=3, txtheads=1, txtkvheads=1,
    )  # fmt: skip
    extras = {"reference_latents": [randn(1, 16, 1, 5, 7)]}
    return Case(model, randn(1, 16, 1, 9, 13), text(41), extras)


def krea2_edit():
    case = with_references(krea2(), (1, 16, 1, 5, 7), (1, 16, 1, 6, 4))
    case.extras["reference_latents_method"] = "index_timestep_zero"
    return case


def omnigen_case(family, **config):
    """The text, and the references together, are each longer than the image."""
    model = build(
        family, hidden_size=32, num_layers=1, num_refiner_layers=1, num_attention_heads=2,
        num_kv_heads=1, multiple_of=8, axes_dim_rope=(4, 6, 6), **config,
    )  # fmt: skip
    case = Case(model, randn(IMAGE), text(41), {"attention_mask": torch.ones(1, 41).long()})
    return with_references(case, (1, 16, 11, 9), (1, 16, 6, 6))


def omnigen2():
    return omnigen_case("Omnigen2", text_feat_dim=TEXT)


def boogu():
    return omnigen_case("Boogu", instruction_feat_dim=TEXT, num_double_stream_layers=1)


def ideogram4():
    model = build(
        "Ideogram4", num_layers=1, num_attention_heads=2, attention_head_dim=16, adaln_dim=16,
        intermediate_size=32, llm_features_dim=TEXT, mrope_section=[4, 2, 2],
    )  # fmt: skip
    return Case(model, randn(PATCHES), text(), {"attention_mask": padding_mask()})


def joy_image():
    model = build(
        "JoyImage", hidden_size=32, num_attention_heads=2, text_dim=TEXT, num_layers=1,
        rope_dim_list=[4, 6, 6],
    )  # fmt: skip
    case = Case(model, randn(1, 16, 1, 9, 13), text())
    return with_references(case, (1, 16, 1, 5, 7), (1, 16, 1, 6, 4))


def lens():
    model = build(
        "Lens", num_layers=1, attention_head_dim=16, num_attention_heads=2, enc_hidden_dim=6,
        axes_dims_rope=(4, 6, 6),
    )  # fmt: skip
    return Case(model, randn(PATCHES), text(), {"attention_mask": padding_mask()})


def hidream():
    model = build(
        "HiDream", patch_size=2, in_channels=16, num_layers=1, num_single_layers=1,
        attention_head_dim=16, num_attention_heads=2, caption_channels=[TEXT, 8], text_emb_dim=8,
        axes_dims_rope=(4, 6, 6), llama_layers=[0, 1],
    )  # fmt: skip
    llama = randn(1, 2, 5, 8)
    return Case(
        model, randn(IMAGE), text(), pooled() | {"conditioning_llama3": llama}, others=[llama]
    )


def hidream_edit():
    case = hidream()
    case.extras["concat_latent_image"] = randn(IMAGE)
    return case


def hidream_o1():
    language = {
        "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 16,
        "num_attention_heads": 2, "num_key_value_heads": 1, "rope_dims": [4, 2, 2],
        "vocab_size": 16,
    }  # fmt: skip
    sight = {"hidden_size": 16, "num_heads": 2, "intermediate_size": 16, "depth": 1}
    model = build("HiDreamO1", text_config_overrides=language, vision_config_overrides=sight)
    return Case(model, randn(1, 3, 96, 160), text(), {"text_input_ids": torch.arange(11)[None]})


def pixel_case(family, extras, **config):
    """The model cuts the text short."""
    model = build(
        family, num_groups=2, hidden_size=32, pixel_hidden_size=4, pixel_attn_hidden_size=32,
        pixel_num_groups=2, patch_depth=1, pixel_depth=1, patch_size=4, txt_embed_dim=TEXT,
        txt_max_length=9, **config,
    )  # fmt: skip
    return Case(model, randn(1, 3, 19, 27), text(), extras)


def pixel_dit():
    return pixel_case("PixelDiTT2I", {})


def pid():
    extras = {"lq_latent": randn(1, 16, 5, 7), "degrade_sigma": torch.zeros(1)}
    return pixel_case(
        "PiD", extras, lq_hidden_dim=32, lq_num_res_blocks=1, sr_scale=2,
        latent_spatial_down_factor=2,
    )  # fmt: skip


def cascade_case(stage, channels, **config):
    model = build(
        f"Stable_Cascade_{stage}", c_cond=16, c_hidden=[16, 16], nhead=[2, 2],
        blocks=[[1, 1], [1, 1]], block_repeat=[[1, 1], [1, 1]], level_config=["CTA", "CTA"],
        **config,
    )  # fmt: skip
    return Case(model, randn(1, channels, 12, 16), text(), {"pooled_output": randn(1, 1, 8)})


def cascade_b():
    return cascade_case("B", 4, c_clip=8)


def cascade_c():
    return cascade_case("C", 16, c_clip_text=TEXT, c_clip_text_pooled=8)


def next_dit(family, **config):
    return build(
        family, in_channels=16, dim=256, n_layers=1, n_refiner_layers=1, n_heads=4, n_kv_heads=2,
        ffn_dim_multiplier=1.0, cap_feat_dim=TEXT, axes_dims=[16, 24, 24], qk_norm=True,
        wide={"dim": 512, "axes_dims": [32, 48, 48]}, **config,
    )  # fmt: skip


def lumina2():
    return Case(next_dit("Lumina2"), randn(IMAGE), text(41))


def z_image(**config):
    model = next_dit("ZImage", z_image_modulation=True, pad_tokens_multiple=32, **config)
    return Case(model, randn(IMAGE), text(70))  # longer than the image


def z_image_omni():
    case = with_references(z_image(siglip_feat_dim=8), (1, 16, 6, 4), (1, 16, 4, 10))
    features, caption = vision(8, 11 * 12), text(5)
    features.image_sizes = [(3, 11 * 16, 12 * 16)]
    case.extras |= {"clip_vision_outputs": [features], "reference_latents_text_embeds": [caption]}
    case.others += [features.last_hidden_state, caption]
    return case


def wan_model(family="WAN21_T2V", **config):
    shape = {"dim": 32, "ffn_dim": 64, "num_heads": 2, "num_layers": 2, "text_dim": TEXT}
    return build(family, wide={"dim": 256}, **shape, **config)


def wan():
    return Case(wan_model(), randn(VIDEO), text())


def wan_i2v():
    image = vision(1280)
    extras = {"clip_vision_output": image, "concat_latent_image": randn(VIDEO)}
    model = wan_model("WAN21_I2V", model_type="i2v", in_dim=36)
    return Case(model, randn(VIDEO), text(), extras, others=[image.last_hidden_state])


def wan22_5b():
    shape = (1, 48, 3, 7, 9)
    return Case(wan_model("WAN22_T2V", in_dim=48, out_dim=48), randn(shape), text())


def wan_fun_reference():
    case = Case(wan_model(in_dim_ref_conv=16), randn(EVEN_VIDEO), text())
    return with_references(case, (1, 16, 1, 8, 10))


def wan_phantom():
    """Also with in-context references, and with one that the model has no layer for."""
    subjects, context = randn(1, 16, 2, 7, 9), randn(1, 16, 1, 5, 3)
    extras = {"time_dim_concat": subjects, "context_latents": [context]}
    extras["reference_latents"] = [randn(1, 16, 1, 7, 9)]
    return Case(wan_model(), randn(VIDEO), text(), extras, [subjects, context])


def wan_vace():
    model = wan_model("WAN21_Vace", vace_layers=1, vace_in_dim=96)
    extras = {"vace_frames": [randn(1, 32, 3, 8, 10)]}
    return Case(model, randn(EVEN_VIDEO), text(), extras, frames=slice(1, None))


def wan_camera():
    model = wan_model("WAN21_Camera", model_type="camera", in_dim=32)
    return Case(model, randn(EVEN_VIDEO), text(), {"camera_conditions": randn(1, 24, 3, 64, 80)})


def wan_animate():
    model = wan_model("WAN22_Animate", in_dim=36)
    extras = {"pose_video_latent": randn(1, 16, 2, 8, 10)}
    return Case(model, randn(EVEN_VIDEO), text(), extras, frames=slice(1, None))


def wan_s2v():
    model = wan_model("WAN22_S2V", audio_dim=8, audio_inject_layers=[0])
    case = with_references(Case(model, randn(1, 16, 3, 8, 16), text()), (1, 16, 1, 8, 16))
    case.extras["reference_motion"] = randn(1, 16, 19, 8, 16)
    case.references.append(case.extras["reference_motion"])
    return case


def wan_humo():
    case = with_references(
        Case(wan_model("WAN21_HuMo"), randn(EVEN_VIDEO), text()), (1, 16, 1, 8, 10)
    )
    case.extras["audio_embed"] = randn(1, 3, 8, 5, 1280)
    case.others.append(case.extras["audio_embed"])
    return case


def wan_scail():
    case = Case(wan_model("WAN21_SCAIL", in_dim=20), randn(1, 16, 3, 8, 12), text())
    with_references(case, (1, 16, 1, 8, 12)).extras["pose_video_latent"] = randn(1, 16, 3, 4, 6)
    case.references.append(case.extras["pose_video_latent"])
    return case


def wan_dancer():
    model = wan_model(
        "WAN22_WanDancer", in_dim=36, audio_inject_layers=[0], music_dim=16, music_latent_dim=16
    )
    case = Case(model, randn(1, 16, 3, 7, 11), text())
    image, dancer, music = vision(1280), vision(1280), randn(1, 9, 35)
    case.extras |= {"clip_vision_output": image, "clip_vision_output_ref": dancer}
    case.extras["audio_embed"] = music
    case.others += [image.last_hidden_state, dancer.last_hidden_state]
    return case


def causal_wan():
    return Case(wan_model("WAN21_CausalAR_T2V"), randn(EVEN_VIDEO), text())


def wan_animate2():
    extras = {"pose_video_latent": randn(1, 16, 2, 8, 10), "clip_vision_output": vision(1280)}
    model, poses = wan_model("WAN_Animate2"), [extras["pose_video_latent"]]
    return Case(model, randn(EVEN_VIDEO), text(), extras, poses, frames=slice(1, None))


def hunyuan_model(family, **config):
    shared = {
        "patch_size": [1, 2, 2], "guidance_embed": True, "byt5": False, "meanflow": False,
        "use_cond_type_embedding": False, "vision_in_dim": None, "meanflow_sum": False,
    }  # fmt: skip
    return streams(family, **shared | config)


def hunyuan_video():
    extras = pooled() | {"attention_mask": padding_mask(67)}  # longer than the video
    return Case(hunyuan_model("HunyuanVideo"), randn(EVEN_VIDEO), text(67), extras, batches=False)


def hunyuan_video_reference():
    case, reference = hunyuan_video(), randn(1, 16, 1, 8, 10)
    case.extras["ref_latent"], case.references = reference, [reference]
    return case


def hunyuan_video_guiding_frame():
    case = hunyuan_video()
    case.extras["guiding_frame_index"], case.frames = 0, slice(1, None)
    return case


def hunyuan_video_15():
    model = hunyuan_model(
        "HunyuanVideo15", in_channels=65, out_channels=32, patch_size=[1, 1, 1], vec_in_dim=None,
        byt5=True, use_cond_type_embedding=True, vision_in_dim=8,
    )  # fmt: skip
    glyphs, image = text(4, 1472), vision(8)
    extras = {"conditioning_byt5small": glyphs, "clip_vision_output": image, "pooled_output": None}
    others = [glyphs, image.last_hidden_state]
    return Case(model, randn(1, 32, 3, 4, 5), text(), extras, others=others)


LTX = {
    "num_layers": 1, "num_attention_heads": 2, "attention_head_dim": 32,
    "cross_attention_dim": 64, "caption_channels": TEXT,
    "wide": {"attention_head_dim": 128, "cross_attention_dim": 256},
}  # fmt: skip


def ltx_video():
    extras = {"attention_mask": padding_mask()}
    return Case(build("LTXV", **LTX), randn(1, 128, 3, 4, 5), text(), extras)


def ltx_video_guides():
    """Two guide frames follow the video. The model drops a part of the second."""
    case = ltx_video()
    case.latent, case.frames = randn(1, 128, 5, 4, 5), slice(0, 3)
    case.noise_mask = torch.ones(1, 1, 5, 4, 5)
    case.noise_mask[:, :, 3:] = 0
    case.noise_mask[:, :, 4, 1::2] = -1
    case.extras["keyframe_idxs"] = torch.zeros(1, 3, 40, 2)
    return case


def ltx2():
    wide = LTX["wide"] | {"audio_attention_head_dim": 128, "audio_cross_attention_dim": 256}
    model = build(
        "LTXAV", **LTX | {"wide": wide}, audio_num_attention_heads=2, audio_attention_head_dim=16,
        audio_cross_attention_dim=32, connector_num_attention_heads=2,
        connector_attention_head_dim=12, connector_num_layers=1,
    )  # fmt: skip
    voice = randn(1, 6, 128)
    extras = {"attention_mask": torch.ones(1, 11).long(), "ref_audio": {"tokens": voice}}
    audio = randn(1, 8, 67, 16)  # longer than the video
    latent = randn(1, 128, 3, 4, 5)
    return Case(model, latent, text(width=2 * TEXT), extras, audio=audio, others=[voice])


def minimax_h3():
    model = build(
        "MiniMaxH3", hidden_size=64, num_layers=2, token_refiner_num_layers=1,
        num_attention_heads=2, attention_head_dim=32, ffn_hidden_size=64, text_dim=TEXT,
        time_embed_hidden_size=32, time_embed_dim=32, rope_inv_freq_len=4,
        wide={"hidden_size": 256, "attention_head_dim": 128, "rope_inv_freq_len": 16},
    )  # fmt: skip
    return Case(model, randn(1, 24, 3, 7, 9), text(), audio=randn(1, 32, 2, 7), batches=False)


def minimax_h3_references():
    case, image, voice = minimax_h3(), randn(1, 24, 1, 4, 6), randn(1, 32, 2, 5)
    case.extras["minimax_refs"] = [
        {"kind": "image", "latent": image, "latent_h": 4, "latent_w": 6},
        {"kind": "audio", "audio_latent": voice, "ref_audio_t": 5},
    ]
    case.references, case.others = [image], [voice]
    return case


def minimax_h3_reference_video():
    """Its sound lies between it and an image."""
    case, clip, sound = minimax_h3_references(), randn(1, 24, 2, 6, 4), randn(1, 32, 2, 3)
    sizes = {"latent_t": 2, "latent_h": 6, "latent_w": 4, "ref_audio_t": 3}
    case.extras["minimax_refs"].append(
        {"kind": "video_audio", "latent": clip, "audio_latent": sound, **sizes}
    )
    case.references.append(clip)
    case.others.append(sound)
    return case


def minimax_h3_keyframe():
    case, image = minimax_h3(), randn(1, 24, 1, 8, 10)
    case.extras["minimax_keyframes"] = [{"resolved_frame_index": 0, "latent": image}]
    case.references = [image]
    return case


def kandinsky_model(family, channels):
    return build(
        family, in_text_dim=TEXT, in_text_dim2=8, time_dim=32, model_dim=32, ff_dim=64,
        visual_embed_dim=4 * channels, num_text_blocks=1, num_visual_blocks=1, axes_dims=(4, 6, 6),
        wide={"model_dim": 256, "axes_dims": (32, 48, 48)},
    )  # fmt: skip


def kandinsky5():
    return Case(kandinsky_model("Kandinsky5", 33), randn(EVEN_VIDEO), text(67), pooled())


def kandinsky5_start_image():
    case, image = kandinsky5(), randn(1, 16, 1, 8, 10)
    case.extras["time_dim_replace"], case.references, case.frames = image, [image], slice(1, None)
    return case


def kandinsky5_image():
    return Case(kandinsky_model("Kandinsky5Image", 16), randn(1, 16, 8, 10), text(), pooled())


COSMOS = {
    "max_img_h": 16, "max_img_w": 16, "max_frames": 8, "in_channels": 16, "out_channels": 16,
    "patch_spatial": 2, "patch_temporal": 1, "model_channels": 48, "num_blocks": 1, "num_heads": 2,
    "crossattn_emb_channels": TEXT, "pos_emb_cls": "rope3d", "use_adaln_lora": True,
    "adaln_lora_dim": 8, "wide": {"model_channels": 256, "max_img_h": 64, "max_img_w": 64},
}  # fmt: skip


def cosmos():
    model = build(
        "CosmosT2V", **COSMOS, block_x_format="THWBD", extra_per_block_abs_pos_emb=True,
        extra_per_block_abs_pos_emb_type="learnable",
    )  # fmt: skip
    return Case(model, randn(EVEN_VIDEO), text())


def cosmos_predict2():
    return Case(build("CosmosT2IPredict2", **COSMOS), randn(VIDEO), text())


def cogvideox():
    model = build(
        "CogVideoX_T2V", num_attention_heads=3, num_layers=1, attention_head_dim=8,
        time_embed_dim=8, text_embed_dim=TEXT, max_text_seq_length=11,
        wide={"attention_head_dim": 128},
    )  # fmt: skip
    return Case(model, randn(VIDEO) / 4500, text())  # the first sigma, which it does not divide out


def mochi():
    """The model drops the text's padding, and insists on 12,288 channels in its MLP."""
    model = build(
        "GenmoMochi", in_channels=12, hidden_size_x=32, hidden_size_y=16, depth=2, num_heads=2,
        mlp_ratio_x=384.0, mlp_ratio_y=4.0, use_t5=True, t5_feat_dim=TEXT, learn_sigma=False,
        qk_norm=True,
    )  # fmt: skip
    # The pooled text would modulate every token, and so hide which ones are text.
    model.model.diffusion_model.t5_y_embedder.to_out.weight.data.zero_()
    return Case(model, randn(1, 12, 3, 8, 10), text(), {"attention_mask": padding_mask()})


def ernie():
    model = build(
        "ErnieImage", hidden_size=32, num_attention_heads=2, num_layers=1, ffn_hidden_size=32,
        text_in_dim=TEXT, rope_axes_dim=(4, 6, 6),
    )  # fmt: skip
    return Case(model, randn(PATCHES), text())


def pixart():
    model = build(
        "PixArtSigma", hidden_size=32, depth=1, num_heads=2, caption_channels=TEXT,
        micro_condition=False,
    )  # fmt: skip
    return Case(model, randn(1, 4, 64, 66), text())  # below 32, its base size rounds to 0


def hunyuan3d():
    model = build(
        "Hunyuan3Dv2", context_in_dim=TEXT, hidden_size=32, num_heads=2, depth=1,
        depth_single_blocks=1,
    )  # fmt: skip
    return Case(model, randn(1, 64, 35), text())
