// The first answer: is it healthy, and if not, why?

import { find, h, render } from "./dom.js";
import { count, duration, plural } from "./format.js";
import { figure, tone } from "./parts.js";

const HEADLINES = { ready: "Healthy", degraded: "Degraded", starting: "Starting", draining: "Stopping" };
const SIGNS = { good: "✓", busy: "…" };
const MOST_NAMED = 3;

function listProblems({ controller, front_ends, cache_managers, replicas, missing_replicas: missing }) {
  return [
    ...(missing ? [`${plural(missing, "replica")} waiting for a host or a device`] : []),
    ...[controller, ...front_ends, ...cache_managers, ...replicas]
      .filter((each) => each.state !== "ready")
      .map((each) => `${each.name} ${each.state === "failed" ? "has failed" : `is ${each.state}`}`),
    ...(cache_managers.some((manager) => manager.store?.state === "down") ? ["the store is down"] : []),
    ...cache_managers.filter((each) => each.blocked_links?.length).map((each) => `${each.name} has a blocked link`),
    ...cache_managers.filter((each) => each.stuck_copies).map((each) => `${each.name} has a stuck copy`),
  ];
}

function explain({ workers, launcher }, problems) {
  const more = problems.length > MOST_NAMED ? `, and ${problems.length - MOST_NAMED} more` : "";
  const ready = workers.filter((worker) => worker.state === "ready").length;
  const counted = workers.length ? `${ready} of ${plural(workers.length, "worker")} ready` : "No workers yet";
  return `${counted} · ${problems.slice(0, MOST_NAMED).join(", ") + more || `up ${duration(launcher.uptime_s)}`}`;
}

function describeAutoscale({ roles, holding, last_decision: last }) {
  const wants = Object.entries(roles).map(([role, each]) => `${role} has ${each.replicas} and wants ${each.desired}`);
  const decision = last && `${last.to.prefill} prefill and ${last.to.decode} decode: ${last.reason}`;
  return [
    `Autoscale: ${wants.join(", ")}`,
    holding && `holding: ${holding}`,
    last && `decided ${duration(last.ago_s)} ago on ${decision}`,
  ].filter(Boolean).join(" · ");
}

function describeUpdate({ state, model, replaced, replicas, error }) {
  const progress = state.startsWith("rolling") && `${replaced} of ${plural(replicas, "replica")} updated`;
  return [`Update to ${model}: ${state.replace("_", " ")}`, progress, error].filter(Boolean).join(" · ");
}

function listChanges({ update, drained, autoscale }) {
  return [
    update && h("p.note.update", describeUpdate(update)),
    drained.length > 0 && h("p.note.drained", `Drained: ${drained.join(", ")}`),
    autoscale && h("p.note.autoscale", describeAutoscale(autoscale)),
  ].filter(Boolean);
}

export function showSummary(snapshot) {
  const { state, requests, controller, front_ends } = snapshot;
  const restarts = [controller, ...front_ends].reduce((sum, each) => sum + each.restarts, snapshot.restarts);
  const problems = listProblems(snapshot);
  const mood = state === "ready" && problems.length ? "warn" : tone(state);
  const headline = state === "ready" && problems.length ? "Serving" : HEADLINES[state] ?? state;
  document.title = `${headline} · Paddock`;
  render(find("#model"), snapshot.model);
  render(
    find("#summary"),
    h("div.verdict", { class: mood }, h("i", SIGNS[mood] ?? "!"),
      h("div", h("h2", headline), h("p.note", explain(snapshot, problems)), ...listChanges(snapshot))),
    h(
      "dl.figures",
      figure("Running", count(requests.running)),
      figure("Waiting", count(requests.waiting)),
      figure("Finished", count(requests.finished)),
      figure("Failed", count(requests.failed), requests.failed ? "bad" : ""),
      figure("Restarts", count(restarts), restarts ? "warn" : ""),
      figure("Resumed", count(requests.resumed)),
    ),
  );
}
