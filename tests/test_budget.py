"""`quality` holds on the tensors that arrive. These are made-up tensors, so they show the
budget's logic; scripts/whole_renders.py shows what it reaches on real ones."""

import itertools
from dataclasses import replace

import pytest
import torch
from hard_activations import Size, few_rows, sink
from in_comfyui import timed_as
from oracle import exact, head_errors, on_a_ring, qkv
from stand_ins import disabled, gpu, sage, sparge

import attention_pilot as ap
from attention_pilot.backend_loader.backends.pytorch import Chunked
from attention_pilot.budget import sample
from attention_pilot.budget.guard import NO_LIMITS
from attention_pilot.budget.planner import Planner
from attention_pilot.budget.sample import Sample
from attention_pilot.core.inputs import validated_inputs
from attention_pilot.kernels.engines import ENGINES
from attention_pilot.kernels.reference.judging import Limits, judge
from attention_pilot.library import api
from attention_pilot.report.records import HOST

CEILINGS = {"high": 0.02, "balanced": 0.05, "fast": 0.10, "fastest": 0.20}
TOKENS = 2048


def assert_within(quality, out, *tensors, **options):
    errors = head_errors(out, *tensors, **options)
    assert errors.mean() <= CEILINGS[quality] and errors.max() <= 2 * CEILINGS[quality]


@pytest.fixture
def tries(monkeypatch, fresh, sparsity_pays):
    """Lists each sparse try's densities."""
    monkeypatch.setattr(api, "_MIN_TOKENS_TO_SPARSIFY", 0)
    seen, plan = [], Planner.plan

    def spy(self, step):
        yield from plan(self, step)
        seen.append(self.densities.mean(0).tolist())

    monkeypatch.setattr(Planner, "plan", spy)
    return seen


@pytest.mark.parametrize("quality", ["balanced", "fast", "fastest"])
def test_one_call_meets_the_ceiling_sparsely(tries, quality):
    tensors, report = on_a_ring(0.3, 0.8, 1.0, 1.2), ap.Report()
    out = ap.attention(*tensors, quality=quality, report=report)
    assert_within(quality, out, *tensors)
    assert "sparse" in report.summary()
    assert report.errors.mean == pytest.approx(head_errors(out, *tensors).mean().item(), rel=0.2)


def test_a_first_call_takes_one_try_and_each_head_gets_its_own_density(tries):
    tensors = on_a_ring(0.2, 1.5)
    assert_within("fast", ap.attention(*tensors, quality="fast"), *tensors)
    ((easy, hard),) = tries
    assert 2 * easy < hard < 0.6


def test_attention_consuming_plans_each_group_of_heads(tries):
    tensors = on_a_ring(0.2, 1.5)
    out = ap.attention_consuming([x.clone() for x in tensors], quality="fast", memory=ap.Memory())
    assert_within("fast", out, *tensors)
    (easy,), (hard,) = tries
    assert 2 * easy < hard < 0.8


def test_a_louder_head_gets_more_of_the_density(tries):
    q, k, v = (x.repeat(1, 2, 1, 1) for x in on_a_ring(1.0))
    ap.attention(q, k, v * torch.tensor([1, 3])[:, None, None], quality="fast")
    ((quiet, loud),) = tries
    assert loud > 1.2 * quiet


@pytest.mark.parametrize("seed", range(6))
def test_a_few_odd_rows_neither_break_the_ceiling_nor_hide_from_the_report(tries, seed):
    tensors, report = few_rows(Size(2, (1, 64, 64), 32), seed), ap.Report()
    out = ap.attention(*tensors, quality="balanced", report=report)
    assert_within("balanced", out, *tensors)
    assert tries and report.errors.mean > 0.7 * head_errors(out, *tensors).mean()


@pytest.mark.parametrize("seed", range(3))
def test_a_few_queries_that_fetch_a_loud_value_do_not_break_the_ceiling(tries, seed):
    """Nor do they hide behind two large query channels that the keys ignore."""
    torch.manual_seed(seed)
    q, k, v = on_a_ring(0.8, 0.8, tokens=4096)
    odd, fetched = torch.randperm(4096)[:6].view(2, 3)
    tags = torch.nn.functional.normalize(torch.randn(3, 12), dim=1)
    q[:, :, odd, 2:14], k[:, :, fetched, 2:14] = 8 * tags, 12 * tags
    q[..., 14:], k[..., 14:] = 100 * torch.randn(4096, 2), 0
    v[:, :, fetched] *= 30
    assert_within("balanced", ap.attention(q, k, v, quality="balanced"), q, k, v)
    assert max(tries[0]) < 0.8


def test_a_frame_whose_values_are_faint_is_held_near_the_ceiling(tries):
    q, k, v = on_a_ring(1.0, 1.0, tokens=4096)
    around = torch.atan2(k[0, :, :, 1].mean(0), k[0, :, :, 0].mean(0)).argsort()
    q, k, v = (x[:, :, around] for x in (q, k, v))
    v[:, :, 2048:] *= 0.01
    out = ap.attention(q, k, v, quality="balanced")
    assert tries
    for frame, own in zip(out.chunk(16, 2), q.chunk(16, 2), strict=True):
        assert head_errors(frame, own, k, v).mean() < 2.5 * CEILINGS["balanced"]


