"""The `doctor`, `link` and `bench` commands."""

import argparse
import json
from pathlib import Path

from .benchmarks import command as bench
from .installer import doctor
from .installer.console import forgive_encoding
from .installer.link import link


def main(arguments: list[str] | None = None) -> int:
    forgive_encoding()
    parser = argparse.ArgumentParser(prog="python -m attention_pilot")
    commands = parser.add_subparsers(dest="command", required=True)
    examine = commands.add_parser("doctor", help="test every backend, and say how to fix each")
    examine.add_argument("--json", action="store_true", help="print the report as JSON")
    examine.add_argument("--traceback", action="store_true", help="print each failure in full")
    linking = commands.add_parser("link", help="make ComfyUI load this pip-installed pack")
    linking.add_argument("comfyui", type=Path, help="the folder that holds custom_nodes")
    bench.add_arguments(
        commands.add_parser("bench", help="time the kernels beside installed peers")
    )
    options = parser.parse_args(arguments)
    if options.command == "bench":
        return bench.run(options)
    if options.command == "link":
        return _link(options.comfyui)
    report = doctor.examine()
    print(
        json.dumps(report, indent=2) if options.json else doctor.render(report, options.traceback)
    )
    return 0


def _link(comfyui: Path) -> int:
    try:
        print(f"Linked as {link(comfyui)}. Restart ComfyUI.")
    except (ValueError, OSError) as error:
        print(f"Not linked: {error}")
        return 1
    return 0
