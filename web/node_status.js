// The box at the foot of the node: what to expect, and what the last run did.

import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { element, facts, update, verdict } from "./dom.js";
import { isOfOpenWorkflow, placements } from "./graph.js";
import { openPanel } from "./panel.js";
import { checkOnce, runId, store, subscribe } from "./store.js";
import { briefFacts, clock } from "./wording.js";

// The box never resizes the node, which would change the saved workflow. Longer text scrolls.
const HEIGHT = 160;
const WIDTH = 360;
const boxes = new WeakMap();
let scheduled = false;

export function addStatus(node) {
  const parts = { outlook: element("div.ap-outlook"), runs: element("div.ap-runs") };
  const box = element("div.ap-box", { tabIndex: 0 }, parts.outlook, parts.runs);
  box.dataset.captureWheel = "true";
  const frame = element("div.ap.ap-status", {}, box);
  frame.style.setProperty("--ap-height", `${HEIGHT}px`);
  const widget = node.addDOMWidget("attention_pilot_status", "attention_pilot_status", frame, {
    serialize: false, // keeps it out of the prompt
    hideInPanel: true,
    margin: 8,
    getMinHeight: () => HEIGHT,
  });
  widget.serialize = false; // keeps it out of the saved workflow
  boxes.set(node, { ...parts, frame });
  node.setSize([Math.max(node.size[0], WIDTH), node.computeSize()[1]]);

  for (const each of node.widgets) refreshAfter(each, "callback");
  refreshAfter(node, "onAdded");
  refreshAfter(node, "onConnectionsChange");
}

function refreshAfter(owner, method) {
  const original = owner[method];
  owner[method] = function (...args) {
    refreshStatuses();
    return original?.apply(this, args);
  };
}

export function watchStatuses() {
  subscribe(refreshStatuses);
  api.addEventListener("graphChanged", refreshStatuses);
  refreshStatuses();
}

/** Redraw every box, once the current change to the graph is complete. */
export function refreshStatuses() {
  if (scheduled) return;
  scheduled = true;
  setTimeout(() => {
    scheduled = false;
    const all = placements().filter(({ node }) => boxes.has(node));
    for (const node of new Set(all.map((use) => use.node))) {
      draw(
        node,
        all.filter((use) => use.node === node),
      );
    }
  });
}

/** A widget's value, or undefined if a link supplies it. */
function valueOf(node, name) {
  if (node.inputs.some((input) => input.name === name && input.link != null)) return undefined;
  return node.widgets.find((widget) => widget.name === name)?.value;
}

/**
 * Undo, or another workflow, makes a new node with the same id. The Vue renderer then keeps what it
 * has drawn, and in it the box of the old node.
 */
function replaceStaleFrame(node, frame) {
  if (frame.isConnected || node.graph !== app.canvas.graph) return;
  document.querySelector(`[data-node-id="${CSS.escape(node.id)}"] .ap-status`)?.replaceWith(frame);
}

function draw(node, uses) {
  const parts = boxes.get(node);
  replaceStaleFrame(node, parts.frame);
  const [tone, text, hasFix] = outlook(valueOf(node, "backend"), valueOf(node, "quality"));
  update(parts.outlook, [tone, text], () =>
    verdict(
      tone,
      text,
      hasFix && " ",
      hasFix && link("See the fix", { backend: valueOf(node, "backend") }),
    ),
  );

  const last = uses.flatMap((use) => lastJob(node, use, uses.length > 1));
  update(
    parts.runs,
    last.map(({ run, title }) => [runId(run), title]),
    () =>
      last.length
        ? last.map(runView)
        : element(
            "p.ap-faint",
            {},
            "After a run, this shows what ran, the speed-up and the error.",
          ),
  );
}

/** [tone, text, whether the panel has a fix] */
function outlook(backend, quality) {
  if (backend === undefined) return ["faint", "The backend comes from a link."];
  if (store.failure) return ["bad", store.failure];
  if (!store.status) return ["faint", "Asking the server…"];
  const known = store.status.outlooks[backend]?.[quality ?? "balanced"];
  if (!known) return ["bad", `There is no backend ${backend} with quality ${quality}.`];
  if (known.untested) checkOnce([known.untested]);
  switch (known.state) {
    case "auto":
      return ["good", "Auto times the usable backends in the run, and takes the fastest."];
    case "ready":
      return ["good", `${known.runs} is ready.`];
    case "untested": {
      const waiting = store.status.checking?.waiting;
      return [
        "faint",
        waiting ? `${known.runs} is tested once the queue is empty.` : `Testing ${known.runs}…`,
      ];
    }
    default: {
      const instead = `${known.runs} runs instead${known.untested ? ", if it passes its test" : ""}.`;
      return ["warn", `${backend}: ${known.reason}. ${instead}`, known.state === "unusable"];
    }
  }
}

/** The runs of the last job that sampled through this use of the node, the latest first. */
function lastJob(node, use, shared) {
  const all = store.runs.filter((run) => run.node === use.id && isOfOpenWorkflow(run));
  const runs = all.filter((run) => run.job === all.at(-1).job);
  const titled = runs.map((run, index) => {
    const edited = Object.entries(run.settings).some(
      ([name, was]) => (valueOf(node, name) ?? was) !== was,
    );
    const title = [
      runs.length > 1 ? `Run ${index + 1} of ${runs.length}` : "Last run",
      shared && `in #${use.hosts.map((host) => host.id).join(":")}`,
      clock(run),
      !run.report.finished && "stopped early",
      edited && "with other settings",
    ];
    return { run, title: title.filter(Boolean).join(", ") };
  });
  return titled.reverse();
}

function runView({ run, title }) {
  const head = element("p.ap-head", {}, element("span", {}, title), link("Details", { run }));
  return element("div.ap-run", {}, head, facts(briefFacts(run.report)));
}

function link(text, target) {
  return element("button.ap-link", { type: "button", onclick: () => openPanel(target) }, text);
}
