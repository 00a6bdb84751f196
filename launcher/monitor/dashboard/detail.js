// One process's facts, and its log as it grows.

import { get, onKeyEntered } from "./api.js";
import { find, h, render } from "./dom.js";
import { bytes, clock, count, cpu, duration, latency } from "./format.js";
import { badge, figure } from "./parts.js";

const MOST_LINES = 300;
const [dialog, logBox, keyForm] = ["#detail", "#log", "#admin-key"].map(find);
let snapshot = null;
let shown = null; // A new object for each opening, so that a late reply cannot land in another process's log.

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
  const processes = [launcher, ...snapshot.workers, ...snapshot.cache_managers];
  const process = processes.find((each) => each.name === shown.name) ?? { state: "removed" };
  const { last_exit: exit, failure } = process;
  render(find("#detail-name"), shown.name);
  render(find("#detail-state"), badge(process.state));
  render(
    find("#facts"),
    FACTS.filter(([, key]) => key in process).map(([label, key, format]) =>
      figure(label, format?.(process[key]) ?? process[key] ?? "–")),
    exit != null && figure(`Last exit, at ${clock(exit.time)}`, exit.cause, "wide warn"),
    failure != null && figure("Failure", failure, "wide bad"),
  );
}

async function followLog(log) {
  if (log.isFetching || log.isLocked) return;
  log.isFetching = true;
  try {
    const query = new URLSearchParams({ name: log.name, limit: MOST_LINES, after: log.cursor });
    const { lines, cursor } = await get(`v1/cluster/logs?${query}`, "admin");
    Object.assign(log, { lines: [...log.lines, ...lines].slice(-MOST_LINES), cursor, problem: null });
  } catch (error) {
    const advice = `Run "paddock logs ${log.name}" on the launcher's host, or start the cluster with PADDOCK_ADMIN_KEY.`;
    Object.assign(log, { problem: error.noKeyOpens ? advice : error.message, isLocked: Boolean(error.needsKey) });
  }
  log.isFetching = false;
  if (log === shown) showLog();
}

function showLog() {
  const { lines, problem, isLocked } = shown;
  const wasAtEnd = logBox.scrollHeight - logBox.scrollTop - logBox.clientHeight < 30;
  keyForm.hidden = !isLocked;
  logBox.hidden = isLocked;
  render(keyForm.querySelector(".problem"), problem);
  render(
    logBox,
    lines.map(({ level, time, text }) => h("p", { class: level }, h("time", clock(time)), h("span", text))),
    problem ? h("p.error", `The log cannot be read: ${problem}`) : !lines.length && h("p.note", "Nothing yet."),
  );
  if (wasAtEnd) logBox.scrollTop = logBox.scrollHeight;
}

function open(name) {
  shown = { name, lines: [], cursor: 0, isLocked: false };
  dialog.showModal();
  showLog();
  showDetail(snapshot);
}

document.addEventListener("click", ({ target }) => {
  const name = target.closest("[data-process]")?.dataset.process;
  if (name) open(name);
  else if (target === dialog) dialog.close(); // Only its backdrop is the dialog itself.
});
onKeyEntered("admin", keyForm, () => open(shown.name));

export function showDetail(newSnapshot) {
  snapshot = newSnapshot;
  if (!dialog.open) return;
  showFacts();
  followLog(shown);
}
