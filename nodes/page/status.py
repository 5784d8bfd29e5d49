"""`doctor`'s report, with what the page adds: commands to copy, and the outlook of each choice."""

import re
from typing import Any

from ...backend_loader.install_hints import installer_command
from ...backend_loader.registry import BY_TITLE
from ...core.choices import Choice, Quality
from ...core.device import Device
from ...core.problem import Kind, is_fatal
from ...dispatch.priority import candidates, priority_list
from ...installer import doctor
from ...report.records import HOST
from .checkup import Checkup


def status(checkup: Checkup, devices: list[Device]) -> dict[str, Any]:
    """The first device is the one that ComfyUI samples on. Nothing is probed here."""
    checking = checkup.progress()  # read first: "done" must never go out with older findings
    findings = [checkup.findings(device) for device in devices]
    tables = [doctor.tabulate(*pair) for pair in zip(devices, findings, strict=True)]
    for table in tables:
        for row in table["backends"]:
            row["command"] = command_in(row["remedy"])
            row["instructions"] = BY_TITLE[row["name"]].instructions
    outlooks = {
        choice.value: {
            quality.value: outlook(choice, quality, devices[0], findings[0]) for quality in Quality
        }
        for choice in Choice
    }
    return {**doctor.software(), "devices": tables, "outlooks": outlooks, "checking": checking}


def command_in(remedy: str) -> str | None:
    """The part of a remedy that is typed into a terminal."""
    arguments = r"""( --install| --add ('[^']*'|"[^"]*"|\S+))?"""
    found = re.search(re.escape(installer_command()) + arguments, remedy)
    return found[0] if found else None


def outlook(
    choice: Choice, quality: Quality, device: Device, findings: doctor.Findings
) -> dict[str, Any]:
    """What a run with these settings can expect.

    `state` is "auto", "ready", "untested", "unusable" or "ruled out" (by the quality). `runs` is
    the backend for long dense calls, and `untested` names it too if it has yet to pass its probe.
    """
    if choice is Choice.AUTO:
        return _auto_outlook(quality, device, findings)
    exact = quality is Quality.EXACT
    runs = doctor.next_in_line(choice, device, findings, exact)
    untested = runs.title if runs and runs not in findings else None
    problems = [findings.get(each) for each in doctor.listed(device) if each.choice is choice]
    if runs and runs.choice is choice:
        state, reason = "untested" if untested else "ready", None
    elif not all(map(is_fatal, problems)):
        state, reason = "ruled out", "it quantises, which exact forbids"
    else:
        # An installed member of the family has more to say than an absent one.
        kinds = [each.kind for each in problems if each and each.kind is not Kind.MISSING]
        state, reason = "unusable", (kinds[0] if kinds else Kind.MISSING).value
    title = runs.title if runs else HOST
    return {"state": state, "runs": title, "untested": untested, "reason": reason}


def _auto_outlook(quality: Quality, device: Device, findings: doctor.Findings) -> dict[str, Any]:
    """Auto is of use only with a backend besides PyTorch's, which ComfyUI has without the node."""
    exact = quality is Quality.EXACT
    usual = priority_list(Choice.AUTO, device, False, True, exact, True)
    fast = [
        each
        for each in candidates(usual, device, False, quality is Quality.EXACT)
        if each.choice is not Choice.PYTORCH and not is_fatal(findings.get(each))
    ]
    if any(each in findings for each in fast):
        return {"state": "auto", "runs": None, "untested": None, "reason": None}
    if fast:
        title = fast[0].title
        return {"state": "untested", "runs": title, "untested": title, "reason": None}
    runs = doctor.next_in_line(Choice.AUTO, device, findings, exact)
    title, reason = runs.title if runs else HOST, "only PyTorch's kernels work on this machine"
    return {"state": "unusable", "runs": title, "untested": None, "reason": reason}
