"""Packages with the interfaces and the known quirks of the real backends, which run on a CPU.

They show how the adapters and the loader behave. They do not show that a real backend works:
test_real_backends.py does that.
"""

import importlib
import sys
import textwrap

from attention_pilot.core.device import Device

NAMES = ("spas_sage_attn", "sageattention", "sageattn3", "flash_attn", "flash_attn_3",
         "flash_attn_interface", "comfy_kitchen")  # fmt: skip


def gpu(arch):
    return Device("cpu", "Stand-in GPU", arch)


def disabled(report):
    return [event for event in report.events if "was disabled" in event]


class StandIns:
    def __init__(self, folder, monkeypatch):
        self.folder = folder
        folder.mkdir()
        monkeypatch.syspath_prepend(folder)
        self._real = self._take_modules()
        sys.modules.update(dict.fromkeys(NAMES))

    def add(self, name, files, version=None):
        """`files` is the text of `__init__.py`, or texts by path within the package."""
        for path, text in ({"__init__.py": files} if isinstance(files, str) else files).items():
            file = self.folder / name / path
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(textwrap.dedent(text))
            sys.modules.pop(file.relative_to(self.folder).parts[-1].removesuffix(".py"), None)
        if version:
            (metadata := self.folder / f"{name}-{version}.dist-info").mkdir()
            (metadata / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
        for loaded in [each for each in sys.modules if each.partition(".")[0] == name]:
            del sys.modules[loaded]
        importlib.invalidate_caches()

    def unload(self):
        self._take_modules()
        sys.modules.update(self._real)

    @staticmethod
    def _take_modules():
        names = [name for name in sys.modules if name.partition(".")[0] in NAMES]
        return {name: sys.modules.pop(name) for name in names}


ATTEND = """
import torch

def attend(q, k, v, scale=None, causal=False, mask=None):
    out = torch.nn.functional.scaled_dot_product_attention(
        q.float(), k.float(), v.float(), mask, is_causal=causal, scale=scale, enable_gqa=True)
    return out.to(q.dtype)

def tokens(blocks, size, q, k):
    assert blocks.shape[2:] == (-(-q.shape[2] // size[0]), -(-k.shape[2] // size[1]))
    mask = blocks.repeat_interleave(size[0], 2).repeat_interleave(size[1], 3)
    return mask[:, :, : q.shape[2], : k.shape[2]]
"""


def sage(body="return attend(q, k, v, sm_scale, is_causal)", widest=128, **flags):
    """Version 2. Like the real one, it swallows a mask or any other keyword.

    Upstream takes head dims to 128, and the Windows fork to 256.
    """
    return {
        "__init__.py": f"""{ATTEND}
from . import core
sageattn_qk_int8_pv_fp8_cuda = None
def sageattn(q, k, v, tensor_layout="HND", is_causal=False, sm_scale=None, **ignored):
    if q.shape[3] > {widest}:
        raise ValueError("Unsupported head_dim")
    {body}
""",
        "core.py": "\n".join(
            f"SM{sm}_ENABLED = {flags.get(f'sm{sm}', True)}" for sm in (80, 89, 90)
        ),
    }


SAGE_1 = f"""{ATTEND}
def sageattn(q, k, v, tensor_layout="HND", is_causal=False, sm_scale=None, smooth_k=True, **_):
    if smooth_k:
        k -= k.mean(2, keepdim=True)
    if not is_causal:
        k, v = (torch.nn.functional.pad(x, (0, 0, 0, -x.shape[2] % 64)) for x in (k, v))
    return attend(q, k, (v * 64).half().float() / 64, sm_scale, is_causal)  # sums tiles in fp16
"""

#: The body of version 2's kernels for sm80 and sm86.
SUMS_IN_FP16 = "return attend(q, k, (v * 64).half().float() / 64, sm_scale, is_causal)"

SAGE_3 = f"""{ATTEND}
def sageattn3_blackwell(q, k, v, attn_mask=None, is_causal=False, per_block_mean=True, **_):
    assert q.shape[1] == k.shape[1]
    k -= k.mean(2, keepdim=True)
    return attend(q, k, v, None, is_causal)
"""


def sparge(layout, kernels, block_size):
    functions = {
        80: "qk_int8_sv_f16_accum_f16_block_sparse_attn_inst_buf_with_pv_threshold",
        89: "qk_int8_sv_f8_accum_f32_block_sparse_attn_inst_buf_fuse_v_scale_with_pv_threshold",
    }
    functions[90] = functions[89] + "_sm90"
    files = {
        "__init__.py": f"""{ATTEND}
from . import core
def block_sparse_sage2_attn_cuda(q, k, v, mask_id=None, dropout_p=0.0, scale=None, pvthreshd=50):
    assert mask_id.is_contiguous() and mask_id.shape[:2] == q.shape[:2] == k.shape[:2]
    mask = tokens(mask_id, {block_size}, q, k)
    return attend(q, k, v.half(), scale, mask=mask).masked_fill(~mask.any(3, True), torch.nan)
"""
    }
    if layout == "upstream":
        files["core.py"] = "from . import _qattn"
        files["_qattn.py"] = "\n".join(f"{functions[sm]} = print" for sm in kernels)
    else:
        files["core.py"] = "\n".join(f"SM{sm}_ENABLED = {sm in kernels}" for sm in functions)
        suffix = "_qattn_sm{}.py" if layout == "fork" else "sm{}_compile.py"
        files |= {suffix.format(sm): "" for sm in kernels}
    return files


def flash(fourth, returns="out"):
    return f"""{ATTEND}
def flash_attn_func(q, k, v, {fourth}=None, *, causal=False, pack_gqa=None,
                    block_sparse_tensors=None, **named):
    scale = {fourth if fourth == "softmax_scale" else 'named["softmax_scale"]'}
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    mask = None
    if (lists := block_sparse_tensors) is not None:
        used = torch.arange(lists.full_block_idx.shape[3]) < lists.full_block_cnt[..., None]
        blocks = torch.zeros_like(used).scatter(3, lists.full_block_idx.long(), used)
        mask = tokens(blocks, lists.block_size, q, k)
    out = attend(q, k, v, scale, causal, mask).transpose(1, 2)
    return {returns}
"""


FLASH_4 = {
    "cute/__init__.py": flash("qv", "out, None"),
    "cute/block_sparsity.py": """
        from collections import namedtuple
        BlockSparseTensorsTorch = namedtuple("Lists", "mask_block_cnt mask_block_idx "
            "full_block_cnt full_block_idx cu_total cu_offsets block_size", defaults=[None] * 5)
    """,
}

KITCHEN = f"""{ATTEND}
int8_attention_is_available = lambda device: True
sol_attn_is_available = lambda device, head_dim=128: True
def int8_attention(q, k, v, *, scale=None, attn_mask=None):
    additive = attn_mask is not None and attn_mask.is_floating_point()
    return attend(q, k, v, scale, mask=attn_mask.float() if additive else attn_mask)
def sol_attn(q, k, v, tau=1.0, scale=None, sink_blocks=None, sink_q=None, topk_ratio=0.0):
    assert 0 < topk_ratio < 1 and q.shape == k.shape
    mask = kept(torch.arange(q.shape[1]) // 64, sink_blocks or (0, 0), sink_q or (0, 0))
    return attend(*(x.transpose(1, 2) for x in (q, k, v)), scale, mask=mask).transpose(1, 2)
kept = lambda blocks, sink_blocks, sink_q: None
"""

#: Its Sol keeps nothing but the sinks.
KITCHEN_OF_SINKS = f"""{KITCHEN}
def kept(blocks, *sinks):
    keys, queries = ((first <= blocks) & (blocks < stop) for first, stop in sinks)
    return keys | queries[:, None]
"""
