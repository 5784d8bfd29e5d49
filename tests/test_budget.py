"""`quality` holds on the tensors that arrive. These are made-up tensors, so they show the
budget's logic; `bench --real-set` shows what it reaches on real ones."""

import pytest
import torch
from oracle import exact, head_errors, on_a_ring, qkv
from stand_ins import gpu, sage, sparge

import attention_pilot as ap
from attention_pilot import api
from attention_pilot.backend_loader.backends.pytorch import Chunked
from attention_pilot.budget import allocation
from attention_pilot.core.inputs import validated_inputs
from attention_pilot.dispatch import autotune, estimator
from attention_pilot.dispatch.estimator import ErrorEstimator
from attention_pilot.kernels.reference import grouping as grouping_reference

CEILINGS = {"high": 0.02, "balanced": 0.05, "fast": 0.10}
TOKENS = 2048


def assert_within(quality, out, *tensors, **options):
    errors = head_errors(out, *tensors, **options)
    assert errors.mean() <= CEILINGS[quality] and errors.max() <= 2 * CEILINGS[quality]


@pytest.fixture
def tries(monkeypatch, fresh):
    """Takes sparsity to pay below 80%, and lists each sparse try's densities."""
    monkeypatch.setattr(api, "_MIN_TOKENS_TO_SPARSIFY", 0)
    monkeypatch.setattr(autotune, "break_even", lambda *_: 0.8)
    seen, run = [], Chunked.run

    def spy(self, call):
        seen.append(call.pattern._by_head)
        return run(self, call)

    monkeypatch.setattr(Chunked, "run", spy)
    return seen


@pytest.mark.parametrize("quality", ["balanced", "fast"])
def test_one_call_meets_the_ceiling_sparsely(tries, quality):
    tensors, report = on_a_ring(0.3, 0.8, 1.0, 1.2), ap.Report()
    out = ap.attention(*tensors, quality=quality, report=report)
    assert_within(quality, out, *tensors)
    assert "sparse" in report.summary()
    assert report.errors.mean == pytest.approx(head_errors(out, *tensors).mean().item(), rel=0.2)


def test_each_head_gets_its_own_density_and_a_run_needs_one_try_a_call(tries):
    memory = ap.Memory()
    for _ in range(6):
        tensors = on_a_ring(0.2, 1.5)
        tries.clear()
        assert_within("fast", ap.attention(*tensors, quality="fast", memory=memory), *tensors)
    ((easy, hard),) = tries
    assert 2 * easy < hard < 0.6


def test_attention_consuming_carries_each_heads_density_too(tries):
    memory = ap.Memory()
    for _ in range(6):
        tensors = on_a_ring(0.2, 1.5)
        tries.clear()
        out = ap.attention_consuming([x.clone() for x in tensors], quality="fast", memory=memory)
        assert_within("fast", out, *tensors)
    (easy,), (hard,) = tries
    assert 2 * easy < hard < 0.8


def test_a_run_keeps_checking_as_its_tensors_change(tries):
    memory, densities = ap.Memory(), []
    for noise in (0.5, 0.5, 1.3, 1.3, *[0.5] * 4):
        tensors = on_a_ring(noise, noise)
        out = ap.attention(*tensors, quality="balanced", memory=memory)
        assert_within("balanced", out, *tensors)
        densities.append(tries[-1][0])
    assert densities[1] < densities[3] > densities[-1]


def test_noise_runs_dense_and_sparsity_is_retried_ever_more_rarely(tries):
    memory, report, tried = ap.Memory(), ap.Report(), []
    tensors = qkv(1024, 1024, 32)
    for number in range(20):
        tries.clear()
        out = ap.attention(*tensors, quality="fast", memory=memory, report=report)
        assert head_errors(out, *tensors).max() < 1e-5
        tried += [number] * len(tries)
    assert tried == [0, 6, 18] and report.calls == {"PyTorch": 20}


@pytest.mark.parametrize(
    "options",
    [{"quality": "high"}, {"check": False}, {"backend": "pytorch"}, {"causal": True}],
)
def test_what_stays_dense(tries, options):
    tensors = on_a_ring(0.3)
    out = ap.attention(*tensors, **{"quality": "fast"} | options)
    assert not tries and head_errors(out, *tensors, causal="causal" in options) < 1e-5


def test_short_sequences_stay_dense(tries, monkeypatch):
    monkeypatch.setattr(api, "_MIN_TOKENS_TO_SPARSIFY", TOKENS + 1)
    ap.attention(*on_a_ring(0.3), quality="fast")
    assert not tries


