// The box at the foot of the node: what to expect, and what the last run did.

import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { element, update, verdict } from "./dom.js";
import { giveKey, isOfOpenWorkflow, placements, valueOf, whyOff } from "./graph.js";
import { crashAt, watchJobs } from "./queued.js";
import { runsOf } from "./own_runs.js";
import { wasPassed } from "./job.js";
import { openPanel } from "./panel.js";
import { checkOnce, refusalOf, store, subscribe } from "./store.js";
import { runView } from "./run_view.js";
import { signature } from "./signature.js";
import { clock } from "./wording.js";

// The box never resizes the node, which would change the saved workflow. Longer text scrolls.
const HEIGHT = 160;
const WIDTH = 360;
const NO_RUN = "After a run, this shows what it gained, and its estimated error.";
/** The inputs that the server refuses some values of. */
const CHECKED = ["dense_layers", "sparse_start", "sparse_end"];
const BUILT_IN = "Triton-sparse";
const boxes = new WeakMap();
let scheduled = false;

export function addStatus(node) {
  giveKey(node);
  const box = element("div.ap-box", { tabIndex: 0 });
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
  boxes.set(node, { box, frame });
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
  // Front end 1.62 announces some changes late, such as a bypass from the keyboard.
  for (const event of ["keyup", "click"]) document.addEventListener(event, refreshStatuses, true);
  watchJobs(refreshStatuses);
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

/**
 * Undo, or another workflow, makes a new node with the same id. The Vue renderer then keeps what it
 * has drawn, and in it the box of the old node.
 */
function replaceStaleFrame(node, frame) {
  if (frame.isConnected || node.graph !== app.canvas.graph) return;
  document.querySelector(`[data-node-id="${CSS.escape(node.id)}"] .ap-status`)?.replaceWith(frame);
}

function draw(node, uses) {
  const { box, frame } = boxes.get(node);
  replaceStaleFrame(node, frame);
  const last = uses.flatMap((use) => lastJob(use, uses.length > 1));
  const backend = valueOf(node, "backend");
  const [tone, text, hasFix] =
    obstacle(node, uses) ?? wasPassed(uses) ?? outlook(backend, valueOf(node, "quality"));
  const hasProblem = tone === "bad" || tone === "warn";
  // A run with today's settings says more than the outlook. No tick stands beside a warning.
  const runLeads = tone !== "bad" && last.some(({ isCurrent }) => isCurrent);
  const shown = last.map(({ run, caption }) => [run.ended, caption]);

  update(box, [tone, text, shown], () => {
    box.scrollTop = 0;
    const fix = { backend: backend === "Auto" ? BUILT_IN : backend };
    const ahead = verdict(tone, text, hasFix && " ", hasFix && link("See the fix", fix));
    const runs = last.map(({ run, caption, isCurrent }) =>
      runView(run, caption, link("Details", { run }), isCurrent && !hasProblem),
    );
    if (runLeads) return [...runs, tone === "warn" && ahead];
    return [ahead, ...runs, !runs.length && element("p.ap-faint", {}, NO_RUN)];
  });
}

/** [tone, text] if the node cannot run as it is. */
function obstacle(node, uses) {
  if (uses.every(whyOff)) return ["neutral", `This node is ${whyOff(uses[0])}, so it does nothing.`];
  const fault = refusalOf(Object.fromEntries(CHECKED.map((name) => [name, valueOf(node, name)])));
  if (fault) return ["bad", fault];
  const crash = uses.map(crashAt).find(Boolean);
  return crash && ["bad", `The last job stopped here: ${crash}`];
}

/** [tone, text, whether the panel has a fix] */
function outlook(backend, quality) {
  if (backend === undefined) return ["neutral", "The backend comes from a link."];
  if (store.failure) return ["bad", store.failure];
  if (!store.status) return ["neutral", "Asking the server…"];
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
        "neutral",
        waiting ? `${known.runs} is tested once the queue is empty.` : `Testing ${known.runs}…`,
      ];
    }
    default: {
      const proviso = known.untested ? ", if it passes its test" : "";
      const instead = backend === "Auto" ? "" : ` ${known.runs} runs instead${proviso}.`;
      return ["warn", `${backend}: ${known.reason}.${instead}`, known.state === "unusable"];
    }
  }
}

/** The runs of the last job that sampled through this use of the node, the latest first. */
function lastJob(use, isShared) {
  const all = runsOf(use);
  const runs = all.filter((run) => run.job === all.at(-1).job);
  const captioned = runs.map((run, index) => {
    // A job need not run the settings that the workflow has.
    const hasSameInputs =
      run.signature === signature(use) &&
      Object.entries(run.settings).every(([name, was]) => (valueOf(use.node, name) ?? was) === was);
    const caption = [
      runs.length > 1 && `run ${index + 1} of ${runs.length}`,
      isShared && `in #${use.hosts.map((host) => host.id).join(":")}`,
      clock(run),
      run.cached_from && "cached",
      !isOfOpenWorkflow(run) && "before this copy was made",
      !hasSameInputs && "with other settings",
    ];
    return { run, caption, isCurrent: hasSameInputs && !whyOff(use) };
  });
  return captioned.reverse();
}

function link(text, target) {
  return element("button.ap-link", { type: "button", onclick: () => openPanel(target) }, text);
}
