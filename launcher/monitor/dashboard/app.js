// Polls the launcher, and hands each snapshot to every panel.

import { showAbout } from "./about.js";
import { get, onKeyEntered, Refusal, wasRejected } from "./api.js";
import { showCharts } from "./charts.js";
import { showCluster } from "./cluster.js";
import { showDetail } from "./detail.js";
import { find, h, render } from "./dom.js";
import { clock, duration } from "./format.js";
import { showEvents, showHosts, showTenants, showTiers } from "./lists.js";
import { restartLog } from "./log.js";
import { aimPrompt } from "./prompt.js";
import { showSummary } from "./summary.js";

const POLL_MS = 2000;
const HIDDEN_POLL_MS = 10_000; // A hidden tab still shows its title, which tells the cluster's health.
const MOST_POINTS = 600;
const SAME_START_S = 1;
const PANELS = [
  showAbout, showSummary, showCharts, showCluster, showEvents, showTiers, showHosts, showTenants, showDetail,
  aimPrompt,
];
const [main, lostNotice, keyForm] = ["main", "#lost", "#api-key"].map(find);
let [points, lastHeard, lastLauncher] = [[], null, null];
let [isDue, wake] = [false, null];

// `link` is "live", "lost" or "locked".
function showLink(link) {
  if (document.body.dataset.link === link) return;
  document.body.dataset.link = link;
  main.hidden = lastHeard == null;
  lostNotice.hidden = link !== "lost";
  keyForm.hidden = link !== "locked";
  find("#link").className = `state ${{ live: "good", lost: "bad", locked: "warn" }[link]}`;
  render(find("#link"), link);
  if (link === "locked") keyForm.elements.key.focus();
}

function showLost(error) {
  const now = Date.now() / 1000;
  const age = lastHeard && `What you see is from ${clock(lastHeard)}, ${duration(now - lastHeard)} ago. `;
  const cause = error instanceof Refusal ? error.message : "It does not answer.";
  document.title = "Lost the launcher · Paddock";
  render(lostNotice, h("b", "Lost the launcher. "), `${cause} `, age, "Trying again.");
  showLink("lost");
}

function askForKey(refusal) {
  document.title = "Paddock";
  lastHeard = null; // What was shown may be another cluster's.
  render(find("#model"));
  render(find("#about"));
  render(keyForm.querySelector(".problem"), wasRejected("api", refusal) && "That key was not accepted.");
  find("#detail").close();
  showLink("locked");
}

// In a container every launcher has the same pid, so the time of its start counts too.
function forgetOtherLauncher({ time, launcher: { pid, uptime_s } }) {
  const launcher = { pid, began: time - uptime_s };
  if (pid !== lastLauncher?.pid || Math.abs(launcher.began - lastLauncher.began) > SAME_START_S) {
    points = [];
    restartLog();
  }
  lastLauncher = launcher;
}

async function refresh() {
  let snapshot, history;
  try {
    snapshot = await get("v1/cluster");
    forgetOtherLauncher(snapshot);
    history = await get(`v1/cluster/history?after=${points.at(-1)?.time ?? 0}`);
  } catch (error) {
    return error.needsKey ? askForKey(error) : showLost(error);
  }
  points = [...points, ...history.points].slice(-MOST_POINTS);
  lastHeard = Date.now() / 1000;
  showLink("live");
  for (const show of PANELS) show(snapshot, points);
}

function refreshSoon() {
  isDue = true;
  wake?.();
}

onKeyEntered("api", keyForm, () => {
  render(keyForm.querySelector(".problem"));
  refreshSoon();
});
document.addEventListener("visibilitychange", () => document.hidden || refreshSoon());

// There is one refresh at a time, so that replies cannot overtake each other.
for (;;) {
  isDue = false;
  await refresh().catch(reportError);
  if (isDue) continue;
  await new Promise((resolve) => {
    wake = resolve;
    setTimeout(resolve, document.hidden ? HIDDEN_POLL_MS : POLL_MS);
  });
}
