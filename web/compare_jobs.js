// Make a comparison's jobs from the open workflow's prompt. The workflow itself is only read.

import { placements } from "./graph.js";
import { PILOT, idOf, isOn, portsOf, samplerPorts, upstream } from "./wires.js";

export const STOCK = "stock";
/** Ids that no workflow has. */
export const RESULT = "9000000";
const FRAME_RATES = ["fps", "frame_rate"];

function inputName({ node, slot }) {
  return node.inputs[slot].name;
}

function picturePorts() {
  return placements()
    .filter((use) => use.node.constructor.nodeData?.output_node && isOn(use))
    .flatMap((use) => portsOf(use, ["IMAGE", "VIDEO"]).slice(0, 1));
}

/** The inputs of nodes that save or show what was sampled. The likeliest to be final is first. */
export function results() {
  const samplers = new Set(samplerPorts().filter(isOn).map(idOf));
  return picturePorts()
    .map((port) => {
      const before = upstream(port).map(idOf);
      const sampled = before.filter((id) => samplers.has(id)).length;
      return { port, sampled, saves: !port.node.type.startsWith("Preview"), depth: before.length };
    })
    .filter(({ sampled }) => sampled)
    .sort((a, b) => b.sampled - a.sampled || b.saves - a.saves || b.depth - a.depth)
    .map(({ port }) => port);
}

/** One prompt for each quality, or STOCK. All come from one, and so have the same seeds. */
export function jobs(original, result, qualities, backend) {
  const comparison = Math.random().toString(36).slice(2);
  return qualities.map((quality) => {
    const prompt = JSON.parse(JSON.stringify(original)); // some values are Vue proxies
    const { inputs } = prompt[idOf(result)];
    const fps = FRAME_RATES.map((name) => inputs[name]).find(Boolean);
    prompt[RESULT] = {
      class_type: "AttentionPilotCompareResult",
      inputs: { comparison, quality, result: inputs[inputName(result)], fps },
    };
    samplerPorts().forEach((port, index) => {
      const [sampler, name] = [prompt[idOf(port)]?.inputs, inputName(port)];
      if (!sampler?.[name]) return;
      const id = String(Number(RESULT) + 1 + index);
      prompt[id] = {
        class_type: "AttentionPilotCompareStopwatch",
        inputs: { comparison, quality, backend, model: sampler[name] },
      };
      sampler[name] = [id, 0];
    });
    for (const [id, node] of Object.entries(prompt)) {
      if (node.class_type !== PILOT) continue;
      if (quality === STOCK) skip(prompt, id, "model");
      else node.inputs.quality = quality;
    }
    // A save node may pass its pictures on, and would then write to the user's output folder.
    for (const port of picturePorts()) {
      const { type, outputs } = port.node;
      if (type.startsWith("Save") && outputs.length === 1) skip(prompt, idOf(port), inputName(port));
    }
    return leadingTo(prompt, RESULT);
  });
}

/** Give whatever takes a node's output one of its inputs instead. */
function skip(prompt, id, input) {
  for (const { inputs } of Object.values(prompt)) {
    for (const [name, value] of Object.entries(inputs))
      if (Array.isArray(value) && value[0] === id) inputs[name] = prompt[id].inputs[input];
  }
}

function leadingTo(prompt, last) {
  const needed = new Set([last]);
  for (const id of needed) {
    const links = Object.values(prompt[id].inputs).filter(Array.isArray);
    for (const [source] of links) if (source in prompt) needed.add(source);
  }
  return Object.fromEntries([...needed].map((id) => [id, prompt[id]]));
}
