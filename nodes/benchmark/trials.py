"""Read the benchmark's `settings` text."""

import re
from dataclasses import dataclass, fields
from typing import Any

from ...core.choices import Choice, Quality, parse
from ...session.settings import Settings

_EXAMPLE = "Auto balanced density=0.2"
#: The chart's legend has room for this many.
MOST = 12
#: A density or a pattern keeps the first steps and the references dense anyway.
_OF_THE_BUDGET = ("dense_start", "dense_references")
_SCHEDULE = ("sparse_start", "sparse_end", "dense_layers", "min_tokens", *_OF_THE_BUDGET)
_SWITCH = {"true": True, "on": True, "1": True, "false": False, "off": False, "0": False}


@dataclass(frozen=True)
class Trial:
    name: str
    settings: Settings
    #: Whether it takes what is connected to the node's `pattern` input.
    with_pattern: bool

    @property
    def may_be_sparse(self) -> bool:
        return self.with_pattern or self.settings.allows_sparsity


def parse_trials(text: str) -> list[Trial]:
    """One a line: a backend, a quality, perhaps `pattern`, then any `name=value`."""
    trials = []
    for number, line in enumerate(text.splitlines(), 1):
        if line := " ".join(line.partition("#")[0].split()):
            try:
                trials.append(_parse_line(line))
            except ValueError as error:
                raise ValueError(f"settings, line {number} ({line[:80]}): {error}") from None
    if not trials:
        raise ValueError(f"settings is empty. Write one setting a line, such as: {_EXAMPLE}")
    if len(trials) > MOST:
        raise ValueError(f"settings has {len(trials)} lines, and one benchmark takes {MOST}.")
    return trials


def check_pattern(trials: list[Trial], is_connected: bool) -> None:
    wanting = [trial.name for trial in trials if trial.with_pattern]
    if wanting and not is_connected:
        raise ValueError(f"'{wanting[0]}' asks for a pattern, and none is connected.")
    if is_connected and not wanting:
        raise ValueError(
            "A pattern is connected, and no line of settings uses it. "
            "Add a line such as: Auto high pattern"
        )


def _parse_line(line: str) -> Trial:
    head, *pairs = re.split(r"\b(\w+) ?=", line.lower())
    if any("pattern" in re.findall(r"\w+", part) for part in pairs):
        raise ValueError("Put the word pattern right after the quality: Auto high pattern")
    words = head.replace(",", " ").split()
    with_pattern = words[2:] == ["pattern"]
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
    trial = Trial(" ".join(shown), Settings(backend, quality, **values), with_pattern)
    if with_pattern and trial.settings.density:
        raise ValueError("density would be ignored, since the pattern sets its own. Remove one.")
    if not trial.may_be_sparse and (ignored := [name for name in _SCHEDULE if name in values]):
        raise ValueError(
            f"{ignored[0]} would be ignored, since this line is never sparse. Remove it, or give "
            "a density between 0 and 1."
        )
    is_set = with_pattern or trial.settings.density
    if is_set and (ignored := [name for name in _OF_THE_BUDGET if name in values]):
        raise ValueError(
            f"{ignored[0]} would be ignored, since a density or a pattern always keeps the first "
            "steps and the references dense. Remove it."
        )
    return trial


def _parse_value(name: str, text: str) -> Any:
    kinds: dict[str, type] = {each.name: type(each.default) for each in fields(Settings)}
    del kinds["backend"], kinds["quality"]
    if name not in kinds:
        raise ValueError(f"Unknown input {name!r}. Choose from: {', '.join(kinds)}.")
    try:
        return _SWITCH[text] if kinds[name] is bool else kinds[name](text)
    except (KeyError, ValueError):
        wanted = {bool: "true or false", int: "a whole number"}.get(kinds[name], "a number")
        raise ValueError(f"{name} must be {wanted}, not {text!r}.") from None
