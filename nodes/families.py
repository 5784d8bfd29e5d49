"""How each model family orders its tokens.

A reader takes the diffusion model and the arguments of `apply_model` by name. It looks at shapes
only, and never at a tensor's values.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ..core.layout import Layout, Span
from ..integrations.wan_video_tokens import packed_motion_tokens
from .published_layout import PublishedLayout
from .sequence_layout import (
    CachedVideoLayout,
    CrossAttentionLayout,
    DenseLayout,
    Grid,
    GuidedLayout,
    ListedLayout,
    PackedLayout,
    PrefixedLayout,
    SequenceLayout,
    TokenOrder,
    UNetLayout,
)

Inputs = Mapping[str, Any]
Patch = int | Sequence[int]


def _grid(shape: Sequence[int], patch: Patch) -> Grid:
    """The tokens of a [batch, channels, (frames,) height, width] latent, padded to its patches."""
    frames, height, width = (1, *shape[2:])[-3:]
    deep, high, wide = (1, patch, patch) if isinstance(patch, int) else (1, *patch)[-3:]
    return -(-frames // deep), -(-height // high), -(-width // wide)


def _picture(inputs: Inputs, patch: Patch) -> Grid:
    packed = inputs.get("latent_shapes")  # video and audio arrive flattened into one tensor
    return _grid(packed[0] if packed else inputs["x"].shape, patch)


def _tokens(latents: Sequence[Any] | None, patch: Patch) -> int:
    return sum(math.prod(_grid(x.shape, patch)) for x in latents or () if x is not None)


def _size(inputs: Inputs, name: str, axis: int) -> int:
    return 0 if inputs.get(name) is None else inputs[name].shape[axis]


def _text(inputs: Inputs) -> int:
    return _size(inputs, "c_crossattn", 1)


def _unet(model: Any, inputs: Inputs) -> SequenceLayout:
    return UNetLayout(_picture(inputs, 1), apart=(_text(inputs),), joint=False)


def _dense(model: Any, inputs: Inputs) -> TokenOrder:
    return DenseLayout()


def _sd3(model: Any, inputs: Inputs) -> SequenceLayout:
    """Text, image. SD 3.5 Medium and PixelDiT also attend the image alone."""
    return SequenceLayout(_picture(inputs, model.patch_size), before=None)


def _chroma(model: Any, inputs: Inputs) -> SequenceLayout:
    """Text, image. References reach the model, which ignores them."""
    return SequenceLayout(_picture(inputs, model.patch_size), before=_text(inputs))


def _leading_text(inputs: Inputs) -> int | None:
    """A `post_input` patch may put any number of style tokens in front of the text."""
    patched = "post_input" in inputs["transformer_options"].get("patches", {})
    return None if patched else _text(inputs)


def _flux(model: Any, inputs: Inputs) -> SequenceLayout:
    """Text, image, references."""
    references = _tokens(inputs.get("ref_latents"), model.patch_size)
    order = SequenceLayout(_picture(inputs, model.patch_size), _leading_text(inputs), references)
    return order.with_references(after=references)


def _krea2(model: Any, inputs: Inputs) -> SequenceLayout:
    """Text, image, and references if a method is set for them. Frames join the batch. The text
    is first attended alone, across the encoder's layers and then across its tokens."""
    method = inputs.get("ref_latents_method", model.default_ref_method)
    latents = [inputs["x"], *(() if method is None else inputs.get("ref_latents") or ())]
    grid, *references = ((1, *_grid(x.shape, model.patch)[1:]) for x in latents)
    after, apart = sum(map(math.prod, references)), (model.txtlayers, _text(inputs))
    return SequenceLayout(grid, _leading_text(inputs), after, apart).with_references(after=after)


def _omnigen2(model: Any, inputs: Inputs) -> SequenceLayout:
    """Text, references, image. The refiners take each alone, and Boogu also the last two."""
    references = _tokens(inputs.get("ref_latents"), model.patch_size)
    order = SequenceLayout(_picture(inputs, model.patch_size), None, 0, (_text(inputs), references))
    return order.with_references(before=references)


def _ideogram4(model: Any, inputs: Inputs) -> SequenceLayout:
    """Text, image. The latent comes in patches."""
    return SequenceLayout(_picture(inputs, 1), before=_text(inputs))


