// A run's report in words. The node and the panel say the same things the same way.

export function percent(share) {
  return `${share < 0.1 ? Number((100 * share).toFixed(1)) : Math.round(100 * share)}%`;
}

export function figure(value) {
  if (value === null) return "not finite";
  if (value === 0) return "0";
  return value < 0.0001 ? value.toExponential(1) : value.toPrecision(2);
}

export function clock(run) {
  return new Date(run.ended * 1000).toLocaleTimeString([], { hour: "2-digit", minute: "2-digit" });
}

export function count(number, noun) {
  return `${number} ${noun}${number === 1 ? "" : "s"}`;
}

export function fallbackText({ backend, reason }) {
  return `${backend}: ${reason}`;
}

function seconds(value) {
  return `${value.toFixed(Math.abs(value) < 10 ? 2 : 0)} s`;
}

function speedUp(time) {
  const parts = [
    ["attention", time?.attention_speedup],
    ["step", time?.step_speedup],
  ];
  const known = parts.filter(([, ratio]) => ratio != null);
  if (!known.length) return ["Speed-up", "not measured", "faint"];
  const text = known.map(([name, ratio]) => `${name}\u00a0${ratio.toFixed(2)}×`).join(", ");
  const slower = known.some(([, ratio]) => ratio < 0.98);
  return ["Speed-up", `${text} (${slower ? "slower; " : ""}estimated)`, slower && "warn"];
}

function error({ error, ceiling }) {
  if (!error) return ["Error", "no call needed a check", "faint"];
  const limit = ceiling ? `, ceiling ${ceiling}` : "";
  const text = `${figure(error.mean)}, worst call ${figure(error.worst_call)}${limit}`;
  return ["Error", text, ceiling && !(error.worst_call <= ceiling) && "warn"];
}

/** [4, 5, 6, 9] as "5–7, 10": people count steps from 1. */
function stepRanges(steps) {
  const ranges = [];
  for (const step of [...steps].sort((a, b) => a - b)) {
    if (ranges.at(-1)?.[1] === step) ranges.at(-1)[1] = step + 1;
    else ranges.push([step + 1, step + 1]);
  }
  return ranges.map(([from, to]) => (from === to ? from : `${from}–${to}`)).join(", ");
}

function problems(report, describeFallback) {
  return [
    ...report.warnings.map((text) => ["Warning", text, "warn"]),
    ...report.fallbacks.map((each) => ["Fallback", describeFallback(each), "warn"]),
    ...report.events.map((text) => ["Note", text, "warn"]),
  ];
}

function tally(name, rows, describe) {
  return rows.map((row, index) => [index ? "" : name, `${describe(row)}\u00a0×${row.count}`]);
}

/** Rows for `facts`, short enough for the node. */
export function briefFacts(report) {
  const [first, ...others] = report.calls;
  if (!first)
    return [["Ran", "no attention call was seen", "warn"], ...problems(report, fallbackText)];
  const sparse = report.density !== null && !first.backend.includes("density");
  const density = sparse ? `; sparse calls at ${percent(report.density)} density` : "";
  const more = others.length ? ` (+${others.length} more)` : "";
  return [
    ["Ran", first.backend + more + density],
    speedUp(report.time),
    error(report),
    ...problems(report, fallbackText),
  ];
}

/** Rows for `facts`, with everything that the report holds. */
export function fullFacts(report) {
  const { time } = report;
  const rows = [["Asked for", `${report.backend}, ${report.quality}`]];
  rows.push(...tally("Ran", report.calls, (each) => each.backend));
  rows.push(...problems(report, (each) => `${fallbackText(each)}\u00a0×${each.count}`));
  if (!report.calls.length) return rows;
  rows.push(speedUp(time));
  if (time?.saved_seconds != null) {
    const lost = time.saved_seconds < 0;
    rows.push([lost ? "Lost" : "Saved", `${seconds(Math.abs(time.saved_seconds))} (estimated)`]);
  }
  if (time) {
    const about = time.attention_estimated ? "about " : "";
    const share =
      time.attention_share == null
        ? ""
        : `, ${about}${percent(time.attention_share)} of it attention`;
    rows.push(["Model time", seconds(time.model_seconds) + share]);
    if (time.measuring_seconds) rows.push(["Measuring", seconds(time.measuring_seconds)]);
  }
  rows.push(error(report));
  if (report.error) {
    const { worst_head: head, checked_calls: calls } = report.error;
    rows.push(["", `worst head ${figure(head)}, in ${count(calls, "checked call")}`, "faint"]);
  }
  if (report.density !== null) {
    const steps = report.sparse_steps;
    const when = steps.length
      ? `, in step${steps.length > 1 ? "s" : ""} ${stepRanges(steps)} of ${report.steps}`
      : "";
    rows.push(["Density", percent(report.density) + when]);
  }
  return [...rows, ...tally("Kept dense", report.kept_dense, (each) => each.reason)];
}
