// Build elements. A string always becomes a text node, so nothing from outside is read as HTML.

/** `name` is a tag with any classes: "p.ap-faint". Children that are null or "" are left out. */
export function element(name, properties = {}, ...children) {
  const [tag, ...classes] = name.split(".");
  const made = Object.assign(document.createElement(tag), properties);
  made.classList.add(...classes);
  made.append(...children.flat().filter(Boolean));
  return made;
}

export function button(label, onclick) {
  return element("button.ap-button", { type: "button", onclick }, label);
}

/** A two-column list of [name, value, tone] facts. */
export function facts(rows) {
  const cells = rows.flatMap(([name, value, tone]) => [
    element("dt", {}, name),
    element(tone ? `dd.ap-${tone}` : "dd", {}, value),
  ]);
  return element("dl.ap-facts", {}, cells);
}

/** A line that begins with a mark for its tone: "good", "warn", "bad" or "neutral". */
export function verdict(tone, ...children) {
  const icon = {
    good: "pi-check-circle",
    warn: "pi-exclamation-triangle",
    bad: "pi-times-circle",
    neutral: "pi-info-circle",
  }[tone];
  const mark = element(`i.pi.${icon}.ap-${tone}`, { ariaHidden: "true" });
  return element("p.ap-verdict", {}, mark, element("span", {}, ...children));
}

const shown = new WeakMap();

/** Fill `parent` anew only if `data` has changed, so that focus and selections last. */
export function update(parent, data, build) {
  const key = JSON.stringify(data);
  if (shown.get(parent) === key) return;
  shown.set(parent, key);
  parent.replaceChildren(...[build()].flat().filter(Boolean));
}
