"""FastVideo's mask strategies: a sliding-tile window for each step, layer and head."""

import re
from dataclasses import dataclass

from ..patterns.checks import checked_triple
from ..patterns.tiling import Triple
from .reading import File, about, read_json

_KEY = re.compile(r"(\d{1,6})_(\d{1,6})_(\d{1,6})")
#: FastVideo's canvases, in tiles. A file does not say which it was searched on.
_CANVASES = ((5, 6, 10), (6, 6, 6), (3, 6, 10))
_WHOLE_AXIS = 1 << 20


@dataclass(frozen=True, repr=False)
class Strategy:
    steps: int
    layers: int
    heads: int
    _windows: tuple[Triple, ...]

    def windows(self, step: int, layer: int, steps: int | None = None) -> tuple[Triple, ...]:
        """`SlidingTile`'s `window`. A run of other `steps` is stretched over the file's."""
        steps = steps or self.steps
        if not (0 <= step < steps and 0 <= layer < self.layers):
            raise ValueError(
                f"There is no step {step} of {steps}, or no layer {layer} of {self.layers}."
            )
        first = (step * self.steps // steps * self.layers + layer) * self.heads
        return self._windows[first : first + self.heads]


def load_strategy(file: File) -> Strategy:
    """Read {"step_layer_head": [frames, rows, columns], ...}.

    A window that spans an axis of the file's canvas will span that axis on any grid.
    """
    with about(file) as path:
        entries = read_json(path)
        if not isinstance(entries, dict) or not entries:
            raise ValueError('It is no strategy, which has entries such as "0_0_0": [3, 3, 3].')
        table = {}
        for key, window in entries.items():
            if (match := _KEY.fullmatch(key)) is None:
                raise ValueError(f"It is no strategy: {key[:40]!r} is not step_layer_head.")
            numbers = tuple(map(int, match.groups()))
            if numbers in table:  # as "0_1_2" and "0_01_2"
                raise ValueError(f"It has the key {key[:40]!r} more than once.")
            table[numbers] = checked_triple(f"Window {key}", window, limited=False)
        steps, layers, heads = (max(axis) + 1 for axis in zip(*table, strict=True))
        windows = []
        for number in range(steps * layers * heads):
            place = (number // (layers * heads), number // heads % layers, number % heads)
            if place not in table:
                raise ValueError(
                    "It lacks the window of step {}, layer {}, head {}.".format(*place)
                )
            windows.append(table[place])
    distinct = set(windows)
    canvas = tuple(map(max, zip(*distinct, strict=True)))
    if canvas in _CANVASES:
        widened = {window: _widened(window, canvas) for window in distinct}
        windows = [widened[window] for window in windows]
    return Strategy(steps, layers, heads, tuple(windows))


def _widened(window: Triple, canvas: tuple[int, ...]) -> Triple:
    t, h, w = (
        _WHOLE_AXIS if side | 1 >= whole else side
        for side, whole in zip(window, canvas, strict=True)
    )
    return t, h, w
