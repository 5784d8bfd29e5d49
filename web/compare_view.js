// The panel's part for Compare: what to compare, and the table.

import { results } from "./compare_jobs.js";
import { HEADS, cancel, cellsOf, comparison, report, start } from "./comparison.js";
import { unfinished, warningsOf, watchComparison } from "./comparison.js";
import { copyButton } from "./copy_button.js";
import { button, element, update, verdict } from "./dom.js";
import { sharedValue } from "./placing.js";
import { drawSideBySide, openSideBySide } from "./side_by_side.js";
import { nameOf, samplerPorts } from "./wires.js";
import { NO_SAMPLER, dropdown } from "./workflow_view.js";

const NO_RESULT = "No node that is switched on saves or previews a sampled image or video.";
const ticked = new Set(["balanced", "fast"]);
const parts = {};
let chosenResult = null;
let refusal = null;
let isStarting = false;

/** The section's button, and its body. */
export function compareParts() {
  for (const name of ["result", "refusal", "table"]) parts[name] = element("div");
  parts.action = button("", () => (unfinished().length ? cancel() : compare()));
  const about = "Renders this workflow with one seed: without the node, and at each of these.";
  const body = element(
    "div.ap-compare",
    {},
    element("p.ap-faint", {}, about),
    element("p.ap-ticks", {}, dropdown("quality").options.map(tickView)),
    parts.result,
    parts.refusal,
    parts.table,
  );
  watchComparison(() => {
    drawCompare();
    drawSideBySide();
  });
  return [parts.action, body];
}

function tickView(quality) {
  const onchange = ({ target }) => (target.checked ? ticked.add(quality) : ticked.delete(quality));
  const box = element("input", { type: "checkbox", checked: ticked.has(quality), onchange });
  return element("label", {}, box, quality);
}

async function compare() {
  const qualities = dropdown("quality").options.filter((quality) => ticked.has(quality));
  const all = results();
  const result = all.find((each) => nameOf(each) === chosenResult) ?? all[0];
  refusal = null;
  if (!result) refusal = samplerPorts().length ? NO_RESULT : NO_SAMPLER;
  else if (!qualities.length) refusal = "Tick at least one quality.";
  else {
    isStarting = true;
    drawCompare();
    try {
      await start(result, qualities, sharedValue("backend") ?? dropdown("backend").default);
      openSideBySide();
    } catch (error) {
      refusal = `Nothing was queued. ${explained(error)}`;
    }
    isStarting = false;
  }
  drawCompare();
}

/** ComfyUI's own text would name the nodes that Compare has added. */
function explained(error) {
  const faults = Object.entries(error.response?.node_errors ?? {}).flatMap(([id, node]) =>
    node.errors.map(({ message, details }) => `${node.class_type} #${id}: ${message}: ${details}`),
  );
  const [first = error.response?.error?.message ?? error.message, ...others] = faults;
  return first.slice(0, 240) + (others.length ? ` (and ${others.length} more)` : "");
}

/** A refusal is about the workflow as it was. */
export function forgetRefusal() {
  refusal = null;
}

export function drawCompare() {
  parts.action.textContent = unfinished().length ? "Cancel" : "Compare";
  parts.action.disabled = isStarting;
  const names = results().map(nameOf);
  update(parts.result, names, () => names.length > 1 && resultView(names));
  update(parts.refusal, refusal, () => refusal && verdict("bad", refusal));
  update(parts.table, comparison, () => comparison && tableView(comparison));
}

function resultView(names) {
  const options = names.map((name) => element("option", { selected: name === chosenResult }, name));
  const onchange = ({ target }) => (chosenResult = names[target.selectedIndex]);
  const select = element("select", { onchange }, options);
  return element("label", {}, element("span.ap-faint", {}, "Compare what goes into"), select);
}

function tableView({ workflow, rows }) {
  const line = (tag, cells) => element("tr", {}, cells.map((text) => element(tag, {}, text)));
  const copy = copyButton("Copy table", report);
  copy.title = "With this machine's details, for the issue form in the pack's repository.";
  return [
    element(
      "table",
      {},
      element("caption.ap-faint", {}, workflow),
      line("th", HEADS),
      rows.map((row) => line("td", cellsOf(row))),
    ),
    ...rows.flatMap((row) => warningsOf(row).map((x) => verdict("warn", `${row.name}: ${x}`))),
    element("p.ap-head", {}, button("Side by side", openSideBySide), copy),
  ];
}
