// Queue a comparison, follow its jobs, and cancel them.

import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { RESULT, STOCK, jobs } from "./compare_jobs.js";
import { request } from "./store.js";

const STORED = "AttentionPilot.comparison";
export const HEADS = ["Setting", "Sampling", "Speed-up", "PSNR"];
export const SMALL_PRINT =
  "Each is timed once, without loading and compiling. PSNR is against the result without the " +
  "node: higher is closer, and a result can differ without being worse.";

/**
 * The last one, which outlasts a reload: { workflow, rows }. A row has a `name`, a `job` and a
 * `state`. It then gains a `failure`, or the `result` that nodes/compare/rows.py makes.
 */
export let comparison = JSON.parse(sessionStorage.getItem(STORED));
let onChange;
let following = Promise.resolve();

export function watchComparison(listener) {
  onChange = listener;
  api.addEventListener("status", follow); // sent whenever the queue changes
  follow();
}

function changed() {
  sessionStorage.setItem(STORED, JSON.stringify(comparison));
  onChange();
}

export function unfinished() {
  return comparison?.rows.filter(({ state }) => state === "Queued" || state === "Running") ?? [];
}

/** Throws if ComfyUI refuses a job, and then leaves none queued. */
export async function start(result, qualities, backend) {
  const { workflow, output } = await app.graphToPrompt();
  // Without its id, the boxes do not take these runs for the workflow's own.
  const anonymous = { ...workflow, id: undefined };
  const all = [STOCK, ...qualities];
  const rows = [];
  try {
    for (const [index, prompt] of jobs(output, result, all, backend).entries()) {
      const options = { partialExecutionTargets: [RESULT] };
      const answer = await api.queuePrompt(0, { workflow: anonymous, output: prompt }, options);
      const name = index ? all[index] : "Without the node";
      rows.push({ name, job: answer.prompt_id, state: "Queued" });
    }
  } catch (error) {
    if (rows.length) await cancel(rows);
    throw error;
  }
  comparison = { workflow: app.extensionManager.workflow.activeWorkflow.filename, rows };
  changed();
  follow();
}

/** The user's other jobs go on. The last goes first, so that none starts meanwhile. */
export async function cancel(rows = unfinished()) {
  const body = JSON.stringify({ job_ids: rows.map(({ job }) => job).reverse() });
  const headers = { "Content-Type": "application/json" };
  await api.fetchApi("/jobs/cancel", { method: "POST", headers, body });
}

async function get(route) {
  return (await api.fetchApi(route)).json();
}

/** Asking, not listening, also finds a job that was removed from the queue, or lost in a restart. */
function follow() {
  following = following.then(refresh).catch(() => {}); // the next event tries again
}

async function refresh() {
  const rows = unfinished();
  if (!rows.length) return;
  const queue = await get("/queue");
  for (const row of rows) {
    const isIn = (list) => list.some(([, job]) => job === row.job);
    if (isIn(queue.queue_running)) row.state = "Running";
    else if (!isIn(queue.queue_pending))
      Object.assign(row, outcome((await get(`/history/${row.job}`))[row.job]));
  }
  changed();
}

function outcome(history) {
  const result = history?.outputs[RESULT]?.attention_pilot_row[0];
  if (result) return { state: "Done", result };
  const [, error] = history?.status.messages.find(([kind]) => kind === "execution_error") ?? [];
  if (!error) return { state: "Cancelled" };
  const [cause] = error.exception_message.trim().split("\n");
  return { state: "Failed", failure: `${error.node_type}: ${cause}` };
}

export function cellsOf({ name, state, result }) {
  return [name, ...(result?.figures ?? [state, "", ""])];
}

export function warningsOf({ failure, result }) {
  return failure ? [failure] : (result?.warnings ?? []);
}

/** The table as Markdown that also lines up as plain text, and then the machine's report. */
export async function report() {
  const { rows } = comparison;
  const cells = [HEADS, ...rows.map(cellsOf)];
  const widths = HEADS.map((_, column) => Math.max(...cells.map((row) => row[column].length)));
  cells.splice(1, 0, widths.map((width) => "-".repeat(width)));
  const lines = cells.map((row) => `| ${row.map((x, at) => x.padEnd(widths[at])).join(" | ")} |`);
  const notes = rows.flatMap((row) =>
    [...(row.result?.ran ?? []), ...warningsOf(row)].map((text) => `- ${row.name}: ${text}`),
  );
  const size = rows.find(({ result }) => result)?.result.size;
  const parts = [lines.join("\n"), notes.join("\n"), size ? `${size}. ${SMALL_PRINT}` : ""];
  return (await request("ticket", { table: parts.filter(Boolean).join("\n\n") })).text;
}
