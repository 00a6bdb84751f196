// Polls the launcher, and hands each snapshot to every panel.

import { get, keyFor, onKeyEntered, Refusal } from "./api.js";
import { showCharts } from "./charts.js";
import { showCluster } from "./cluster.js";
import { showDetail } from "./detail.js";
import { find, h, render } from "./dom.js";
import { clock, duration } from "./format.js";
import { showEvents, showHosts, showTiers } from "./lists.js";
import { aimPrompt } from "./prompt.js";
import { showSummary } from "./summary.js";

const POLL_MS = 2000;
const MOST_POINTS = 600;
const PANELS = [showSummary, showCharts, showCluster, showEvents, showTiers, showHosts, showDetail, aimPrompt];
const [main, lostNotice, keyForm] = ["main", "#lost", "#api-key"].map(find);
let [points, lastHeard] = [[], null];

// `link` is "live", "lost" or "locked".
function showLink(link) {
  if (document.body.dataset.link === link) return;
  document.body.dataset.link = link;
  main.hidden = link === "locked" || lastHeard == null;
  lostNotice.hidden = link !== "lost";
  keyForm.hidden = link !== "locked";
  find("#link").className = `state ${{ live: "good", lost: "bad", locked: "warn" }[link]}`;
  render(find("#link"), link);
}

function showLost(error) {
  const now = Date.now() / 1000;
  const age = lastHeard && `What you see is from ${clock(lastHeard)}, ${duration(now - lastHeard)} ago. `;
  const cause = error instanceof Refusal ? error.message : "It does not answer.";
  document.title = "Lost the launcher · Paddock";
  render(lostNotice, h("b", "Lost the launcher. "), `${cause} `, age, "Trying again.");
  points = []; // The launcher that answers next may be a new one.
  showLink("lost");
}

function askForKey() {
  document.title = "Paddock";
  render(keyForm.querySelector(".problem"), keyFor("api") != null && "That key was not accepted.");
  find("#detail").close();
  showLink("locked");
  keyForm.elements.key.focus();
}

async function refresh() {
  let snapshot, history;
  try {
    const after = points.at(-1)?.time ?? 0;
    [snapshot, history] = await Promise.all([get("v1/cluster"), get(`v1/cluster/history?after=${after}`)]);
  } catch (error) {
    return error.needsKey ? askForKey() : showLost(error);
  }
  points = [...points, ...history.points].slice(-MOST_POINTS);
  lastHeard = Date.now() / 1000;
  showLink("live");
  for (const show of PANELS) show(snapshot, points);
}

async function poll() {
  if (document.hidden) return document.addEventListener("visibilitychange", poll, { once: true });
  try {
    await refresh();
  } finally {
    if (keyForm.hidden) setTimeout(poll, POLL_MS);
  }
}

onKeyEntered("api", keyForm, () => {
  keyForm.hidden = true;
  delete document.body.dataset.link;
  poll();
});
poll();
