// Events, cache tiers, hosts and tenants.

import { find, h, render } from "./dom.js";
import { bytes, clock, count, cpu, latency, percent } from "./format.js";
import { badge, meter, table } from "./parts.js";

const TIERS = { device: "Device pools", host: "Host pools", peer: "Other pools", store: "Store" };

export function showEvents({ events }) {
  const items = events.toReversed().map(({ id, level, kind, time, text }) =>
    h("li", { key: id, class: level }, h("b", kind.replaceAll("_", " ")), h("time", clock(time)), h("p", text)));
  render(find("#events"), items);
}

const gauge = (size, used, filled = used) =>
  h("span.gauge", meter(used, filled), `${percent(filled)} of ${bytes(size)}`);

export function showTiers({ tiers, requests: { cached_tokens: cached, prompt_tokens: asked } }) {
  render(find("#saving"), asked > 0 && [h("b", percent(cached / asked)), " of prompt tokens came from the cache"]);
  const rows = tiers.map((tier) => [
    TIERS[tier.tier] ?? tier.tier,
    tier.fill == null ? "–" : gauge(tier.bytes, tier.used, tier.fill),
    percent(tier.hit_rate),
    count(tier.hit_tokens),
    bytes(tier.read_bytes),
    bytes(tier.written_bytes),
  ]);
  render(find("#tiers"), table(["Tier", "Fill", "Hit rate", "Tokens found", "Read", "Written"], rows));
}

// A card may give either figure without the other.
function cardMemory({ used_bytes: used, total_bytes: total }) {
  if (!total) return bytes(used);
  return used == null ? `– of ${bytes(total)}` : gauge(total, used / total);
}

export function showHosts({ hosts, launcher, controller, front_ends, workers, cache_managers, spares }) {
  const services = [launcher, controller, controller.spare, ...front_ends].filter(Boolean);
  const rows = hosts.flatMap((host) => {
    const here = (processes) => processes.filter((process) => process.node === host.name);
    const all = here([...services, ...workers, ...cache_managers, ...spares]);
    const total = (name) => all.reduce((sum, process) => sum + (process[name] ?? 0), 0);
    const cards = host.cards.map((card) => [
      h("span.card", `${card.device} ${card.name}`),
      null,
      here(workers).filter((worker) => worker.device === card.device).length,
      null,
      cpu(card.load_percent),
      cardMemory(card),
    ]);
    const usage = [cpu(total("cpu_percent")), bytes(total("memory_bytes"))];
    return [[host.name, badge(host.state), here(workers).length, here(spares).length, ...usage], ...cards];
  });
  render(find("#hosts"), table(["Host", "State", "Workers", "Spares", "Load", "Memory"], rows));
}

export function showTenants({ tenants }) {
  find("#tenants-panel").hidden = tenants.length === 0;
  const rows = tenants.map((tenant) => [
    tenant.name,
    tenant.weight ?? "–",
    ...["running", "waiting", "finished", "refused", "prompt_tokens", "completion_tokens"].map((n) => count(tenant[n])),
    latency(tenant.mean_first_token_s),
  ]);
  const columns = ["Tenant", "Weight", "Running", "Waiting", "Finished", "Refused", "Tokens in", "Tokens out"];
  render(find("#tenants"), table([...columns, "Mean first token"], rows));
}
