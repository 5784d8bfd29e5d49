// A run's verdict, in the server's words, which the console has too.

import { element, verdict } from "./dom.js";
import { ownSteps } from "./wording.js";

/** `caption` holds phrases that go after the model's name. */
export function runView({ report }, caption = [], action = null, mayTick = true) {
  const { tone, headline, lines } = report.verdict;
  const about = [report.subject.model, ownSteps(report), ...caption].filter(Boolean).join(", ");
  return element(
    "div.ap-run",
    {},
    verdict(tone === "good" && !mayTick ? "neutral" : tone, element("b", {}, headline)),
    element("p.ap-head.ap-faint", {}, element("span", {}, about), action),
    lines.map((line) => element(line.tone === "warn" ? "p.ap-warn" : "p", {}, line.text)),
  );
}
