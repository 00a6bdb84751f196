// The drawer with one process's facts and its log.

import { find, render } from "./dom.js";
import { bytes, clock, count, cpu, duration, latency } from "./format.js";
import { closeLog, openLog, refreshLog } from "./log.js";
import { badge, figure } from "./parts.js";

const NARROW_CHARACTERS = 14;
const dialog = find("#detail");
let [snapshot, shownName] = [null, null];

const FACTS = [
  ["Host", "node"],
  ["Device", "device"],
  ["Role", "role"],
  ["Rank", "rank"],
  ["Process id", "pid"],
  ["Up for", "uptime_s", duration],
  ["CPU", "cpu_percent", cpu],
  ["Memory", "memory_bytes", bytes],
  ["Since progress", "silent_s", latency],
  ["Restarts", "restarts", count],
  ["Prompt tokens", "computed_prompt_tokens", count],
  ["Output tokens", "generated_tokens", count],
];

function showFacts() {
  const launcher = { name: "launcher", state: snapshot.state, ...snapshot.launcher };
  const processes = [launcher, snapshot.controller, ...snapshot.front_ends, ...snapshot.workers, ...snapshot.cache_managers];
  const process = processes.find((each) => each.name === shownName) ?? { state: "removed" };
  const { last_exit: exit, failure } = process;
  render(find("#detail-name"), shownName);
  render(find("#detail-state"), badge(process.state));
  render(
    find("#facts"),
    FACTS.filter(([, key]) => key in process).map(([label, key, format]) => {
      const value = format?.(process[key]) ?? process[key] ?? "–";
      return figure(label, value, value.length > NARROW_CHARACTERS ? "wide" : "");
    }),
    exit != null && figure(`Last exit, at ${clock(exit.time)}`, exit.cause, "wide warn"),
    failure != null && figure("Failure", failure, "wide bad"),
  );
}

document.addEventListener("click", ({ target }) => {
  const name = target.closest("[data-process]")?.dataset.process;
  if (!name) return;
  shownName = name;
  dialog.showModal();
  showFacts();
  openLog(name);
});

// Only its backdrop is the dialog itself. A drag across the edge also ends in a click on it, so both ends count.
let pressed = [];
dialog.addEventListener("pointerdown", ({ target }) => (pressed = [target]));
dialog.addEventListener("pointerup", ({ target }) => pressed.push(target));
dialog.addEventListener("click", ({ target, detail }) => {
  const isRepeat = detail > 1; // of the double click that opened it
  if (!isRepeat && [target, ...pressed].every((each) => each === dialog)) dialog.close();
});
dialog.addEventListener("close", () => dialog.open || closeLog());

export function showDetail(newSnapshot) {
  snapshot = newSnapshot;
  if (!dialog.open) return;
  showFacts();
  refreshLog();
}
