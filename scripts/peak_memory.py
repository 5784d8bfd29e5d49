"""Compare the peak memory of a step under the node with that under ComfyUI's Kitchen attention.

    COMFYUI_PATH=... python scripts/peak_memory.py

The model is as wide as Wan 14B and samples 720p, with random weights and two blocks. Run this with
the Python of ComfyUI 0.33 or newer. It needs 16 GB on the GPU.
"""

import importlib
from collections.abc import Callable
from typing import Any

import torch
from step_times import SLOT, load, node, overridden
from tables import print_head, print_row
from torch import Tensor

HEADS, HEAD_DIM, TOKENS = 40, 128, 75_600
#: The allocator's cap in the last run, over what it reserved under Kitchen.
CAP = 1.05


def make_local(q: Tensor, k: Tensor, v: Tensor) -> None:
    """Random weights give no sparsity, so tokens are put on a ring, where they attend their
    neighbours. That happens in place, and takes no memory."""
    angles = torch.linspace(0, 2 * torch.pi, q.shape[1], device=q.device)
    ring = torch.stack([angles.cos(), angles.sin()], 1)[:, None]
    for x, share in ((q, 0.6), (k, 0.6), (v, 1.0)):
        x.mul_(share).unflatten(2, (HEADS, HEAD_DIM))[..., :2] += 10 * ring


def with_locality(model: Any) -> Any:
    inner = model.model_options["transformer_options"][SLOT]

    def override(func: Any, q: Tensor, k: Tensor, v: Tensor, *args: Any, **kwargs: Any) -> Any:
        if q.shape == k.shape:
            make_local(q, k, v)
        return inner(func, q, k, v, *args, **kwargs)

    return overridden(model, override)


def peaks(compute: Callable[[], object]) -> tuple[int, int]:
    """Bytes allocated, and reserved."""
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    compute()
    return torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()


def sample(model: Any) -> None:
    comfy, weightless = (importlib.import_module(name) for name in ("comfy.sample", "weightless"))
    latent, text = weightless.latent(81, 720, 1280), weightless.conditioning()
    noise = comfy.prepare_noise(latent, 0)
    comfy.sample(
        with_locality(model), noise, 4, 1.0, "euler", "simple", text, text, latent,
        disable_pbar=True,
    )  # fmt: skip


def call_in_containers(attention: Any, model: Any) -> float:
    """One call's peak over the size of q, with q, k and v counted."""
    before, shape = torch.cuda.memory_allocated(), (1, TOKENS, HEADS * HEAD_DIM)
    qkv = [torch.randn(shape, device="cuda", dtype=torch.float16) for _ in range(3)]
    make_local(*qkv)
    size, options = qkv[0].nbytes, model.model_options["transformer_options"]
    qkv = [attention.AttentionTensorContainer(x) for x in qkv]
    peak = peaks(lambda: attention.optimized_attention(*qkv, HEADS, transformer_options=options))
    return float((peak[0] - before) / size)


@torch.inference_mode()
def main() -> None:
    load()
    attention = importlib.import_module("comfy.ldm.modules.attention")
    model = importlib.import_module("weightless").wan(HEADS, 2, HEAD_DIM, ffn=13_824)
    kitchen, piloted = model.clone(), node(model)
    kitchen.set_model_optimized_attention(attention.attention_comfy_kitchen_int8)
    print_head("Peak", "Run, MiB", "Reserved, MiB", "A call in containers, over q")
    reserved = []
    for name, each in (("Kitchen INT8", kitchen), ("Auto, balanced", piloted)):
        run = peaks(lambda each=each: sample(each))  # type: ignore[misc]
        call = max(call_in_containers(attention, each) for _ in range(2))
        print_row(name, str(run[0] >> 20), str(run[1] >> 20), f"{call:.2f}")
        reserved.append(run[1])

    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction(CAP * reserved[0] / total)
    peaks(lambda: sample(piloted))
    failed = torch.cuda.memory_stats()["num_ooms"]
    print(f"Capped at {CAP} times Kitchen's reserved memory, {failed} allocations failed.")


if __name__ == "__main__":
    main()
