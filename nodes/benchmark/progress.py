"""Show how far a benchmark is: one bar for all its runs, and a line of text on the node."""

from typing import Any

import comfy.utils

from ..page.jobs import running_server
from .sampling import Sampling


class Progress:
    def __init__(self, runs: int, steps: int, node: str | None) -> None:
        """`steps` are those of all the runs together."""
        self._runs, self._node = runs, node
        self._begun = self._steps_done = 0
        self._bar = comfy.utils.ProgressBar(steps)

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        stopped = f"Stopped in run {self._begun} of {self._runs}."
        self._say(stopped if kind else f"Finished {self._runs} runs.")

    def begin(self, name: str) -> None:
        self._begun += 1
        self._say(f"Sampling {self._begun} of {self._runs}: {name}")

    def sample(self, sampling: Sampling, model: Any) -> tuple[dict[str, Any], float]:
        """`Sampling.run`, which moves the bar."""
        before = self._steps_done
        self._steps_done += sampling.steps
        return sampling.run(model, lambda done: self._bar.update_absolute(before + done))

    def _say(self, text: str) -> None:
        if self._node is not None and (server := running_server()):
            server.send_progress_text(text, self._node, server.client_id)
