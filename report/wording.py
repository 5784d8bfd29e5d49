"""What a run came to, in an artist's words. The console and the page both show these."""

import itertools
from collections.abc import Iterator
from typing import Any

from ..core.choices import Choice, Quality
from .records import HOST, Dense, WhyDense, phrase

#: A report, as docs/report.md describes it.
Data = dict[str, Any]

GOOD, NEUTRAL, WARN = "good", "neutral", "warn"
#: A speed-up is an estimate, so it has to be this far from 1 to be told.
_NOISE = 1.03
#: Below this share of the model's time, there is little to gain in attention.
_SMALL_SHARE = 0.25
#: Fewer seconds of timing than this only confirmed a stored reading.
_WORTH_TELLING = 0.5
_PLAIN_NAMES = {HOST: "ComfyUI's attention", "PyTorch chunked": "PyTorch"}
_EXPLANATIONS: dict[WhyDense, str] = {
    Dense.BELOW_MIN_TOKENS: "this render has {tokens:,} tokens, and sparsity starts at "
    "{min_tokens:,} (min_tokens)",
    Dense.OUTSIDE_THE_WINDOW: "no step of this sampler lies between sparse_start and sparse_end",
    Dense.IN_DENSE_LAYERS: "dense_layers covers every layer",
    Dense.ALWAYS_DENSE: "this model's attention cannot be made sparse",
    Dense.WOULD_NOT_PAY: "within the error that {quality} allows, sparsity would save no time here",
    Dense.WOULD_NOT_PAY_YET: "the steps before sparse_start allow less error, and within that "
    "sparsity would save no time here",
    Dense.ONLY_REFERENCES: "the longest calls hold only references, which these settings keep "
    "dense",
    Dense.OTHER_KEYS: "a density or a pattern does not apply to this model's cached tokens, though "
    "quality alone can make them sparse",
    Dense.REQUIRED_BY_THE_MODEL: "this model requires exact attention",
    Dense.TOO_SHORT: "attention is too quick here for sparsity to save time",
}


def explained(why: WhyDense, tokens: int, run: Data) -> str:
    return _EXPLANATIONS[why].format(tokens=tokens, **run) if why in _EXPLANATIONS else phrase(why)


def worded(data: Data) -> Data:
    """The report with its `verdict`, and the `summary` that follows from it."""
    data = data | {"verdict": verdict(data)}
    return data | {"summary": _summary(data)}


def verdict(data: Data) -> Data:
    """The words of its headline and lines are ASCII, which any console can print."""
    time, speedup, saved = data["time"], None, None
    takes_credit = not (data["unapplied"] or data["tuning_outcome"])
    if time and time["saved_seconds"] is not None and takes_credit:
        saved = time["saved_seconds"] - time["measuring_seconds"]
        speedup = 1 + saved / (time["model_seconds"] + time["measuring_seconds"])
    tone, headline, ran = _headline(data, speedup, saved)
    lines = [(WARN, text) for text in data["warnings"] if text != headline]
    notices = [(each["tone"], each["text"]) for each in data["notices"]]
    lines += [each for each in notices if each[0] == WARN]
    if data["calls"]:
        lines += _account(data, ran, speedup)
    lines += [each for each in notices if each[0] != WARN]
    return {
        "tone": WARN if any(each == WARN for each, _ in lines) else tone,
        "headline": headline,
        "lines": [{"tone": each, "text": text} for each, text in lines],
        "details": list(_details(data, speedup)),
        "speedup": speedup,
        "saved_seconds": saved,
    }


