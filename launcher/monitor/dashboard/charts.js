// The last minutes, with events marked. Pointing at one chart, or tapping it, reads that second off all of them.

import { find, h, render } from "./dom.js";
import { clock, latency, percent, rate } from "./format.js";

const [HEIGHT, TOP, BOTTOM, LEFT] = [124, 16, 106, 42];
const SHORTEST_SPAN_S = 60;
const SMOOTHING_POINTS = 5; // as the snapshot's rates
const LONGEST_BRIDGE_S = 10;
const READOUT_REACH_PX = 5;
const LEVELS = ["info", "warning", "error"]; // The worst is drawn on top.

function recentRate(name) {
  return (_, index, points) => {
    const recent = points.slice(Math.max(0, index + 1 - SMOOTHING_POINTS), index + 1);
    return recent.reduce((sum, point) => sum + point[name], 0) / recent.length;
  };
}

// A chart's first series is its headline. `now` reads the snapshot, and `at` a point of the history, if it is drawn.
function describe({ requests, latency: { window_s, first_token_s: first, between_tokens_s: between }, tiers }) {
  const [device, host] = ["device", "host"].map((name) => tiers.find((tier) => tier.tier === name));
  const worstGap = Math.max(0, ...points.slice(-window_s).map((point) => point.longest_gap_s ?? 0)) || null;
  return [
    { title: "Throughput", format: rate, least: 10, series: [
      { name: "output tokens/s", now: requests.tokens_per_s, at: recentRate("tokens_per_s") },
      { name: "prompt", now: requests.prompt_tokens_per_s, at: recentRate("prompt_tokens_per_s"), unplotted: true },
    ] },
    { title: "Time to first token", format: latency, least: 0.01, series: [
      { name: "median", now: first?.p50, at: (point) => point.first_token_s },
      { name: "p99", now: first?.p99, at: () => null, unplotted: true },
    ] },
    { title: "Time between tokens", format: latency, least: 0.01, series: [
      { name: "median", now: between?.p50, at: (point) => point.between_tokens_s },
      { name: "worst", now: worstGap, at: (point) => point.longest_gap_s },
    ] },
    { title: "Cache fill", format: percent, least: 1, series: [
      { name: "device", now: device?.fill, at: (point) => point.fill.device },
      { name: "in use", now: device?.used, at: (point) => point.used.device },
      ...(host ? [{ name: "host", now: host.fill, at: (point) => point.fill.host }] : []),
    ] },
  ];
}

const container = find("#charts");
let [snapshot, points, width, pointedTime] = [null, [], 0, null];

const spanInView = () => Math.max(snapshot.time - (points[0]?.time ?? snapshot.time), SHORTEST_SPAN_S);

function roundUp(value) {
  const unit = 10 ** Math.floor(Math.log10(value));
  return unit * [1, 2, 3, 4, 6, 8, 10].find((step) => step * unit >= value);
}

// Runs of [x, y], broken where there was nothing to measure for long.
function runs(values, x, y) {
  const all = [];
  let last = -Infinity;
  points.forEach(({ time }, index) => {
    if (values[index] == null || x(time) < LEFT) return;
    if (time - last > LONGEST_BRIDGE_S) all.push([]);
    all.at(-1).push([x(time).toFixed(1), y(values[index]).toFixed(1)]);
    last = time;
  });
  return all;
}

