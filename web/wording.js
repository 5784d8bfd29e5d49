// The figures of a run's report in words. The verdict comes worded from the server.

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

function count(number, noun) {
  return `${number}\u00a0${noun}${number === 1 ? "" : "s"}`;
}

export function fallbackText({ backend, reason }) {
  return `${backend}: ${reason}`;
}

function seconds(value) {
  return `${value.toFixed(Math.abs(value) < 10 ? 2 : 0)} s`;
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

/** As the verdict names them. */
function plain(backend) {
  return backend
    .replace("ComfyUI's own function", "ComfyUI's attention")
    .replace("PyTorch chunked", "PyTorch");
}

function tally(name, rows, describe, tone) {
  const text = (row) => `${describe(row)}, ${count(row.count, "call")}`;
  return rows.map((row, index) => [index ? "" : name, text(row), tone]);
}

/** Rows for `facts`, with what the verdict leaves out. */
export function details(report) {
  const { time, error, verdict } = report;
  const rows = [
    ["Asked for", askedFor(report)],
    ...tally("Ran", report.calls, (each) => plain(each.backend)),
    ...tally("Fallback", report.fallbacks, fallbackText, "warn"),
    ...tally("Kept dense", report.longest_calls.kept_dense, (each) => each.reason),
  ];
  if (time) {
    const share = `${time.attention_estimated ? "about " : ""}${percent(time.attention_share)}`;
    rows.push(["Model time", `${seconds(time.model_seconds)}, ${share} of it attention`]);
  }
  if (verdict.speedup !== null) {
    const against = `the speed of ${plain(time.baseline)} (estimated)`;
    rows.push(["Attention", `${time.attention_speedup.toFixed(2)}x ${against}`]);
  }
  if (error) {
    const worst = `worst call ${percent(error.worst_call)}, worst head ${percent(error.worst_head)}`;
    rows.push(["Error", `${worst}, in ${count(error.checked_calls, "checked call")}`]);
  }
  const untold = report.events.filter((text) => !verdict.lines.some((line) => line.text === text));
  return [...rows, ...untold.map((text) => ["Note", plain(text)])];
}
