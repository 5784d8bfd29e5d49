// Pictures of density and error, with layers across and steps down.

import { element } from "./dom.js";
import { percent } from "./wording.js";

const BLUES = [
  [214, 232, 250],
  [92, 158, 224],
  [30, 78, 168],
];
const AMBERS = [
  [253, 240, 205],
  [245, 184, 74],
  [196, 110, 16],
];
const OVER = "rgb(214 31 105)";

function shade(ramp, share) {
  const at = Math.min(Math.max(share, 0), 1) * (ramp.length - 1);
  const low = Math.min(Math.floor(at), ramp.length - 2);
  const mixed = ramp[low].map(
    (from, channel) => from + (ramp[low + 1][channel] - from) * (at - low),
  );
  return `rgb(${mixed.map(Math.round).join(" ")})`;
}

function largest(values) {
  return values.reduce((most, value) => Math.max(most, value), 0);
}

export function heatmaps({ cells, steps, ceiling, early_ceiling, early_steps }) {
  if (!cells.length) return [];
  const size = {
    layers: largest(cells.map((cell) => cell.layer)) + 1,
    steps: Math.max(steps ?? 0, largest(cells.map((cell) => cell.step)) + 1),
  };
  const top = ceiling || largest(cells.map((cell) => cell.error ?? 0));
  return [
    heatmap(cells, size, {
      field: "density",
      title: "Density",
      ramp: BLUES,
      top: 1,
      pick: Math.min,
    }),
    heatmap(cells, size, {
      field: "error",
      title: "Estimated error",
      ramp: AMBERS,
      top,
      limit: (step) => (early_steps.includes(step) && early_ceiling) || top,
      pick: Math.max,
    }),
  ];
}

/** `pick` settles a step and layer that has several calls. Values over `limit(step)` stand out. */
function heatmap(cells, size, { field, title, ramp, top, limit = () => top, pick }) {
  const values = new Map();
  for (const { step, layer, [field]: value } of cells) {
    const place = step * size.layers + layer;
    if (value !== null) values.set(place, pick(value, values.get(place) ?? value));
  }
  if (!values.size) return null;

  const label = `${title} by layer and step`;
  const canvas = element("canvas", {
    width: size.layers,
    height: size.steps,
    role: "img",
    ariaLabel: label,
  });
  canvas.style.height = `${Math.min(Math.max(8 * size.steps, 64), 160)}px`;
  const pen = canvas.getContext("2d");
  let over = false;
  for (const [place, value] of values) {
    const step = Math.floor(place / size.layers);
    over ||= value > limit(step);
    pen.fillStyle = value > limit(step) ? OVER : shade(ramp, top ? value / top : 0);
    pen.fillRect(place % size.layers, step, 1, 1);
  }

  const gaps = values.size < size.steps * size.layers;
  const hint = gaps ? "Blank cells were not checked." : "Point at a cell for its value.";
  const reading = element("p.ap-reading.ap-faint", {}, hint);
  canvas.onpointerleave = () => (reading.textContent = hint);
  canvas.onpointermove = ({ offsetX, offsetY }) => {
    const index = (share, count) => Math.min(Math.max(Math.floor(share * count), 0), count - 1);
    const layer = index(offsetX / canvas.clientWidth, size.layers);
    const step = index(offsetY / canvas.clientHeight, size.steps);
    const value = values.get(step * size.layers + layer);
    reading.textContent = `Step ${step + 1}, layer ${layer}: ${value === undefined ? "not checked" : percent(value)}`;
  };

  const scale = element(
    "span.ap-scale",
    {},
    "0",
    swatch(gradient(ramp)),
    percent(top),
    over && [swatch(OVER), "over"],
  );
  return element(
    `figure.ap-map.ap-${field}`,
    {},
    element("figcaption.ap-head", {}, element("b", {}, title), scale),
    axis("down", 1, "step", size.steps),
    canvas,
    axis("across", 0, "layer", size.layers - 1),
    reading,
  );
}

function gradient(ramp) {
  return `linear-gradient(to right, ${ramp.map((colour) => `rgb(${colour.join(" ")})`).join(", ")})`;
}

function swatch(background) {
  const made = element(background === OVER ? "span.ap-swatch" : "span.ap-swatch.ap-wide");
  made.style.background = background;
  return made;
}

function axis(direction, ...labels) {
  return element(
    `div.ap-axis.ap-${direction}`,
    {},
    labels.map((each) => element("span", {}, String(each))),
  );
}
