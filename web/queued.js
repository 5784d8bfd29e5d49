// Follow the jobs that this page queues: what the pack's nodes had as inputs, and where one stopped.

import { api } from "../../scripts/api.js";
import { isOfOpenWorkflow, keyOf, placements } from "./graph.js";
import { keepOneRefusalEach } from "./refusals.js";
import { signature } from "./signature.js";

/** The server copies it into each run, in nodes/page/jobs.py. */
const SIGNATURE = "attention_pilot_signature";
/** By a job's id: its workflow, and the key and signature of each node that has a box. */
const jobs = new Map();
let lastError = null;

/** ComfyUI has no event that comes with a job's prompt, or with the server's answer. */
export function watchJobs(onChange) {
  const queuePrompt = api.queuePrompt;
  api.queuePrompt = function (number, job, ...rest) {
    let nodes = new Map();
    try {
      nodes = sign(job.output);
    } catch (error) {
      console.error(error); // another pack's node may be unreadable, and the job matters more
    }
    const accepted = (answer) => {
      keepOneRefusalEach(answer); // a job with one valid output is queued
      jobs.set(answer?.prompt_id, { workflow: job.workflow?.id, nodes });
      onChange(); // the job may have failed already
      return answer;
    };
    const refused = (error) => {
      keepOneRefusalEach(error.response);
      throw error;
    };
    return queuePrompt.call(this, number, job, ...rest).then(accepted, refused);
  };
  const note = (error) => {
    lastError = error;
    onChange();
  };
  api.addEventListener("execution_start", () => note(null));
  api.addEventListener("execution_error", ({ detail }) => note(detail));
}

function sign(prompt) {
  const nodes = new Map();
  for (const use of placements().filter(({ node, id }) => keyOf(node) && prompt[id])) {
    const signed = { key: keyOf(use.node), signature: signature(use) };
    prompt[use.id]._meta = { ...prompt[use.id]._meta, [SIGNATURE]: signed.signature };
    nodes.set(use.id, signed);
  }
  return nodes;
}

/** The error with which the last job stopped at this use of a node, until its inputs change. */
export function crashAt(use) {
  const job = jobs.get(lastError?.prompt_id);
  if (!job || !isOfOpenWorkflow(job) || lastError.node_id !== use.id) return undefined;
  const was = job.nodes.get(use.id);
  const isSame = was?.key === keyOf(use.node) && was.signature === signature(use);
  return isSame ? lastError.exception_message.trim() : undefined;
}
