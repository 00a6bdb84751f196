// What is running: Paddock's version and the weights. A field that the launcher does not give is left out.

import { find, h, render } from "./dom.js";
import { plural } from "./format.js";

export function showAbout({ version, weights, dropped_log_lines: dropped }) {
  render(
    find("#about"),
    version && h("span", `Version ${version}`),
    weights && h("span", "Weights ", h("code", weights)),
    dropped > 0 && h("span.trouble", { title: "The log's pipe or file could not take them" },
      `${plural(dropped, "log line")} dropped`),
  );
}
