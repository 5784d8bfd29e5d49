// What ComfyUI registers. It loads every script in this folder; only this one acts when loaded.

import { app } from "../../scripts/app.js";
import { element } from "./dom.js";
import { watchJobEnds } from "./job.js";
import { addStatus, refreshStatuses, watchStatuses } from "./node_status.js";
import { afterLoad, beforeLoad } from "./own_runs.js";
import { addPanel, refreshPanel } from "./panel.js";
import { connect } from "./store.js";
import { toastFallback } from "./toast.js";
import { ADD, addCommand } from "./workflow_view.js";

const NODES_WITH_A_BOX = [
  "AttentionPilot",
  "AttentionPilotWanVideo",
  "AttentionPilotFlashVSRPipeline",
  "AttentionPilotRaylight",
];

app.registerExtension({
  name: "AttentionPilot",
  commands: [addCommand],
  menuCommands: [{ path: ["Edit"], commands: [ADD] }],
  init() {
    for (const sheet of ["style.css", "workflow.css", "compare.css"]) {
      const href = new URL(sheet, import.meta.url).href;
      document.head.append(element("link", { rel: "stylesheet", href }));
    }
    connect(toastFallback);
  },
  setup() {
    addPanel();
    watchStatuses();
    watchJobEnds(() => {
      refreshStatuses();
      refreshPanel();
    });
  },
  nodeCreated(node) {
    if (NODES_WITH_A_BOX.includes(node.comfyClass)) addStatus(node);
  },
  beforeConfigureGraph: beforeLoad,
  afterConfigureGraph() {
    afterLoad();
    refreshStatuses();
    refreshPanel();
  },
});
