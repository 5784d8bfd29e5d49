"""Run a function of the pack in a child process, so that a crash or a hang costs only that."""

import contextlib
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

_ROOT = Path(__file__).resolve().parents[1]
_MARK = "\nattention-pilot result: "
_BEGUN = "attention-pilot has begun\n"
#: The exit codes of a process that was ended from outside. On Windows: by taskkill or the Task
#: Manager, by Ctrl+C, and for lack of memory. Elsewhere: SIGHUP, SIGINT, SIGKILL and SIGTERM.
_KILLED = (1, 0xC000013A, 0xC0000017, 0xC000012D) if sys.platform == "win32" else (-1, -2, -9, -15)
_START = f"""
import importlib, json, os, runpy, sys, threading, time
for stream in (sys.stdout, sys.stderr):  # on Windows, a file gets the legacy code page
    stream.reconfigure(encoding="utf-8", errors="backslashreplace")
task = json.load(sys.stdin)
def end_with(parent):  # which may be killed, and then cleans up nothing
    if sys.platform == "win32":
        import _winapi
        handle = _winapi.OpenProcess(_winapi.SYNCHRONIZE, False, parent)
        _winapi.WaitForSingleObject(handle, _winapi.INFINITE)
    while sys.platform != "win32" and os.getppid() == parent:
        time.sleep(0.2)
    os._exit(1)
threading.Thread(target=end_with, args=[task["parent"]], daemon=True).start()
sys.path[:] = task["path"]
runpy.run_path(task["loader"])["load_package"]()
module = importlib.import_module("attention_pilot" + task["module"])
print({_BEGUN!r}, end="", flush=True)
result = getattr(module, task["function"])(**task["arguments"])
print({_MARK!r} + json.dumps(result), flush=True)
os._exit(0)  # a bad build can also hang while it is unloaded
"""
_POLL_SECONDS = 0.1
_is_preempted: ContextVar[Callable[[], bool]] = ContextVar("is_preempted", default=lambda: False)


class Preempted(Exception):
    """The child was ended for other work's sake, which says nothing about its task."""


@contextlib.contextmanager
def preempted_when(when: Callable[[], bool]) -> Iterator[None]:
    """Within this, a child is ended as soon as `when()` holds, and `Preempted` is raised."""
    token = _is_preempted.set(when)
    try:
        yield
    finally:
        _is_preempted.reset(token)


@dataclass(frozen=True)
class Outcome:
    result: Any = None
    #: How the child failed to return, as a phrase. Empty if it did return.
    failure: str = ""
    #: What it printed, and what the programs that it started did.
    output: str = ""
    #: Whether the function itself ended the process.
    has_crashed: bool = False


def python() -> list[str]:
    """How to start a Python like this one. ComfyUI's portable build hides the user's packages."""
    return [sys.executable, *(["-s"] if sys.flags.no_user_site else [])]


def run_in_child(function: Callable[..., Any], seconds: float, **arguments: Any) -> Outcome:
    """Call a module-level function. Its arguments and result must be JSON."""
    package = __name__.removesuffix(".backend_loader.child")
    task = {
        "path": [str(entry) for entry in sys.path],
        "parent": os.getpid(),
        "loader": str(_ROOT / "standalone.py"),
        "module": function.__module__.removeprefix(package),
        "function": function.__name__,
        "arguments": arguments,
    }
    try:
        done = _run(json.dumps(task).encode(), seconds)
    except subprocess.TimeoutExpired as late:
        return Outcome(None, f"did not finish in {seconds:.0f} s", _text(late.stdout, late.stderr))
    except OSError as error:
        return Outcome(None, "could not be started", str(error))
    printed, found, answer = _text(done.stdout).rpartition(_MARK)
    if found:
        return Outcome(json.loads(answer.partition("\n")[0]), "", printed + _text(done.stderr))
    failure = f"ended the process with code {done.returncode}"
    has_crashed = _BEGUN.strip().encode() in done.stdout and done.returncode not in _KILLED
    return Outcome(None, failure, _text(done.stdout, done.stderr), has_crashed)


def _run(task: bytes, seconds: float) -> subprocess.CompletedProcess[bytes]:
    # -X faulthandler prints where a crash happened.
    command = [*python(), "-X", "faulthandler", "-c", _START]
    # Files, since a pipe must be read all the time and stays open while a grandchild lives.
    with TemporaryFile() as stdin, TemporaryFile() as stdout, TemporaryFile() as stderr:
        stdin.write(task)
        stdin.seek(0)
        child = subprocess.Popen(command, stdin=stdin, stdout=stdout, stderr=stderr)
        try:
            code = _wait(child, seconds)
        finally:
            child.kill()
            child.wait()
        stdout.seek(0)
        stderr.seek(0)
        if code is None:
            raise subprocess.TimeoutExpired(command, seconds, stdout.read(), stderr.read())
        return subprocess.CompletedProcess(command, code, stdout.read(), stderr.read())


def _wait(child: subprocess.Popen[bytes], seconds: float) -> int | None:
    """The exit code, or None if time ran out."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        if _is_preempted.get()():
            raise Preempted
        with contextlib.suppress(subprocess.TimeoutExpired):
            return child.wait(_POLL_SECONDS)
    return None


def _text(*streams: bytes | None) -> str:
    text = "".join((stream or b"").decode(errors="replace") for stream in streams)
    return text.replace("\r\n", "\n").replace(_BEGUN, "")
