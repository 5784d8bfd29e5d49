"""A clone in `custom_nodes` of a running ComfyUI, driven over HTTP."""

import sys

import pytest
import torch
from comfy_server import running, workflow

pytestmark = pytest.mark.xdist_group("server")


@pytest.fixture(scope="module")
def server(comfyui):
    with running(sys.executable, comfyui, folder_name="My pack v1.2 (copy)") as server:
        yield server


def test_the_node_is_registered(server):
    node = server.request("/object_info/AttentionPilot")["AttentionPilot"]
    required, optional = node["input"]["required"], node["input"]["optional"]
    assert list(required) == ["model", "backend", "quality"] and node["output"] == ["MODEL"]
    assert required["backend"][1]["options"] == [
        "Auto", "Sparge", "Triton-sparse", "Sage", "Flash", "Kitchen", "PyTorch",
    ]  # fmt: skip
    assert required["quality"][1]["options"] == ["exact", "high", "balanced", "fast"]
    assert required["quality"][1]["default"] == "balanced"
    assert optional.pop("pattern")[0] == "ATTENTION_PATTERN"
    assert list(optional) == ["density", "sparse_start", "sparse_end", "dense_layers", "min_tokens"]
    assert all(spec["advanced"] and spec["tooltip"] for _, spec in optional.values())


def test_a_workflow_samples_through_the_node(server):
    summary = server.execute(workflow(backend="Auto", quality="high", density=0.2, min_tokens=1024))
    sparse = "8-bit at 20% density x16" if torch.cuda.is_available() else "at 20% density x8"
    assert sparse in summary[-1] and "No fallbacks." in summary[-1]


def test_the_bundled_backend_is_probed_from_a_folder_of_any_name(server):
    summary = server.execute(workflow(backend="Triton-sparse", quality="exact"))[-1]
    assert ("No fallbacks" if torch.cuda.is_available() else "no kernel for this device") in summary
