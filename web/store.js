// What the server has said, and the requests that ask it.

import { api } from "../../scripts/api.js";

const KEPT_RUNS = 32;

export const store = {
  /** The answer of the status route, or null before the first. */
  status: null,
  /** Why the last request failed, or null. */
  failure: null,
  /** Sampling runs, oldest first. */
  runs: [],
};

const listeners = [];
const asked = new Set();
let latestRequest = 0;

export function subscribe(listener) {
  listeners.push(listener);
}

function changed() {
  for (const listener of listeners) listener();
}

async function request(route, body) {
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

export async function ticket() {
  return (await request("ticket")).text;
}

export function runId(run) {
  return `${run.node} ${run.ended}`;
}

function addRuns(runs) {
  const byId = new Map([...store.runs, ...runs].map((run) => [runId(run), run]));
  store.runs = [...byId.values()].sort((a, b) => a.ended - b.ended).slice(-KEPT_RUNS);
  changed();
}

function loadAll() {
  asked.clear();
  loadStatus();
  request("runs").then(addRuns, fail);
}

/** `onRun` gets each run as it ends, and none from before the page loaded. */
export function connect(onRun) {
  api.addEventListener("attention_pilot.status", loadStatus);
  api.addEventListener("attention_pilot.run", ({ detail: run }) => {
    addRuns([run]);
    onRun(run);
    loadStatus(); // a run loads backends, and so learns their state
  });
  api.addEventListener("reconnected", loadAll);
  loadAll();
}
