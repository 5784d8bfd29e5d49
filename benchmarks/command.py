"""`python -m attention_pilot bench`."""

import argparse
import json
from collections.abc import Callable, Iterator
from dataclasses import asdict
from functools import partial
from pathlib import Path

import torch

from ..backend_loader.backends.bundled import Triton
from ..core.device import local_devices
from . import methods, suites
from .suites import SHAPES, Table
from .summary import summary

_BY_SHAPE = {
    "dense": suites.dense,
    "sparse": suites.sparse,
    "top-k": suites.top_k,
    "padding": suites.padding,
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--suites",
        nargs="*",
        choices=[*_BY_SHAPE, "scaling", "methods"],
        default=["dense", "sparse"],
    )
    parser.add_argument("--shapes", nargs="+", choices=list(SHAPES), default=["small", "large"])
    parser.add_argument("--real-set", metavar="FILE", help="what record_real_set.py wrote")
    parser.add_argument("--json", metavar="FILE", help="also write the results to this file")


def run(options: argparse.Namespace) -> int:
    device = local_devices()[0]
    if options.real_set and not Path(options.real_set).is_file():
        print(f"There is no file {options.real_set}.")
        return 1
    if not device.is_gpu:
        print("The benchmark needs an NVIDIA or AMD GPU, and torch sees none.")
        return 1
    setting = f"{device}, torch {torch.__version__}, Triton {Triton.version()}"
    print(f"{setting}. Whole calls from bf16, batch 1.")
    tables = []
    for suite in _chosen(options):
        try:
            for table in suite():
                print(render(table), flush=True)
                tables.append(table)
        except torch.OutOfMemoryError:
            print("\nOne shape is left out: it does not fit in this GPU's memory.")
        if options.json:
            results = {"setting": setting, "tables": list(map(asdict, tables))}
            Path(options.json).write_text(json.dumps(results))
    if any(table.ours for table in tables):
        print(f"\nTo paste into a bug report:\n\n{summary(device, tables)}")
    return 0


def render(table: Table) -> str:
    """Markdown. The ratio is each row's time over the first row's."""
    lines = [
        "",
        f"| {table.title} | ms | Ratio | Error | Worst head | Memory / q |",
        "|---" * 6 + "|",
    ]
    first = next(iter(table.results.values()), None)
    for name, result in table.results.items():
        assert first is not None
        ratio, memory = result.milliseconds / first.milliseconds, result.peak_bytes / table.q_bytes
        lines.append(
            f"| {name} | {result.milliseconds:.4g} | {ratio:.2f} "
            f"| {result.error:.4f} | {result.worst_head:.4f} | {memory:.2f} |"
        )
    return "\n".join(lines)


def _chosen(options: argparse.Namespace) -> Iterator[Callable[[], Iterator[Table]]]:
    for name in options.suites:
        if name in _BY_SHAPE:
            yield from (partial(_BY_SHAPE[name], shape) for shape in options.shapes)
        elif name == "methods":
            yield from (methods.overhead, methods.peers)
        else:
            yield suites.scaling
    if options.real_set:
        for dim in (64, 128):
            yield partial(suites.real, options.real_set, dim)
            yield partial(suites.real_sparse, options.real_set, dim)
