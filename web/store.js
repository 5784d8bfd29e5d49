// What the server has said, and the requests that ask it.

import { api } from "../../scripts/api.js";

export const store = {
  /** The answer of the status route, or null before the first. */
  status: null,
  /** Why the last request failed, or null. */
  failure: null,
  /** Sampling runs, oldest first. No two have the same `ended`. */
  runs: [],
};

const listeners = [];
const asked = new Set();
const refusals = new Map();
let latestRequest = 0;

export function subscribe(listener) {
  listeners.push(listener);
}

function changed() {
  for (const listener of listeners) listener();
}

export async function request(route, body) {
  const headers = { "Content-Type": "application/json" };
  const options = body ? { method: "POST", headers, body: JSON.stringify(body) } : {};
  const response = await api.fetchApi(`/attention_pilot/${route}`, options);
  if (!response.ok) throw new Error(`${response.status} ${await response.text()}`);
  return response.json();
}

function fail(error) {
  store.failure = `ComfyUI's server did not answer (${error.message}).`;
  changed();
}

export async function loadStatus() {
  const mine = ++latestRequest;
  try {
    const status = await request("status");
    if (mine !== latestRequest) return;
    Object.assign(store, { status, failure: null });
  } catch (error) {
    return mine === latestRequest ? fail(error) : undefined;
  }
  changed();
}

/** Test these backends, or all. The server says when it has news. */
export function check(backends) {
  return request("check", { backends }).catch(fail);
}

/** Have backends tested that never were, without asking twice. */
export function checkOnce(backends) {
  const fresh = backends.filter((name) => !asked.has(name));
  for (const name of fresh) asked.add(name);
  if (fresh.length) check(fresh);
}

/** Why the server would refuse a job with these inputs. Null if it would not, or has yet to say. */
export function refusalOf(inputs) {
  const key = JSON.stringify(inputs);
  if (!refusals.has(key)) {
    refusals.set(key, null);
    request("validate", inputs).then(({ refusal }) => {
      refusals.set(key, refusal);
      if (refusal) changed();
    }, fail);
  }
  return refusals.get(key);
}

export async function ticket(run) {
  return (await request("ticket", run)).text;
}

function addRuns(runs) {
  const byEnd = new Map([...store.runs, ...runs].map((run) => [run.ended, run]));
  store.runs = [...byEnd.values()].sort((a, b) => a.ended - b.ended);
  changed();
}

function loadAll() {
  asked.clear();
  refusals.clear();
  loadStatus();
  request("runs").then(addRuns, fail);
}

/** `onRun` gets each run as it ends, and none from before the page loaded. */
export function connect(onRun) {
  api.addEventListener("attention_pilot.status", loadStatus);
  api.addEventListener("attention_pilot.run", ({ detail: run }) => {
    store.runs = store.runs.filter(({ ended }) => !run.dropped.includes(ended));
    addRuns([run]);
    if (run.cached_from) return;
    onRun(run);
    loadStatus(); // a run loads backends, and so learns their state
  });
  api.addEventListener("execution_cached", ({ detail: { prompt_id: job, nodes: cached } }) => {
    if (store.runs.some((run) => cached.includes(run.sampler)))
      request("recall", { job, cached }).catch(fail);
  });
  api.addEventListener("reconnected", loadAll);
  loadAll();
}
