"""Read from a run's report what a line of settings came to."""

from ...core.choices import Choice
from ...report.wording import Data
from ...session.settings import Settings, parse_layers


def what_ran(report: Data) -> str:
    if not report["calls"]:
        return "no attention call was seen"
    if report["density"] is None:
        return str(report["calls"][0]["backend"])
    return f"{report['longest_calls']['kernel']}; sparse calls at {report['density']:.0%} density"


def why_not_applied(settings: Settings, report: Data, kept_all: bool = False) -> str | None:
    """None if the run was what its settings say. `kept_all` is about its pattern's blocks."""
    choice = Choice(settings.backend)
    if not report["calls"]:
        return "the model's attention never reached it"
    if not any(choice in (Choice.AUTO, Choice(each)) for each in report["choices"]):
        return (
            "Auto kept the stock attention"
            if choice is Choice.AUTO
            else f"{choice.value} never ran"
        )
    if (report["sparsity"] or settings.allows_sparsity) and not report["sparse_steps"]:
        reason = report["longest_calls"]["why_dense"]
        return f"never went sparse: {reason}" if reason else "never went sparse"
    if kept_all:
        return "the pattern kept every block"
    layers = 1 + max((cell["layer"] for cell in report["cells"]), default=0)
    spans = parse_layers(settings.dense_layers, layers)
    if spans and not any(layer in span for span in spans for layer in range(layers)):
        return f"dense_layers names none of the layers 0-{layers - 1}"
    return None


def notes_on(name: str, report: Data) -> list[str]:
    """What a reader must know to trust this row."""
    told = [f"{each['backend']}: {each['reason']}." for each in report["fallbacks"]]
    told += [*report["events"], *report["warnings"]]
    if report["time"] and (seconds := report["time"]["measuring_seconds"]) >= 0.01:
        told.append(f"Its time includes {seconds:.2f} s of compiling and timing, done once.")
    return [f"{name}: {' '.join(told)}"] if told else []
