// Read the nodes of the open workflow.

import { app } from "../../scripts/app.js";

/** Saved with the node. The server reads it from a job's workflow, in nodes/page/jobs.py. */
const KEY = "attention_pilot_key";
const OFF = { 2: "muted", 4: "bypassed" };

export function root() {
  return app.rootGraph ?? app.graph;
}

/**
 * Every use of a node, as { node, id, hosts }. Inside a subgraph the id is a path, "7:3", and a
 * subgraph that is used twice gives its one node two ids.
 */
export function placements(graph = root(), hosts = []) {
  return (graph?.nodes ?? []).flatMap((node) => {
    if (node.subgraph) return placements(node.subgraph, [...hosts, node]);
    return [{ node, hosts, id: [...hosts, node].map((each) => each.id).join(":") }];
  });
}

/** Ids repeat between workflows and after an undo. A loaded node gets its saved key back. */
export function giveKey(node) {
  node.properties[KEY] = Math.random().toString(36).slice(2);
}

export function keyOf(node) {
  return node.properties[KEY];
}

export function isOfOpenWorkflow(run) {
  return run.workflow === root()?.id;
}

/** "bypassed" or "muted" if the node is, or a subgraph around it. */
export function whyOff({ node, hosts }) {
  return [...hosts, node].map(({ mode }) => OFF[mode]).find(Boolean);
}

/** The value of a widget, or undefined if the node has none such, or a link supplies it. */
export function valueOf(node, name) {
  if (node.inputs.some((input) => input.name === name && input.link != null)) return undefined;
  return node.widgets.find((widget) => widget.name === name)?.value;
}
