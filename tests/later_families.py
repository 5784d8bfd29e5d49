"""Doubles of the models that came after ComfyUI 0.30, for a real sampler to run.

Each makes the attention calls of one block of its kind, in the order of ComfyUI's source at the
commit that it names. A token is its latent's or its text's first channels.
"""

import comfy.conds
import torch
from comfy.ldm.modules.attention import optimized_attention
from families import mage_flow, wan

WIDTH = 16


def tokens(latent):
    return latent[:, :WIDTH].flatten(2).mT


def pooled(latent, patch):
    pool = torch.nn.functional.avg_pool3d if latent.dim() == 5 else torch.nn.functional.avg_pool2d
    return pool(latent, patch, ceil_mode=True)


def attend(queries, keys, options, mask=None):
    return optimized_attention(queries, keys, keys, 2, mask=mask, transformer_options=options)


def in_place_of(case, name, forward, **attributes):
    """The case, with a model of this class under `comfy.ldm` that has only this `forward`."""
    module, _, name = f"comfy.ldm.{name}".rpartition(".")
    attributes |= {"__module__": module, "forward": staticmethod(forward), "dtype": torch.float32}
    case.model.model.diffusion_model = type(name, (torch.nn.Module,), attributes)()
    return case


def flux3_flow_map():
    """comfy/ldm/flux3/model.py at 9f2648e. The early blocks of the text and of the references get
    no options, and so bypass the hook."""

    def forward(x, t, context, transformer_options, ref_latents=(), **states):
        if context is None:
            others = [states["ref_states"], states["txt_states"]]
        else:
            others = [*map(tokens, ref_latents), context[..., :WIDTH]]
        attend(tokens(x), tokens(x), transformer_options)
        joint = torch.cat([tokens(x), *others], 1)
        attend(joint, joint, transformer_options)
        return x

    return in_place_of(mage_flow(), "flux3.model.Flux3", forward)


def flux3():
    """Except in a flow map, text and references arrive as the results of their early blocks."""

    def extra_conds(cross_attn, reference_latents, **_):
        references = torch.cat([tokens(x) for x in reference_latents], 1)
        states = {"txt_states": cross_attn[..., :WIDTH], "ref_states": references}
        return {name: comfy.conds.CONDRegular(x) for name, x in states.items()}

    case = flux3_flow_map()
    case.model.model.extra_conds = extra_conds
    return case


def qwen_image21():
    """comfy/ldm/qwen_image21/model.py at 08f68f0. The first reference has a slot within the text,
    and the second follows it. Each segment attends itself and all before it, and text does so
    causally. After the first pass, only the image has queries."""

    def forward(x, t, context, transformer_options, ref_latents, image_slots, **_):
        words = context[..., :WIDTH].tensor_split(image_slots, 1)
        prefix = [y for pair in zip(words, map(tokens, ref_latents), strict=True) for y in pair]
        is_first = transformer_options["sigmas"] == transformer_options["sample_sigmas"][0]
        for number, segment in enumerate(prefix if is_first else ()):
            keys = torch.cat(prefix[: number + 1], 1)
            sides = segment.shape[1], keys.shape[1]
            causal = torch.ones(sides).tril(sides[1] - sides[0]).bool()
            attend(segment, keys, transformer_options, None if number % 2 else causal)
        attend(tokens(x), torch.cat([*prefix, tokens(x)], 1), transformer_options)
        return x

    case = in_place_of(mage_flow(), "qwen_image21.model.QwenImage21Transformer2DModel", forward)
    own, slots = case.model.model.extra_conds, {"image_slots": comfy.conds.CONDConstant([4])}
    case.model.model.extra_conds = lambda **given: own(**given) | slots
    return case


