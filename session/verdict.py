"""What a run came to, in an artist's words. The console and the box on the node both show these."""

import itertools
import logging
import re
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from typing import Any

from ..backend_loader.backends.pytorch import Chunked, Fused
from ..budget.attend import TOO_SHORT_TO_GAIN, WOULD_NOT_PAY
from ..core.choices import Quality
from ..dispatch.context import HOST
from ..dispatch.verify import HIGHER_PRECISION
from .settings import (
    ALWAYS_DENSE,
    BELOW_MIN_TOKENS,
    IN_DENSE_LAYERS,
    OUTSIDE_THE_WINDOW,
    REQUIRED_BY_THE_MODEL,
)

#: A report, as docs/report.md describes it.
Data = dict[str, Any]
OnReport = Callable[[Data], None]

GOOD, NEUTRAL, WARN = "good", "neutral", "warn"
TOO_SHORT = "Calls too short to gain"
#: A speed-up is an estimate, so it has to be this far from 1 to be told.
_NOISE = 1.03
#: Below this share of the model's time, there is little to gain in attention.
SMALL_SHARE = 0.25
_WHY_DENSE = {
    BELOW_MIN_TOKENS: "this picture has {tokens:,} tokens, and sparsity starts at {min_tokens:,} "
    "(min_tokens)",
    OUTSIDE_THE_WINDOW: "no step of this sampler lies between sparse_start and sparse_end",
    IN_DENSE_LAYERS: "dense_layers covers every layer",
    ALWAYS_DENSE: "this model's attention cannot be made sparse",
    WOULD_NOT_PAY: "within the error that {quality} allows, sparsity would save no time here",
    REQUIRED_BY_THE_MODEL: "this model requires exact attention",
    TOO_SHORT_TO_GAIN: "attention is too quick here for sparsity to save time",
}

_log = logging.getLogger("attention_pilot")


@dataclass(frozen=True)
class Subject:
    """Whose run it was, by the names that the user knows."""

    node: str = "Attention Pilot"
    model: str | None = None


def announce(report: Data, subject: Subject, on_report: OnReport | None = None) -> None:
    """Log a closed session's report, the verdict first, and pass it on with its subject."""
    told, steps = report["verdict"], report["sampled_steps"]
    about = subject.node + (f" on {subject.model}" if subject.model else "")
    if len(steps) < report["steps"]:
        about += f", {step_numbers(steps, report['steps'])}"
    lines = [f"{about}: {told['headline']}", *(f"  {line['text']}" for line in told["lines"])]
    level = logging.WARNING if told["tone"] == WARN else logging.INFO
    _log.log(level, "%s", "\n".join([*lines, report["summary"]]))
    if on_report is not None:
        on_report(report | {"subject": asdict(subject)})


def verdict(data: Data) -> Data:
    """The report's `verdict`. Its own words are ASCII, which any console can print."""
    gain = None if data["unapplied"] else _gain(data["time"])
    tone, headline = _headline(data, gain)
    lines = [(WARN, text) for text in data["warnings"] if text != headline]
    for fallback in data["longest_calls"]["fallbacks"]:
        if fallback.partition(": ")[2] not in headline:
            lines.append((WARN, f"{fallback.rstrip('.')}."))
    if data["calls"]:
        lines += _account(data, headline, gain)
    routine = (TOO_SHORT, HIGHER_PRECISION)
    lines += [(NEUTRAL, event) for event in data["events"] if not event.startswith(routine)]
    return {
        "tone": WARN if any(each == WARN for each, _ in lines) else tone,
        "headline": headline,
        "lines": [{"tone": each, "text": text} for each, text in lines],
        "speedup": gain and gain[0],
        "saved_seconds": gain and gain[1],
    }


def _gain(time: Data | None) -> tuple[float, float] | None:
    """The speed-up of sampling and the seconds saved, after the cost of compiling and timing."""
    if time is None or time["saved_seconds"] is None:
        return None
    took = time["model_seconds"] + time["measuring_seconds"]
    saved = time["saved_seconds"] - time["measuring_seconds"]
    return (took + saved) / took, saved


def _headline(data: Data, gain: tuple[float, float] | None) -> tuple[str, str]:
    if not data["finished"]:
        return NEUTRAL, "Stopped early."
    if data["unapplied"]:
        return WARN, data["unapplied"][0]
    if not data["calls"]:
        return WARN, "Nothing gained: no attention call reached this node."
    if gain is None and (data["sparse_steps"] or not data["longest_calls"]["on_host"]):
        return NEUTRAL, f"Ran on {_backend(data)}. The speed-up was not measured."
    if gain is not None:
        (speedup, saved), next_time = gain, data["time"]["step_speedup"]
        if speedup >= _NOISE:
            return GOOD, f"{_times(speedup)} faster, {_duration(saved)} saved."
        if next_time >= _NOISE:
            return (
                NEUTRAL,
                f"Nothing gained yet. The next run should be {_times(next_time)} faster.",
            )
        if next_time <= 1 / _NOISE:
            return WARN, f"{_times(1 / speedup)} slower, {_duration(-saved)} lost."
    return NEUTRAL, f"Nothing gained: {why_dense(data) or _why_no_faster(data)}."


