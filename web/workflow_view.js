// The panel's part about the open workflow: its nodes, their shared settings, and its last job.

import { app } from "../../scripts/app.js";
import { element, update, verdict } from "./dom.js";
import { jobView, lastJob } from "./job.js";
import { SHARED, addToWorkflow, reveal, setAll, settable, sharedValue } from "./placing.js";
import { PILOT, isOn, nameOf, otherAttentionNodes, pilots, samplerPorts } from "./wires.js";
import { count } from "./wording.js";

export const ADD = "AttentionPilot.AddToWorkflow";
export const NO_SAMPLER =
  "This workflow has no sampler or guider that takes a MODEL. WanVideoWrapper, FlashVSR and " +
  "Raylight each have an Attention Pilot node of their own.";

export const addCommand = {
  id: ADD,
  label: "Attention Pilot: Add to this workflow",
  icon: "pi pi-gauge",
  function() {
    const tell = (severity, summary, detail) =>
      app.extensionManager.toast.add({ severity, summary, detail, life: 10000 });
    if (!samplerPorts().length) return tell("warn", "Attention Pilot was not added", NO_SAMPLER);
    const added = addToWorkflow();
    const names = pilots().filter(({ node }) => added.includes(node));
    const done = added.length
      ? `${names.map(nameOf).join(", ")}. Undo takes ${added.length > 1 ? "them" : "it"} out.`
      : "Every sampler has it already.";
    const warnings = caveats();
    const summary = added.length ? `Added ${count(added.length, "node")}` : "Nothing to add";
    tell(warnings.length ? "warn" : "success", summary, [done, ...warnings].join(" "));
  },
};

function caveats() {
  const others = otherAttentionNodes().map(nameOf).join(", ");
  const off = pilots().filter((use) => !isOn(use));
  return [
    others &&
      `Other attention nodes, left as they are: ${others}. After a run, the box says if one took the work.`,
    off.length && `Bypassed or muted: ${off.map(nameOf).join(", ")}.`,
  ].filter(Boolean);
}

/** The values of one of the node's dropdowns, and its default. */
export function dropdown(name) {
  return LiteGraph.registered_node_types[PILOT].nodeData.input.required[name][1];
}

export function drawWorkflow(parent) {
  const uses = pilots();
  const settings = SHARED.map((name) => [name, sharedValue(name), settable(name).length]);
  const [warnings, job] = [caveats(), lastJob()];
  update(parent, [uses.map(nameOf), settings, warnings, job], () => [
    uses.length
      ? element("div.ap-settings", {}, ...settings.map((each) => settingView(each, uses.length)))
      : element("p.ap-faint", {}, "It has no Attention Pilot node yet."),
    uses.length && element("p.ap-nodes", {}, uses.map(nameOf).map(nodeLink)),
    ...warnings.map((text) => verdict("warn", text)),
    ...jobView(job),
  ]);
}

/** An undo makes new nodes of the same names, so the node is looked up at the click. */
function nodeLink(name) {
  const onclick = () => reveal(pilots().find((use) => nameOf(use) === name).node);
  return element("button.ap-link", { type: "button", title: "Show this node", onclick }, name);
}

function settingView([name, value, free], all) {
  const options = dropdown(name).options.map((each) =>
    element("option", { selected: each === value }, each),
  );
  const unknown = element("option", { selected: true, disabled: true }, free ? "mixed" : "linked");
  const onchange = ({ target }) => setAll(name, target.value);
  const select = element("select", { name, onchange, disabled: !free }, !value && unknown, options);
  const linked = free > 0 && free < all && ` (${all - free} linked)`;
  return element("label", {}, element("span.ap-faint", {}, name, linked), select);
}