function plot(chart, x, span, picked) {
  const lines = chart.series.filter((series) => !series.unplotted).map((series) => points.map(series.at));
  const most = roundUp(Math.max(chart.least, ...lines.flat().map((value) => value ?? 0)));
  const y = (value) => BOTTOM - ((BOTTOM - TOP) * value) / most;
  const traces = lines.map((values) => runs(values, x, y));
  const inView = snapshot.events.filter((event) => x(event.time) >= LEFT);
  const events = LEVELS.flatMap((level) => inView.filter((event) => event.level === level));
  return h(
    "svg",
    { viewBox: `0 0 ${width} ${HEIGHT}`, height: HEIGHT, role: "img", "aria-label": chart.title },
    [0, most / 2, most].map((value) => [
      h("line.grid", { x1: LEFT, x2: width, y1: y(value), y2: y(value) }),
      h("text.end", { x: LEFT - 6, y: y(value) + 3 }, value ? chart.format(value) : 0),
    ]),
    h("text", { x: LEFT, y: HEIGHT - 2 }, `${+(span / 60).toFixed(1)} min ago`),
    h("text.end", { x: width, y: HEIGHT - 2 }, picked ? clock(picked.time) : "now"),
    h("path.area", { d: traces[0].map((run) => `M${run[0][0]},${BOTTOM}L${run.join(" ")}V${BOTTOM}Z`).join("") }),
    traces
      .map((trace, n) => h(`path.line.series-${n}`, { d: trace.map((run) => `M${run[0]}L${run.join(" ")}`).join("") }))
      .reverse(),
    events.map((event) => {
      const at = x(event.time).toFixed(1);
      const stem = event.level === "info" ? "" : `M${at},${TOP - 4}V${BOTTOM}`;
      return h("g.mark", { class: event.level }, h("path", { d: stem }), h("circle", { cx: at, cy: TOP - 8, r: 3 }));
    }),
    picked && h("line.cursor", { x1: x(picked.time), x2: x(picked.time), y1: TOP, y2: BOTTOM }),
  );
}

function draw() {
  if (!snapshot) return;
  const span = spanInView();
  const x = (time) => width - ((width - LEFT) * (snapshot.time - time)) / span;
  const distances = pointedTime == null ? [] : points.map((point) => Math.abs(point.time - pointedTime));
  const index = distances.indexOf(Math.min(...distances));
  const picked = points[index];
  const reach = Math.max(READOUT_REACH_PX, x(1) - x(0));
  const nearby = picked ? snapshot.events.filter((event) => Math.abs(x(event.time) - x(picked.time)) <= reach) : [];
  const cards = describe(snapshot).map((chart) => {
    const readouts = chart.series.map((series, n) =>
      h("span", n > 0 && !series.unplotted && h(`i.swatch.series-${n}`),
        h("b", chart.format(picked ? series.at(picked, index, points) : series.now)), series.name));
    return h("figure.panel", h("figcaption", h("h2", chart.title), h("p.readouts", readouts)),
      h("div.plot", width > LEFT && plot(chart, x, span, picked)));
  });
  const tips = nearby.slice(-5).map((event) => h("p", h("time", clock(event.time)), event.text));
  render(container, cards, tips.length > 0 && h("div.tip", tips));
  resizes.observe(container.querySelector(".plot"));
}

const resizes = new ResizeObserver(([{ contentRect }]) => {
  if (width === Math.round(contentRect.width)) return;
  width = Math.round(contentRect.width);
  requestAnimationFrame(draw);
});

// `plot` is null away from the charts.
function pointAt(plot, clientX) {
  if (!plot && pointedTime == null) return;
  pointedTime = null;
  if (plot) {
    const { right, bottom } = plot.getBoundingClientRect();
    pointedTime = snapshot.time - (spanInView() * (right - clientX)) / (width - LEFT);
    container.style.setProperty("--tip-top", `${bottom - container.getBoundingClientRect().top}px`);
  }
  draw();
}

for (const name of ["pointermove", "pointerdown"]) {
  document.addEventListener(name, ({ target, clientX }) => pointAt(target.closest(".plot"), clientX));
}
// A finger leaves as soon as it is lifted, so its readout stays until it scrolls or taps elsewhere.
container.addEventListener("pointerleave", ({ pointerType }) => pointerType === "mouse" && pointAt(null));
container.addEventListener("pointercancel", () => pointAt(null));

export function showCharts(newSnapshot, newPoints) {
  [snapshot, points] = [newSnapshot, newPoints];
  draw();
}
