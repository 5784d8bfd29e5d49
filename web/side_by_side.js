// A comparison's clips or pictures, side by side and in step.

import { api } from "../../scripts/api.js";
import { SMALL_PRINT, cancel, comparison, report, unfinished, warningsOf } from "./comparison.js";
import { copyButton } from "./copy_button.js";
import { button, element, update, verdict } from "./dom.js";
import { Player } from "./player.js";

let view = null;

export function openSideBySide() {
  if (view) return;
  const player = new Player();
  const figures = comparison.rows.map(() => element("figure"));
  const grid = element("div.ap-figures", {}, figures);
  grid.style.setProperty("--ap-columns", figures.length === 4 ? 2 : Math.min(3, figures.length));
  const stop = button("Cancel", () => cancel());
  const title = element("h2", {}, `Compare: ${comparison.workflow}`);
  const close = Object.assign(button("Close", () => dialog.close()), { autofocus: true });
  const advice = "Good or bad, please paste the table into the issue form of the pack's repository.";
  const dialog = element(
    "dialog.ap.ap-side-by-side",
    { ariaLabel: "Compare" },
    element("div.ap-head", {}, title, stop, copyButton("Copy table", report), close),
    grid,
    player.controls,
    element("p.ap-faint", {}, `${SMALL_PRINT} ${advice}`),
  );
  dialog.onkeydown = (event) => event.stopPropagation(); // or Delete would reach the workflow
  dialog.onclose = () => {
    player.pause();
    dialog.remove();
    view = null;
  };
  view = { player, figures, stop };
  document.body.append(dialog);
  drawSideBySide();
  dialog.showModal();
}

export function drawSideBySide() {
  if (!view) return;
  view.stop.hidden = !unfinished().length;
  comparison.rows.forEach((row, index) => update(view.figures[index], row, () => figureView(row)));
}

function figureView(row) {
  const { name, state, result } = row;
  const figures = result?.figures.filter((text) => text !== "-") ?? [];
  if (figures[1] === "same") figures[1] = "same speed";
  const measured = element("span", {}, figures.join(" · "));
  const media = result?.files.map((file) => mediaView(file, row));
  const listen = result?.has_sound && result.fps && view.player.soundButton(media[0]);
  return [
    element("div.ap-media", {}, media ?? element("p.ap-faint", {}, state)),
    element(
      "figcaption",
      {},
      element("p.ap-head", {}, element("b", {}, name), listen, measured),
      result?.ran.map((text) => element("p.ap-faint", {}, text)),
      warningsOf(row).map((text) => verdict("warn", text)),
    ),
  ];
}

function mediaView(file, { name, result }) {
  const src = api.apiURL(`/view?${new URLSearchParams(file)}`);
  const media = result.fps
    ? view.player.add(src, result)
    : element("img", { src, alt: name, onclick: () => window.open(src) });
  const gone = "This cannot be shown. ComfyUI deletes these files when it restarts.";
  media.onerror = () => media.replaceWith(element("p.ap-faint", {}, gone));
  return media;
}