def why_dense(data: Data) -> str | None:
    """Why the settings allowed sparsity and no call had any. Cross-attention is no part of it."""
    longest = data["longest_calls"]
    reasons = [each["reason"] for each in longest["kept_dense"]]
    if data["sparse_steps"] or not reasons:
        return None
    # These two are meant to keep some calls dense, so they are the cause only if nothing else is.
    reason = min(reasons, key=lambda each: (each == OUTSIDE_THE_WINDOW, each == IN_DENSE_LAYERS))
    if reason not in _WHY_DENSE:
        return str(reason)
    return _WHY_DENSE[reason].format(tokens=longest["tokens"], **data)


def _why_no_faster(data: Data) -> str:
    if data["longest_calls"]["on_host"] and not data["sparse_steps"]:
        return f"nothing here is faster than {_backend(data)}"
    if (share := data["time"]["attention_share"]) < SMALL_SHARE:
        return f"attention is only {_percent(share)} of this model's time"
    return f"{_backend(data)} is no faster here than {_plain(data['time']['baseline'])}"


def _account(data: Data, headline: str, gain: tuple[float, float] | None) -> list[tuple[str, str]]:
    """What ran, at what error and what cost, as far as the headline has not said it."""
    ran = [] if _backend(data) in headline else [f"Ran on {_backend(data)}."]
    if steps := data["sparse_steps"]:
        share = "" if data["density"] is None else f", at {_percent(data['density'])} density"
        ran.append(f"Sparse in {step_numbers(steps, data['steps'])}{share}.")
    elif data["finished"] and not data["unapplied"]:
        reason = why_dense(data)
        ran += [f"Not sparse: {reason}."] if reason and reason not in headline else []
    lines = [(NEUTRAL, " ".join(ran))] if ran else []
    lines += _error(data)
    if time := data["time"]:
        if gain is not None and not 1 / _NOISE < time["step_speedup"] < _NOISE:
            lines.append((NEUTRAL, f"Sampling time, estimated against {_plain(time['baseline'])}."))
        if time["measuring_seconds"]:
            cost = _duration(time["measuring_seconds"])
            lines.append((NEUTRAL, f"Compiling and timing cost {cost}, once for this size."))
    return lines


def _error(data: Data) -> Iterator[tuple[str, str]]:
    if (error := data["error"]) is None:
        return
    quality, text = Quality(data["quality"]), f"Error {_percent(error['mean'])}"
    size = f"{_percent(quality.ceiling)} " if quality.ceiling else ""
    ceiling = f"the {size}ceiling of {quality.value}"
    if data["sparsity"] and data["sparse_steps"]:
        yield NEUTRAL, f"{text}, with no limit: {data['sparsity']} switches off {ceiling}."
    elif quality is Quality.EXACT:
        yield NEUTRAL, f"{text}, where exact allows only rounding."
    elif error["worst_call"] > quality.ceiling:
        yield WARN, f"{text}, and at worst {_percent(error['worst_call'])}: over {ceiling}."
    else:
        yield NEUTRAL, f"{text}, under {ceiling}."


def _backend(data: Data) -> str:
    label = data["longest_calls"]["backend"] or data["calls"][0]["backend"]
    return _plain(re.sub(r" (at \S+ density|with a block mask|sparse)\b", "", label))


def _plain(name: str) -> str:
    return name.replace(HOST, "ComfyUI's attention").replace(Chunked.title, Fused.title)


def _times(ratio: float) -> str:
    return f"{ratio:.{1 if ratio >= 1.25 else 2}f}x"


def _percent(share: float) -> str:
    if 0 < share < 0.0001:
        return "below 0.01%"
    return f"{100 * share:.0f}%" if share >= 0.0995 else f"{100 * share:.2g}%"


def _duration(seconds: float) -> str:
    if seconds >= 120:
        return "{} min {} s".format(*divmod(round(seconds), 60))
    return f"{seconds:.{(seconds < 10) + (seconds < 1)}f} s"


def step_numbers(steps: list[int], total: int) -> str:
    """[1, 2, 3, 5] as "steps 2-4, 6 of 8": people count steps from 1."""
    runs = itertools.groupby(enumerate(steps), lambda pair: pair[1] - pair[0])
    spans = [[step + 1 for _, step in run] for _, run in runs]
    told = ", ".join(f"{span[0]}-{span[-1]}" if span[1:] else str(span[0]) for span in spans)
    return f"step{'s' if steps[1:] else ''} {told} of {total}"