def test_a_loud_easy_batch_item_does_not_hide_a_hard_one(tries):
    q, k, v = (torch.cat(x) for x in zip(on_a_ring(0.1, 0.1), on_a_ring(1.2, 1.2), strict=True))
    v[0] *= 30
    out = ap.attention(q, k, v, quality="balanced")
    assert tries
    for item in range(2):
        assert_within("balanced", *(x[item, None] for x in (out, q, k, v)))


def test_loud_text_rows_do_not_hide_the_error_of_the_visual_ones(tries):
    q, k, v = on_a_ring(1.0, 1.0)
    is_text = torch.arange(TOKENS) < 256
    q[..., 7], k[..., 7] = 24 * is_text - 12, 12 * is_text  # only the text attends the text
    v[:, :, is_text] = 100
    out = ap.attention(q, k, v, quality="balanced", layout=ap.Layout(256, TOKENS))
    assert tries and out[:, :, :256].abs().mean() > 20 * out[:, :, 256:].abs().mean()
    assert_within("balanced", out[:, :, 256:], q[:, :, 256:], k, v)


@pytest.fixture
def one_head_missed(tries, monkeypatch):
    run = Chunked.run
    noise = torch.randn(TOKENS, 1)  # calibration would mend a constant gain
    spoiled = 1 + torch.tensor([0, 0.3, 0, 0])[:, None, None] * noise
    monkeypatch.setattr(Chunked, "run", lambda self, call: run(self, call) * spoiled)


def test_a_head_that_misses_is_redone_and_the_report_counts_that_work(one_head_missed, tries):
    tensors = on_a_ring(0.5, 0.5, 0.5, 0.5)
    with ap.Session(quality="fast", min_tokens=0) as session:
        errors = head_errors(session.attention(*tensors), *tensors)
    assert errors[1] < 1e-5 < errors[[0, 2, 3]].min() and errors.mean() <= 0.1
    assert session.report["density"] == pytest.approx(sum(tries[0]) / 4 + 1 / 4)
    assert session.report["recomputed_calls"] == 1
    assert session.report["error"]["mean"] == pytest.approx(errors.mean().item(), rel=0.2)


def test_a_model_of_noise_is_planned_in_few_of_its_calls(tries):
    tensors = qkv(1024, 1024, 32)
    with ap.Session(quality="balanced", min_tokens=0) as session:
        for step, layer in itertools.product(range(2), range(30)):
            out = session.attention(*tensors, layer=layer, step=step)
            assert head_errors(out, *tensors).max() < 1e-5
    assert len(tries) <= 4 and session.report["sparse_steps"] == []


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
    for number in range(25):
        tries.clear()
        out = ap.attention(*tensors, quality="fast", memory=memory, report=report)
        assert head_errors(out, *tensors).max() < 1e-5
        tried += [number] * len(tries)
    assert tried == [0, 6, 23] and report.calls == {"PyTorch": 22, "PyTorch chunked": 3}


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
    assert report.calls == {"Sage 2": 2} and not disabled(report)
    assert __import__("sageattention").core.heads == [4, 1, 4]  # one test on noise
    assert "recomputed in higher precision" in report.summary()


def test_the_bundled_kernel_is_held_to_high(pretend):
    pretend("sm89")
    q, k, v = qkv(128, 256, dtype=torch.float16)
    q[:, 1] *= 12  # scores this peaked are beyond INT8
    report = ap.Report()
    options = {"backend": "triton-sparse", "quality": "high"}
    assert head_errors(ap.attention(q, k, v, **options, check=False), q, k, v).mean() > 0.02
    assert_within("high", ap.attention(q, k, v, **options, report=report), q, k, v)
    assert report.calls == {"Triton-sparse 8-bit": 1}


def judged(call, out, seed=0, limits=NO_LIMITS):
    rows = Sample.even(call, seed)
    return judge(rows.compare(call, out), rows.visual, rows.unseen, limits)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("mask", [None, "keys", "bool", "additive"])
@pytest.mark.parametrize("arch", ["sm89", "gfx1100"])  # PyTorch's kernel, and the plain version
@pytest.mark.parametrize("queries", [900, 400])
def test_a_sample_reads_the_error_that_is_there(monkeypatch, queries, arch, mask, causal):
    monkeypatch.setattr(sample, "describe", lambda device: gpu(arch))
    q, k, v = qkv(queries, 700, 16, heads=4, kv_heads=2, batch=2)
    masks = {"keys": torch.rand(2, 1, 1, 700) < 0.8, "additive": torch.randn(queries, 700)}
    options = {"mask": (masks | {"bool": masks["additive"] > 0}).get(mask), "causal": causal}
    out = exact(q, k, v, scale=0.4, **options).float()
    out *= 1 + torch.tensor([0, 0.01, 0.1, 0.5])[:, None, None]
    errors = judged(validated_inputs(q, k, v, scale=0.4, **options), out, 3)[:, :2].flatten(0, 1)
    assert errors.tolist() == [pytest.approx([0, 0.01, 0.1, 0.5], abs=1e-5)] * 4


