// Play several clips in step, with one set of controls.

import { button, element } from "./dom.js";

export class Player {
  #videos = [];
  #fps = 1;
  #isPlaying = !matchMedia("(prefers-reduced-motion: reduce)").matches;
  #request = null;
  #toggle = button("", () => (this.#isPlaying ? this.pause() : this.play()));
  #position = element("input", { type: "range", min: 0, value: 0, ariaLabel: "Frame" });
  #counter = element("span.ap-faint");
  #soundButtons = new Map();
  controls = element("div.ap-player", { hidden: true }, this.#toggle, this.#position, this.#counter);

  constructor() {
    this.#position.oninput = () => this.pause(this.#position.valueAsNumber);
  }

  /** A clip that comes later joins the others where they are. */
  add(src, { fps, frames }) {
    const video = element("video", { src, muted: true, playsInline: true, preload: "auto" });
    video.onloadeddata = () => {
      this.#videos.push(video);
      this.#fps = fps;
      this.#position.max = frames - 1;
      this.controls.hidden = false;
      if (this.#isPlaying) this.play();
      else this.pause();
    };
    return video;
  }

  /** One clip is heard at a time. */
  soundButton(video) {
    const own = button("Sound", () => {
      for (const [each, shown] of this.#soundButtons) {
        each.muted = each !== video || !each.muted;
        shown.ariaPressed = String(!each.muted);
      }
    });
    this.#soundButtons.set(video, own);
    return own;
  }

  play(frame = this.#position.valueAsNumber) {
    this.#set(true, frame);
    // A pause before it has begun rejects the promise.
    for (const video of this.#videos) video.play().catch(() => {});
    this.#request = requestAnimationFrame(() => this.#keepInStep());
  }

  pause(frame = this.#position.valueAsNumber) {
    for (const video of this.#videos) video.pause();
    this.#set(false, frame);
  }

  #set(isPlaying, frame) {
    cancelAnimationFrame(this.#request);
    this.#isPlaying = isPlaying;
    this.#toggle.textContent = isPlaying ? "Pause" : "Play";
    for (const video of this.#videos) video.currentTime = (frame + 0.5) / this.#fps;
    this.#show(frame);
  }

  #show(frame) {
    this.#position.value = frame;
    this.#counter.textContent = `${this.#position.valueAsNumber + 1} / ${+this.#position.max + 1}`;
  }

  /** A seek stalls a clip, so one that drifts catches up by its speed. */
  #keepInStep() {
    const lead = this.#videos.find((video) => !video.muted) ?? this.#videos[0];
    if (lead.ended) return this.play(0);
    for (const video of this.#videos) {
      const behind = lead.currentTime - video.currentTime;
      const isInStep = Math.abs(behind) * this.#fps < 0.25;
      video.playbackRate = isInStep ? 1 : Math.min(2, Math.max(0.25, 1 + 5 * behind));
    }
    this.#show(Math.floor(lead.currentTime * this.#fps));
    this.#request = requestAnimationFrame(() => this.#keepInStep());
  }
}
