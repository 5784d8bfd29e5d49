"""Small doubles of what ComfyUI has gained since the version that the tests run.

They follow comfy/ldm/modules/attention.py at 011530a, and comfy_extras/nodes_sparse_attention.py at
0250c90. They show that the node follows that source as it was read, and no more.
"""

import functools
from types import SimpleNamespace

import torch
from in_comfyui import SLOT, options_of


class Container:
    def __init__(self, tensor):
        self._held = [tensor]

    def peek(self):
        return self._held[0]

    def take(self):
        return self._held.pop()


def hooked(func, container_function=None):
    """The hook tries an override, then the module's preference, and then the function itself."""

    @functools.wraps(func)
    def attention(*args, preferred_attention=None, **kwargs):
        candidate = func, attention.container_function
        if not kwargs.get("_inside_attn_wrapper"):
            kwargs["_inside_attn_wrapper"] = True
            if override := kwargs.get("transformer_options", {}).get(SLOT):
                consume = getattr(override, "container_function", None)
                candidate = functools.partial(override, func), consume
            elif chosen := getattr(preferred_attention, "function", None):
                candidate = chosen, chosen
        run, consume = candidate
        if not isinstance(args[0], Container):
            return run(*args, **kwargs)
        if consume:
            return consume(*args, **kwargs)
        return run(*[each.take() for each in args[:3]], *args[3:], **kwargs)

    attention.container_function = container_function
    return attention


class Preference(torch.nn.Module):
    """An attention module's `comfy_attention`."""

    def __init__(self, method=None, function=None):
        super().__init__()
        self.method, self.function = method, function


def modernise(model, attention, monkeypatch):
    """Wan's attention modules then pass containers and their preferences to this function."""
    import comfy.ldm.modules.attention

    def forward(module, x, context, transformer_options, **_):
        source = x if module is module.owner[0].self_attn else context
        out = attention(
            Container(module.q(x)), Container(module.k(source)), Container(module.v(source)),
            heads=module.num_heads, transformer_options=transformer_options,
            preferred_attention=module.comfy_attention,
        )  # fmt: skip
        return module.o(out)

    monkeypatch.setattr(comfy.ldm.modules.attention, "optimized_attention", attention)
    for block in model.model.diffusion_model.blocks:
        for module in (block.self_attn, block.cross_attn):
            module.owner, module.comfy_attention = [block], Preference()
            module.forward = functools.partial(forward, module)


def with_sparse_attention_node(model, taken, topk_ratio=0.0, vsa=False):
    """It goes back on top at each step, and takes self-attention. `taken` gets a 1 for each."""

    def go_on_top(patch, options):
        def override(func, q, k, *args, **kwargs):
            if q.shape == k.shape:
                taken.append(1)
            elif below:
                return below(func, q, k, *args, **kwargs)
            return func(q, k, *args, **kwargs)

        if (below := options.get(SLOT)) not in own:
            own.append(override)
            options[SLOT] = override

    model, own, patch = model.clone(), [], SimpleNamespace(topk_ratio=topk_ratio, vsa=vsa)
    go_on_top(patch, options_of(model))
    model.add_callback_with_key(
        "on_prepare_state", "block_sparse_attention",
        lambda patcher, timestep, options: go_on_top(patch, options["transformer_options"]),
    )  # fmt: skip
    return model