def test_grouped_heads_batches_and_always_dense_tokens(tries):
    q, k, v = (torch.cat(pair) for pair in zip(on_a_ring(0.3, 1.2), on_a_ring(1, 1), strict=True))
    q = q.repeat_interleave(2, 1) + torch.randn(2, 4, TOKENS, 16) * 0.2
    out = ap.attention(q, k, v, quality="balanced", layout=ap.Layout(160, TOKENS))
    assert_within("balanced", out, q, k, v)
    assert tries and head_errors(out[:, :, :160], q[:, :, :160], k, v).max() < 1e-5


def test_the_same_calls_give_the_same_results(tries):
    calls = [on_a_ring(0.5, 1.0, tokens=1024) for _ in range(3)]
    runs = [
        [ap.attention(*tensors, quality="fast", memory=memory) for tensors in calls]
        for memory in (ap.Memory(), ap.Memory())
    ]
    assert tries and all(map(torch.equal, *runs))


def test_a_memory_given_another_shape_starts_afresh(tries):
    memory = ap.Memory()
    for tensors in (on_a_ring(0.3, 0.3, 0.3), on_a_ring(1.0, tokens=1500)):
        assert_within("fast", ap.attention(*tensors, quality="fast", memory=memory), *tensors)


def test_a_failing_sparse_kernel_leaves_a_dense_result(tries, monkeypatch):
    monkeypatch.setattr(Chunked, "run", lambda self, call: 1 / 0)
    tensors, report = on_a_ring(0.3), ap.Report()
    assert head_errors(ap.attention(*tensors, quality="fast", report=report), *tensors) < 1e-5
    assert "PyTorch x1. Fallbacks: PyTorch chunked: raised ZeroDivision" in report.summary()


def test_sparge_gets_its_own_kind_of_mask(tries, pretend, site):
    pretend("sm89", triton=False)
    site.add("spas_sage_attn", sparge("fork", [89], (128, 64)))
    q, k, v = qkv(1024, 1024, 64)
    q = k = torch.eye(8, 64).repeat_interleave(128, 0) * 10 + k * 0.3  # each block attends itself
    tensors, report = [x.half() for x in (q, k, v)], ap.Report()
    assert_within(
        "fast", ap.attention(*tensors, backend="sparge", quality="fast", report=report), *tensors
    )
    assert report.calls == {"Sparge sparse": 1}


#: One INT8 step for all of a head's keys, which a few large channels ruin.
COARSE = """step = k.abs().amax((2, 3), keepdim=True) / 127
    core.heads = [*getattr(core, "heads", []), q.shape[1]]
    return attend(q, (k / step).round() * step, v, sm_scale, is_causal)"""


def test_only_the_heads_that_quantise_badly_go_to_16_bits(pretend, site):
    pretend("sm89", triton=False)
    site.add("sageattention", sage(COARSE))
    q, k, v = qkv(512, 512, 128, heads=4)
    q[:, 2, :, :4] /= 40
    k[:, 2, :, :4] *= 40
    tensors, memory, report = [x.half() for x in (q, k, v)], ap.Memory(), ap.Report()
    for _ in range(2):
        out = ap.attention(
            *tensors, backend="sage", quality="balanced", memory=memory, report=report
        )
        errors = head_errors(out, *tensors)
        assert errors[2] < 0.001 and errors[[0, 1, 3]].min() > 0.003 and errors.max() < 0.05
    assert report.calls == {"Sage 2 and PyTorch": 2} and not report.set_aside
    assert __import__("sageattention").core.heads == [4, 1, 3]  # all, a test on noise, the rest
    assert "recomputed in higher precision" in report.summary()


def test_the_bundled_kernel_is_held_to_high(pretend):
    pretend("sm89")
    q, k, v = qkv(128, 256, dtype=torch.float16)
    q[:, 1] *= 12  # scores this peaked are beyond INT8
    report = ap.Report()
    options = {"backend": "triton-sparse", "quality": "high"}
    assert head_errors(ap.attention(q, k, v, **options, check=False), q, k, v).mean() > 0.02
    assert_within("high", ap.attention(q, k, v, **options, report=report), q, k, v)
    assert report.calls == {"Triton-sparse 8-bit and Triton-sparse 16-bit": 1}


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("mask", [None, "keys", "bool", "additive"])
@pytest.mark.parametrize("arch", ["sm89", "gfx1100"])  # PyTorch's kernel, and the plain version
@pytest.mark.parametrize("sparse", [False, True])
def test_a_sample_reads_the_error_that_is_there(monkeypatch, sparse, arch, mask, causal):
    monkeypatch.setattr(estimator, "describe", lambda device: gpu(arch))
    q, k, v = qkv(900, 700, 16, heads=4, kv_heads=2, batch=2)
    masks = {"keys": torch.rand(2, 1, 1, 700) < 0.8, "additive": torch.randn(900, 700)}
    options = {"mask": (masks | {"bool": masks["additive"] > 0}).get(mask), "causal": causal}
    out = exact(q, k, v, scale=0.4, **options).float()
    out *= 1 + torch.tensor([0, 0.01, 0.1, 0.5])[:, None, None]
    reading = ErrorEstimator(validated_inputs(q, k, v, scale=0.4, **options), 3, sparse).read(out)
    assert reading.errors == pytest.approx([0, 0.01, 0.1, 0.5], abs=1e-5)


