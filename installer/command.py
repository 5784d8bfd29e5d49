"""The command line of `install.py`."""

import argparse
import re
import traceback

from ..backend_loader.backends.bundled import Triton
from ..backend_loader.install_hints import shared_triton_would_harm
from ..core.device import Device, local_devices
from . import doctor, packages
from .build import build
from .console import forgive_encoding
from .pip import Refused


def main(arguments: list[str] | None = None) -> int:
    forgive_encoding()
    parser = argparse.ArgumentParser(
        prog="install.py",
        description="Builds this GPU's kernels and tests every backend. "
        "On Windows it first fetches Triton for the pack's own use, if there is none. "
        "It adds packages to Python only when asked, and never replaces torch.",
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
    parser.add_argument(
        "--arch",
        action="append",
        default=[],
        type=_absent_gpu,
        help="build for an NVIDIA GPU that is not here, such as sm89",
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
    built = False
    try:
        built = build(options.arch or local_devices())
        print("Testing the backends...\n")
        print(doctor.render(doctor.examine(), options.traceback))
    except Exception:  # the node works without this step, so the Manager must not see a failure
        traceback.print_exc()
        print("The check above failed. The node tests its backends again when it runs.")
    if not succeeded:
        print("\nAn installation failed: its output is above.")
    return 0 if succeeded and (built or not options.arch) else 1


def _absent_gpu(arch: str) -> Device:
    if not re.fullmatch(r"sm\d+", arch) or not Triton.supports(gpu := Device("cpu", "GPU", arch)):
        raise argparse.ArgumentTypeError(f"{arch!r} is not sm80 or newer, written as sm89")
    return gpu


def _install(options: argparse.Namespace) -> bool:
    """Whether all that the user asked for succeeded."""
    gpus = [device for device in local_devices() if device.is_gpu]
    named = [packages.named_by_user(spec, gpus) for spec in options.add]
    results = [packages.install_from_pypi(gpus, options.dry_run)] if options.install else []
    results += [installation.run(options.dry_run) for installation in named]
    shared_is_coming = options.dry_run and options.install and not shared_triton_would_harm()
    if not shared_is_coming and (triton := packages.own_triton(options.arch or gpus)):
        try:
            triton.run(options.dry_run)  # if it fails, the report says what is missing
        except Refused as refusal:
            print(f"Triton could not be fetched. {refusal}")
    elif options.dry_run and not results:
        print("Nothing would be installed: that takes --install or --add.")
    return all(results)
