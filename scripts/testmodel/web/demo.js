// At "/?demo", open the last job's workflow, with its results.

import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";

let isWanted = new URLSearchParams(location.search).has("demo");

app.registerExtension({
  name: "TestModel.demo",
  async afterConfigureGraph() {
    if (!isWanted) return;
    isWanted = false;
    const [job] = Object.values(await (await api.fetchApi("/history?max_items=1")).json());
    await app.loadApiJson(job.prompt[2], "Demo");
    app.nodeOutputs = job.outputs;
  },
});
