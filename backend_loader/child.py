"""Run a function of the pack in a child process, so that a crash or a hang costs only that."""

import json
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

_ROOT = Path(__file__).resolve().parents[1]
_MARK = "\nattention-pilot result: "
_START = f"""
import importlib, json, os, runpy, sys
task = json.load(sys.stdin)
sys.path[:] = task["path"]
runpy.run_path(task["loader"])["load_package"]()
module = importlib.import_module("attention_pilot" + task["module"])
result = getattr(module, task["function"])(**task["arguments"])
print({_MARK!r} + json.dumps(result), flush=True)
os._exit(0)  # a bad build can also hang while it is unloaded
"""


@dataclass(frozen=True)
class Outcome:
    result: Any = None
    #: How the child failed to return, as a phrase. Empty if it did return.
    failure: str = ""
    output: str = ""


def run_in_child(function: Callable[..., Any], seconds: float, **arguments: Any) -> Outcome:
    """Call a module-level function. Its arguments and result must be JSON."""
    package = __name__.removesuffix(".backend_loader.child")
    task = {
        "path": [str(entry) for entry in sys.path],
        "loader": str(_ROOT / "standalone.py"),
        "module": function.__module__.removeprefix(package),
        "function": function.__name__,
        "arguments": arguments,
    }
    try:
        # -X faulthandler prints where a crash happened.
        done = subprocess.run(
            [sys.executable, "-X", "faulthandler", "-c", _START],
            input=json.dumps(task).encode(), capture_output=True, timeout=seconds,
        )  # fmt: skip
    except subprocess.TimeoutExpired as late:
        return Outcome(None, f"did not finish in {seconds:.0f} s", _text(late.stdout, late.stderr))
    except OSError as error:
        return Outcome(None, "could not be started", str(error))
    _, found, answer = _text(done.stdout).rpartition(_MARK)
    if found:
        return Outcome(json.loads(answer.partition("\n")[0]))
    failure = f"ended the process with code {done.returncode}"
    return Outcome(None, failure, _text(done.stdout, done.stderr))


def _text(*streams: bytes | None) -> str:
    return "".join((stream or b"").decode(errors="replace") for stream in streams)
