"""Every model family through ComfyUI's sampler in 16 bits, on each backend that is installed.

A model's own rounding would hide a small fault, so each call is also compared with float32.
"""

import functools
from dataclasses import dataclass, replace

import pytest
import torch
import torch.nn.functional as F
from in_comfyui import (
    SLOT,
    TRANSFORMERS,
    UNETS,
    require,
    with_override,
)
from oracle import distance, exact

from attention_pilot.budget.guard import Guard
from attention_pilot.core.choices import Choice, Quality
from attention_pilot.nodes.hook import read_call
from attention_pilot.nodes.patch import patch
from attention_pilot.patterns import Grouped, TopK
from attention_pilot.session.settings import Settings

pytestmark = pytest.mark.gpu
NAMES = [*UNETS, *TRANSFORMERS, "causal_wan"]
#: The error of one call whose weights and result are rounded to bfloat16 is about half of this.
ROUNDING = 0.005
EIGHT_BIT_ONLY = ("Sparge", "Sage", "Kitchen")
TAKE_NO_MASK = ("Sparge", "Sage", "Flash")


def in_float32(func, *args, **kwargs):
    def widened(x):
        return x.float() if torch.is_tensor(x) and x.is_floating_point() else x

    return func(*map(widened, args), **{name: widened(x) for name, x in kwargs.items()})


def has_a_key(hooked):
    """Not so a row of padding whose mask is the lowest value throughout. PyTorch gives it a mean
    on the CPU and zeros on a GPU, and no model reads it."""
    call = hooked.call
    if call.mask is None or call.mask.dtype == torch.bool:
        return 1
    return hooked.result((call.mask.amax(3, keepdim=True) > -6e4).expand(call.q.shape))


def under_its_pattern(call):
    """With the kernels' own order and blocks, since PyTorch's may break a tie another way."""
    work = call.arranged(fused=call.q.is_cuda)
    seen, blocks, mask = work.call, work.blocks, work.call.mask
    if blocks.bias is not None:
        mask = F.pad(blocks.bias, (0, seen.seqlen_k - blocks.bias.shape[3]))
        mask = mask.repeat_interleave(blocks.block_size[0], 2)[:, :, : seen.seqlen_q]
    out = exact(seen.q, seen.k, seen.v, mask, seen.scale, False, blocks.kept, blocks.block_size)
    if work.order is None:
        return out
    return out.take_along_dim(work.order.argsort(2)[..., None], 2)


@dataclass
class Unpatched:
    case: object
    out: torch.Tensor
    #: How far the result moves when only the rounding within attention changes.
    floor: float


def sample(case, model=None):
    return case.sample(model, steps=2, cfg=2.0 if case.batches else 1.0)


@functools.lru_cache(maxsize=2)
def unpatched(name, masked):
    """Without `masked`, the text has no padding."""
    import families

    torch.manual_seed(0)
    case = families.enlarged(getattr(families, name))
    if not masked and not name.startswith("ltx"):  # LTX needs it, but only for cross-attention
        case.extras.pop("attention_mask", None)

    def rounded_once(func, q, *args, **kwargs):
        return in_float32(func, q, *args, **kwargs).to(q.dtype)

    out = sample(case)
    return Unpatched(
        case, out, distance(sample(case, with_override(case.model, rounded_once)), out)
    )


@pytest.fixture(params=[pytest.param(n, marks=pytest.mark.xdist_group(n)) for n in NAMES])
def name(request):
    return request.param


@dataclass
class Render:
    out: torch.Tensor
    report: dict
    #: Each call, with the pattern that it should get, and the error of its result.
    calls: list

    def served_by(self, backend, detail=""):
        return sum(
            each["count"]
            for each in self.report["calls"]
            if each["backend"].startswith(backend) and detail in each["backend"]
        )

    def check(self, bound):
        summary = self.report["summary"]
        errors = [(error, list(call.q.shape), call.seqlen_k) for call, error in self.calls]
        assert not [each for each in errors if not each[0] < bound], summary
        assert self.served_by("") == len(self.calls) > 0, summary
        assert not any(word in summary for word in ("raised", "disabled", "cannot read")), summary


