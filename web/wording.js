// Captions for a run. The verdict and its details come worded from the server.

export function percent(share) {
  if (share === null) return "not finite";
  if (share > 0 && share < 0.0001) return "below 0.01%";
  return `${share < 0.1 ? Number((100 * share).toPrecision(2)) : Math.round(100 * share)}%`;
}

/** When the run was sampled. */
export function clock(run, more = {}) {
  const time = new Date((run.cached_from ?? run.ended) * 1000);
  return time.toLocaleTimeString([], { hour: "2-digit", minute: "2-digit", ...more });
}

export function fallbackText({ backend, reason }) {
  return `${backend}: ${reason}`;
}

export function askedFor({ backend, quality, sparsity }) {
  return [backend, quality, sparsity].filter(Boolean).join(", ");
}

/** The steps of a sampler that shares its schedule with another, counted from 1. */
export function ownSteps({ sampled_steps: own, steps }) {
  if (own.length >= steps) return null;
  const [first, last] = [own[0] + 1, own.at(-1) + 1];
  return `${first === last ? `step ${first}` : `steps ${first}-${last}`} of ${steps}`;
}

export function count(number, noun) {
  return `${number} ${noun}${number === 1 ? "" : "s"}`;
}

export function duration(seconds) {
  const whole = Math.round(seconds);
  if (seconds >= 120) return `${Math.floor(whole / 60)} min ${whole % 60} s`;
  return `${seconds.toFixed((seconds < 10) + (seconds < 1))} s`;
}
