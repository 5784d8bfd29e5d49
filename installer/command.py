"""The command line of `install.py`."""

import argparse
import traceback

from ..core.device import local_devices
from . import doctor, packages
from .build import build
from .console import forgive_encoding
from .pip import Refused


def main(arguments: list[str] | None = None) -> int:
    forgive_encoding()
    parser = argparse.ArgumentParser(
        prog="install.py",
        description="Builds this GPU's kernels and tests every backend. "
        "It installs packages only when asked, and never replaces torch.",
    )
    parser.add_argument(
        "--install",
        action="store_true",
        help="add what PyPI has for this machine: Triton, Sage 1, FlashAttention 4",
    )
    parser.add_argument(
        "--add",
        action="append",
        default=[],
        metavar="SPEC",
        help="install a wheel, or compile a source folder or requirement for this GPU",
    )
    parser.add_argument("--dry-run", action="store_true", help="print the commands and stop")
    parser.add_argument("--traceback", action="store_true", help="print each failure in full")
    options = parser.parse_args(arguments)

    try:
        succeeded = _install(options)
    except Refused as refusal:
        print(f"Nothing was installed. {refusal}")
        return 1
    if options.dry_run:
        return 0
    try:
        build(local_devices())
        print("Testing the backends...\n")
        print(doctor.render(doctor.examine(), options.traceback))
    except Exception:  # the node works without this step, so the Manager must not see a failure
        traceback.print_exc()
        print("The check above failed. The node tests its backends again when it runs.")
    if not succeeded:
        print("\nAn installation failed: its output is above.")
    return 0 if succeeded else 1


def _install(options: argparse.Namespace) -> bool:
    if not options.install and not options.add:
        if options.dry_run:
            print("Nothing would be installed: that takes --install or --add.")
        return True
    gpus = [device for device in local_devices() if device.is_gpu]
    named = [packages.named_by_user(spec, gpus) for spec in options.add]
    installations = [*(packages.from_pypi(gpus) if options.install else []), *named]
    results = [installation.run(options.dry_run) for installation in installations]
    return all(results)
