// Tell whether anything that leads to a node has changed.
//
// `app.graphToPrompt` would tell too, but it makes widgets upload files and draw random text.

import { idOf } from "./wires.js";

/**
 * A hash of the values of one use of a node, and of all the nodes before it. It holds no ids, and
 * sees through the borders of subgraphs, so that moving nodes into one does not change it.
 */
export function signature({ node, hosts }, known = new Map()) {
  const id = idOf({ node, hosts });
  if (known.has(id)) return known.get(id);
  known.set(id, null); // ends a loop of links
  const values = new Map(node.widgets?.filter(isSent).map(({ name, value }) => [name, value]));
  for (const { name, link } of node.inputs ?? []) {
    const value = carriedBy(node.graph.getLink(link), node.graph, hosts, known);
    if (value !== undefined) values.set(name, value);
  }
  known.set(id, hash(JSON.stringify([node.type, node.mode, ...values])));
  return known.get(id);
}

function isSent(widget) {
  return widget.serialize !== false && widget.options?.serialize !== false;
}

/** The value or the output at the far end of a link. Undefined if there is none. */
function carriedBy(link, graph, hosts, known) {
  if (!link) return undefined;
  const slot = link.origin_slot;
  if (link.originIsIoNode) {
    const host = hosts.at(-1);
    const input = host.inputs[slot];
    const outer = carriedBy(host.graph.getLink(input.link), host.graph, hosts.slice(0, -1), known);
    return outer ?? host.getWidgetFromSlot(input)?.value;
  }
  const node = graph.getNodeById(link.origin_id);
  if (!node) return undefined;
  if (node.subgraph && !node.mode) {
    const [inner] = node.subgraph.outputs[slot].getLinks();
    return carriedBy(inner, node.subgraph, [...hosts, node], known);
  }
  // A reroute, or a node that stands for a link, passes on what it gets.
  const passed = node.isVirtualNode && node.getInputLink(slot);
  if (passed) return carriedBy(passed, graph, hosts, known);
  return [signature({ node, hosts }, known), slot];
}

/** FNV-1a. `crypto.subtle` is missing in a page that comes over plain HTTP. */
function hash(text) {
  let sum = 0x811c9dc5;
  for (const letter of text) sum = Math.imul(sum ^ letter.codePointAt(0), 0x01000193);
  return (sum >>> 0).toString(36);
}
