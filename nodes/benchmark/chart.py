"""Draw time against difference. Pillow comes with ComfyUI, and a plotting library does not."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont

from .results import Results, Row

WIDTH = 1000
_LEFT, _RIGHT, _TOP, _BOTTOM = 120, 950, 110, 500
_LEGEND_TOP, _LINE = 600, 34
_RADIUS = 14
#: Pillow does not smooth shapes, so they are drawn at this scale and reduced.
_SCALE = 2
_INK, _FAINT, _GRID = "#1f2430", "#5f6775", "#e3e6eb"
STOCK_COLOUR, FLOOR_COLOUR, TRIAL_COLOUR, _BAND = "#4b5563", "#b45309", "#1d4ed8", "#fdf0d9"

Point = tuple[float, float]


class _Sheet:
    def __init__(self, height: int) -> None:
        self.image = Image.new("RGB", (WIDTH * _SCALE, height * _SCALE), "white")
        self._draw = ImageDraw.Draw(self.image)

    def text(
        self, at: Point, text: str, size: int = 18, colour: str = _INK, anchor: str = "lm",
        room: int = WIDTH,
    ) -> None:  # fmt: skip
        font = ImageFont.load_default(size * _SCALE)
        while font.getlength(text) > room * _SCALE:
            text = text[:-4] + "..."
        self._draw.text((at[0] * _SCALE, at[1] * _SCALE), text, colour, font, anchor)

    def line(self, start: Point, end: Point, colour: str, width: int = 1) -> None:
        self._draw.line([value * _SCALE for value in (*start, *end)], colour, width * _SCALE)

    def box(self, corner: Point, opposite: Point, colour: str) -> None:
        self._draw.rectangle([value * _SCALE for value in (*corner, *opposite)], colour)

    def disc(self, at: Point, radius: float, colour: str) -> None:
        corners = (at[0] - radius, at[1] - radius, at[0] + radius, at[1] + radius)
        self._draw.ellipse([value * _SCALE for value in corners], colour)

    def badge(self, at: Point, number: int, colour: str) -> None:
        self.disc(at, _RADIUS, colour)
        self.text(at, str(number), 17, "white", "mm")


@dataclass(frozen=True)
class _Axes:
    seconds: list[float]
    differences: list[float]

    def place(self, seconds: float, difference: float) -> Point:
        x = _LEFT + (_RIGHT - _LEFT) * seconds / self.seconds[-1]
        return x, _BOTTOM - (_BOTTOM - _TOP) * difference / self.differences[-1]


def chart(results: Results) -> torch.Tensor:
    """A ComfyUI image: [1, height, width, 3], from 0 to 1."""
    rows = results.rows
    colours = [STOCK_COLOUR, FLOOR_COLOUR] + [TRIAL_COLOUR] * len(results.trials)
    finite = [row.difference for row in rows if math.isfinite(row.difference)]
    axes = _Axes(ticks(max(row.seconds for row in rows)), ticks(max(finite, default=0)))
    sheet = _Sheet(_LEGEND_TOP + _LINE * (len(rows) + 1))
    sheet.text((30, 36), "Time against difference: lower left is better", 26)
    sheet.text((_RIGHT, 80), results.conditions, 16, _FAINT, "rm", room=480)
    _draw_axes(sheet, axes, results.floor.difference)
    _draw_points(sheet, axes, rows, colours)
    _draw_legend(sheet, results, colours)
    return torch.from_numpy(np.array(sheet.image.reduce(_SCALE)))[None] / 255


def ticks(largest: float) -> list[float]:
    """Round values from 0 to a little beyond `largest`."""
    reach = 1.1 * largest or 1.0
    power = 10.0 ** math.floor(math.log10(reach / 6))
    step = next(power * each for each in (1, 2, 5, 10, 20) if 6 * power * each >= reach)
    return [step * index for index in range(math.ceil(reach / step) + 1)]


def _draw_axes(sheet: _Sheet, axes: _Axes, floor: float) -> None:
    level = axes.place(0, floor)[1]
    if math.isfinite(floor):
        sheet.box((_LEFT, level), (_RIGHT, _BOTTOM), _BAND)
    for seconds in axes.seconds:
        x = axes.place(seconds, 0)[0]
        sheet.line((x, _TOP), (x, _BOTTOM), _GRID)
        sheet.text((x, _BOTTOM + 22), f"{seconds:g}", 16, _FAINT, "mm")
    for difference in axes.differences:
        y = axes.place(0, difference)[1]
        sheet.line((_LEFT, y), (_RIGHT, y), _GRID if difference else _FAINT)
        sheet.text((_LEFT - 12, y), f"{difference:g}", 16, _FAINT, "rm")
    sheet.text((30, 80), "Difference from the stock latent")
    sheet.text(((_LEFT + _RIGHT) / 2, _BOTTOM + 54), "Seconds of sampling", anchor="mm")
    if math.isfinite(floor):
        sheet.line((_LEFT, level), (_RIGHT, level), FLOOR_COLOUR, 2)
        sheet.text((_LEFT + 8, level - 14), "Floor: another exact kernel", 16, FLOOR_COLOUR)


def _draw_points(sheet: _Sheet, axes: _Axes, rows: list[Row], colours: list[str]) -> None:
    """A dot for each row, and its number at the nearest free place."""
    points = {
        index: axes.place(row.seconds, row.difference)
        for index, row in enumerate(rows)
        if math.isfinite(row.difference)
    }
    badges: dict[int, Point] = {}
    for index, point in points.items():
        badges[index] = _free_place(point, [*points.values(), *badges.values()])
        sheet.line(point, badges[index], colours[index])
    for index, point in points.items():
        sheet.disc(point, 6, colours[index])
        sheet.badge(badges[index], index + 1, colours[index])


def _free_place(point: Point, taken: list[Point]) -> Point:
    for distance in range(34, 300, 32):
        for degrees in (90, 45, 135, 0, 180, 315, 225, 270):
            angle = math.radians(degrees)
            x, y = point[0] + distance * math.cos(angle), point[1] - distance * math.sin(angle)
            inside = _LEFT + _RADIUS < x < _RIGHT + _RADIUS and _TOP < y < _BOTTOM - _RADIUS
            if inside and all(math.dist((x, y), other) > 2 * _RADIUS + 2 for other in taken):
                return x, y
    return point


def _draw_legend(sheet: _Sheet, results: Results, colours: list[str]) -> None:
    columns = (720, 830, _RIGHT)
    for x, title in zip(columns, ("Seconds", "Speed-up", "Difference"), strict=True):
        sheet.text((x, _LEGEND_TOP), title, 16, _FAINT, "rm")
    for number, (row, colour) in enumerate(zip(results.rows, colours, strict=True), 1):
        y = _LEGEND_TOP + _LINE * number
        sheet.badge((44, y), number, colour)
        sheet.text((70, y), row.name, room=490 if row.fell_back else 560)
        if row.fell_back:
            sheet.text((640, y), "fell back", 16, FLOOR_COLOUR, "rm")
        for x, figure in zip(columns, results.figures(row), strict=True):
            sheet.text((x, y), figure, anchor="rm")
