"""Later evaluations follow the one before: what they skip, and what they do when calls differ."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from oracle import error, exact, qkv
from test_node import SLOT, options_of, stock, wan  # noqa: F401 (fixtures)
from test_run import counts, flaky  # noqa: F401 (a fixture)

from attention_pilot.nodes import run as run_module
from attention_pilot.nodes.patch import patch
from attention_pilot.nodes.settings import Settings

# ruff: noqa: F811 (the fixtures above are arguments below)
pytestmark = pytest.mark.xdist_group("comfyui")


@pytest.fixture
def model(wan, stock, fresh, flaky, monkeypatch):
    """Evaluates passes of calls, checks their results, and returns how many were looked up."""
    flaky("False")
    run = options_of(patch(wan, Settings("Sage")))[SLOT].run
    looked_up, shape_of = [], run_module.shape_of
    monkeypatch.setattr(run_module, "shape_of", lambda *a: looked_up.append(1) or shape_of(*a))

    @torch.inference_mode()
    def one_pass(calls, sigmas):
        options = {"sigmas": sigmas, "uuids": []}
        given = {"skip_reshape": True, "skip_output_reshape": True, "transformer_options": options}
        return [run.attend(stock, (*tensors, 2), given) for tensors in calls]

    def model(*passes, each=map):
        def compute():
            return [x for outs in each(lambda calls: one_pass(calls, sigmas), passes) for x in outs]

        sigmas = torch.tensor([0.5])
        looked_up.clear()
        outs = run.evaluate(compute, sigmas, True, sigmas)
        for out, tensors in zip(outs, (x for calls in passes for x in calls), strict=True):
            assert out.dtype == tensors[0].dtype and error(out, exact(*tensors)) < 1e-3
        return len(looked_up)

    model.run = run
    return model


def layers():
    return [qkv(96, keys) for keys in (96, 20) * 4]


def test_only_the_calls_that_are_due_are_looked_up_and_all_are_counted(model):
    calls = layers()
    assert [model(calls, calls) for _ in range(9)] == [16, 1, 1, 2, 1, 1, 1, 2, 1]
    report = model.run.close()
    assert counts(report) == {"Sage 2": 9 * 16} and report["error"]["checked_calls"] == 16 + 10


def test_a_checked_call_keeps_its_layer_when_those_before_it_were_not_counted(model, monkeypatch):
    calls, cells = layers(), []
    model(calls, calls)
    monkeypatch.setattr(model.run._ledger, "add_reading", lambda _, cell, *a: cells.append(cell[1]))
    model(calls, calls)
    model(calls[:2], calls)  # off the script, where a number may be wrong
    model(calls, calls)
    model(calls, calls)
    assert cells[0] == cells[-1] == 3


@pytest.mark.parametrize(
    "other",
    [
        lambda q, k, v: (q[:, :, :50], k, v),  # the same strides
        lambda q, k, v: (q, k[:, :, :50], v[:, :, :50]),
        lambda q, k, v: (q.double(), k.double(), v.double()),
        lambda q, k, v: (q.mT.contiguous().mT, k, v),
    ],
)
def test_a_call_that_is_not_the_expected_one_is_served_as_it_is(model, other):
    calls = layers()
    model(calls)
    calls[2] = other(*calls[2])
    looked_up = [model(calls) for _ in range(5)]
    assert looked_up[0] >= 2 and looked_up[-1] <= 4  # it follows a script again
    assert sum(counts(model.run.close()).values()) == 6 * 8


def test_calls_beyond_the_last_evaluations_are_all_checked(model):
    calls = layers()
    model(calls)
    model(calls, calls)
    report = model.run.close()
    assert counts(report) == {"Sage 2": 24} and report["error"]["checked_calls"] == 8 + 1 + 8


def test_threads_take_no_uncounted_way(model):
    calls = layers()
    with ThreadPoolExecutor(2) as pool:
        assert [model(calls, calls, each=pool.map) for _ in range(3)] == [16] * 3


def test_a_lasting_fault_on_one_shape_is_found_in_its_turn(model, flaky):
    calls = layers()
    flaky("n > 8 and k.shape[-2] == 96", "out *= 1 + 5e-4")
    for _ in range(8):
        model(calls)
    assert model.run.close()["error"]["worst_call"] == pytest.approx(5e-4, rel=0.01)
