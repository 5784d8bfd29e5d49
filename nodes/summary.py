"""A run's report as one line for the console."""

import itertools
from typing import Any

#: Below this share of the model's time, the summary says how little there is to gain.
_SMALL_SHARE = 0.25


def summary(data: dict[str, Any], what_ran: str) -> str:
    sentences = [f"Attention Pilot ({data['backend']}, {data['quality']}): {what_ran}"]
    if steps := data["sparse_steps"]:
        density = "" if data["density"] is None else f", at {data['density']:.0%} density"
        which = f"step{'s' if steps[1:] else ''} {_ranges(steps)} of {data['steps']}"
        sentences.append(f"Sparse in {which}{density}.")
    if data["kept_dense"]:
        reasons = ", ".join(f"{each['reason']} x{each['count']}" for each in data["kept_dense"])
        sentences.append(f"Kept dense: {reasons}.")
    if data["time"] is not None:
        sentences += _time(data["time"])
    return " ".join(sentences + data["warnings"])


def _time(time: dict[str, Any]) -> list[str]:
    share, about = time["attention_share"], "about " if time["attention_estimated"] else ""
    text = f"Attention took {about}{share:.0%} of the model's {time['model_seconds']:.1f} s"
    if share < _SMALL_SHARE:
        text += f", so no backend could gain more than another {1 / (1 - share):.2f}x"
    sentences = [f"{text}."]
    if saved := time["saved_seconds"]:
        sentences.append(
            f"Estimated against ComfyUI's own function: {abs(saved):.1f} s "
            f"{'saved' if saved > 0 else 'lost'} (attention {time['attention_speedup']:.2f}x, "
            f"step {time['step_speedup']:.2f}x)."
        )
    return sentences


def _ranges(steps: list[int]) -> str:
    """[1, 2, 3, 5] as "2-4, 6": people count steps from 1."""
    runs = itertools.groupby(enumerate(steps), lambda pair: pair[1] - pair[0])
    spans = [[step + 1 for _, step in run] for _, run in runs]
    return ", ".join(f"{span[0]}-{span[-1]}" if span[1:] else str(span[0]) for span in spans)