def _picture_first(model: Any, inputs: Inputs) -> SequenceLayout:
    """Image or video, text."""
    return SequenceLayout(_picture(inputs, model.patch_size), 0, None)


def _joy_image(model: Any, inputs: Inputs) -> SequenceLayout:
    """Image, references, text."""
    references = _tokens(inputs.get("ref_latents"), model.patch_size)
    return _picture_first(model, inputs).with_references(after=references)


def _patches_first(model: Any, inputs: Inputs) -> SequenceLayout:
    """Image, text. The latent comes in patches."""
    return SequenceLayout(_picture(inputs, 1), 0, None)


def _flux3(model: Any, inputs: Inputs) -> SequenceLayout:
    """Image, references, text. The early blocks attend the image alone. Those of the other two
    have mostly run before sampling."""
    references = _size(inputs, "ref_states", 1)
    if inputs.get("txt_states") is None:
        references = _tokens(inputs.get("ref_latents"), 1)
    return _patches_first(model, inputs).with_references(after=references)


def _moss_image(model: Any, inputs: Inputs) -> TokenOrder:
    """Image, text, references. The text is first attended alone. By other methods than these two,
    so are the references, whose keys then join the image's."""
    references = _tokens(inputs.get("ref_latents"), 1) or _size(inputs, "ref_kv", 3)
    order = SequenceLayout(_picture(inputs, 1), 0, None, (_text(inputs),))
    order = order.with_references(after=references, gap=_text(inputs))
    if inputs.get("ref_latents_method") in ("index", "index_timestep_zero"):
        return order
    return replace(order, apart=(*order.apart, references))


def _qwen_image21(model: Any, inputs: Inputs) -> TokenOrder:
    """Text with each reference at its slot, image. Each of these parts attends all before it and
    itself, and text does so under a causal mask."""
    text, latents = _text(inputs), inputs.get("ref_latents") or ()
    slots = [*(inputs.get("image_slots") or ()), *[text] * len(latents)]
    calls: dict[tuple[int, int], Layout] = {}
    spans: list[Span] = []
    earlier = 0
    for slot, latent in zip(slots, latents, strict=False):
        size = _tokens([latent], 1)
        spans.append((slot + earlier, slot + earlier + size))
        keys = Layout(0, 0, references=tuple(spans))
        calls[size, spans[-1][1]] = Layout(0, 0, references=((0, size),), keys=keys)
        earlier += size
    grid, start = _picture(inputs, 1), text + earlier
    keys = Layout(start, start + math.prod(grid), grid, tuple(spans))
    return ListedLayout(calls | {(keys.tokens, keys.stop): Layout(0, keys.tokens, grid, keys=keys)})


def _hidream_o1(model: Any, inputs: Inputs) -> TokenOrder:
    """Text, timestep, image, references. The text's queries do not reach the hook."""
    references = _size(inputs, "ref_patches", 1)
    order = PrefixedLayout(_picture(inputs, model.patch_size), None, references)
    return order.with_references(after=references)


def _sensenova(model: Any, inputs: Inputs) -> TokenOrder:
    """A prefix of text and references, image. Only the text's values tell those two apart."""
    return PrefixedLayout(_picture(inputs, 32), None, 0)


def _fibo2(model: Any, inputs: Inputs) -> SequenceLayout:
    """Gist tokens, image, references. The refiner takes the last two. A Perceiver makes the gist
    from the text: 256 tokens or more, in steps of 64, which attend each other alone."""
    gist = range(256, max(256, model.max_gist_tokens) + 1, 64)
    references = _tokens(inputs.get("ref_latents"), 1)
    order = SequenceLayout(_picture(inputs, 1), None, references, (_text(inputs), *gist))
    return order.with_references(after=references)


def _hidream(model: Any, inputs: Inputs) -> TokenOrder:
    """Image, text. An image to edit is set beside the latent, so their rows alternate."""
    return _picture_first(model, inputs) if inputs.get("image_cond") is None else DenseLayout()


