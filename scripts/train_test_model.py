"""Train the test model from scratch, by flow matching. It takes five minutes on an H200.

    COMFYUI_PATH=... python scripts/train_test_model.py bigbuckbunny.mp4

Run it with ComfyUI's Python, with scikit-image and scikit-learn installed for their photographs.
"""

import argparse
import time
from pathlib import Path
from typing import Any

import host  # noqa: F401
import comfy.model_management
import torch
import torch.nn.functional as F
from scenes import Scenes
from testmodel import WEIGHTS, checkpoint
from testmodel.vae import LinearVae
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

#: Up to this share of the time: the batch size and the grid of tokens. The last is Wan's at 480p.
STAGES = ((0.55, 48, (5, 12, 16)), (0.85, 6, (21, 16, 24)), (1.0, 1, (21, 30, 52)))
RATE, WARM_UP_STEPS = 2e-3, 50
#: The timestep's layers learn at this share of the rate, which keeps the modulation small.
TIMESTEP_SHARE = 0.1
#: A step counts for no more than this, so that compiling takes nothing from the schedule.
LONGEST_STEP = 0.5


class NoPrompt(torch.nn.Module):
    """What cross-attention with zero weights gives, without the work."""

    def forward(self, *_: Any, **__: Any) -> int:
        return 0


def untrained(device: torch.device) -> Any:
    model = checkpoint.architecture(device)
    for layer in (model.head.head, model.time_projection[1]):
        torch.nn.init.zeros_(layer.weight)
        torch.nn.init.zeros_(layer.bias)
    torch.nn.init.zeros_(model.head.modulation)
    for block in model.blocks:
        torch.nn.init.zeros_(block.modulation)[:, 2::3].data.fill_(0.3)  # the two gates
        block.cross_attn, block.norm3 = NoPrompt(), torch.nn.Identity()
        block.forward = torch.compile(block.forward, dynamic=False)
    # The first block gets a transposed view, for which it would be compiled once more.
    model.blocks[0].register_forward_pre_hook(lambda _, inputs: inputs[0].contiguous())
    return model


class Muon:
    """Orthogonalised momentum (Jordan et al.). torch's own takes one matrix at a time, which for a
    model this small is as slow as the rest of a step."""

    def __init__(self, matrices: list[Tensor]) -> None:
        shapes = dict.fromkeys(matrix.shape for matrix in matrices)
        self._groups = [[each for each in matrices if each.shape == shape] for shape in shapes]
        self._momenta = [torch.stack(group).detach() * 0 for group in self._groups]

    @torch.no_grad()
    def step(self, rate: float) -> None:
        for group, momentum in zip(self._groups, self._momenta, strict=True):
            gradient = torch.stack([each.grad for each in group if each.grad is not None])
            x = gradient.lerp(momentum.lerp_(gradient, 0.05), 0.95).bfloat16()
            is_tall = x.shape[1] > x.shape[2]
            x = F.normalize(x.mT if is_tall else x, dim=(1, 2), eps=1e-7)  # type: ignore[arg-type]
            for _ in range(5):  # Newton-Schulz
                gram = x @ x.mT
                x = 3.4445 * x + (2.0315 * gram @ gram - 4.775 * gram) @ x
            update = (x.mT if is_tall else x).float() * (-0.2 * rate * max(x.shape[1:]) ** 0.5)
            torch._foreach_mul_(group, 1 - 0.05 * rate)
            torch._foreach_add_(group, list(update))


def attention(_: Any, q: Tensor, k: Tensor, v: Tensor, heads: int, **__: Any) -> Tensor:
    q, k, v = (x.to(v.dtype).unflatten(2, (heads, -1)).transpose(1, 2) for x in (q, k, v))
    with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION], set_priority=True):
        return F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)


def loss_on(model: Any, clean: Tensor) -> Tensor:
    """One video in five has to do without its first frame."""
    each = (len(clean), 1, 1, 1, 1)
    sigma, noise = (1.2 * clean.new_empty(each).normal_() + 0.6).sigmoid(), torch.randn_like(clean)
    given = torch.cat([torch.ones_like(clean[:, :4]), clean], 1)
    given *= clean.new_empty(each).bernoulli_(0.8)
    given[:, :, 1:] = 0
    inputs = torch.cat([clean.lerp(noise, sigma), given], 1)
    with torch.autocast(clean.device.type, torch.bfloat16):
        velocity = model(
            inputs, 1000 * sigma.flatten(), checkpoint.empty_prompt(clean.device),
            transformer_options={"optimized_attention_override": attention},
        )  # fmt: skip
    return F.mse_loss(velocity.float(), noise - clean)


def train(model: Any, scenes: Scenes, vae: LinearVae, seconds: float) -> None:
    matrices = [each for each in model.blocks.parameters() if each.dim() == 2]
    timestep = [*model.time_embedding.parameters(), *model.time_projection.parameters()]
    others = [
        each for each in model.parameters() if all(each is not m for m in matrices + timestep)
    ]
    groups = [{"params": others}, {"params": timestep}]
    muon, adam = Muon(matrices), torch.optim.Adam(groups, RATE, (0.9, 0.95), fused=True)
    spent, losses = 0.0, list[Tensor]()
    while (progress := spent / seconds) < 1:
        started = time.perf_counter()
        batch, grid = next(stage[1:] for stage in STAGES if progress < stage[0])
        # Compiled by torch 2.11, the stage with a batch of one diverges.
        with torch.compiler.set_stance("default" if batch > 1 else "force_eager"):
            loss = loss_on(model, vae.project(scenes.draw(batch, grid)))
        loss.backward()
        losses.append(loss.detach())
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        rate = RATE * min(1, len(losses) / WARM_UP_STEPS, max(0.02, (1 - progress) / 0.6))
        adam.param_groups[0]["lr"], adam.param_groups[1]["lr"] = rate, rate * TIMESTEP_SHARE
        muon.step(rate)
        adam.step()
        model.zero_grad()
        spent += min(LONGEST_STEP, time.perf_counter() - started)
        if len(losses) % 250 == 0:
            recent = torch.stack(losses[-250:]).mean()
            print(f"Step {len(losses)}, {spent:.0f} s, {grid}: loss {recent:.4f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description="Train the test model.")
    parser.add_argument("clip", help="the footage to learn from")
    parser.add_argument("--seconds", type=float, default=240, help="of training, compiling aside")
    parser.add_argument("--out", type=Path, default=WEIGHTS)
    options = parser.parse_args()
    torch.manual_seed(0)
    comfy.model_management.in_training = True  # its fused rotary embedding has no gradient
    device = comfy.model_management.get_torch_device()
    scenes, model = Scenes(options.clip, device), untrained(device)
    vae = LinearVae.fitted_to(scenes.draw(24, (4, 16, 24)))
    train(model, scenes, vae, options.seconds)
    checkpoint.write(options.out, model.state_dict(), vae.basis)
    print(f"Wrote {options.out}: {options.out.stat().st_size / 2**20:.1f} MiB")


if __name__ == "__main__":
    main()
