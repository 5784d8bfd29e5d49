// The benchmark node: room for its settings and its chart, and a button that measures again.

import { app } from "../../scripts/app.js";
import { element } from "./dom.js";

const WIDTH = 560;
const LEAST_LINES = 5;

// In the Vue renderer a node grows with its content, and only its widgets name its type.
const VUE_STYLE = `.lg-node:has([node-type="AttentionPilotBenchmark"]) {
  & textarea { field-sizing: content; min-height: ${LEAST_LINES + 2}lh; }
  & :is(.lg-node-widgets, :has(.image-preview), .image-preview > [role="region"]) {
    flex: 1 0 auto !important;
  }
  & .image-preview img { position: static; height: auto; }
}`;

app.registerExtension({
  name: "AttentionPilot.Benchmark",
  init() {
    document.head.append(element("style", {}, VUE_STYLE));
  },
  nodeCreated(node) {
    if (node.comfyClass !== "AttentionPilotBenchmark") return;
    addRunAgain(node);
    showAllLines(node);
    showChartAtFullWidth(node);
    node.setSize([WIDTH, node.computeSize()[1]]);
  },
});

function widget(node, name) {
  return node.widgets.find((each) => each.name === name);
}

function addRunAgain(node) {
  const runAgain = () => {
    widget(node, "run_number").value += 1;
    app.queuePrompt(0);
  };
  const button = node.addWidget("button", "Run again", null, runAgain, { serialize: false });
  button.serialize = false;
}

/** A node grows until each widget has its least height. */
function showAllLines(node) {
  const settings = widget(node, "settings");
  settings.options.getMinHeight = () => {
    const size = app.extensionManager.setting.get("Comfy.TextareaWidget.FontSize");
    const columns = Math.max(1, (node.size[0] - 70) / (0.6 * size));
    const lines = String(settings.value)
      .split("\n")
      .reduce((sum, line) => sum + Math.max(1, Math.ceil(line.length / columns)), 0);
    return 40 + Math.max(LEAST_LINES, lines) * 1.5 * size;
  };
}

/** The canvas renderer adds its preview as a widget, once there is an image. */
function showChartAtFullWidth(node) {
  const add = node.addCustomWidget;
  node.addCustomWidget = function (added) {
    if (added.name === "$$canvas-image-preview") {
      added.computeLayoutSize = () => {
        const chart = node.imgs?.[0];
        const height = chart ? (node.size[0] * chart.naturalHeight) / chart.naturalWidth : 0;
        return { minHeight: height + 15, minWidth: 1 }; // a line below it gives its size
      };
    }
    return add.call(this, added);
  };
  // It grows the node after it has drawn the node's body.
  const resized = node.onResize;
  node.onResize = function (size) {
    resized?.call(this, size);
    this.setDirtyCanvas(true, true);
  };
}
