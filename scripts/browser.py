"""Drive ComfyUI's page in the headless Chromium that is installed on this machine."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from typing import Any

from comfy_server import Server
from playwright.sync_api import Browser, ConsoleMessage, Locator, sync_playwright

RENDERERS = ("canvas", "vue")
NO_CHROMIUM = "Chromium was not found: install it, or set CHROMIUM_PATH to it or to Chrome."
_NAMES = ("chromium", "chromium-browser", "google-chrome", "chrome")
_QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]
_QUIET += ["--disable-component-update", "--disable-sync", "--no-first-run"]
_SECONDS = 90


def find_chromium() -> str | None:
    chosen = os.environ.get("CHROMIUM_PATH")
    return next(filter(None, map(shutil.which, [chosen] if chosen else _NAMES)), None)


@contextlib.contextmanager
def chromium() -> Iterator[Browser]:
    if (path := find_chromium()) is None:
        raise RuntimeError(NO_CHROMIUM)
    with sync_playwright() as playwright:
        # The page looks for news and model sizes online. No name resolves, so it cannot.
        offline = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        yield playwright.chromium.launch(executable_path=path, args=[*_QUIET, offline])


class ComfyPage:
    """One tab with ComfyUI in it."""

    def __init__(
        self, browser: Browser, server: Server, renderer: str, theme: str = "dark", **context: Any
    ) -> None:
        self.server, self.renderer = server, renderer
        #: What the pack's own scripts threw or logged as an error.
        self.errors: list[str] = []
        settings = {
            "Comfy.VueNodes.Enabled": renderer == "vue",
            "Comfy.ColorPalette": theme,
            "Comfy.TutorialCompleted": True,
            "Comfy.Minimap.Visible": False,
            "Comfy.Workflow.ShowMissingModelsWarning": False,
        }
        server.request("/settings", settings)
        context = {"viewport": {"width": 1400, "height": 900}, "locale": "en-GB"} | context
        self.page = browser.new_context(
            permissions=["clipboard-read", "clipboard-write"], reduced_motion="reduce", **context
        ).new_page()
        self.page.set_default_timeout(1000 * _SECONDS)
        self.page.on("console", self._on_console)
        self.page.on("pageerror", lambda error: self._note(f"{error.message}\n{error.stack}"))
        self.page.goto(server.url)
        self._wait_until_ready()

    def _on_console(self, message: ConsoleMessage) -> None:
        if message.type in ("error", "warning"):  # ComfyUI logs a listener's error as a warning
            self._note(f"{message.text}\n{message.location['url']}")

    def _note(self, error: str) -> None:
        # ComfyUI logs errors of its own here, about its templates and the network.
        ours = "/extensions/" in error.replace("/extensions/core/", "")
        if ours or "AttentionPilot" in error or "attention_pilot" in error:
            self.errors.append(error)

    def _wait_until_ready(self) -> None:
        self.page.wait_for_function(
            """() => {
                const workspace = window.app?.extensionManager;
                return Boolean(workspace?.workflow.activeWorkflow) && !workspace.spinner;
            }""",
            polling=200,
        )

    def reload(self) -> None:
        self.page.reload()
        self._wait_until_ready()

    def load(self, workflow: dict[str, Any]) -> None:
        """Open a workflow in a new tab of ComfyUI's."""
        self.page.evaluate("workflow => app.loadGraphData(workflow)", workflow)

    def clear(self) -> None:
        self.load({"nodes": [], "links": [], "version": 0.4})
        self.view(0, 0)

    def view(self, x: float, y: float, scale: float = 1) -> None:
        self.page.evaluate(
            """([x, y, scale]) => {
                Object.assign(app.canvas.ds, {offset: [x, y], scale});
                app.canvas.setDirty(true, true);
            }""",
            [x, y, scale],
        )

    def add(self, kind: str, x: float, y: float, **inputs: Any) -> str:
        """Add a node, and return its id."""
        node: str = self.page.evaluate(
            """([kind, x, y]) => {
                const node = LiteGraph.createNode(kind);
                node.pos = [x, y];
                app.canvas.graph.add(node);
                return String(node.id);
            }""",
            [kind, x, y],
        )
        self.set(node, **inputs)
        return node

    def set(self, node: str, **inputs: Any) -> None:
        """A tuple is a link from (node, output). Anything else is a widget's value."""
        links = {name: value for name, value in inputs.items() if isinstance(value, tuple)}
        values = {name: value for name, value in inputs.items() if name not in links}
        self.page.evaluate(
            """([id, values, links]) => {
                const graph = app.canvas.graph, node = graph.getNodeById(id);
                for (const [name, value] of Object.entries(values)) {
                    const widget = node.widgets.find((each) => each.name === name);
                    widget.value = value;
                    widget.callback?.(value);
                }
                for (const [name, [source, output]] of Object.entries(links)) {
                    graph.getNodeById(source).connect(output, node, node.findInputSlot(name));
                }
                app.canvas.setDirty(true, true);
            }""",
            [node, values, {name: list(link) for name, link in links.items()}],
        )

    def queue(self) -> None:
        """Press Run."""
        with self.page.expect_response("**/api/prompt") as answer:
            self.page.get_by_test_id("queue-button").click()
        if not answer.value.ok:
            raise RuntimeError(f"ComfyUI refused the workflow: {answer.value.text()}")
        self._job = answer.value.json()["prompt_id"]

    def finish(self) -> dict[str, Any]:
        """Wait for the job that was queued last, and return its history."""
        job: dict[str, Any] = self.server.wait_for(
            lambda: self.server.request(f"/history/{self._job}"), 600
        )[self._job]
        return job

    def run(self) -> dict[str, Any]:
        self.queue()
        job = self.finish()
        if job["status"]["status_str"] != "success":
            raise RuntimeError(f"The workflow failed:\n{self.server.log()[-4000:]}")
        return job

    def status(self, node: str) -> Locator:
        """The status box of a node in the graph that is on screen."""
        self.page.evaluate(
            """id => {
                const widgets = app.canvas.graph.getNodeById(id).widgets;
                const status = widgets.find((each) => each.name === "attention_pilot_status");
                status.element.dataset.of = id;
            }""",
            node,
        )
        return self.page.locator(f".ap-status[data-of='{node}']:visible")

    def panel(self) -> Locator:
        panel = self.page.locator(".ap-panel")
        if not panel.is_visible():
            sidebar = self.page.get_by_test_id("side-toolbar")
            sidebar.get_by_role("button", name="Attention Pilot").click()
        return panel

    def toasts(self, text: str) -> Locator:
        """Front end 1.47 marks them by a class, and 1.62 by a test id."""
        return self.page.locator(".p-toast-message, [data-testid=toast]", has_text=text)

    def dismiss_toasts(self) -> None:
        self.page.evaluate(
            "() => { const t = app.extensionManager.toast; (t.dismissAll ?? t.removeAll)(); }"
        )

    def clipboard(self) -> str:
        text: str = self.page.evaluate("navigator.clipboard.readText()")
        return text
