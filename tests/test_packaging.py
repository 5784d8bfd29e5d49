"""What importing the pack costs, and installing it with pip."""

import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
from comfy_server import running, workflow
from pack_plugin import ROOT
from stand_ins import NAMES

import attention_pilot as ap
from attention_pilot import cli


def test_importing_touches_neither_the_gpu_nor_an_optional_package():
    script = f"""
import runpy, sys, torch
before = set(sys.modules)
torch.cuda.is_available = torch.cuda.get_device_properties = torch.cuda.device_count = None
runpy.run_path("standalone.py")["load_package"]()
added = {{name.partition(".")[0] for name in set(sys.modules) - before}}
print(sorted(added & {{"triton", "comfy", "kernels", "nodes", *{NAMES}}}))
"""
    assert subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True) == "[]\n"


def test_the_version_is_the_projects():
    assert f'\nversion = "{ap.__version__}"\n' in (ROOT / "pyproject.toml").read_text("utf-8")


def test_importing_changes_no_global():
    script = """
import logging, os, runpy, torch, warnings
def state():
    cuda = torch.backends.cuda
    return (dict(os.environ), list(warnings.filters), logging.root.level, logging.root.handlers[:],
            torch.nn.functional.scaled_dot_product_attention, torch.get_rng_state().tolist(),
            torch.get_float32_matmul_precision(), cuda.flash_sdp_enabled())
before = state()
runpy.run_path("standalone.py")["load_package"]()
assert state() == before
"""
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)


def test_a_pip_install_from_git_is_whole_and_runs_in_comfyui_once_linked(tmp_path, comfyui):
    """pip builds a wheel on the way."""
    ignored = shutil.ignore_patterns(".*", "__py*", "build", "*.egg-info")
    source = shutil.copytree(ROOT, tmp_path / "source", ignore=ignored)
    wanted = [
        path.relative_to(source)
        for path in source.rglob("*")
        if path.suffix in (".py", ".cu", ".cuh", ".js", ".css", ".json", ".typed")
        and path.relative_to(source).parts[0] not in ("tests", "scripts")
    ]
    git = ["git", "-C", source, "-c", "user.name=Test", "-c", "user.email=test@example.com"]
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Test"]):
        subprocess.run([*git, *command], check=True, capture_output=True)

    def install(custom_nodes, site):
        pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation"]
        url = f"git+{source.as_uri()}"
        subprocess.run([*pip, "--no-index", "--target", site, url], check=True, cwd=tmp_path)
        assert [path for path in wanted if not (site / "attention_pilot" / path).exists()] == []
        assert not [*site.rglob("*.npz")]  # the test model
        link = [sys.executable, "-m", "attention_pilot", "link", custom_nodes.parent]
        subprocess.run(link, check=True, cwd=site)

    with running(sys.executable, comfyui, install=install) as server:
        summary = server.execute(workflow(backend="Triton-sparse", quality="high"))[-1]
        assert summary.startswith("Attention Pilot (Triton-sparse, high): ") and " x" in summary
        assert "/extensions/attention-pilot/extension.js" in server.request("/extensions")
        examples = {path.stem for path in (ROOT / "example_workflows").glob("*.json")}
        assert set(server.request("/workflow_templates")["attention-pilot"]) == examples


@pytest.mark.parametrize("given", ["ComfyUI", "ComfyUI/custom_nodes", "."])
def test_link_finds_custom_nodes_and_can_be_repeated(tmp_path, given):
    folder = tmp_path / "Mein Ordner \u00e4\u4e2d"
    (folder / "ComfyUI" / "custom_nodes").mkdir(parents=True)
    assert [cli.main(["link", str(folder / given)]) for _ in range(2)] == [0, 0]
    assert (folder / "ComfyUI/custom_nodes/attention-pilot/__init__.py").is_file()


@pytest.mark.parametrize(
    ("present", "message"),
    [
        ("notes.txt", "has no custom_nodes folder"),
        ("custom_nodes/attention-pilot/__init__.py", "is not a link of this pack's"),
        ("custom_nodes/a clone/nodes/attention_pilot.py", "already holds the pack"),
    ],
)
def test_link_overwrites_nothing(tmp_path, capsys, present, message):
    (tmp_path / present).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / present).write_text("mine")
    before = sorted(tmp_path.rglob("*"))
    assert cli.main(["link", str(tmp_path)]) == 1 and message in capsys.readouterr().out
    assert sorted(tmp_path.rglob("*")) == before and (tmp_path / present).read_text() == "mine"


@pytest.mark.parametrize(
    ("version", "kind", "message"),
    [("0.3.60", RuntimeError, "needs ComfyUI 0.30.0 or newer, and this is 0.3.60"),
     ("0.45.0", ImportError, "nodes.extension")],
)  # fmt: skip
def test_a_failure_to_load_is_blamed_on_comfyui_only_if_it_is_old(
    monkeypatch, version, kind, message
):
    monkeypatch.setitem(sys.modules, "comfyui_version", SimpleNamespace(__version__=version))
    monkeypatch.setitem(sys.modules, "attention_pilot.nodes.extension", None)
    with pytest.raises(kind, match=message):
        ap.comfy_entrypoint()
