"""A backend that fails in mid-run costs nothing but time. Each is a stand-in for Sage or Sparge."""

import weakref
from dataclasses import replace

import pytest
import torch
from in_comfyui import timed_as
from oracle import error, exact, qkv, random_blocks
from stand_ins import disabled, sage, sparge

import attention_pilot as ap
from attention_pilot.backend_loader.backends.sparge import Sparge
from attention_pilot.budget.sample import Sample
from attention_pilot.core.inputs import AttentionInputs, validated_inputs

Q, K, V = qkv(1200, 256, heads=6, dtype=torch.float16)
EXPECTED = exact(Q, K, V)


@pytest.fixture
def failing(pretend, site):
    """Installs a Sage that runs `statement` on `out` from its third call on."""
    pretend("sm89", triton=False)

    def failing(statement, first=3):
        body = f"""core.calls = [*getattr(core, "calls", []), q.shape[1]]
    out = attend(q, k, v, sm_scale, is_causal)
    if len(core.calls) >= {first}:
        {statement}
    return out"""
        site.add("sageattention", sage(body))
        return __import__("sageattention").core

    return failing


def with_sage(report, q=Q, k=K, v=V):
    return ap.attention(q, k, v, backend="sage", quality="balanced", report=report)


@pytest.mark.parametrize(
    ("statement", "reason"),
    [
        ("raise TypeError('no')", "raised TypeError: no"),
        ("out[0, 3, 501, 7] = torch.nan", "returned NaN or infinity"),
        ("out[0, 0, 5, 0] = torch.inf", "returned NaN or infinity"),
        ("out = torch.randn_like(out)", "drifted from exact attention on the sampled rows"),
        ("out *= 1.15", "drifted from exact attention on the sampled rows"),
        ("out[:, :, -20:] = 0.5", "drifted from exact attention on the sampled rows"),
        ("out = out.transpose(1, 2)", "returned torch.float16 of shape [1, 1200, 6, 64]"),
    ],
)
def test_a_backend_that_fails_is_disabled_and_its_call_redone(failing, caplog, statement, reason):
    failing(statement)
    report = ap.Report()
    for _ in range(6):
        assert error(with_sage(report), EXPECTED) < 0.001
    assert report.calls == {"Sage 2": 2, "PyTorch": 4}
    assert f"Sage: {reason} x4" in report.summary() and "Sage was disabled" in report.summary()
    assert sum(reason in record.getMessage() for record in caplog.records) == 1


@pytest.mark.parametrize(
    "raised", ["torch.OutOfMemoryError()", "RuntimeError('CUBLAS_STATUS_ALLOC_FAILED')"]
)
def test_out_of_memory_is_retried_in_smaller_groups_and_bans_nothing(failing, raised):
    core = failing(f"if q.shape[1] > 2: raise {raised}", first=1)
    report = ap.Report()
    for _ in range(2):
        assert error(with_sage(report), EXPECTED) < 0.001
    assert core.calls == [6, 3, 2, 2, 2, 2, 2, 2]
    assert report.calls == {"Sage 2": 2} and not report.fallbacks
    assert "Sage was short of memory, and took 2 heads at a time." in report.events


