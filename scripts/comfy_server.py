"""Run a real ComfyUI with the pack, in a scratch folder, and talk to it over HTTP."""

import contextlib
import functools
import json
import os
import shutil
import socket
import subprocess
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from environment import ROOT

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@dataclass(frozen=True)
class Server:
    process: subprocess.Popen[bytes]
    port: int
    #: ComfyUI's base directory.
    folder: Path
    #: An empty folder at the front of the server's import path.
    site: Path

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    def log(self) -> str:
        return (self.folder / "log.txt").read_text("utf-8", errors="replace")

    def request(self, path: str, body: Any = None) -> Any:
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(
            self.url + path, data, {"Content-Type": "application/json"}
        )
        try:
            with _DIRECT.open(request, timeout=60) as response:
                return json.loads(response.read() or "null")
        except urllib.error.HTTPError as error:
            raise RuntimeError(f"ComfyUI refused {path}: {error.read().decode()}") from None

    def execute(self, workflow: dict[str, Any]) -> list[str]:
        """Run a workflow in API format, and return what the pack logged meanwhile."""
        seen = len(self.log())
        job = self.request("/prompt", {"prompt": workflow})["prompt_id"]
        status = self.wait_for(lambda: self.request(f"/history/{job}"), 900)[job]["status"]
        if status["status_str"] != "success":
            raise RuntimeError(f"The workflow failed:\n{self.log()[seen:]}")
        lines = self.log()[seen:].splitlines()
        return [
            line[line.index("Attention Pilot") :] for line in lines if "Attention Pilot" in line
        ]

    def wait_for(self, answer: Callable[[], Any], seconds: float) -> Any:
        deadline = time.monotonic() + seconds
        while self.process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(OSError):
                if result := answer():
                    return result
            time.sleep(0.25)
        raise RuntimeError(f"ComfyUI stopped or did not answer:\n{self.log()}")


@contextlib.contextmanager
def running(
    python: str,
    comfyui: Path,
    folder_name: str = "attention-pilot",
    install: Callable[[Path, Path], None] | None = None,
    other_nodes: Path | None = None,
) -> Iterator[Server]:
    """`install(custom_nodes, site)` brings the pack in, in place of a copy named `folder_name`."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as base:
        custom_nodes, site = Path(base, "custom_nodes"), Path(base, "site")
        custom_nodes.mkdir()
        site.mkdir()
        if install is None:
            shutil.copytree(ROOT, custom_nodes / folder_name, ignore=shutil.ignore_patterns(".*"))
        else:
            install(custom_nodes, site)
        shutil.copy(ROOT / "scripts" / "weightless.py", custom_nodes)
        if other_nodes:
            shutil.copytree(other_nodes, custom_nodes / other_nodes.name)
        with socket.socket() as free:
            free.bind(("127.0.0.1", 0))
            port = free.getsockname()[1]
        command = [python, "-u", str(comfyui / "main.py"), "--listen", "127.0.0.1"]
        command += ["--port", str(port), "--base-directory", base, "--disable-api-nodes"]
        command += ["--disable-auto-launch", "--database-url", "sqlite:///:memory:"]
        command += _front_end() + ([] if has_gpu(python) else ["--cpu"])
        path = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))
        with Path(base, "log.txt").open("wb") as log:
            process = subprocess.Popen(
                command, cwd=comfyui, env=os.environ | {"PYTHONUTF8": "1", "PYTHONPATH": path},
                stdin=subprocess.DEVNULL, stdout=log, stderr=subprocess.STDOUT,
            )  # fmt: skip
        try:
            server = Server(process, port, Path(base), site)
            server.wait_for(lambda: server.request("/queue"), 300)
            yield server
        finally:
            process.kill()
            process.wait()


def workflow(**node_inputs: Any) -> dict[str, Any]:
    """Sample the weightless Wan model for five steps through the node."""
    sampling: dict[str, Any] = {"seed": 0, "steps": 5, "cfg": 1.0, "denoise": 1.0}
    sampling |= {"sampler_name": "euler", "scheduler": "simple"}
    links = {"positive": ["wan", 1], "negative": ["wan", 1], "latent_image": ["wan", 2]}
    return {
        "wan": {"class_type": "WeightlessWan", "inputs": {}},
        "pilot": {"class_type": "AttentionPilot", "inputs": {"model": ["wan", 0], **node_inputs}},
        "sampler": {
            "class_type": "KSampler",
            "inputs": {"model": ["pilot", 0], **sampling, **links},
        },
        "result": {"class_type": "PreviewAny", "inputs": {"source": ["sampler", 0]}},
    }


def _front_end() -> list[str]:
    """`FRONTEND_PATH` names a folder in which pip has put another comfyui-frontend-package."""
    if not (folder := os.environ.get("FRONTEND_PATH")):
        return []
    static = Path(folder, "comfyui_frontend_package", "static").resolve()
    if not static.is_dir():
        raise RuntimeError(f"FRONTEND_PATH is {folder}, which holds no comfyui_frontend_package.")
    return ["--front-end-root", str(static)]


@functools.cache
def has_gpu(python: str) -> bool:
    check = "import torch as t; exit(not (t.cuda.is_available() or t.mps.is_available()))"
    return subprocess.run([python, "-c", check]).returncode == 0