@pytest.mark.parametrize("queries", [1, 64, 65, 250, 1024, 32_760])
def test_a_dense_sample_takes_enough_rows_and_always_the_last(queries):
    for turn in range(40):
        rows = range(queries)[estimator._even_rows(queries, turn)]
        assert min(queries, 43) <= len(rows) <= 128 and rows[-1] == queries - 1


@pytest.fixture
def groupings(monkeypatch, tries):
    """Lists the times that tokens were grouped."""
    made, orders = [], grouping_reference.orders
    monkeypatch.setattr(grouping_reference, "orders", lambda *a: made.append(None) or orders(*a))
    return made


def goes_sparse(tensors, memory):
    out = ap.attention(*tensors, quality="fast", memory=memory, report=(report := ap.Report()))
    assert_within("fast", out, *tensors)
    return "sparse" in report.summary()


def test_one_grouping_serves_four_calls(groupings):
    tensors, memory = on_a_ring(0.3), ap.Memory()
    counts = [goes_sparse(tensors, memory) and len(groupings) for _ in range(6)]
    assert counts == [1, 1, 1, 1, 2, 2]


def test_orders_are_no_longer_carried_once_other_tokens_have_come(groupings):
    tensors, memory = on_a_ring(0.3), ap.Memory()
    for _ in range(4):
        shuffled = torch.randperm(tensors[0].shape[2])
        before = len(groupings)
        sparse = goes_sparse([x[:, :, shuffled] for x in tensors], memory)
        assert len(groupings) > before
    assert sparse and len(groupings) == before + 1


def test_a_row_of_padding_is_not_held_against_a_backend():
    q, k, v = qkv(20, 20, 16)
    hidden = torch.where(torch.arange(20) < 15, 0, torch.finfo(torch.float32).min)
    mask = hidden + hidden[:, None]  # as HunyuanVideo builds it for its text
    out, look = (
        exact(q, k, v, mask).float(),
        ErrorEstimator(validated_inputs(q, k, v, mask=mask), 0),
    )
    out[:, :, 15:] = 0
    assert look.read(out).mean < 1e-5
    out[:, :, 14] = 0
    assert look.read(out).mean > 0.1


def test_a_samples_doubt_is_the_scatter_between_samples():
    q, k, v = qkv(4000, 100, 16, heads=3)
    out = exact(q, k, v).float() + torch.randn(q.shape) * torch.rand(4000, 1) ** 4 * 0.05
    readings = [
        ErrorEstimator(validated_inputs(q, k, v), turn, sparse=True).read(out) for turn in range(60)
    ]
    means, stderrs = torch.tensor([(each.mean, each.stderr) for each in readings]).T
    assert stderrs.mean().item() == pytest.approx(means.std().item(), rel=0.3)


def test_an_allocation_spends_the_budget_and_no_more():
    sensitivity = [0.001, 0.03, 0.06, 0.2]
    densities = allocation.allocate(sensitivity, total=0.16, most=0.065)
    errors = [each * allocation.falloff(d) for each, d in zip(sensitivity, densities, strict=True)]
    assert 0.15 < sum(errors) <= 0.16 and max(errors) <= 0.065
    assert densities == sorted(set(densities))


@pytest.mark.gpu
@pytest.mark.parametrize("quality", CEILINGS)
@pytest.mark.parametrize("layout", [None, ap.Layout(300, 40_000)])
def test_the_real_kernels_meet_the_ceiling(quality, layout):
    ring = on_a_ring(0.3, 0.8, 1.0, 1.2, tokens=40_000)
    q, k, v = (x.repeat(1, 2, 1, 8).to("cuda", torch.bfloat16) for x in ring)
    options = {"scale": 1 / 32, "layout": layout, "memory": ap.Memory(), "report": ap.Report()}
    for _ in range(3):
        out = ap.attention(q, k, v, quality=quality, **options)
        assert_within(quality, out[:, :, ::20], q[:, :, ::20], k, v, scale=1 / 32)
    assert ("sparse x" in options["report"].summary()) == (quality != "high")
    assert not options["report"].set_aside