@pytest.mark.parametrize(("free", "heads"), [(6, 6), (4, 3), (3, 2), (0, 1)])
def test_heads_are_grouped_to_fit_the_free_memory_before_anything_fails(
    failing, monkeypatch, free, heads
):
    """`free` counts in sizes of q, and changes after the first call."""
    timed_as(monkeypatch, {})
    core, amounts = failing("pass", first=1), iter([free * Q.nbytes, 0])
    with ap.Session("sage", free_memory=lambda device: next(amounts)) as session:
        for _ in range(2):
            assert error(session.attention(Q, K, V), EXPECTED) < 0.001
    assert core.calls == [heads] * (12 // heads)
    assert (f"took {heads} heads at a time" in session.report["summary"]) == (heads < 6)


def test_a_retry_holds_one_output_however_often_it_halves(failing, monkeypatch):
    def empty_output(call):
        if call.q.shape != Q.shape:  # the check's rows
            return real(call)
        assert not any(held() is not None for held in outputs)
        outputs.append(weakref.ref(out := real(call)))
        return out

    failing("if q.shape[1] > 1: raise torch.OutOfMemoryError()", first=1)
    outputs, real, report = [], AttentionInputs.empty_output, ap.Report()
    monkeypatch.setattr(AttentionInputs, "empty_output", empty_output)
    assert error(with_sage(report), EXPECTED) < 0.001 and report.calls == {"Sage 2": 1}


@pytest.mark.gpu
def test_grouped_needs_a_quarter_of_q_beside_its_output():
    torch.cuda.empty_cache()  # or the tensors would pin larger blocks, with room to spare
    q, k, v = torch.randn(3, 1, 40, 32_760, 128, dtype=torch.bfloat16, device="cuda")
    options = {"pattern": ap.patterns.Grouped(0.2), "quality": "high", "backend": "triton-sparse"}
    expected = ap.attention(q, k, v, **options)
    torch.cuda.empty_cache()
    allowed = torch.cuda.memory_reserved() + 1.25 * q.nbytes
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
    try:
        out = ap.attention(q, k, v, report=(report := ap.Report()), **options)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert not report.fallbacks and "heads at a time" in report.events[0], report.summary()
    assert torch.equal(out, expected)


def test_smaller_groups_keep_their_own_masks_and_key_heads(pretend, site, monkeypatch):
    pretend("sm89", triton=False)
    site.add("spas_sage_attn", sparge("fork", [89], (128, 64)))
    run = Sparge.run

    def cramped(self, call):
        if call.heads > 2:
            raise RuntimeError("CUDA error: out of memory")
        return run(self, call)

    monkeypatch.setattr(Sparge, "run", cramped)
    k, v, blocks, report = K[:, :3], V[:, :3], random_blocks(Q, K), ap.Report()
    options = {"backend": "sparge", "quality": "fast", "report": report}
    out = ap.block_sparse_attention(Q, k, v, blocks, **options)
    assert error(out, exact(Q, k, v, blocks=blocks)) < 0.001
    assert report.calls == {"Sparge with a block mask": 1}


@pytest.mark.parametrize(
    ("raised", "kind"),
    [
        ("KeyboardInterrupt", KeyboardInterrupt),
        ("type('InterruptProcessingException', (LookupError,), {})", LookupError),
        ("RuntimeError('CUDA error: an illegal memory access was encountered')", RuntimeError),
    ],
)
def test_a_cancel_and_a_lost_context_pass_through(failing, raised, kind):
    failing(f"raise {raised}", first=1)
    with pytest.raises(kind):
        with_sage(report := ap.Report())
    assert not disabled(report)


@pytest.mark.parametrize("spoiled", range(3))
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_bad_inputs_are_not_blamed_on_the_backend(failing, spoiled, value):
    failing("if not all(x.isfinite().all() for x in (q, k, v)): out[:] = torch.nan", first=1)
    tensors, report = [x.clone() for x in (Q, K, V)], ap.Report()
    tensors[spoiled][0, 1, 7, 3] = value
    out = with_sage(report, *tensors)
    assert error(out[:, 2:], EXPECTED[:, 2:]) < 0.001
    with_sage(report)
    assert report.calls["Sage 2"] == 2 and not disabled(report)
    assert "NaN or infinity arrived in q, k or v" in report.summary()


@pytest.mark.parametrize("broken", [False, True])
def test_a_patterns_own_error_is_told_from_drift(pretend, site, monkeypatch, broken):
    pretend("sm89", triton=False)
    site.add("spas_sage_attn", sparge("fork", [89], (128, 64)))
    if broken:
        monkeypatch.setattr(Sparge, "run", lambda self, call: torch.randn_like(call.q))
    options = {"pattern": ap.patterns.TopK(0.5), "quality": "fast", "report": ap.Report()}
    out = ap.attention(Q, K, V, backend="sparge", **options)
    assert error(out, ap.attention(Q, K, V, pattern=options["pattern"], backend="pytorch")) < 0.002
    assert error(out, EXPECTED) > 0.5
    assert ("Sparge: drifted" in options["report"].summary()) == broken


@pytest.mark.parametrize(
    ("pattern", "options"),
    [
        (ap.patterns.TopK(0.4), {}),
        (ap.patterns.TopK(0.4), {"causal": True}),
        (ap.patterns.TopK(0.4), {"mask": torch.arange(700) % 3 > 0}),
        (ap.patterns.TopK(0.4), {"mask": torch.linspace(-3, 3, 700).diag().roll(5, 1)}),
        (ap.patterns.Grouped(0.4), {"scale": 0.3}),
        (ap.patterns.Grouped(0.4), {"layout": ap.Layout(70, 650), "mask": torch.arange(700) > 9}),
    ],
)
def test_sampled_rows_under_a_pattern_equal_those_of_the_whole_result(pattern, options):
    tensors = qkv(700, 700, heads=4, kv_heads=2, batch=2)
    call = replace(validated_inputs(*tensors, **options), pattern=pattern)
    whole = ap.attention(*tensors, pattern=pattern, backend="pytorch", **options)
    work = call.arranged().as_call()
    wrong, right = Sample.even(work, 0).compare(work, whole).sum(3)
    assert (wrong / right).sqrt().max() < 1e-5
    assert error(whole, ap.attention(*tensors, **options)) > 0.05


def test_a_replaced_sdpa_does_not_reach_the_exact_backend(monkeypatch):
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", lambda q, *a, **k: q)
    assert error(ap.attention(Q, K, V, backend="pytorch"), EXPECTED) < 0.001


def test_autocast_changes_neither_the_dtype_nor_the_backend():
    tensors, report = qkv(), ap.Report()
    with torch.autocast("cpu", torch.bfloat16):
        out = ap.attention(*tensors, report=report)
    assert error(out, exact(*tensors)) < 1e-5 and report.calls == {"PyTorch": 1}
