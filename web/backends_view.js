// The panel's account of this machine and its backends.

import { copyButton } from "./copy_button.js";
import { element, facts, verdict } from "./dom.js";

export const UNTESTED = "not tested yet";
const TONES = { ready: "good", "installed but broken": "bad", "computes wrong values": "bad" };
/** The rows that are unfolded, which outlasts a redraw. */
const unfolded = new Set();

export function machineView(status) {
  const devices = status.devices.map(({ name, arch, device }) =>
    device.startsWith("cuda") ? ["GPU", `${name} (${arch})`] : ["Device", name],
  );
  return facts([
    ...devices,
    ["torch", status.torch],
    status.rocm ? ["ROCm", status.rocm] : ["CUDA", status.cuda ?? "none in this torch"],
    ["Triton", status.triton ?? "not installed"],
    ["Python", status.python],
  ]);
}

export function backendsView(devices) {
  return devices.flatMap((device) => [
    devices.length > 1 && element("h4", {}, `${device.device}: ${device.name}`),
    ...device.backends.map((row) => backendView(row, `${device.device} ${row.name}`)),
  ]);
}

function backendView(row, key) {
  const tone = TONES[row.state] ?? (row.state.startsWith("ready") ? "warn" : "neutral");
  const version = row.version && element("span.ap-faint", {}, ` ${row.version}`);
  const head = [
    verdict(tone, row.name, version),
    element(`span.ap-state.ap-${tone}`, {}, row.state),
  ];
  const view = row.remedy
    ? element(
        "details.ap-backend",
        { open: unfolded.has(key) },
        element("summary", {}, head),
        fixView(row),
      )
    : element("div.ap-backend", {}, element("div.ap-plain", {}, head));
  view.ontoggle = () => (view.open ? unfolded.add(key) : unfolded.delete(key));
  Object.assign(view.dataset, { backend: row.name, choice: row.choice, state: row.state });
  return view;
}

function fixView(row) {
  const [before, after] = row.command ? row.remedy.split(row.command) : [row.remedy];
  return element(
    "div.ap-fix",
    {},
    row.detail && element("p.ap-detail", {}, row.detail),
    element("p", {}, linked(before, row.instructions)),
    row.command && element("code", {}, row.command),
    after && element("p", {}, after),
    element(
      "p.ap-head",
      {},
      element("span.ap-faint", {}, `${row.runs_instead} runs instead.`),
      copyButton(row.command ? "Copy command" : "Copy fix", () => row.command ?? row.remedy),
    ),
    row.traceback &&
      element(
        "details",
        {},
        element("summary", {}, "The whole error"),
        element("pre", {}, row.traceback),
      ),
  );
}

/** Only the makers' address, which the pack itself supplies, becomes a link. */
function linked(text, address) {
  if (!address) return text;
  const link = () => element("a", { href: address, target: "_blank", rel: "noreferrer" }, address);
  return text.split(address).flatMap((part, index) => (index ? [link(), part] : [part]));
}
