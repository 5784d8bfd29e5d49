"""Log a closed session's report, and pass it on."""

import logging
from collections.abc import Callable
from dataclasses import asdict, dataclass

from ..report.wording import WARN, Data, step_numbers

OnReport = Callable[[Data], None]


@dataclass(frozen=True)
class Subject:
    """Whose run it was, by the names that the user knows."""

    node: str = "Attention Pilot"
    model: str | None = None


def announce(report: Data, subject: Subject, on_report: OnReport | None = None) -> None:
    told, steps = report["verdict"], report["sampled_steps"]
    about = subject.node + (f" on {subject.model}" if subject.model else "")
    if len(steps) < report["steps"]:
        about += f", {step_numbers(steps, report['steps'])}"
    lines = [f"{about}: {told['headline']}", *(f"  {line['text']}" for line in told["lines"])]
    level = logging.WARNING if told["tone"] == WARN else logging.INFO
    logging.getLogger("attention_pilot").log(level, "%s", "\n".join([*lines, report["summary"]]))
    if on_report is not None:
        on_report(report | {"subject": asdict(subject)})
