// ComfyUI zooms out until all of a template fits, where its note cannot be read. The pack's
// examples ask for the view that they were saved with.

import { app } from "../../scripts/app.js";

let view = null;

app.registerExtension({
  name: "AttentionPilot.Examples",
  beforeConfigureGraph({ extra }) {
    view = extra?.attention_pilot_example ? extra.ds : null;
    delete extra?.attention_pilot_example; // from here on it is the user's workflow
  },
  afterConfigureGraph() {
    if (!view) return;
    Object.assign(app.canvas.ds, { scale: view.scale, offset: [...view.offset] });
    app.canvas.setDirty(true, true);
  },
});
