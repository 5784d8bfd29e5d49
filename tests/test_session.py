"""`ap.Session`, as a host other than ComfyUI uses it."""

import gc
import itertools
import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from in_comfyui import counts, timed_as
from oracle import error, exact, head_errors, on_a_ring, qkv

import attention_pilot as ap
from attention_pilot.backend_loader.backends.pytorch import Chunked, Fused
from attention_pilot.core import clock
from attention_pilot.dispatch import autotune
from attention_pilot.kernels import reference
from attention_pilot.report.records import HOST

pytestmark = pytest.mark.usefixtures("fresh", "sparsity_pays")


def test_a_run_holds_the_ceiling_with_a_density_for_each_layer():
    with ap.Session(quality="fast", steps=4, min_tokens=0, dense_layers="2") as session:
        for step in range(4):
            for layer, noise in enumerate((0.2, 1.4, 0.2)):
                tensors = on_a_ring(noise)
                out = session.attention(*tensors, layer=layer, step=step, branch="cond")
                assert head_errors(out, *tensors).max() <= 0.1
    report = json.loads(json.dumps(session.report))
    easy, hard, dense = (cell["density"] for cell in report["cells"] if cell["step"] == 3)
    assert easy < hard < dense == 1 and report["sparse_steps"] == [0, 1, 2, 3]
    assert report["finished"] and report["steps"] == 4 and sum(counts(report).values()) == 12
    assert "Sparse in steps 1-4 of 4" in report["summary"] and "ComfyUI" not in report["summary"]


@pytest.mark.parametrize(
    ("settings", "sparse"),
    [
        ({"steps": 10}, range(2, 10)),
        ({"steps": 10, "sparse_start": 0.0, "sparse_end": 0.7}, range(7)),
        ({"steps": 10, "sparse_steps": {4}}, [4]),
        ({}, range(10)),
    ],
)
def test_the_window_goes_by_step(settings, sparse):
    tensors = qkv(300, 300)
    with ap.Session(density=0.5, min_tokens=0, **settings) as session:
        outs = [session.attention(*tensors, layer=0, step=step) for step in range(10)]
    errors = [error(out, exact(*tensors)) for out in outs]
    assert [step for step in range(10) if errors[step] > 0.05] == list(sparse)
    assert sum(each < 1e-5 for each in errors) == 10 - len(sparse)
    assert session.report["sparse_steps"] == list(sparse) and session.report["steps"] == 10


def test_compiling_is_a_cost_of_this_run_and_no_part_of_attention(monkeypatch):
    now, plain, tensors = [0.0], Fused.run, qkv(300, 300)
    monkeypatch.setattr(clock, "time", SimpleNamespace(perf_counter=lambda: now[0]))
    monkeypatch.setattr(autotune, "route", lambda *_: autotune.Route((Fused,), (Fused,), 4.0))

    def compile_for(seconds):
        with clock.setting_up():
            now[0] += seconds

    def run(backend, call):
        compile_for(30 * (now[0] == 7))
        now[0] += 1
        return plain(backend, call)

    monkeypatch.setattr(Fused, "run", run)
    compile_for(7)  # for someone else
    with ap.Session(quality="exact") as session, session.forward_pass(torch.device("cpu")):
        for layer in range(2):
            session.attention(*tensors, layer=layer)
    time = session.report["time"]
    assert (time["measuring_seconds"], time["attention_seconds"]) == (30, 2)
    assert session.report["verdict"]["headline"].endswith("The next run should be 4.0x faster.")


def test_it_takes_a_pattern_a_mask_a_scale_and_a_layout():
    tensors, pattern = qkv(500, 500), ap.patterns.Grouped(0.3)
    options = {"mask": torch.arange(500) > 9, "scale": 0.2, "layout": ap.Layout(100, 500)}
    with ap.Session(pattern=pattern, min_tokens=0) as session:
        out = session.attention(*tensors, **options)
    assert torch.equal(out, ap.attention(*tensors, pattern=pattern, **options))


def test_branches_have_histories_of_their_own():
    def last_of(*branches):
        with ap.Session(quality="fast", min_tokens=0) as session:
            for _ in range(3):
                outs = [session.attention(*given[name], layer=0, branch=name) for name in branches]
        return outs[0]

    given = {"cond": on_a_ring(0.2), "uncond": on_a_ring(1.4)}
    assert torch.equal(last_of("cond", "uncond"), last_of("cond"))


def test_short_calls_go_to_pytorch_with_their_arguments(monkeypatch):
    monkeypatch.setattr(autotune, "SHORT_CALL_SECONDS", 1e-3)
    timed_as(monkeypatch, {HOST: 1e-4})
    tensors, options = qkv(), {"mask": torch.rand(150, 200) < 0.9, "causal": True, "scale": 0.3}
    with ap.Session("sage") as session:
        for _ in range(2):
            assert error(session.attention(*tensors, **options), exact(*tensors, **options)) < 1e-5
    assert session.report["events"] == ["Calls too short to gain went to PyTorch."]
    assert counts(session.report) == {"PyTorch": 2}


def test_gradients_are_those_of_dense_attention():
    q, k, v = qkv(300, 300)
    q.requires_grad_()
    with ap.Session(density=0.2, min_tokens=0) as session:
        (found,) = torch.autograd.grad(session.attention(q, k, v, layer=0).sum(), q)
    assert error(found, torch.autograd.grad(exact(q, k, v).sum(), q)[0]) < 1e-5


