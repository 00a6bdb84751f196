// One process's log, as it grows.

import { explain, get, onKeyEntered, wasRejected } from "./api.js";
import { find, h, render } from "./dom.js";
import { Follower } from "./follower.js";
import { clock } from "./format.js";

const MOST_LINES = 2000; // all that the launcher keeps of a process's own
const [box, keyForm, withRequests] = ["#log", "#admin-key", "#with-requests"].map(find);
const follower = new Follower(box);
let shown = null; // A new object for each start, so that a late reply cannot land in another log.

function describeFailure(error, name) {
  if (error.noKeyOpens) {
    return `Run "paddock logs ${name}" on the launcher's host, or start the cluster with PADDOCK_ADMIN_KEY.`;
  }
  if (!error.needsKey) return explain(error);
  const verdict = wasRejected("admin", error) ? "That key was not accepted. " : "";
  return `${verdict}The log needs the cluster's PADDOCK_ADMIN_KEY.`;
}

function lineView({ id, level, time, request, text }) {
  return h("p", { key: id, class: level }, h("time", clock(time)),
    h("span", request && h("span.request", `request ${request}: `), text));
}

function show() {
  const { lines, problem, isLocked } = shown;
  const wasLocked = !keyForm.hidden;
  keyForm.hidden = !isLocked;
  box.hidden = isLocked;
  if (isLocked && !wasLocked) keyForm.elements.key.focus();
  render(keyForm.querySelector(".problem"), isLocked && problem);
  follower.show(
    lines.map(lineView),
    problem ? h("p.error", `The log cannot be read. ${problem}`) : !lines.length && h("p.note", "Nothing yet."),
  );
}

// No line leaves while someone reads, so the lines that come meanwhile need a bound of their own.
export async function refreshLog() {
  const log = shown;
  if (!log || log.isFetching || log.isLocked || (log.lines.length >= 2 * MOST_LINES && follower.isBeingRead)) return;
  log.isFetching = true;
  try {
    const query = { name: log.name, requests: withRequests.checked, limit: MOST_LINES, after: log.cursor };
    const { lines, cursor } = await get(`v1/cluster/logs?${new URLSearchParams(query)}`, "admin");
    if (!lines.length && !log.problem) return;
    if (lines.length === MOST_LINES && log.cursor) {
      lines.unshift({ ...lines[0], id: -cursor, level: "warning", request: null, text: "(lines are left out here)" });
    }
    const all = [...log.lines, ...lines];
    Object.assign(log, { lines: follower.isBeingRead ? all : all.slice(-MOST_LINES), cursor, problem: null });
  } catch (error) {
    Object.assign(log, { problem: describeFailure(error, log.name), isLocked: Boolean(error.needsKey) });
  } finally {
    log.isFetching = false;
  }
  if (log === shown) show();
}

export function openLog(name) {
  shown = { name, lines: [], cursor: 0, isLocked: false };
  follower.clear();
  show();
  refreshLog();
}

export function closeLog() {
  shown = null;
  withRequests.checked = false;
}

export function restartLog() {
  if (shown) openLog(shown.name);
}

withRequests.addEventListener("change", restartLog);
onKeyEntered("admin", keyForm, restartLog);