def wan_animate2(has_poses=True):
    """comfy/ldm/wan/model_animate2.py at 09817f3. The poses attend each other. Then each frame
    attends the whole latent, and each but the reference also its own pose."""

    def forward(x, t, context, transformer_options, pose_latents=None, **_):
        latent = tokens(pooled(x, (1, 2, 2)))
        transformer_options["block_index"] = 1  # its blocks are not entered by `forward`
        if pose_latents is None:
            attend(latent, latent, transformer_options)
        else:
            poses, frames = tokens(pooled(pose_latents, (1, 2, 2))), x.shape[2]
            attend(poses, poses, transformer_options)
            attend(poses, context[..., :WIDTH], transformer_options)
            tails = [poses[:, :0], *poses.chunk(frames - 1, 1)]
            for frame, tail in zip(latent.chunk(frames, 1), tails, strict=True):
                attend(frame, torch.cat([latent, tail], 1), transformer_options)
        attend(latent, context[..., :WIDTH], transformer_options)
        return x

    def extra_conds(cross_attn, **_):
        conds = {"c_crossattn": cross_attn} | ({"pose_latents": poses} if has_poses else {})
        return {name: comfy.conds.CONDRegular(x) for name, x in conds.items()}

    case, poses = wan(), torch.randn(1, WIDTH, 2, 7, 9)
    case.model.model.extra_conds = extra_conds
    case.references, case.frames = [poses] * has_poses, slice(1, None)
    return in_place_of(case, "wan.model_animate2.WanAnimate2Model", forward, patch_size=(1, 2, 2))


def pan2():
    """comfy/ldm/pan2/model.py at eb9c05f. A refiner attends the text alone."""

    def forward(x, t, context, transformer_options, **_):
        text = context[..., :WIDTH]
        video = pooled(x, (1, 2, 2))
        attend(text, text, transformer_options)
        joint = torch.cat([tokens(video), text], 1)
        attend(joint, joint, transformer_options)
        return x

    case = wan()
    case.model.model.concat_cond = lambda **_: None  # Wan's looks at its own layers
    return in_place_of(case, "pan2.model.PAN2", forward, patch_size=(1, 2, 2))


def moss_image(method="index"):
    """comfy/ldm/moss_image/model.py at 2da281a. The text is first attended alone. Without a method,
    so are the references, which then give only keys."""

    def forward(x, t, context, transformer_options, ref_latents=(), **_):
        text, references = context[..., :WIDTH], torch.cat([*map(tokens, ref_latents)], 1)
        if method is None:
            attend(references, references, transformer_options)
        attend(text, text, transformer_options)
        joint = torch.cat([tokens(x), text, references], 1)
        attend(joint if method else joint[:, : -references.shape[1]], joint, transformer_options)
        return x

    case = in_place_of(mage_flow(), "moss_image.model.MOSSImage", forward)
    case.extras["reference_latents_method"] = method
    return case


def fibo2():
    """comfy/ldm/fibo2/model.py at 5b4c4ae. A refiner, the Perceiver, and a block that also attends
    the text."""

    def forward(x, t, context, transformer_options, ref_latents=(), **_):
        text, image = context[..., :WIDTH], torch.cat([*map(tokens, (x, *ref_latents))], 1)
        gist = text.mean(1, keepdim=True) * torch.randn(320, 1, generator=torch.manual_seed(0))
        joint = torch.cat([gist, image], 1)
        for call in ((image, image), (gist, text), (gist, gist), (joint, joint), (joint, text)):
            attend(*call, transformer_options)
        return x

    return in_place_of(mage_flow(), "fibo2.model.Fibo2", forward, max_gist_tokens=512)


def sensenova():
    """comfy/ldm/sensenova/model.py at 098a43a. The image attends a causal prefix of text and
    references, and itself."""

    def forward(x, t, context, transformer_options, ref_latents=(), **_):
        prefix = torch.cat([context[..., :WIDTH], *map(tokens, ref_latents)], 1)
        attend(prefix, prefix, transformer_options, torch.ones(2 * prefix.shape[1:2]).tril().bool())
        image = tokens(pooled(x, 32))
        attend(image, torch.cat([prefix, image], 1), transformer_options)
        return x

    case = in_place_of(mage_flow(), "sensenova.model.SenseNovaU15", forward)
    case.latent = torch.randn(1, 128, 64, 70)
    case.references, case.others = [], case.references  # no shape tells them from the text
    return case
