"""Read the benchmark's `settings` text."""

import re
from dataclasses import dataclass, fields
from typing import Any

from ...core.choices import Choice, Quality, parse
from ...session.settings import Settings

_EXAMPLE = "Auto balanced density=0.2"
#: The chart's legend has room for this many.
MOST = 12


@dataclass(frozen=True)
class Trial:
    name: str
    settings: Settings
    #: Whether it takes what is connected to the node's `pattern` input.
    with_pattern: bool


def parse_trials(text: str) -> list[Trial]:
    """One a line: a backend, a quality, perhaps `pattern`, then any `name=value`."""
    trials = []
    for number, line in enumerate(text.splitlines(), 1):
        if line := " ".join(line.partition("#")[0].split()):
            try:
                trials.append(_parse_line(line))
            except ValueError as error:
                raise ValueError(f"settings, line {number} ({line}): {error}") from None
    if not trials:
        raise ValueError(f"settings is empty. Write one setting a line, such as: {_EXAMPLE}")
    if len(trials) > MOST:
        raise ValueError(f"settings has {len(trials)} lines, and one benchmark takes {MOST}.")
    return trials


def _parse_line(line: str) -> Trial:
    head, *pairs = re.split(r"(\w+) ?=", line)
    words = head.replace(",", " ").split()
    with_pattern = [word.lower() for word in words[2:]] == ["pattern"]
    if len(words) != 2 + with_pattern:
        raise ValueError(f"Begin with a backend and a quality, such as: {_EXAMPLE}")
    backend, quality = parse(Choice, words[0]).value, parse(Quality, words[1]).value
    values: dict[str, Any] = {}
    for name, value in zip(pairs[::2], pairs[1::2], strict=True):
        if name in values:
            raise ValueError(f"{name} is given twice.")
        values[name] = _parse_value(name, value.strip(" ,"))
    shown = [backend, quality, *["pattern"] * with_pattern]
    shown += [f"{name}={value}" for name, value in values.items()]
    return Trial(" ".join(shown), Settings(backend, quality, **values), with_pattern)


def _parse_value(name: str, text: str) -> Any:
    kinds: dict[str, type] = {each.name: type(each.default) for each in fields(Settings)}
    del kinds["backend"], kinds["quality"]
    if name not in kinds:
        raise ValueError(f"Unknown input {name!r}. Choose from: {', '.join(kinds)}.")
    try:
        return kinds[name](text)
    except ValueError:
        wanted = "a whole number" if kinds[name] is int else "a number"
        raise ValueError(f"{name} must be {wanted}, not {text!r}.") from None
