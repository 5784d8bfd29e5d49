// A job as a whole: what its samplers gained together, and whether they went past the node.

import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { element, verdict } from "./dom.js";
import { isOfOpenWorkflow } from "./graph.js";
import { request, store } from "./store.js";
import { count, duration } from "./wording.js";

/** As in a run's verdict: an estimate has to be this far from 1 to be told. */
const NOISE = 1.03;
/** By workflow, the server's word on the last job that sampled: { job, workflow, warning, idle }. */
const lastJobs = new Map();

export function watchJobEnds(onChange) {
  let worked = new Set();
  api.addEventListener("execution_start", () => (worked = new Set()));
  api.addEventListener("progress", ({ detail }) => worked.add(detail.node));
  api.addEventListener("execution_success", async ({ detail: { prompt_id: job } }) => {
    if (!worked.size) return;
    // The panel says when the server does not answer.
    const told = await request("passed", { job, worked: [...worked] }).catch(() => null);
    if (!told?.workflow) return;
    if (told.warning && told.warning !== lastJobs.get(told.workflow)?.warning) {
      const summary = "Attention Pilot never ran";
      const detail = told.warning;
      app.extensionManager.toast.add({ severity: "warn", summary, detail, life: 15000 });
    }
    lastJobs.set(told.workflow, { ...told, job, after: store.runs.at(-1)?.ended ?? 0 });
    onChange();
  });
}

/** For the open workflow, unless a later job has sampled since. */
function lastWord() {
  const run = store.runs.findLast(isOfOpenWorkflow);
  const told = [...lastJobs.values()].find(isOfOpenWorkflow);
  return told && run?.ended > told.after && run.job !== told.job ? undefined : told;
}

/** [tone, text] for a node's box, if the last job sampled past all its uses. */
export function wasPassed(uses) {
  if (!uses.every(({ id }) => lastWord()?.idle.includes(id))) return undefined;
  return ["warn", "The last job sampled without this node. Is it on a branch that is switched off?"];
}

/** Of the open workflow's last job: [tone, headline, small print] for each thing to say. */
export function lastJob() {
  const [all, told] = [store.runs.filter(isOfOpenWorkflow), lastWord()];
  const runs = all.filter((run) => run.job === (told ?? all.at(-1)).job);
  return [told?.warning && ["warn", told.warning], runs.length && total(runs)].filter(Boolean);
}

export function jobView(lines) {
  return lines.map(([tone, headline, more]) =>
    element(
      "div.ap-job",
      {},
      verdict(tone, more ? element("b", {}, headline) : headline),
      more && element("p.ap-faint", {}, more),
    ),
  );
}

function total(runs) {
  const fresh = runs.filter((run) => !run.cached_from).map((run) => run.report);
  if (!fresh.length) return ["neutral", "The last job's samplers came from ComfyUI's cache."];
  if (fresh.some(({ finished }) => !finished)) return ["neutral", "The last job stopped early."];
  const timed = fresh.filter(({ time }) => time);
  const known = timed.filter((report) => report.verdict.saved_seconds !== null);
  if (!known.length) return ["neutral", "The last job's speed-up was not measured."];

  const sum = (read) => timed.reduce((all, report) => all + read(report), 0);
  const once = sum(({ time }) => time.measuring_seconds);
  const seconds = once + sum(({ time }) => time.model_seconds);
  const saved = sum((report) => report.verdict.saved_seconds ?? 0);
  const ratio = 1 + saved / seconds;
  const savedNextTime = known.reduce((all, { time }) => all + time.saved_seconds, 0);
  const nextTime = 1 + savedNextTime / (seconds - once);
  const times = (x) => `${x.toFixed(x >= 1.25 ? 1 : 2)}x`;
  let [tone, gain] = ["neutral", "nothing gained"];
  if (ratio >= NOISE) [tone, gain] = ["good", `${times(ratio)} faster, ${duration(saved)} saved`];
  else if (nextTime >= NOISE) gain = "nothing gained yet";
  else if (nextTime <= 1 / NOISE)
    [tone, gain] = ["warn", `${times(1 / ratio)} slower, ${duration(-saved)} lost`];
  const hidesAWarning = tone !== "warn" && fresh.some((report) => report.verdict.tone === "warn");
  const more = [
    `Estimated, for ${duration(seconds)} of sampling in ${count(timed.length, "run")}.`,
    once >= 0.5 && `That includes ${duration(once)} of compiling and timing, done once.`,
    known.length < timed.length && `No gain is counted for ${timed.length - known.length} of them.`,
    hidesAWarning && "A run has a warning.",
  ];
  return [hidesAWarning ? "warn" : tone, `Last job: ${gain}.`, more.filter(Boolean).join(" ")];
}
