// Follow the open workflow's wires backwards, through subgraphs, switches and reroutes.
// A port is one input of one use of a node: { node, hosts, slot }.

import { placements, whyOff } from "./graph.js";

export const PILOT = "AttentionPilot";
const ATTENTION = /attention|attn|(?<![a-z])sage|sparge|sparse/i;

export function idOf({ node, hosts }) {
  return [...hosts, node].map((each) => each.id).join(":");
}

/** Without the search words in our own title. A node that is not installed may have no title. */
export function nameOf(use) {
  const title = use.node.title ?? use.node.type;
  return `${title.replace(/ \(Sage, .*/, "")} #${idOf(use)}`;
}

export function isOn(use) {
  return !whyOff(use);
}

export function linkInto({ node, slot }) {
  const id = node.inputs[slot]?.link;
  return id == null ? undefined : node.graph.getLink(id);
}

/** The linked inputs of a use of a node: all, or those that carry one of these types. */
export function portsOf({ node, hosts }, types) {
  const carries = (port) =>
    [linkInto(port).type, node.inputs[port.slot].type].some((type) => types.includes(type));
  return (node.inputs ?? [])
    .map((_, slot) => ({ node, hosts, slot }))
    .filter((port) => linkInto(port) && (!types || node.isVirtualNode || carries(port)));
}

function gives(node, type) {
  return (node.outputs ?? []).some((output) => output.type === type);
}

/** One step back: the node that feeds a port, if it is a real one, and the ports that feed that. */
export function stepBack(port, types) {
  const link = linkInto(port);
  if (!link) return { ports: [] };
  if (!link.originIsIoNode) return behind(port.node.graph, link, port.hosts, types);
  const [node, hosts] = [port.hosts.at(-1), port.hosts.slice(0, -1)];
  return { ports: [{ node, hosts, slot: link.origin_slot }] };
}

function behind(graph, link, hosts, types) {
  const node = graph.getNodeById(link.origin_id);
  if (!node) return { ports: [] };
  if (node.subgraph) {
    const [inner] = node.subgraph.outputNode.slots[link.origin_slot].getLinks();
    if (!inner) return { ports: [] };
    if (inner.originIsIoNode) return { ports: [{ node, hosts, slot: inner.origin_slot }] };
    return behind(node.subgraph, inner, [...hosts, node], types);
  }
  // A Get node has no wire, and answers with that of its Set node.
  const hidden = node.isVirtualNode && !node.inputs?.length && node.getInputLink(link.origin_slot);
  const setter = hidden && graph.getNodeById(hidden.target_id);
  if (setter) return { ports: [{ node: setter, hosts, slot: hidden.target_slot }] };
  return { source: { node, hosts }, ports: portsOf({ node, hosts }, types) };
}

/** The uses of nodes that lead to a port, along any wire or only those of some types. */
export function upstream(port, types) {
  const [seen, sources, waiting] = [new Set(), new Map(), [port]];
  for (const each of waiting) {
    const key = `${idOf(each)} ${each.slot}`;
    if (seen.has(key)) continue;
    seen.add(key);
    const { source, ports } = stepBack(each, types);
    if (source) sources.set(idOf(source), source);
    waiting.push(...ports);
  }
  return [...sources.values()];
}

/** A scheduler or a detector takes a model too, and a patch may give a latent beside its model. */
function isSampler(node) {
  if (node.type?.startsWith(PILOT)) return false; // the benchmark needs the model as it is
  if (node.widgets?.some(({ name }) => name === "sampler_name")) return true;
  return gives(node, "GUIDER") || (gives(node, "LATENT") && !gives(node, "MODEL"));
}

/** The model inputs of every sampler and guider. */
export function samplerPorts() {
  return placements()
    .filter(({ node }) => isSampler(node))
    .flatMap((use) => portsOf(use, ["MODEL"]));
}

/** One use of each node. */
function distinct(uses) {
  return [...new Map(uses.map((use) => [use.node, use])).values()];
}

export function pilots() {
  return distinct(placements().filter(({ node }) => node.type === PILOT));
}

/** Other packs' attention patches, as far as their names tell. */
export function otherAttentionNodes() {
  const isOther = ({ type }) =>
    ATTENTION.test(type) && !type.startsWith(PILOT) && !type.endsWith("AttentionMultiply");
  return distinct(
    placements().filter((use) => isOn(use) && gives(use.node, "MODEL") && isOther(use.node)),
  );
}
