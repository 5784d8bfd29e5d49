"""Print safely to any console, or to none."""

import io
import sys


def forgive_encoding() -> None:
    """A path or an error in another script must not crash a legacy Windows console."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace", line_buffering=True)
