// A button that copies text, and says whether it did.

import { element } from "./dom.js";

/** Browsers keep the clipboard API from a page that is served over plain HTTP to another machine. */
function copyBySelection(text) {
  const field = element("textarea.ap-offscreen", { value: text });
  document.body.append(field);
  field.select();
  const copied = document.execCommand("copy");
  field.remove();
  if (!copied) throw new Error("The browser refused to copy.");
}

async function copy(text) {
  try {
    await navigator.clipboard.writeText(text);
  } catch {
    copyBySelection(text);
  }
}

/** `getText` may be asynchronous. */
export function copyButton(label, getText) {
  const button = element("button.ap-button", { type: "button", ariaLive: "polite" }, label);
  button.onclick = async () => {
    try {
      await copy(await getText());
      button.textContent = "Copied";
    } catch (error) {
      Object.assign(button, { textContent: "Not copied", title: error.message });
    }
    setTimeout(() => (button.textContent = label), 2000);
  };
  return button;
}
