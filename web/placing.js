// Put the node into the open workflow, and set all its copies at once.

import { app } from "../../scripts/app.js";
import { placements, valueOf } from "./graph.js";
import { PILOT, linkInto, pilots, samplerPorts, stepBack, upstream } from "./wires.js";

const MODEL = ["MODEL"];
/** Between nodes, with room for a title bar. */
const MARGIN = 50;
export const SHARED = ["backend", "quality"];

function asOneUndoStep(change) {
  app.canvas.emitBeforeChange();
  try {
    return change();
  } finally {
    app.canvas.emitAfterChange();
    app.canvas.setDirty(true, true);
  }
}

function isBehindAPilot(port) {
  return upstream(port, MODEL).some(({ node }) => node.type === PILOT);
}

/**
 * Where nodes must go so that each way to this port passes exactly one. That is the port itself,
 * unless a branch of a switch, or another use of its subgraph, has one already.
 */
function gaps(port, uses, trail = []) {
  const link = linkInto(port);
  if (!link || trail.includes(link)) return [];
  const twins = uses.filter(({ node }) => node === port.node);
  if (![port, ...twins].some((use) => isBehindAPilot({ ...use, slot: port.slot }))) return [port];
  const { source, ports } = stepBack(port, MODEL);
  if (source?.node.type === PILOT) return [];
  return ports.flatMap((each) => gaps(each, uses, [...trail, link]));
}

/** Returns the nodes that it has added. Samplers that share a wire share a node. */
export function addToWorkflow() {
  const settings = SHARED.map((name) => [name, sharedValue(name)]).filter(([, value]) => value);
  // A sampler may hand its model on to the next, so the earlier comes first.
  const depth = (port) => upstream(port, MODEL).length;
  const added = [];
  asOneUndoStep(() => {
    for (const sampler of samplerPorts().sort((a, b) => depth(a) - depth(b))) {
      for (const port of gaps(sampler, placements())) {
        if (isBehindAPilot(port)) continue; // two branches have led to the same gap
        let node = added.find((each) => hasSameSource({ node: each, slot: 0 }, port));
        if (!node) added.push((node = addBeside(port, settings)));
        node.connect(0, port.node, port.slot);
      }
    }
    // The order is saved, so the next Run would otherwise make a second step to undo.
    for (const { graph } of added) graph.updateExecutionOrder();
  });
  return added;
}

function hasSameSource(one, other) {
  const [a, b] = [one, other].map(linkInto);
  const isSameOutput = a.origin_id === b.origin_id && a.origin_slot === b.origin_slot;
  return isSameOutput && one.node.graph === other.node.graph;
}

/** A new node, fed by what feeds the port. */
function addBeside(port, settings) {
  const { graph } = port.node;
  const node = LiteGraph.createNode(PILOT);
  // The Vue renderer would round it later, which makes a second step to undo.
  node.setSize([...node.size].map(Math.ceil));
  node.pos = freePlace(graph, node.size, port.node.pos);
  graph.add(node);
  for (const [name, value] of settings) setWidget(node, name, value);
  const { subgraphInput, outputNode, link } = linkInto(port).resolve(graph);
  if (subgraphInput) subgraphInput.connect(node.inputs[0], node);
  else outputNode.connect(link.origin_slot, node, 0);
  return node;
}

/** The nearest place to the left of a point where a node covers no other. Nothing is moved. */
function freePlace(graph, [width, height], [right, top]) {
  const taken = [...graph.nodes, graph.inputNode, graph.outputNode].filter(Boolean);
  const isFree = ([x, y]) =>
    taken.every(
      ({ pos, size }) =>
        x + width + MARGIN <= pos[0] ||
        y + height + MARGIN <= pos[1] ||
        pos[0] + size[0] + MARGIN <= x ||
        pos[1] + size[1] + MARGIN <= y,
    );
  for (let radius = 0; ; radius += MARGIN) {
    for (let turn = 0; turn < 2 * Math.PI; turn += Math.PI / 12) {
      const x = right - width - MARGIN - radius * Math.cos(turn);
      const place = [x, top - radius * Math.sin(turn)].map(Math.round);
      if (isFree(place)) return place;
    }
  }
}

function setWidget(node, name, value) {
  const widget = node.widgets.find((each) => each.name === name);
  widget.value = value;
  widget.callback?.(value);
}

/** The nodes whose input of this name is not a link. */
export function settable(name) {
  return pilots()
    .map(({ node }) => node)
    .filter((node) => valueOf(node, name) !== undefined);
}

/** Undefined unless they all agree. */
export function sharedValue(name) {
  const values = new Set(settable(name).map((node) => valueOf(node, name)));
  return values.size === 1 ? [...values][0] : undefined;
}

export function setAll(name, value) {
  asOneUndoStep(() => settable(name).forEach((node) => setWidget(node, name, value)));
}

/** Open the node's subgraph, and bring the node to the middle. */
export function reveal(node) {
  if (app.canvas.graph !== node.graph) app.canvas.setGraph(node.graph);
  // The front end first restores the view that this graph had.
  requestAnimationFrame(() => app.canvas.animateToBounds(node.boundingRect, { zoom: 0.4 }));
}
