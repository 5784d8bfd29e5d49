// Say once that a chosen backend did not run.

import { app } from "../../scripts/app.js";
import { fallbackText } from "./wording.js";

const told = new Set();

/** A queue of a hundred jobs with the same fallback raises one toast. */
export function toastFallback({ report }) {
  const reasons = report.fallbacks.map(fallbackText);
  const fresh = reasons
    .map((reason) => `${report.backend} ${reason}`)
    .filter((key) => !told.has(key));
  if (!report.fell_back || !fresh.length) return;
  for (const key of fresh) told.add(key);
  const ran = report.calls.length ? ` Most of the work ran on ${report.calls[0].backend}.` : "";
  app.extensionManager.toast.add({
    severity: "warn",
    summary: `Attention Pilot fell back from ${report.backend}`,
    detail: `${reasons.join(". ")}.${ran} The Attention Pilot panel has more.`,
    life: 15000,
  });
}
