"""A disk cache for things that can be worked out again. No failure here reaches the caller."""

import contextlib
import hashlib
import os
import sys
import uuid
from pathlib import Path


def folder() -> Path:
    if chosen := os.environ.get("ATTENTION_PILOT_CACHE"):
        return Path(chosen)
    base = os.environ.get("LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME")
    return Path(base or os.path.expanduser("~/.cache")) / "attention-pilot"


def read(kind: str, key: str) -> bytes | None:
    """What was stored under `key`, or None if it is absent or damaged."""
    try:
        stored = _path(kind, key).read_bytes()
    except OSError:
        return None
    digest, _, data = stored.partition(b"\n")
    return data if digest == _digest(data).encode() else None


def write(kind: str, key: str, data: bytes) -> None:
    path = _path(kind, key)
    draft = path.with_suffix(f".{uuid.uuid4().hex[:8]}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(_digest(data).encode() + b"\n" + data)
        draft.replace(path)
    except OSError:
        with contextlib.suppress(OSError):
            draft.unlink()


def forget(kind: str, key: str) -> None:
    with contextlib.suppress(OSError):
        _path(kind, key).unlink()


def _path(kind: str, key: str) -> Path:
    return folder() / f"{kind}-{_digest(key.encode(errors='replace'))}"


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]
