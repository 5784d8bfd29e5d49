"""Draw time against difference. Pillow comes with ComfyUI, and a plotting library does not."""

import functools
import math
import textwrap
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont, ImageOps

from .results import Results, Row

WIDTH = 1000
_MARGIN, _LEFT, _RIGHT, _TOP, _BOTTOM = 24, 140, 960, 128, 430
#: The node shows the chart at a little over half its size, where this type is as large as its own.
_TYPE, _LINE = 24, 31
_RADIUS = 17
#: Pillow does not smooth shapes, so they are drawn at this scale and reduced.
_SCALE = 2
_INK, _FAINT, _GRID, _UNRANKED = "#1f2430", "#5f6775", "#e3e6eb", "#9aa1ad"
STOCK_COLOUR, FLOOR_COLOUR, TRIAL_COLOUR, _BAND = "#4b5563", "#b45309", "#1d4ed8", "#fdf0d9"

Point = tuple[float, float]


class _Sheet:
    """It grows downwards with its text."""

    def __init__(self) -> None:
        self.image = Image.new("RGB", (WIDTH * _SCALE, 1200 * _SCALE), "white")
        self._draw = ImageDraw.Draw(self.image)

    def text(
        self, at: Point, text: str, colour: str = _INK, anchor: str = "lm", size: int = _TYPE
    ) -> None:
        self._draw.text((at[0] * _SCALE, at[1] * _SCALE), text, colour, _font(size), anchor)

    def paragraph(self, at: Point, text: str, room: int, colour: str) -> float:
        """Wraps the text. Returns the height at which a further line would stand."""
        x, y = at
        for line in wrap(text, room):
            if (y + 4 * _LINE) * _SCALE > self.image.height:
                self.image = ImageOps.expand(self.image, (0, 0, 0, 600 * _SCALE), "white")
                self._draw = ImageDraw.Draw(self.image)
            self.text((x, y), line, colour)
            y += _LINE
        return y

    def line(self, start: Point, end: Point, colour: str, width: int = 1) -> None:
        self._draw.line([value * _SCALE for value in (*start, *end)], colour, width * _SCALE)

    def box(self, corner: Point, opposite: Point, colour: str) -> None:
        self._draw.rectangle([value * _SCALE for value in (*corner, *opposite)], colour)

    def disc(self, at: Point, radius: float, colour: str) -> None:
        corners = (at[0] - radius, at[1] - radius, at[0] + radius, at[1] + radius)
        self._draw.ellipse([value * _SCALE for value in corners], colour)

    def badge(self, at: Point, number: int, colour: str) -> None:
        self.disc(at, _RADIUS, colour)
        self.text(at, str(number), "white", "mm", 22)


@dataclass(frozen=True)
class _Axes:
    seconds: list[float]
    differences: list[float]

    def place(self, seconds: float, difference: float) -> Point:
        x = _LEFT + (_RIGHT - _LEFT) * seconds / self.seconds[-1]
        return x, _BOTTOM - (_BOTTOM - _TOP) * difference / self.differences[-1]


def chart(results: Results) -> torch.Tensor:
    """A ComfyUI image: [1, height, width, 3], from 0 to 1."""
    colours = [STOCK_COLOUR, FLOOR_COLOUR]
    colours += [_UNRANKED if row.not_applied else TRIAL_COLOUR for row in results.trials]
    plotted = {
        index: row
        for index, row in enumerate(results.rows)
        if math.isfinite(row.difference) and not row.not_applied
    }
    axes = _Axes(
        ticks(max(row.seconds for row in results.rows)),
        ticks(max((row.difference for row in plotted.values()), default=0)),
    )
    sheet = _Sheet()
    sheet.text((_MARGIN, 38), results.verdict(), size=30)
    _draw_axes(sheet, axes, results.floor.difference)
    _draw_points(sheet, axes, plotted, colours)
    height = round(_draw_legend(sheet, results, colours))
    image = sheet.image.reduce(_SCALE).crop((0, 0, WIDTH, height))
    return torch.from_numpy(np.array(image))[None] / 255