def _z_image(model: Any, inputs: Inputs) -> SequenceLayout:
    """Captions, SigLIP features, references, image, padding. The refiners take the first two
    each alone, and the rest together."""
    multiple = model.pad_tokens_multiple or 1

    def padded(lengths: list[int], parts: int) -> int:
        lengths = lengths + [1] * (parts - len(lengths))  # a missing part is all padding
        return sum(length + -length % multiple for length in lengths)

    references = len(inputs.get("ref_latents") or ())
    captions = [x.shape[1] for x in inputs.get("ref_contexts") or ()] if references else []
    apart = [padded([_text(inputs), *captions], references + 1)]
    if references and model.siglip_embedder is not None:
        features = (inputs.get("siglip_feats") or ())[:references]
        apart.append(padded([x.shape[1] * x.shape[2] for x in features], references + 1))
    grid = _picture(inputs, model.patch_size)
    spans: list[Span] = []
    for latent in reversed(inputs.get("ref_latents") or ()):  # each has padding of its own
        size = _tokens([latent], model.patch_size)
        start = (spans[0][0] if spans else 0) - padded([size], 1)
        spans.insert(0, (start, start + size))
    padding = -math.prod(grid) % multiple
    return SequenceLayout(grid, None, padding, tuple(apart), references=tuple(spans))


def _wan_contexts(inputs: Inputs) -> tuple[int, ...]:
    text, image = _text(inputs), _size(inputs, "clip_fea", -2)
    return text, image, text + image


def _wan_between(model: Any, inputs: Inputs, before: int, after: int) -> SequenceLayout:
    """Any variant also takes Phantom's subjects, as more frames of its latent."""
    after += _tokens([inputs.get("time_dim_concat")], model.patch_size)
    grid = _picture(inputs, model.patch_size)
    order = SequenceLayout(grid, before, None, _wan_contexts(inputs), joint=False)
    return order.with_references(before, after)


def _wan(model: Any, inputs: Inputs) -> SequenceLayout:
    """Fun Control's reference, video, in-context references."""
    has_a_layer = getattr(model, "ref_conv", None) is not None
    before = _tokens([inputs.get("reference_latent")] * has_a_layer, model.patch_size)
    after = _tokens(inputs.get("context_latents"), model.patch_size)
    return _wan_between(model, inputs, before, after)


def _wan_with_audio(model: Any, inputs: Inputs) -> SequenceLayout:
    """Video, references, and S2V's earlier frames. The audio enters by cross-attention."""
    after = _tokens([inputs.get("reference_latent")], model.patch_size)
    motion = packed_motion_tokens(inputs.get("reference_motion"))
    return _wan_between(model, inputs, 0, after + motion)


def _wan_led_by_reference(model: Any, inputs: Inputs) -> SequenceLayout:
    """The nodes for Animate and VACE make the reference the latent's first frame. VACE's is
    optional, but no shape shows whether it is there."""
    return _wan(model, inputs).with_given_frames(1)


def _wan_scail(model: Any, inputs: Inputs) -> SequenceLayout:
    """References, video, poses."""
    before = _tokens([inputs.get("reference_latent")], model.patch_size)
    poses = _tokens([inputs.get("pose_latents")], model.patch_size)
    return _wan_between(model, inputs, before, poses)


def _causal_wan(model: Any, inputs: Inputs) -> TokenOrder:
    return CachedVideoLayout(_wan_contexts(inputs), math.prod(_picture(inputs, model.patch_size)))


def _wan_animate2(model: Any, inputs: Inputs) -> TokenOrder:
    """The latent is a reference frame and the video. With poses, which attend each other alone,
    each of its frames attends it in a call of its own, and the video's also one frame of those."""
    frames, rows, columns = _picture(inputs, model.patch_size)
    frame, total = rows * columns, frames * rows * columns
    text = _size(inputs, "context_pose", 1) or _text(inputs)
    image = _size(inputs, "clip_fea_pose", -2) or _size(inputs, "clip_fea", -2)
    apart = (*_wan_contexts(inputs), text, image, text + image)
    if frames == 1 or inputs.get("pose_latents") is None:
        return SequenceLayout((frames, rows, columns), 0, 0, apart, False).with_given_frames(1)
    latent = Layout(frame, total, (frames - 1, rows, columns), ((0, frame),))
    with_pose = replace(latent, references=((0, frame), (total, total + frame)))
    calls = {
        (latent.tokens, latent.tokens): Layout(0, 0, references=((0, latent.tokens),)),
        (frame, total): Layout(0, 0, references=((0, frame),), keys=latent),
        (frame, total + frame): Layout(0, frame, (1, rows, columns), keys=with_pose),
    }
    return ListedLayout(calls, apart, joint=False)


