"""Set everything up and run the tests. Other arguments go to pytest.

python scripts/test.py [--lint] [--this-python] [pytest arguments]
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from environment import DEV, ROOT, prepare


def lint(python: str) -> int:
    """ruff on everything, and mypy on everything but the tests."""
    codes = [
        subprocess.run([python, "-m", "ruff", *arguments, str(ROOT)]).returncode
        for arguments in (["check"], ["format", "--check"])
    ]
    with tempfile.TemporaryDirectory() as folder:  # mypy needs a folder with the import name
        package = Path(folder, "attention_pilot")
        shutil.copytree(ROOT, package, ignore=shutil.ignore_patterns(".*", "tests", "build"))
        (package / "scripts").rename(Path(folder, "scripts"))
        mypy = [python, "-m", "mypy", "--config-file", str(ROOT / "pyproject.toml")]
        mypy += ["--cache-dir", str(DEV / "mypy"), "attention_pilot", "scripts"]
        codes.append(subprocess.run(mypy, cwd=folder).returncode)
    return max(codes)


def main() -> int:
    parser = argparse.ArgumentParser(description="Run the tests.", allow_abbrev=False)
    parser.add_argument("--lint", action="store_true", help="run ruff and mypy first")
    parser.add_argument("--this-python", action="store_true", help="install no packages")
    options, for_pytest = parser.parse_known_args()
    python, comfyui = prepare(options.this_python)
    if options.lint and lint(python):
        return 1
    # Not `python -m pytest`, which would put the repository root on the import path.
    pytest = "import sys; del sys.path[0]; import pytest; sys.exit(pytest.main())"
    cores = os.cpu_count() or 1
    workers = min(8, cores)
    # Workers whose threads outnumber the cores spend their time waiting for each other.
    threads = {"OMP_NUM_THREADS": str(cores // workers)}
    return subprocess.run(
        [python, "-c", pytest, "-n", str(workers), "--dist", "loadgroup", *for_pytest],
        cwd=ROOT,
        env=threads | dict(os.environ) | {"COMFYUI_PATH": str(comfyui)},
    ).returncode


if __name__ == "__main__":
    sys.exit(main())
