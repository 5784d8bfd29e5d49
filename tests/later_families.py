"""Doubles of the models that came after ComfyUI 0.33, for a real sampler to run.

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
    """comfy/ldm/qwen_image21/model.py at 6db44bc. Each segment attends itself and all before it,
    and text does so causally. After the first pass, only the image has queries."""
    cached = []

    def forward(x, t, context, transformer_options, ref_latents=(), **_):
        text = context[..., :WIDTH]
        if not cached:
            for segment in (text, *map(tokens, ref_latents)):
                cached.append(segment)
                mask = torch.ones(text.shape[1], text.shape[1]).tril().bool()
                keys = torch.cat(cached, 1)
                attend(segment, keys, transformer_options, mask if segment is text else None)
        attend(tokens(x), torch.cat([*cached, tokens(x)], 1), transformer_options)
        return x

    return in_place_of(mage_flow(), "qwen_image21.model.QwenImage21Transformer2DModel", forward)


def pan2():
    """comfy/ldm/pan2/model.py at eb9c05f. A refiner attends the text alone."""

    def forward(x, t, context, transformer_options, **_):
        text = context[..., :WIDTH]
        video = torch.nn.functional.avg_pool3d(x, (1, 2, 2), ceil_mode=True)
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
        attend(tokens(x), torch.cat([prefix, tokens(x)], 1), transformer_options)
        return x

    return in_place_of(mage_flow(), "sensenova.model.SenseNovaU15", forward)
