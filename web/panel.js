// The sidebar panel.

import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { UNTESTED, backendsView, machineView } from "./backends_view.js";
import { compareParts, drawCompare, forgetRefusal } from "./compare_view.js";
import { comparison } from "./comparison.js";
import { copyButton } from "./copy_button.js";
import { button, element, facts, update, verdict } from "./dom.js";
import { isOfOpenWorkflow } from "./graph.js";
import { heatmaps } from "./heatmap.js";
import { runView } from "./run_view.js";
import { check, checkOnce, loadStatus, store, subscribe, ticket } from "./store.js";
import { askedFor, clock, ownSteps } from "./wording.js";
import { ADD, drawWorkflow } from "./workflow_view.js";

const ID = "attention-pilot";
const parts = {};
/** The run that the user picked, and the latest run at that time. */
let picked = null;

export function addPanel() {
  for (const name of ["workflow", "report", "machine", "progress", "backends"])
    parts[name] = element(`div.ap-${name}`);
  parts.again = button("Check again", () => check());
  const add = button("Add to this workflow", () => app.extensionManager.command.execute(ADD));
  add.title = "Puts the node before every sampler and guider that lacks it.";
  const report = copyButton("Copy report", () => ticket(shownRun()));
  report.title = "For the issue form in the pack's repository. It holds no user name or home path.";
  const section = (title, action, ...body) =>
    element("section", {}, element("div.ap-head", {}, element("h3", {}, title), action), ...body);
  parts.root = element(
    "div.ap.ap-panel",
    {},
    element("h2", {}, "Attention Pilot"),
    section("Workflow", add, parts.workflow),
    section("Compare", ...compareParts()),
    section("Last run", null, parts.report),
    section("Backends", parts.again, parts.progress, parts.backends),
    section("This machine", report, parts.machine),
  );
  subscribe(refreshPanel);
  api.addEventListener("graphChanged", () => {
    forgetRefusal();
    refreshPanel();
  });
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
  if (run) pick(run);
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
    (fix ?? parts.report).scrollIntoView({ block: "nearest" });
  });
}

function pick(run) {
  picked = { run, latest: store.runs.at(-1).ended };
}

/** The picked one, until there is a new run. */
function shownRun() {
  const latest = store.runs.at(-1);
  return picked && picked.latest === latest.ended ? picked.run : latest;
}

export function refreshPanel() {
  if (!parts.root.isConnected) return;
  drawWorkflow(parts.workflow);
  drawCompare();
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
  if (checking.waiting) return verdict("neutral", "The tests wait until the queue is empty.");
  return verdict("neutral", `Testing ${checking.backend}, ${checking.left} to go…`);
}

/** The list is narrow, so what most often differs comes first. */
function label(run) {
  const { report } = run;
  const name = report.subject.node.replace("Attention Pilot", "").trim() || `#${run.node}`;
  const isCompared = comparison?.rows.some(({ job }) => job === run.job);
  const elsewhere = run.workflow === null ? "API job" : "another workflow";
  return [
    clock(run, { second: "2-digit" }),
    isCompared ? "Compare" : name,
    askedFor(report),
    ownSteps(report),
    report.subject.model,
    run.cached_from && "cached",
    !isOfOpenWorkflow(run) && !isCompared && elsewhere,
  ]
    .filter(Boolean)
    .join(" · ");
}

/** Like runs can end within one second. */
function withRepeatsNumbered(labels) {
  const seen = new Map();
  return labels.map((text) => {
    seen.set(text, (seen.get(text) ?? 0) + 1);
    return seen.get(text) > 1 ? `${text} (${seen.get(text)})` : text;
  });
}

function drawRun() {
  const runs = [...store.runs].reverse();
  const run = shownRun();
  const names = withRepeatsNumbered(store.runs.map(label)).reverse();
  update(parts.report, [names, runs[0]?.ended, run?.ended], () => {
    if (!run)
      return element(
        "p.ap-faint",
        {},
        "Nothing has been sampled through an Attention Pilot node yet.",
      );
    const options = runs.map((each, index) =>
      element("option", { selected: each.ended === run.ended }, names[index]),
    );
    const onchange = ({ target }) => {
      pick(runs[target.selectedIndex]);
      drawRun();
      parts.report.firstChild.focus();
    };
    return [
      element("select", { ariaLabel: "Run", onchange }, options),
      runView(run),
      facts([["Asked for", askedFor(run.report)], ...run.report.verdict.details]),
      ...heatmaps(run.report),
    ];
  });
}