def test_a_session_keeps_no_tensor_and_is_closed_by_an_error_too():
    def tensors():
        gc.collect()
        return sum(type(x) is torch.Tensor for x in gc.get_objects())

    before = tensors()
    with pytest.raises(KeyboardInterrupt), ap.Session(quality="fast", min_tokens=0) as session:
        session.attention(*on_a_ring(0.3), layer=0)
        assert session.report["sparse_steps"] == [0]
        raise KeyboardInterrupt
    assert tensors() == before and not session.report["finished"]
    with pytest.raises(ValueError, match="session is closed"):
        session.attention(*qkv())


@pytest.mark.parametrize(
    ("settings", "call", "message"),
    [
        ({"steps": 0}, {}, "steps must be"),
        ({"steps": 10**400}, {}, "steps is limited to 16,777,216"),
        ({"density": 10**400}, {}, "density must be from 0 to 1"),
        ({"density": "0.2"}, {}, "density must be"),
        ({"min_tokens": -5}, {}, "min_tokens must be"),
        ({"dense_start": "false"}, {}, "dense_start must be True or False"),
        ({"dense_references": 1}, {}, "dense_references must be True or False"),
        ({"dense_layers": 3}, {}, "dense_layers must be text"),
        ({"dense_layers": "-1"}, {}, "number of layers is unknown"),
        ({"sparse_steps": 5}, {}, "sparse_steps must be"),
        ({"sparse_steps": "2-4"}, {}, "sparse_steps must be"),
        ({"sparse_steps": [0.2, 1.0]}, {}, "sparse_steps must be"),
        ({"steps": 4, "sampled_steps": range(2, 9)}, {}, "sampled_steps must be"),
        ({"free_memory": 8e9}, {}, "free_memory must be"),
        ({"sparse_start": 0.5}, {}, "sparse_start is a share of the steps"),
        ({"sparse_end": 0.5}, {}, "sparse_end is a share of the steps"),
        ({"dense_layers": "0"}, {}, "dense_layers needs to know each call's layer"),
        ({"layers": 0}, {}, "layers must be"),
        ({"pattern": 0.2}, {}, "pattern must be"),
        ({"steps": 4}, {"step": 4}, "step must be"),
        ({}, {"layer": 1.5}, "layer must be"),
        ({}, {"branch": []}, "branch must be"),
    ],
)
def test_bad_arguments_are_named(settings, call, message):
    with pytest.raises(ValueError, match=message):
        ap.Session(**settings).attention(*qkv(), **call)


def test_numpy_numbers_work_and_leave_the_report_fit_for_json():
    numbers = {"steps": np.int64(2), "layers": np.int32(2), "min_tokens": np.int64(0)}
    options = {"density": np.float32(0.2), "sparse_steps": np.arange(1, 2), "dense_layers": "-1"}
    with ap.Session(**numbers, **options) as session:
        for step in np.arange(2):
            layout = ap.Layout(np.int64(0), np.int64(300))
            session.attention(*qkv(300, 300), layer=np.int64(0), step=step, layout=layout)
    report = json.loads(json.dumps(session.report, allow_nan=False))
    assert (report["sparse_steps"], report["density"]) == ([1], 0.2)


def planned(*items, **options):
    with ap.Session(quality="fast", min_tokens=0, **options) as session:
        out = session.attention(*map(torch.cat, zip(*items, strict=True)), layer=0)
    assert session.report["sparse_steps"] == [0]
    return out


def test_a_result_depends_neither_on_the_batch_nor_on_memory(monkeypatch):
    one, other = (on_a_ring(0.3, 0.6, 0.9, 1.2, tokens=1024) for _ in range(2))
    alone = planned(one)[0]
    results = [planned(one, other)[0], planned(other, one)[1]]
    monkeypatch.setattr(Chunked, "scratch", 2)
    results.append(planned(one, free_memory=lambda device: 0)[0])

    def cramped(self, call):
        if call.heads > 2:
            raise torch.OutOfMemoryError
        return reference.attend(call)

    monkeypatch.setattr(Chunked, "run", cramped)
    for result in (*results, planned(one)[0]):
        torch.testing.assert_close(result, alone, atol=1e-5, rtol=1e-5)


def test_as_many_batch_items_as_fit_share_their_launches(monkeypatch):
    items, sizes = [on_a_ring(0.3, 0.6, tokens=1024) for _ in range(4)], []
    together = planned(*items)
    monkeypatch.setattr(Chunked, "heads_at_once", lambda _, call: min(2, 6 // len(call.q)))
    monkeypatch.setattr(Chunked, "run", lambda _, x: sizes.append(len(x.q)) or reference.attend(x))
    torch.testing.assert_close(planned(*items), together, atol=1e-5, rtol=1e-5)
    assert sizes == [2, 2]


def test_a_result_does_not_depend_on_the_order_in_which_branches_arrive():
    given = {"cond": on_a_ring(0.6, tokens=1024), "uncond": qkv(1024, 1024, 16, heads=1)}

    def conds(*order):
        with ap.Session(quality="fast", min_tokens=0) as session:
            calls = itertools.product(order, range(3))
            outs = {(x, n): session.attention(*given[x], layer=n, branch=x) for x, n in calls}
        return torch.cat([outs["cond", layer] for layer in range(3)])

    assert torch.equal(conds("cond", "uncond"), conds("uncond", "cond"))


def test_a_failure_on_the_sparse_path_is_told_as_that(monkeypatch):
    monkeypatch.setattr(Chunked, "run", lambda self, call: 1 / 0)
    with ap.Session(quality="fast", min_tokens=0) as session:
        for layer in range(3):
            session.attention(*on_a_ring(0.3, tokens=512), layer=layer)
    assert session.report["kept_dense"] == [{"reason": "the sparse path failed", "count": 3}]
    told = str(session.report["verdict"])
    assert "ZeroDivisionError" in told and "would save no time" not in told
