// The sidebar panel.

import { app } from "../../scripts/app.js";
import { UNTESTED, backendsView, machineView } from "./backends_view.js";
import { copyButton } from "./copy_button.js";
import { element, facts, update, verdict } from "./dom.js";
import { nodeName } from "./graph.js";
import { heatmaps } from "./heatmap.js";
import { check, checkOnce, loadStatus, runId, store, subscribe, ticket } from "./store.js";
import { clock, fullFacts } from "./wording.js";

const ID = "attention-pilot";
const parts = {};
/** The id of the run that the user picked, and of the latest run at that time. */
let picked = null;

export function addPanel() {
  for (const name of ["run", "machine", "progress", "backends"])
    parts[name] = element(`div.ap-${name}`);
  parts.again = element(
    "button.ap-button",
    { type: "button", onclick: () => check() },
    "Check again",
  );
  const report = copyButton("Copy report", ticket);
  report.title = "For a bug ticket. It holds no user name or home path.";
  const section = (title, action, ...body) =>
    element("section", {}, element("div.ap-head", {}, element("h3", {}, title), action), ...body);
  parts.root = element(
    "div.ap.ap-panel",
    {},
    element("h2", {}, "Attention Pilot"),
    section("Last run", null, parts.run),
    section("Backends", parts.again, parts.progress, parts.backends),
    section("This machine", report, parts.machine),
  );
  subscribe(refreshPanel);
  app.extensionManager.registerSidebarTab({
    id: ID,
    icon: "pi pi-gauge",
    title: "Attention Pilot",
    label: "Attention",
    tooltip: "Attention Pilot",
    type: "custom",
    render(host) {
      if (parts.root.parentElement === host) return;
      host.replaceChildren(parts.root);
      loadStatus();
      setTimeout(refreshPanel); // by then the host is in the document
    },
    destroy: () => parts.root.remove(),
  });
}

/** Open the panel at a run, or at the fixes for a value of the `backend` dropdown. */
export async function openPanel({ run, backend }) {
  if (run) pick(runId(run));
  if (!parts.root.isConnected)
    await app.extensionManager.command.execute(`Workspace.ToggleSidebarTab.${ID}`);
  setTimeout(() => {
    refreshPanel();
    const fixes = [...parts.backends.querySelectorAll("details")].filter(
      (row) => backend && row.dataset.choice === backend,
    );
    // Of Flash 2 and Flash 4, say, the one that is installed has the fix that matters.
    const fix = fixes.find((row) => row.dataset.state !== "not installed") ?? fixes[0];
    if (fix) fix.open = true;
    (fix ?? parts.root.firstChild).scrollIntoView({ block: "nearest" });
  });
}

function pick(id) {
  picked = { id, latest: runId(store.runs.at(-1)) };
}

export function refreshPanel() {
  if (!parts.root.isConnected) return;
  drawRun();
  const { status, failure } = store;
  update(parts.progress, [status?.checking, failure], () =>
    progressView(status?.checking, failure),
  );
  parts.again.disabled = Boolean(status?.checking) && !failure;
  if (!status) return;
  update(parts.backends, status.devices, () => backendsView(status.devices));
  update(parts.machine, [status.torch, status.triton], () => machineView(status));
  const rows = status.devices.flatMap((device) => device.backends);
  checkOnce(rows.filter((row) => row.state === UNTESTED).map((row) => row.name));
}

function progressView(checking, failure) {
  if (failure) return verdict("bad", failure);
  if (!checking) return null;
  if (checking.waiting) return verdict("faint", "The tests wait until the queue is empty.");
  return verdict("faint", `Testing ${checking.backend}, ${checking.left} to go…`);
}

function drawRun() {
  const runs = [...store.runs].reverse();
  if (runs.length && picked?.latest !== runId(runs[0])) picked = null;
  const run = runs.find((each) => runId(each) === picked?.id) ?? runs[0];
  const names = runs.map((each) => `${clock(each)} · ${nodeName(each)} · ${each.report.quality}`);
  update(parts.run, [runs.map(runId), names, run && runId(run)], () => {
    if (!run)
      return element(
        "p.ap-faint",
        {},
        "Nothing has been sampled through an Attention Pilot node yet.",
      );
    const options = runs.map((each, index) =>
      element("option", { value: runId(each), selected: each === run }, names[index]),
    );
    const onchange = ({ target }) => {
      pick(target.value);
      drawRun();
      parts.run.firstChild.focus();
    };
    return [
      element("select", { ariaLabel: "Run", onchange }, options),
      !run.report.finished && verdict("warn", "This run stopped early."),
      facts(fullFacts(run.report)),
      ...heatmaps(run.report),
    ];
  });
}