@pytest.fixture
def render(comfy_device):
    def render(case, *choices, **advanced):
        reports, calls = [], []
        model = patch(case.model, Settings(*choices, **advanced), on_report=reports.append)
        ours = model.model_options["transformer_options"][SLOT]

        def audited(func, *args, **kwargs):
            hooked, out = read_call(Quality.EXACT, *args, **kwargs), ours(func, *args, **kwargs)
            call = hooked.call
            layout = ours.layouts.find(call, kwargs["transformer_options"])
            layout = layout and layout.for_patterns()
            is_visual = layout is None or layout.tokens
            if "density" in advanced and is_visual and min(call.seqlen_q, call.seqlen_k) >= 384:
                call, pattern = replace(call, layout=layout), Grouped(advanced["density"])
                if choices[0] == "Sparge" or pattern.why_unsupported(call):
                    pattern = TopK(advanced["density"])
                call = replace(call, pattern=pattern)
            if call.pattern is None:
                expected = in_float32(func, *args, **kwargs)
            else:
                expected = hooked.result(under_its_pattern(call))
            assert (out.device, out.dtype) == (comfy_device, call.q.dtype)
            calls.append((call, distance(*(x * has_a_key(hooked) for x in (out, expected)))))
            return out

        return Render(sample(case, with_override(model, audited)), reports[0], calls)

    return render


def fits_every_backend(call):
    is_plain = call.mask is None and call.q.element_size() == 2 and call.head_dim in (64, 128)
    return is_plain and call.seqlen_q == call.seqlen_k >= 128


@pytest.mark.parametrize("quality", ["exact", "fast"])
@pytest.mark.parametrize("backend", [choice.value for choice in Choice])
def test_each_backend_serves_the_family(comfy_device, render, name, backend, quality):
    require(backend, comfy_device)
    declines = quality == "exact" and backend in EIGHT_BIT_ONLY
    stock = unpatched(name, masked=declines or backend not in TAKE_NO_MASK)
    ran, ceiling = render(stock.case, backend, quality), Quality(quality).ceiling
    summary = ran.report["summary"]

    ran.check(ceiling or ROUNDING)
    assert distance(ran.out, stock.out) < 3 * stock.floor + ceiling, summary
    if declines:
        assert not ran.served_by(backend) and "must be exact" in summary, summary
    elif backend != "Auto":
        calls = [call for call, _ in ran.calls]
        if backend not in TAKE_NO_MASK:
            calls = [replace(call, mask=None) for call in calls]
        assert ran.served_by(backend) >= sum(map(fits_every_backend, calls)) > 0, summary
    if backend == "Triton-sparse":
        assert (ran.served_by(backend, "8-bit") > 0) == (quality == "fast"), summary


@pytest.mark.parametrize(
    ("backend", "quality"),
    [("Triton-sparse", "exact"), ("Triton-sparse", "fast"), ("Sparge", "fast")],
)
def test_a_fixed_density_computes_the_blocks_that_it_picks(
    comfy_device, render, name, backend, quality, monkeypatch
):
    require(backend, comfy_device)
    monkeypatch.setattr(Guard, "calibrate", lambda *_: None)  # test_calibration.py has that
    stock = unpatched(name, masked=backend not in TAKE_NO_MASK)
    ran = render(stock.case, backend, quality, density=0.3, sparse_start=0.0, min_tokens=384)

    ran.check(Quality(quality).ceiling or ROUNDING)
    sparse = [call for call, _ in ran.calls if call.pattern is not None]
    assert ran.served_by(backend, "at 30% density") == len(sparse) > 0, ran.report["summary"]
    assert not any(call.arranged().blocks.kept.all() for call in sparse)
    assert ran.out.isfinite().all() and not torch.equal(ran.out, stock.out)
