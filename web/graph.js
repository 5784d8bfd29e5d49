// Match the server's node ids to the nodes of the open workflow.

import { app } from "../../scripts/app.js";

function root() {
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

/** Node ids repeat from one workflow to the next. */
export function isOfOpenWorkflow(run) {
  return run.workflow === root()?.id;
}

/** How to name the node that a run belongs to. */
export function nodeName(run) {
  if (run.workflow === null) return `Node ${run.node} of an API job`;
  if (!isOfOpenWorkflow(run)) return `Node ${run.node} of another workflow`;
  const title = placements().find(({ id }) => id === run.node)?.node.title;
  return `${title ?? "Node"} #${run.node}`;
}