def _headline(data: Data, speedup: float | None, saved: Any) -> tuple[str, str, list[str]]:
    """Its tone and text, and the sentences on what ran that it leaves to be said."""
    if not data["calls"] and data["finished"] and not data["unapplied"]:
        return WARN, "Nothing gained: no attention call reached this node.", []
    longest, time = data["longest_calls"], data["time"]
    kernel = _plain(longest["kernel"] or next((x["backend"] for x in data["calls"]), ""))
    why_dense = None if data["sparse_steps"] else longest["why_dense"]
    ran_on, not_sparse = [f"Ran on {kernel}."], [f"Not sparse: {why_dense}."] * bool(why_dense)
    on_host = longest["on_host"] and not data["sparse_steps"]
    if not data["finished"]:
        return NEUTRAL, "Stopped early.", ran_on
    if data["unapplied"]:
        return WARN, data["unapplied"][0], ran_on
    if tuned := data["tuning_outcome"]:
        return GOOD, tuned, [*ran_on, "Tuning is dense, so it saves no time."]
    if speedup is None and not on_host:
        return NEUTRAL, f"Ran on {kernel}. The speed-up was not measured.", not_sparse
    if speedup is not None:
        next_time, ran = time["step_speedup"], ran_on + not_sparse
        setup = time["measuring_seconds"]
        cost = f", counting {_duration(setup)} of one-off setup" * (setup >= _WORTH_TELLING)
        if speedup >= _NOISE:
            return GOOD, f"{_times(speedup)} faster, {_duration(saved)} saved{cost}.", ran
        if next_time >= _NOISE:
            hope = f"The next run should be {_times(next_time)} faster."
            return NEUTRAL, f"Nothing gained yet. {hope}", ran
        if next_time <= 1 / _NOISE:
            return WARN, f"{_times(1 / speedup)} slower, {_duration(-saved)} lost{cost}.", ran
    if on_host and longest["fallbacks"]:
        return NEUTRAL, f"Nothing gained: the calls fell back to {kernel}.", not_sparse
    if why_dense:
        return NEUTRAL, f"Nothing gained: {why_dense}.", ran_on
    if on_host:
        return NEUTRAL, f"Nothing gained: nothing here is faster than {kernel}.", []
    if (share := time["attention_share"]) < _SMALL_SHARE:
        reason = f"attention is only {_percent(share)} of this model's time"
        return NEUTRAL, f"Nothing gained: {reason}.", ran_on
    reason = f"{kernel} is no faster here than {_plain(time['baseline'])}"
    return NEUTRAL, f"Nothing gained: {reason}.", []


def _account(data: Data, ran: list[str], speedup: float | None) -> Iterator[tuple[str, str]]:
    """What ran, at what error and what cost."""
    if ran := ran + _sparse_steps(data):
        yield NEUTRAL, " ".join(ran)
    yield _error(data)
    if time := data["time"]:
        if speedup is not None and not 1 / _NOISE < time["step_speedup"] < _NOISE:
            yield NEUTRAL, f"Sampling time, estimated against {_plain(time['baseline'])}."
        if (seconds := time["measuring_seconds"]) >= _WORTH_TELLING:
            yield NEUTRAL, f"Compiling and timing cost {_duration(seconds)}, once for this size."


def _error(data: Data) -> tuple[str, str]:
    error, quality = data["error"], Quality(data["quality"])
    if error is None:
        if data["sparse_steps"] or set(data["choices"]) - {Choice.PYTORCH.value}:
            return NEUTRAL, "The error was not estimated."
        return NEUTRAL, "This node added no error beyond rounding."
    text = f"Estimated error {_percent(error['mean'])}"
    size = f"{_percent(quality.ceiling)} " if quality.ceiling else ""
    ceiling = f"the {size}ceiling of {quality.value}"
    if data["sparsity"] and data["sparse_steps"]:
        return NEUTRAL, f"{text}, with no limit: {data['sparsity']} switches off {ceiling}."
    if quality is Quality.EXACT:
        return NEUTRAL, f"{text}, where exact allows only rounding."
    if error["worst_call"] > quality.ceiling:
        return WARN, f"{text}, and at worst {_percent(error['worst_call'])}: over {ceiling}."
    return NEUTRAL, f"{text}, under {ceiling}."


