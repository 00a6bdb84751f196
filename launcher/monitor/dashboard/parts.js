// Small pieces that several panels draw.

import { h } from "./dom.js";

const TONES = { ready: "good", up: "good", failed: "bad", lost: "bad", down: "bad", starting: "busy", draining: "busy" };

export const tone = (state) => TONES[state] ?? "warn";
export const badge = (state) => h("span.state", { class: tone(state) }, state);
export const figure = (label, value, className) => h("div", { class: className }, h("dt", label), h("dd", value));

// Both are shares of the whole, and `filled` includes `used`.
export function meter(used, filled) {
  const part = (name, share) => h("rect", { class: name, width: `${(100 * share).toFixed(1)}%`, height: "100%" });
  return h("svg.meter", { "aria-hidden": true }, part("cached", filled ?? 0), part("used", used ?? 0));
}

// Where the columns do not fit, each cell stands under its own copy of the heading.
export function table(headings, rows) {
  return h(
    "table",
    h("thead", h("tr", headings.map((heading) => h("th", heading)))),
    h("tbody", rows.map((cells) => h("tr", cells.map((cell, n) => h("td", { "data-heading": headings[n] }, cell))))),
  );
}