def _hunyuan(model: Any, inputs: Inputs) -> SequenceLayout:
    """Text of up to three kinds, reference, video. Before ComfyUI 0.13 the text came last."""
    grid, apart = _picture(inputs, model.patch_size), (_text(inputs),)
    reference = _tokens([inputs.get("ref_latent")], model.patch_size)
    is_flipped = getattr(model.double_blocks[0], "flipped_img_txt", False)
    before, after = (reference, None) if is_flipped else (None, 0)
    order = SequenceLayout(grid, before, after, apart).with_references(before=reference)
    return order.with_given_frames(0 if inputs.get("guiding_frame_index") is None else 1)


def _ltx(model: Any, inputs: Inputs) -> SequenceLayout:
    """Video, guides. The guides are the latent's last frames, less the tokens that the model
    drops. Audio has calls of its own."""
    frames, rows, columns = _picture(inputs, 1)
    guides = math.ceil(_size(inputs, "keyframe_idxs", 2) / (rows * columns))
    audio = sum(shape[2] for shape in (inputs.get("latent_shapes") or ())[1:])
    audio += _size(inputs.get("ref_audio") or {}, "tokens", 1)
    grid, apart = (frames - guides, rows, columns), (_text(inputs), audio)
    return GuidedLayout(grid, 0, None, apart, joint=False, guides=guides * rows * columns)


def _minimax_h3(model: Any, inputs: Inputs) -> SequenceLayout:
    """Text, keyframes and references, audio, video."""
    order = PackedLayout(_picture(inputs, model.patch_size), None, 0, (_text(inputs),))
    return order.following((inputs.get("minimax_payload") or {}).get("layout"))


def _kandinsky(model: Any, inputs: Inputs) -> SequenceLayout:
    """Video, whose first frames a start image may replace."""
    order = SequenceLayout(_picture(inputs, model.patch_size), apart=(_text(inputs),), joint=False)
    return order.with_given_frames(_size(inputs, "time_dim_replace", 2))


def _cosmos(model: Any, inputs: Inputs) -> SequenceLayout:
    patch = (model.patch_temporal, model.patch_spatial, model.patch_spatial)
    return SequenceLayout(_picture(inputs, patch), apart=(_text(inputs),), joint=False)


def _cogvideo(model: Any, inputs: Inputs) -> SequenceLayout:
    """Text, video."""
    patch = (model.patch_size_t or 1, model.patch_size, model.patch_size)
    return SequenceLayout(_picture(inputs, patch), before=_text(inputs))


def _pan2(model: Any, inputs: Inputs) -> SequenceLayout:
    """Video, text."""
    return SequenceLayout(_picture(inputs, model.patch_size), 0, _text(inputs), (_text(inputs),))


def _trellis2(model: Any, inputs: Inputs) -> TokenOrder:
    """Voxels alone, on no dense grid. Image features have calls of their own."""
    return CrossAttentionLayout((_text(inputs), _size(inputs, "embeds", 1)))


def _unlisted(model: Any, inputs: Inputs) -> TokenOrder:
    patches = (getattr(model, "patch_size", None) or 1, 2, 1)
    return PublishedLayout(_text(inputs), tuple(_picture(inputs, patch) for patch in patches))