def _details(data: Data, speedup: float | None) -> Iterator[list[str]]:
    """The page's rows of what the lines leave out: a name, a text and maybe a tone."""

    def tally(name: str, rows: list[Data], text: str, *tone: str) -> Iterator[list[str]]:
        for number, row in enumerate(rows):
            told = text.format(**row, plain=_plain(row.get("backend", "")))
            yield ["" if number else name, f"{told}, {_count(row['count'], 'call')}", *tone]

    yield from tally("Ran", data["calls"], "{plain}")
    yield from tally("Fallback", data["fallbacks"], "{backend}: {reason}", WARN)
    yield from tally("Kept dense", data["longest_calls"]["kept_dense"], "{reason}")
    if time := data["time"]:
        share = "about " * time["attention_estimated"] + _percent(time["attention_share"])
        yield ["Model time", f"{_duration(time['model_seconds'])}, {share} of it attention"]
    if speedup is not None:
        against = f"the speed of {_plain(time['baseline'])} (estimated)"
        yield ["Attention", f"{time['attention_speedup']:.2f}x {against}"]
    if error := data["error"]:
        call, head = _percent(error["worst_call"]), _percent(error["worst_head"])
        checked = _count(error["checked_calls"], "checked call")
        yield ["Error", f"worst call {call}, worst head {head}, estimated in {checked}"]
    told = [each["text"] for each in data["notices"]]
    yield from (["Note", event] for event in data["events"] if event not in told)


def what_ran(data: Data) -> str:
    if not data["calls"]:
        return " ".join(["No attention call was seen.", *data["events"]])
    told = "; ".join("{backend}: {reason} x{count}".format(**row) for row in data["fallbacks"])
    sentences = [", ".join("{backend} x{count}".format(**row) for row in data["calls"]) + "."]
    sentences += [f"Fallbacks: {told}." if told else "No fallbacks.", *data["events"]]
    if error := data["error"]:
        sentences.append("Estimated error {mean:.3f}, worst call {worst_call:.3f}.".format(**error))
    return " ".join(sentences)


def _summary(data: Data) -> str:
    sentences = [f"Attention Pilot ({data['backend']}, {data['quality']}): {what_ran(data)}"]
    sentences += _sparse_steps(data)
    if data["recomputed_calls"]:
        sentences.append(f"Calls with heads recomputed: {data['recomputed_calls']}.")
    if reasons := ", ".join("{reason} x{count}".format(**row) for row in data["kept_dense"]):
        sentences.append(f"Kept dense: {reasons}.")
    if time := data["time"]:
        share, about = time["attention_share"], "about " * time["attention_estimated"]
        text = f"Attention took {about}{share:.0%} of the model's {time['model_seconds']:.1f} s"
        if share < _SMALL_SHARE:
            text += f", so no backend could gain more than another {1 / (1 - share):.2f}x"
        sentences.append(f"{text}.")
        if time["saved_seconds"] and (saved := data["verdict"]["saved_seconds"]):
            sentences.append(
                f"Estimated against {time['baseline']}: {_duration(abs(saved))} "
                f"{'saved' if saved > 0 else 'lost'} (attention {time['attention_speedup']:.2f}x, "
                f"sampling {data['verdict']['speedup']:.2f}x)."
            )
    return " ".join(filter(None, [*sentences, data["tuning_outcome"], *data["warnings"]]))


def _sparse_steps(data: Data) -> list[str]:
    steps, density = data["sparse_steps"], data["density"]
    share = "" if density is None else f", at {_percent(density)} density"
    told = [f"Sparse in {step_numbers(steps, data['steps'])}{share}."] if steps else []
    if data["early_steps"]:
        told.append(f"Before sparse_start, its ceiling was {_percent(data['early_ceiling'])}.")
    return told


def _plain(name: str) -> str:
    return _PLAIN_NAMES.get(name, name)


def _count(number: int, noun: str) -> str:
    return f"{number}\u00a0{noun}{'s' * (number != 1)}"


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
