// The cluster as it is built: roles hold replicas and a cache manager for each host, and replicas hold workers.
// The controller and the front ends belong to no role.

import { find, h, render } from "./dom.js";
import { bytes, count, cpu, duration, latency, percent, plural, rate } from "./format.js";
import { badge, figure, meter, tone } from "./parts.js";

const ROLES = { prefill: "Prefill", decode: "Decode", mixed: "Mixed" };
const SLOW_RATIO = 1.5;
const NOTABLE_SILENCE_S = 3;
const RECENT_EXIT_S = 600;

function poolBar(label, pool) {
  const { used_blocks: used, cached_blocks: cached, blocks } = pool;
  const title = `${count(used)} in use and ${count(cached)} cached, of ${count(blocks)} blocks`;
  const filled = (used + cached) / blocks;
  const size = `${percent(filled)} of ${bytes(pool.bytes)}`;
  return h("span.pool", { title }, h("span", label), meter(used / blocks, filled), h("span", size));
}

function trouble(process, now) {
  const { state, failure, last_exit: exit, silent_s, running, stuck_copies, blocked_links } = process;
  if (state === "silent") return "It does not answer, so replicas and pools are as last seen";
  const mustProgress = running || process.role === "frontend";
  if (mustProgress && silent_s >= NOTABLE_SILENCE_S) return `No progress for ${duration(silent_s)}`;
  if (state === "failed" && failure) return failure;
  if (stuck_copies) return `Stuck copies: ${count(stuck_copies)}`;
  if (blocked_links?.length) return `Gets no KV from ${blocked_links.join(", ")}`;
  if (exit && now - exit.time < RECENT_EXIT_S) return `${duration(now - exit.time)} ago: ${exit.cause}`;
  return null;
}

function processCard(process, place, now, ...contents) {
  const problem = trouble(process, now);
  const usage = process.pid ? `${cpu(process.cpu_percent)} CPU · ${bytes(process.memory_bytes)}` : "not running";
  return h(
    "button.process",
    { key: process.name, class: tone(process.state), "data-process": process.name, "data-state": process.state },
    h("span.title", h("b", process.name), badge(process.state)),
    h("span.note", `${place} · ${usage}`),
    contents,
    problem && h("span.trouble", problem),
  );
}

function replicaCard(replica, siblings, { workers, cache_managers, hosts, time }) {
  const fastest = Math.min(...siblings.map((each) => each.step_s || Infinity));
  const ratio = replica.step_s / fastest;
  const pools = cache_managers.find((each) => each.role === replica.role && each.node === replica.node)?.pools ?? [];
  const isPrefill = replica.role === "prefill";
  return h(
    "article.replica",
    { key: replica.name },
    h("header", h("h4", replica.name), hosts.length > 1 && h("span.note", `on ${replica.node}`),
      ratio >= SLOW_RATIO && h("span.state.warn", `${ratio.toFixed(1)}× slower steps`)),
    h("dl.figures",
      figure(isPrefill ? "prompt/s" : "tokens/s", rate(isPrefill ? replica.prompt_tokens_per_s : replica.tokens_per_s)),
      figure("step", latency(replica.step_s)),
      figure("running", count(replica.running)),
      figure("waiting", count(replica.waiting))),
    replica.draft_tokens > 0 && h("p.note.drafts",
      `${percent(replica.kept_draft_tokens / replica.draft_tokens)} of ${count(replica.draft_tokens)} drafted tokens kept`),
    workers.filter((worker) => worker.replica === replica.name).map((worker) => {
      const own = pools.filter((each) => each.replica === replica.name && each.device === worker.device);
      const [pool, draft] = ["device", "draft"].map((tier) => own.find((each) => each.tier === tier));
      return processCard(worker, worker.device, time, pool && poolBar("KV pool", pool),
        draft && h("span.note", `Draft pool of ${bytes(draft.bytes)}`));
    }),
  );
}

function managerCard(manager, { hosts, time }) {
  const { pools, store } = manager;
  return processCard(
    manager,
    hosts.length > 1 ? `cache manager on ${manager.node}` : "cache manager",
    time,
    pools.filter((pool) => pool.tier === "host").map((pool) => poolBar("Host pool", pool)),
    store && h("span.pool", h("span", "Store"), h("span", store.backend), badge(store.state)),
  );
}

function roleCard(role, snapshot) {
  const [replicas, managers] = [snapshot.replicas, snapshot.cache_managers].map((all) =>
    all.filter((each) => each.role === role));
  return h(
    "section.role",
    h("header", h("h3", ROLES[role]), h("span.note", plural(replicas.length, "replica"))),
    h("div.cards", replicas.map((replica) => replicaCard(replica, replicas, snapshot))),
    h("div.cards", managers.map((manager) => managerCard(manager, snapshot))),
  );
}

function servicesCard({ controller, front_ends, hosts, time }) {
  const card = (process, kind) => processCard(process, hosts.length > 1 ? `${kind} on ${process.node}` : kind, time);
  return h(
    "section.role",
    h("header", h("h3", "Routing and HTTP"), h("span.note", plural(front_ends.length, "front end"))),
    h("div.cards", card(controller, "controller"), front_ends.map((each) => card(each, "front end"))),
  );
}

export function showCluster(snapshot) {
  const roles = Object.keys(ROLES).filter((role) => snapshot.replicas.some((replica) => replica.role === role));
  const handOff = h("div.hand-off", h("i"), h("b", count(snapshot.requests.hand_offs)), "hand-offs");
  const cards = roles.map((role, index) => [index > 0 && handOff, roleCard(role, snapshot)]);
  render(find("#cluster"), roles.length ? cards : h("p.note", "No replica has been placed yet."));
  render(find("#services"), servicesCard(snapshot));
}
