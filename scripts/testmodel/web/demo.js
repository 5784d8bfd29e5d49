// At "/?demo", open the last job's workflow, with its results.

import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";

let isWanted = new URLSearchParams(location.search).has("demo");

async function open() {
  const [job] = Object.values(await (await api.fetchApi("/history?max_items=1")).json());
  await app.loadApiJson(job.prompt[2], "Demo");
  for (const widget of app.graph.nodes.flatMap((node) => node.widgets ?? [])) {
    if (widget.name === "control_after_generate") widget.value = "fixed"; // the seeds must agree
  }
  app.nodeOutputs = job.outputs;
  app.canvas.draw(true, true); // which measures the nodes
  app.extensionManager.command.execute("Comfy.Canvas.FitView");
}

app.registerExtension({
  name: "TestModel.demo",
  afterConfigureGraph() {
    if (isWanted) setTimeout(open, 500); // ComfyUI is still opening its default workflow
    isWanted = false;
  },
});
