// Match the server's runs to the nodes of the open workflow.

import { app } from "../../scripts/app.js";
import { keyOf, placements, root } from "./graph.js";
import { store } from "./store.js";

/** By the id of each workflow that has been open: the `ended` of the runs that it was copied with. */
const inherited = new Map();
/** The open workflow that the one being loaded is a copy of. */
let original;

/** The runs of one use of a node, oldest first. */
export function runsOf({ node, id }) {
  const runs = runsIn(root().id).filter((run) => run.key === keyOf(node));
  const own = runs.filter((run) => run.node === id);
  if (own.length) return own;
  // Moving into a subgraph or out of it changes a node's id. A pasted node has the same key.
  const twins = placements().filter((use) => keyOf(use.node) === keyOf(node));
  return runs.filter(
    (run) =>
      !twins.some((use) => use.id === run.node) &&
      (twins.length === 1 || run.node.split(":").at(-1) === String(node.id)),
  );
}

function runsIn(workflow) {
  const earlier = inherited.get(workflow) ?? [];
  return store.runs.filter((run) => run.workflow === workflow || earlier.includes(run.ended));
}

/** Save As and Duplicate give a workflow a new id, and leave no trace of the old one. */
export function beforeLoad(loaded) {
  const { activeWorkflow, openWorkflows } = app.extensionManager.workflow;
  original = [activeWorkflow, ...openWorkflows]
    .map((each) => each?.activeState)
    .find((each) => each && outline(each) === outline(loaded));
}

export function afterLoad() {
  if (inherited.has(root().id)) return;
  const runs = original ? runsIn(original.id) : [];
  inherited.set(
    root().id,
    runs.map((run) => run.ended),
  );
}

function outline(workflow) {
  const graphs = [workflow, ...(workflow.definitions?.subgraphs ?? [])];
  const nodes = graphs.flatMap((graph) => graph.nodes ?? []);
  return String(nodes.map((node) => JSON.stringify([node.id, node.widgets_values])).sort());
}
