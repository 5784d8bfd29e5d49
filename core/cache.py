"""A disk cache for things that can be worked out again. No failure here reaches the caller."""

import contextlib
import hashlib
import os
import re
import sys
import time
import uuid
from pathlib import Path

#: An entry is deleted once nothing has read it for this long: its version is then gone.
_UNUSED_SECONDS = 60 * 24 * 3600
#: The folder may be one that holds other files too.
_ENTRY = re.compile(r"(probe|timings|cubin)-[0-9a-f]{32}(\.[0-9a-f]{8})?")


def folder() -> Path:
    if chosen := os.environ.get("ATTENTION_PILOT_CACHE"):
        return Path(os.path.expanduser(chosen))
    base = os.environ.get("LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME")
    return Path(base or os.path.expanduser("~/.cache")) / "attention-pilot"


def read(kind: str, key: str) -> bytes | None:
    """What was stored under `key`, or None if it is absent or damaged."""
    try:
        stored = (path := _path(kind, key)).read_bytes()
    except OSError:
        return None
    with contextlib.suppress(OSError):
        os.utime(path)
    digest, _, data = stored.partition(b"\n")
    return data if digest == _digest(data).encode() else None


def write(kind: str, key: str, data: bytes) -> None:
    path = _path(kind, key)
    draft = path.with_suffix(f".{uuid.uuid4().hex[:8]}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(_digest(data).encode() + b"\n" + data)
        draft.replace(path)
        _evict(path.parent)
    except OSError:
        with contextlib.suppress(OSError):
            draft.unlink()


def forget(kind: str, key: str) -> None:
    with contextlib.suppress(OSError):
        _path(kind, key).unlink()


def _evict(entries: Path) -> None:
    for entry in os.scandir(entries):
        with contextlib.suppress(OSError):  # another process may be doing the same
            is_unused = entry.stat().st_mtime < time.time() - _UNUSED_SECONDS
            if is_unused and _ENTRY.fullmatch(entry.name):
                os.unlink(entry)


def _path(kind: str, key: str) -> Path:
    return folder() / f"{kind}-{_digest(key.encode(errors='replace'))}"


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]