def wrap(text: str, room: int) -> list[str]:
    """Lines of at most this width. A word is broken only if it is wider."""
    for letters in range(max(1, min(len(text), room // 4)), 0, -1):
        lines = textwrap.wrap(text, letters, break_on_hyphens=False)
        if all(_font(_TYPE).getlength(line) <= room * _SCALE for line in lines):
            break
    return lines


@functools.cache
def _font(size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    return ImageFont.load_default(size * _SCALE)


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
        sheet.text((x, _BOTTOM + 24), f"{seconds:g}", _FAINT, "mm")
    for difference in axes.differences:
        y = axes.place(0, difference)[1]
        sheet.line((_LEFT, y), (_RIGHT, y), _GRID if difference else _FAINT)
        sheet.text((_LEFT - 12, y), f"{difference:g}", _FAINT, "rm")
    sheet.text((_MARGIN, 88), "Difference from the stock latent")
    sheet.text((_RIGHT, 88), "Lower left is better", _FAINT, "rm")
    sheet.text(((_LEFT + _RIGHT) / 2, _BOTTOM + 60), "Seconds of sampling", anchor="mm")
    if math.isfinite(floor):
        sheet.line((_LEFT, level), (_RIGHT, level), FLOOR_COLOUR, 2)
        sheet.text((_LEFT + 8, level - 18), "Floor", FLOOR_COLOUR)


def _draw_points(sheet: _Sheet, axes: _Axes, rows: dict[int, Row], colours: list[str]) -> None:
    """A dot for each row, and its number at the nearest free place."""
    points = {index: axes.place(row.seconds, row.difference) for index, row in rows.items()}
    badges: dict[int, Point] = {}
    for index, point in points.items():
        badges[index] = _free_place(point, [*points.values(), *badges.values()])
        sheet.line(point, badges[index], colours[index])
    for index, point in points.items():
        sheet.disc(point, 7, colours[index])
        sheet.badge(badges[index], index + 1, colours[index])


def _free_place(point: Point, taken: list[Point]) -> Point:
    for distance in range(40, 300, 38):
        for degrees in (90, 45, 135, 0, 180, 315, 225, 270):
            angle = math.radians(degrees)
            x, y = point[0] + distance * math.cos(angle), point[1] - distance * math.sin(angle)
            inside = _LEFT + _RADIUS < x < _RIGHT + _RADIUS and _TOP < y < _BOTTOM - _RADIUS
            if inside and all(math.dist((x, y), other) > 2 * _RADIUS + 2 for other in taken):
                return x, y
    return point


def _draw_legend(sheet: _Sheet, results: Results, colours: list[str]) -> float:
    """Returns where it ends."""
    columns, y = (675, 815, _RIGHT + 10), _BOTTOM + 112.0
    for x, title in zip(columns, ("Seconds", "Speed-up", "Difference"), strict=True):
        sheet.text((x, y), title, _FAINT, "rm")
    y += _LINE
    for number, (row, colour) in enumerate(zip(results.rows, colours, strict=True), 1):
        y += 8
        sheet.badge((_MARGIN + _RADIUS, y), number, colour)
        for x, figure in zip(columns, results.figures(row), strict=True):
            sheet.text((x, y), figure, anchor="rm")
        y = sheet.paragraph((70, y), row.name, 500, _FAINT if row.not_applied else _INK)
        if row.remark:
            y = sheet.paragraph((70, y), row.remark, _RIGHT - 70, FLOOR_COLOUR)
    for failure in results.failures:
        y = sheet.paragraph((_MARGIN, y + 8), failure, _RIGHT - _MARGIN, FLOOR_COLOUR)
    return sheet.paragraph((_MARGIN, y + 14), results.small_print(), _RIGHT - _MARGIN, _FAINT)
