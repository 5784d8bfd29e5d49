"""The methods' benchmark at a small size: each row must compute what it is judged against."""

import sys

import pytest
import torch
from oracle import DEVICE

from attention_pilot.benchmarks import contenders, method_peers, methods
from attention_pilot.benchmarks.timing import Result
from attention_pilot.library import api


@pytest.fixture(autouse=True)
def _untimed_without_a_gpu(monkeypatch):
    if DEVICE == "cuda":
        return

    def benchmark(field, judge):
        errors = {name: judge(name, run())[0] for name, run in field.items()}
        return {name: Result(0, error, error, 0) for name, error in errors.items()}

    def plain(q, k, v, quality, **options):
        return api.attention(q, k, v, **options)

    monkeypatch.setattr(methods, "benchmark", benchmark)
    monkeypatch.setattr(contenders, "bundled", plain)
    monkeypatch.setattr(contenders, "PRECISIONS", dict.fromkeys(["16-bit", "8-bit"]))
    # FlexAttention follows its lists only when compiled, which takes too long on a CPU.
    monkeypatch.setattr(method_peers, "flex", lambda bare: methods._ours(bare, None))


def video(grid, text=0):
    return methods.Video(2, grid, text, 64, DEVICE)


def test_each_method_beside_the_bare_kernel():
    tables = list(methods.overhead(video((7, 3, 33))))
    assert [len(table.results) for table in tables[::2]] == [3, 4, 4, 3, 3, 3, 3]
    assert max(row.error for table in tables for row in table.results.values()) < 0.03


@torch.no_grad()
def test_sta_and_vsa_beside_their_peers(monkeypatch):
    monkeypatch.setitem(sys.modules, "fastvideo_kernel", None)  # it takes three grids only
    for table in methods.peers(video((6, 4, 32), 64), video((5, 9, 11))):
        assert any(name.startswith("FlexAttention") for name in table.results)
        assert max(row.error for row in table.results.values()) < 0.03