@pytest.mark.parametrize("queries", [1, 64, 65, 250, 1024, 32_760])
def test_a_dense_sample_takes_enough_rows_and_always_the_last(queries):
    for turn in range(40):
        rows = Sample.even(validated_inputs(*qkv(queries, 1, 1, heads=1)), turn).rows
        assert min(queries, 43) <= len(rows) <= 128 and rows[-1] == queries - 1


def test_a_row_of_padding_is_not_held_against_a_backend():
    q, k, v = qkv(20, 20, 16)
    hidden = torch.where(torch.arange(20) < 15, 0, torch.finfo(torch.float32).min)
    mask = hidden + hidden[:, None]  # as HunyuanVideo builds it for its text
    out, call = exact(q, k, v, mask).float(), validated_inputs(q, k, v, mask=mask)
    out[:, :, 15:] = 0
    assert judged(call, out)[:, 1].mean() < 1e-5
    out[:, :, 14] = 0
    assert judged(call, out)[:, 1].mean() > 0.1


def test_a_dense_result_stands_if_it_is_under_the_ceiling_by_twice_its_samples_scatter():
    q, k, v = qkv(40_000, 100, 16, heads=3)
    out = exact(q, k, v).float() + torch.randn(q.shape) * torch.rand(40_000, 1) ** 4 * 0.05
    call = validated_inputs(q, k, v)
    means = torch.stack([judged(call, out, turn)[:, 1].mean() for turn in range(25)])

    def share_that_stands(stderrs):
        limits = (Limits(mean.item(), 1) for mean in means + stderrs * means.std())
        return sum(not judged(call, out, n, x)[:, 2].any() for n, x in enumerate(limits)) / 25

    assert share_that_stands(1.7) < 0.5 < share_that_stands(2.4)


@pytest.mark.gpu
@pytest.mark.parametrize("case", [few_rows, sink])
def test_the_real_kernels_meet_the_ceiling_on_hard_cases(sparsity_pays, case):
    for seed in range(4):
        tensors = [x.to("cuda", torch.bfloat16) for x in case(Size(4, (4, 64, 64)), seed)]
        with ap.Session() as session:
            outs = [
                session.attention(*tensors, layer=0),
                ap.attention(*tensors, quality="balanced"),
            ]
        for out in outs:
            assert_within("balanced", out, *tensors)


@pytest.mark.gpu
@pytest.mark.parametrize("quality", CEILINGS)
@pytest.mark.parametrize("layout", [None, ap.Layout(300, 40_000)])
def test_the_real_kernels_meet_the_ceiling(sparsity_pays, quality, layout):
    ring = on_a_ring(0.3, 0.8, 1.0, 1.2, tokens=40_000)
    q, k, v = (x.repeat(1, 2, 1, 8).to("cuda", torch.bfloat16) for x in ring)
    options = {"scale": 1 / 32, "layout": layout, "memory": ap.Memory(), "report": ap.Report()}
    for _ in range(3):
        out = ap.attention(q, k, v, quality=quality, **options)
        assert_within(quality, out[:, :, ::20], q[:, :, ::20], k, v, scale=1 / 32)
    assert ("sparse x" in options["report"].summary()) == (quality != "high")
    assert not disabled(options["report"])


@pytest.mark.defaults
@pytest.mark.parametrize("seconds", [1e-6, 1.0])
def test_no_stopwatch_decides_whether_a_call_is_sparse(fresh, monkeypatch, seconds):
    timed_as(monkeypatch, {HOST: seconds, "PyTorch": seconds})
    monkeypatch.setattr(Chunked, "costs", replace(ENGINES[0].costs, launch_work=0))
    with ap.Session(quality="fast") as session:
        session.attention(*on_a_ring(0.3, tokens=12_288), layer=0)
    assert session.report["sparse_steps"] == [0]


def test_a_cpu_is_not_slowed_by_plans(fresh):
    with ap.Session(quality="fastest") as session:
        session.attention(*on_a_ring(0.3, tokens=12_288), layer=0)
    assert session.report["kept_dense"] == [{"reason": "sparsity would not pay", "count": 1}]


@pytest.mark.parametrize("engine", ENGINES)
def test_a_head_that_is_redone_costs_more_than_a_dense_one(engine):
    wan = (12 * 128 * 32_760**2, 32_760)
    assert engine.costs.pays(*wan, 0.2) and not engine.costs.pays(*wan, 0.2, recomputed=0.3)
    assert not engine.costs.pays(24 * 128 * 4608**2, 4608, 0)
