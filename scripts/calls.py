"""Single `balanced` calls in a `Session`, on the real set's activations, beside the dense peers.

A call is timed twice: waited for, so that its launching counts; and queued behind others, as in a
render. The same tensors come again in every layer and step.
"""

import itertools
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from statistics import fmean

import kernel_times
from contenders import Attend, dense_peers
from real_set import HEAD_DIM, Activations
from tables import print_head, print_row
from torch import Tensor

from attention_pilot import Layout, Session
from attention_pilot.benchmarks.timing import benchmark
from attention_pilot.core.device import wait_for
from attention_pilot.kernels.reference import head_errors

#: Wan 1.3B, MiniMax H3, LTX-2, a short clip, and Wan with 38% of references.
SHAPES = ("12x32760", "56x15120", "32x14080", "28x7800", "12x20280+12480")
#: How far along the real set's schedule the activations are.
_PROGRESS = 0.5
#: Later calls have kernels of their own to compile.
_WARM_UP = 3
#: A layer's call waits for the check of its last one, so a single layer could queue nothing.
_LAYERS = 4


@dataclass(frozen=True)
class Shape:
    heads: int
    tokens: int
    #: How many of the last tokens are references.
    references: int

    @classmethod
    def read(cls, text: str) -> "Shape":
        if not (match := re.fullmatch(r"([1-9]\d*)x([1-9]\d*)(?:\+(\d+))?", text)):
            raise ValueError(f"{text!r} is neither HEADSxTOKENS nor HEADSxTOKENS+REFERENCES")
        heads, tokens, references = map(int, match.groups("0"))
        return cls(heads, tokens + references, references)

    def __str__(self) -> str:
        last = f", the last {self.references / self.tokens:.0%} references"
        return f"{self.heads} x {self.tokens:,} x {HEAD_DIM}" + last * bool(self.references)


class Layers:
    """A session of its own, where each call is the next layer's."""

    def __init__(self, quality: str, layout: Layout) -> None:
        self._session, self._layout = Session(quality=quality, min_tokens=0), layout
        self._calls = itertools.count()

    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        step, layer = divmod(next(self._calls), _LAYERS)
        return self._session.attention(q, k, v, layer=layer, step=step, layout=self._layout)

    def account(self) -> tuple[str, str]:
        """The mean density of all its calls, dense ones too; and what computed them, and why."""
        report = self._session.report
        told = [f"{each['backend']}: {each['count']}" for each in report["calls"]]
        told += [f"{each['reason']}: {each['count']}" for each in report["kept_dense"]]
        told += [f"redone: {count}"] if (count := report["recomputed_calls"]) else []
        density = fmean(cell["density"] for cell in report["cells"]) if report["cells"] else 1
        return f"{density:.0%}", "; ".join(told)


def balanced(shape: Shape) -> dict[str, Layers]:
    first = shape.tokens - shape.references
    layout = Layout(0, first, references=((first, shape.tokens),))
    found = {"balanced": Layers("balanced", layout)}
    if shape.references:
        found["balanced, references dense"] = Layers("balanced", layout.with_dense_references())
    return found


def warmed_up(attend: Attend, qkv: list[Tensor]) -> Callable[[], Tensor]:
    def call() -> Tensor:
        out = attend(*qkv)
        wait_for(out.device)
        return out

    for _ in range(_WARM_UP):
        call()
    return call


def print_times(activations: Activations, shape: Shape) -> None:
    """The first row is the one to beat. `high` is the dense call that sparsity must beat too."""
    activations.move_to(_PROGRESS, 1, shape.heads, shape.tokens)
    ((*qkv, exact),) = activations.layers
    layers = {"high": Layers("high", Layout(0, shape.tokens))} | balanced(shape)
    of_references: dict[str, str] = {}

    def judge(name: str, out: Tensor) -> list[float]:
        if shape.references:
            errors = head_errors(*(x[:, :, -shape.references :] for x in (out, exact)))
            of_references[name] = f"{errors.mean():.4f}"
        return head_errors(out, exact).tolist()

    field = dense_peers() | layers
    results = benchmark({name: warmed_up(attend, qkv) for name, attend in field.items()}, judge)
    queued = benchmark({name: partial(x, *qkv) for name, x in field.items()}, lambda *_: [0])
    to_beat = next(iter(results))
    print_head(
        str(shape), "ms", f"Over {to_beat}", "Queued, ms", "Speed-up", "Error", "Worst head",
        "References' rows", "Memory / q", "Density", "Calls",
    )  # fmt: skip
    for name, result in results.items():
        times = []
        for each in (results, queued):
            own = each[name].milliseconds
            times += [f"{own:.3f}", f"{each[to_beat].milliseconds / own:.2f}"]
        print_row(
            name, *times, f"{result.error:.4f}",
            f"{result.worst_head:.4f}", of_references.get(name, ""),
            f"{result.peak_bytes / qkv[0].nbytes:.2f}" if result.peak_bytes else "",
            *(layers[name].account() if name in layers else ("", "")),
        )  # fmt: skip


def print_profiles(activations: Activations, shape: Shape) -> None:
    activations.move_to(_PROGRESS, 1, shape.heads, shape.tokens)
    ((*qkv, _),) = activations.layers
    for name, layer in balanced(shape).items():
        kernel_times.print_table(f"{shape}, {name}", warmed_up(layer, qkv))
        print("Density {}. {}.".format(*layer.account()))
