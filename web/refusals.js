// ComfyUI repeats a node's refusal for every input that the node's check has read.

/** In the server's answer to a job, leave each refusal only on the input that it names first. */
export function keepOneRefusalEach(answer) {
  for (const node of Object.values(answer?.node_errors ?? {})) {
    if (!node.class_type?.startsWith("AttentionPilot")) continue;
    const copies = node.errors.filter(({ type }) => type === "custom_validation_failed");
    const kept = copies.toSorted((one, other) => mention(one) - mention(other))[0];
    node.errors = node.errors.filter((error) => error === kept || !copies.includes(error));
  }
}

/** Where the message names the error's input. `details` is that name, a dash and the message. */
function mention({ details, extra_info: { input_name: name } }) {
  const at = details.slice(name.length).indexOf(name);
  return at < 0 ? Number.MAX_SAFE_INTEGER : at;
}
