"""The trained test model renders in real ComfyUI code, and the node keeps its video close."""

import pytest
import torch

from attention_pilot.nodes.patch import patch
from attention_pilot.session.settings import Settings

STEPS = 4


@pytest.fixture(scope="module")
def small(comfy):
    """A studio for 1,170 tokens, and its render without the node."""
    import fidelity

    with torch.inference_mode():
        studio = fidelity.Studio(fidelity.Size(416, 240, 9), ("bunny",))
        return studio, studio.render(studio.model, STEPS)


def through_the_node(studio, stock, *choices, **advanced):
    """The PSNR of the worst video, and the report."""
    import testmodel

    reports = []
    model = patch(studio.model, Settings(*choices, **advanced), None, reports.append)
    return min(testmodel.psnr(studio.render(model, STEPS), stock)), reports[0]


@pytest.mark.xdist_group("closed loop")
def test_the_clip_shows_its_first_frame_and_moves(small):
    import fidelity
    import testmodel

    (video,) = small[1]
    own, other = (testmodel.psnr(video, fidelity.first_frame(name)) for name in ("bunny", "cat"))
    assert own[0] > 24 and own[0] - 3 > own[4] > other[4] + 2


@pytest.mark.xdist_group("closed loop")
@pytest.mark.parametrize(("quality", "floor"), [("exact", 80), ("balanced", 39), ("fastest", 29)])
def test_each_quality_holds_a_floor(small, comfy_device, sparsity_pays, quality, floor):
    psnr, report = through_the_node(*small, "Auto", quality, min_tokens=1024)
    assert bool(report["sparse_steps"]) == (quality != "exact")
    assert psnr > floor


@pytest.mark.gpu
def test_8_bits_leave_no_bias_in_a_render(comfy, comfy_device):
    """Rounding the weights to nearest gives 45 dB for the worst video on Hopper."""
    import fidelity

    studio = fidelity.Studio(fidelity.Size(832, 480, 81))
    stock = studio.render(studio.model, STEPS)
    psnr, report = through_the_node(studio, stock, "Triton-sparse", "high")
    assert "8-bit" in report["longest_calls"]["kernel"] and psnr > 51