#: By the diffusion model's class under `comfy.ldm`. A subclass may order its tokens in any way,
#: so it is unknown until it is listed.
FAMILIES: dict[str, Callable[[Any, Inputs], TokenOrder]] = {
    "modules.diffusionmodules.openaimodel.UNetModel": _unet,
    "modules.diffusionmodules.mmdit.OpenAISignatureMMDITWrapper": _sd3,
    "aura.mmdit.MMDiT": _sd3,
    "pixeldit.model.PixDiT_T2I": _sd3,
    "pixeldit.pid.PidNet": _sd3,
    "flux.model.Flux": _flux,
    "mage_flow.model.MageFlowTransformer2DModel": _flux,
    "qwen_image.model.QwenImageTransformer2DModel": _flux,
    "krea2.model.SingleStreamDiT": _krea2,
    "omnigen.omnigen2.OmniGen2Transformer2DModel": _omnigen2,
    "boogu.model.BooguTransformer2DModel": _omnigen2,
    "ideogram4.model.Ideogram4Transformer2DModel": _ideogram4,
    "joyimage.model.JoyImageTransformer3DModel": _joy_image,
    "genmo.joint_model.asymm_models_joint.AsymmDiTJoint": _picture_first,
    "lens.model.LensTransformer2DModel": _patches_first,
    "flux3.model.Flux3": _flux3,
    "moss_image.model.MOSSImage": _moss_image,
    "fibo2.model.Fibo2": _fibo2,
    "hidream.model.HiDreamImageTransformer2DModel": _hidream,
    "chroma.model.Chroma": _chroma,
    "chroma_radiance.model.ChromaRadiance": _chroma,
    "lumina.model.NextDiT": _z_image,
    "lumina.model.NextDiTPixelSpace": _z_image,
    "wan.model.WanModel": _wan,
    "wan.model.CameraWanModel": _wan,
    "wan.model.HumoWanModel": _wan_with_audio,
    "wan.model.WanModel_S2V": _wan_with_audio,
    "wan.model_wandancer.WanDancerModel": _wan,
    "wan.model.VaceWanModel": _wan_led_by_reference,
    "wan.model_animate.AnimateWanModel": _wan_led_by_reference,
    "wan.model.SCAILWanModel": _wan_scail,
    "wan.model.SCAIL2WanModel": _wan_scail,
    "wan.ar_model.CausalWanModel": _causal_wan,
    "wan.model_animate2.WanAnimate2Model": _wan_animate2,
    "hunyuan_video.model.HunyuanVideo": _hunyuan,
    "lightricks.model.LTXVModel": _ltx,
    "lightricks.av_model.LTXAVModel": _ltx,
    "minimax.model.MiniMaxH3Model": _minimax_h3,
    "kandinsky5.model.Kandinsky5": _kandinsky,
    "cosmos.model.GeneralDIT": _cosmos,
    "cosmos.predict2.MiniTrainDIT": _cosmos,
    "anima.model.Anima": _cosmos,
    "cogvideo.model.CogVideoXTransformer3DModel": _cogvideo,
    "pan2.model.PAN2": _pan2,
    "hidream_o1.model.HiDreamO1Transformer": _hidream_o1,
    "qwen_image21.model.QwenImage21Transformer2DModel": _qwen_image21,
    "sensenova.model.SenseNovaU15": _sensenova,
    # Each level has a grid of its own, which is not published, and text among its keys.
    "cascade.stage_b.StageB": _dense,
    "cascade.stage_c.StageC": _dense,
    # Audio and 3D.
    "audio.dit.AudioDiffusionTransformer": _dense,
    "ace.model.ACEStepTransformer2DModel": _dense,
    "hunyuan3d.model.Hunyuan3Dv2": _dense,
    "triposplat.model.LatentSeqMMFlowModel": _dense,
    "trellis2.model.Trellis2": _trellis2,
}


def class_name(model: Any) -> str:
    """The diffusion model's class, as `FAMILIES` would list it."""
    kind = type(getattr(model, "_orig_mod", model))  # torch.compile wraps the model
    return f"{kind.__module__}.{kind.__name__}".removeprefix("comfy.ldm.")


def read_sequence_layout(model: Any, inputs: Inputs) -> TokenOrder:
    """The order of this forward pass."""
    return FAMILIES.get(class_name(model), _unlisted)(model, inputs)


def why_exact(inputs: Inputs) -> str | None:
    """The setting, if any, for which the model will ask for exact self-attention."""
    guides = inputs.get("guide_attention_entries") or ()  # LTX's
    strengths = sorted({each["strength"] for each in guides} - {1})
    causes = [f"a strength of {' or '.join(f'{x:g}' for x in strengths)}"] if strengths else []
    causes += ["an attention mask"] * any(each.get("pixel_mask") is not None for each in guides)
    if not causes:
        return None
    return (
        f"LTX asks for exact attention because a guide has {' and '.join(causes)}. With every "
        "guide at strength 1 and unmasked it can be much faster, though that changes the video."
    )
