"""Run pip, or uv where there is no pip, without letting either replace what the user has."""

import importlib.metadata
import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from packaging.utils import canonicalize_name
from packaging.version import Version

from ..backend_loader.child import python
from ..backend_loader.install_hints import quoted


class Refused(Exception):
    """An installation that must not, or cannot, be started. The message says why."""


@dataclass(frozen=True)
class Installation:
    spec: str
    #: Says, from its name, whether an installed distribution must keep its version.
    is_pinned: Callable[[str], bool]
    #: Install this one distribution, even over the same version, and nothing that it asks for.
    alone: bool = False
    options: tuple[str, ...] = ()
    environment: dict[str, str] = field(default_factory=dict)

    def run(self, dry_run: bool) -> bool:
        """Whether it succeeded. The installer's output goes straight to the console."""
        command = self._command()
        settings = "".join(f"{name}={value} " for name, value in self.environment.items())
        print(f"{'Would run' if dry_run else 'Running'}: {settings}{quoted([*command, self.spec])}")
        if dry_run:
            return True
        with tempfile.TemporaryDirectory() as folder:
            # Named relative to its folder, since uv splits this option's value at spaces.
            Path(folder, "keep.txt").write_text("\n".join(self._pins()), "utf-8")
            done = subprocess.run(
                [*command, "--constraint", "keep.txt", self.spec],
                cwd=folder, env=os.environ | self.environment, stdin=subprocess.DEVNULL,
            )  # fmt: skip
        importlib.invalidate_caches()
        return done.returncode == 0

    def _command(self) -> list[str]:
        alone = ["--no-deps", "--force-reinstall"] if self.alone else []
        if importlib.util.find_spec("pip"):
            return [*python(), "-m", "pip", "install", *alone, *self.options]
        uv = [*python(), "-m", "uv"] if importlib.util.find_spec("uv") else None
        if uv is None and (program := shutil.which("uv")):
            uv = [program]
        if uv is None:
            ensure = quoted([*python(), "-m", "ensurepip"])
            raise Refused(f"This Python has neither pip nor uv. Get pip with: {ensure}")
        return [*uv, "pip", "install", "--python", sys.executable, *alone, *self.options]

    def _pins(self) -> list[str]:
        pins: dict[str, str] = {}
        for distribution in importlib.metadata.distributions():
            try:
                name = canonicalize_name(distribution.name or "", validate=True)
                pins.setdefault(name, f"{name}=={Version(distribution.version or '')}")
            except ValueError:  # left behind by an interrupted installation
                continue
        return [pin for name, pin in pins.items() if self.is_pinned(name)]
