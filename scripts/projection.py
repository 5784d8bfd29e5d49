"""Count what a planned call asks of an RTX card, and project its time. It needs no GPU.

    python scripts/projection.py [12x32760 ...] [--density 0.16] [--kernels]

The call is a dry run of the real code. A launch moves each of its tensors through DRAM once, unless
the launch before it left that in the L2 cache. It takes as long as its bytes or its matrix products
do, whichever is longer, so the other arithmetic and the CPU's time are left out.
"""

import argparse
import contextlib
import runpy
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any
from unittest import mock

import torch
from environment import ROOT
from step_times import ours
from tables import print_head, print_row
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

HEAD_DIM = 128
#: The smaller of the two cards'.
L2_BYTES = 48 << 20
#: The shares of their peaks that good kernels reach: in DRAM, and on the tensor cores.
OF_BANDWIDTH, OF_TENSOR_RATE = 0.85, 0.75
#: Of these arguments a kernel reads only a few rows, or nothing unless a head is redone.
SAMPLED = {
    "find_basis": "q k", "draw_sketch": "v", "measure_runs": "q", "row_errors": "features",
    "score_keys": "q", "channel_statistics": "q k v", "attend_sampled_rows": "q",
    "gather_residuals": "q out", "attend_tiles": "q k v out", "rank_by_cost": "new_k",
}  # fmt: skip
#: These it reads and writes.
IN_PLACE = {"add_fit": "out"}
#: The multiply-adds of each kernel's products in 16 bits, from its programs and its arguments.
PRODUCTS: dict[str, Callable[[int, dict[str, Any]], int]] = {
    "rank_by_cost": lambda n, x: 3 * n * x["BLOCKS"] * x["CLUSTERS"] * x["summaries"] * HEAD_DIM,
    "measure_runs": lambda n, x: x["pairs"] * x["count"] * x["keys"] * (HEAD_DIM + 32),
    "attend_sampled_rows": lambda n, x: 2 * n * x["BLOCK_M"] * x["keys_a_split"] * HEAD_DIM,
    "fit_ridge": lambda n, x: 34 * n * x["count"] * x["COLUMNS"] * HEAD_DIM,
    "add_fit": lambda n, x: 2 * n * x["ROWS"] * HEAD_DIM**2,
}
_GATHERS = ("index", "index_select", "gather")


@dataclass(frozen=True)
class Card:
    """NVIDIA's peaks, a second. 16 bits with fp32 sums run at a quarter of INT8's rate."""

    name: str
    bandwidth: float
    int8_operations: float


CARDS = (Card("RTX 4090", 1008e9, 661e12), Card("RTX 5070", 672e9, 247e12))


@dataclass(frozen=True)
class Launch:
    name: str
    dram_bytes: int
    #: As many INT8 operations as take the tensor cores equally long.
    operations: float

    def seconds(self, card: Card) -> float:
        return max(
            self.dram_bytes / (card.bandwidth * OF_BANDWIDTH),
            self.operations / (card.int8_operations * OF_TENSOR_RATE),
        )


class Recorder(TorchDispatchMode):
    """Lists torch's launches by itself, and the pack's when it is told of them."""

    def __init__(self, density: float) -> None:
        super().__init__()
        self.launches: list[Launch] = []
        self._density = density
        #: Held, so that no other tensor gets their addresses.
        self._in_l2: list[Tensor] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        out, name = func(*args, **kwargs or {}), func.overloadpacket.__name__
        if not (func.is_view or "empty" in name or name == "_unsafe_view"):
            read = out if name in _GATHERS else () if name.startswith("new_") else args
            self._add("torch", tree_leaves((read, out)), 0)
        return out

    def triton(self, kernel: Any, programs: int, *arguments: Any, **options: Any) -> None:
        name, named = kernel.__name__, dict(zip(kernel.arg_names, arguments, strict=False))
        if name == "quantise_tiles":  # it may fill only the first tiles
            filled = slice(named["seqlen_k"] * HEAD_DIM)
            named |= {key: named[key].flatten(2)[..., filled] for key in ("k8", "v8")}
        tensors = [x for key, x in named.items() if key not in SAMPLED.get(name, "").split()]
        tensors += [named[key] for key in IN_PLACE.get(name, "").split()]
        products = PRODUCTS[name](programs, named | options) if name in PRODUCTS else 0
        self._add(name, tensors, 8 * products)

    def attention(self, prepare: Any, work: Any, *arguments: Any, **options: Any) -> Any:
        """Around `engines.cuda.prepare`. Every summary is taken to be attended."""
        params, kv = prepare(work, *arguments, **options)
        call, summaries = work.call, work.blocks.bias.shape[3] if work.blocks else 0
        keys = summaries + (call.seqlen_k - summaries) * (self._density if work.blocks else 1)
        self._add("attend", [call.q, kv.k8, kv.v8, *params.operands], 4 * call.q.numel() * keys)
        return params, kv

    def _add(self, name: str, values: list[Any], operations: float) -> None:
        tensors = [x for x in values if isinstance(x, Tensor)]
        cached = {(x.data_ptr(), x.nbytes) for x in self._in_l2}
        fits = sum(x.nbytes for x in tensors) <= L2_BYTES
        moved = sum(x.nbytes for x in tensors if not (fits and (x.data_ptr(), x.nbytes) in cached))
        self.launches.append(Launch(name, moved, operations))
        self._in_l2 = tensors if fits else []


@contextlib.contextmanager
def _on_a_pretended_card(recorder: Recorder) -> Iterator[Any]:
    """Yields the RTX backend."""
    card = ours("core.device").Device("cpu", "RTX", "sm89")
    bundled, cuda = ours("backend_loader.backends.bundled"), ours("kernels.engines.cuda")
    rtx = bundled.BUNDLED[ours("kernels.engines.sm80").Sm80Engine].load(card)
    triton, prepare = bundled.Triton.load(card), partial(recorder.attention, cuda.prepare)
    with contextlib.ExitStack() as stack:
        for file in (ROOT / "kernels" / "ops").glob("[!_]*.py"):
            if hasattr(module := ours(f"kernels.ops.{file.stem}"), "launch"):
                stack.enter_context(mock.patch.object(module, "launch", recorder.triton))
        for manager in (
            mock.patch.object(cuda, "prepare", prepare),
            mock.patch.object(ours("budget.guard"), "supported", lambda *_: iter([triton])),
            ours("kernels.jit.dry_run").dry_run(),
            recorder,
        ):
            stack.enter_context(manager)
        yield rtx


def launches_of(heads: int, tokens: int, density: float | None, text: int = 0) -> list[Launch]:
    """Of a `balanced` call, whose first tokens may be text. Without a density it is dense."""
    choices, compute = ours("core.choices"), ours("budget.compute")
    q, k, v = (torch.empty(1, heads, tokens, HEAD_DIM, dtype=torch.bfloat16) for _ in "qkv")
    quality, layout = choices.Quality.BALANCED, ours("core.layout").Layout(text, tokens)
    call = ours("core.inputs").validated_inputs(q, k, v, quality=quality, layout=layout)
    context = mock.Mock(**{"health.why_disabled.return_value": None})
    context.health.record_failure.side_effect = RuntimeError("A Triton kernel's launcher failed.")
    state = ours("budget.state").LayerState()
    request = ours("budget.guard").Request(context, quality, state, on_device=tuple(choices.Choice))
    with _on_a_pretended_card(recorder := Recorder(density or 1)) as rtx:
        if density is None:
            compute.dense(request, rtx, call, heads)
        else:
            compute.planned(request, rtx, replace(call, pattern=ours("patterns").Grouped()), heads)
    return recorder.launches


def _cells(launches: list[Launch], q_bytes: int) -> list[str]:
    moved = sum(each.dram_bytes for each in launches)
    times = (1000 * sum(each.seconds(card) for each in launches) for card in CARDS)
    cells = [str(len(launches)), f"{moved / 1e6:,.0f}", f"{moved / q_bytes:.1f}"]
    return cells + [f"{time:.2f}" for time in times]


def print_table(heads: int, tokens: int, density: float, text: int, by_kernel: bool) -> None:
    planned = launches_of(heads, tokens, density, text)
    names = dict.fromkeys(each.name for each in planned if by_kernel)
    rows = {name: [each for each in planned if each.name == name] for name in names}
    rows["Around the attention kernel"] = [each for each in planned if each.name != "attend"]
    rows |= {f"The call, at {density:.0%}": planned, "Dense": launches_of(heads, tokens, None)}
    print_head(
        f"{heads} x {tokens:,} x {HEAD_DIM}", "Launches", "DRAM, MB", "DRAM / q",
        *(f"{card.name}, projected ms" for card in CARDS),
    )  # fmt: skip
    for name, launches in rows.items():
        print_row(name, *_cells(launches, 2 * heads * tokens * HEAD_DIM))


def shape(text: str) -> tuple[int, int]:
    heads, tokens = map(int, text.split("x"))
    if min(heads, tokens) < 1:
        raise ValueError(text)
    return heads, tokens


@torch.no_grad()
def main(arguments: list[str] | None = None) -> None:
    runpy.run_path(str(ROOT / "standalone.py"))["load_package"]()
    parser = argparse.ArgumentParser(description="Project a planned call's time on RTX cards.")
    shapes = [(12, 32_760), (56, 15_120), (28, 7800)]
    parser.add_argument("shapes", nargs="*", type=shape, default=shapes, metavar="HEADSxTOKENS")
    parser.add_argument("--density", type=float, default=0.16)
    parser.add_argument("--text", type=int, default=0, help="how many tokens are always dense")
    parser.add_argument("--kernels", action="store_true", help="add a row for each kernel")
    options = parser.parse_args(arguments)
    if not 0 < options.density <= 1:
        parser.error("--density takes a share above 0, and at most 1")
    for heads, tokens in options.shapes:
        print_table(heads, tokens, options.density, options.text, options.kernels)


if __name__ == "__main__":
    main()
