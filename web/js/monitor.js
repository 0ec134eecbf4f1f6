// The server monitor: running and waiting requests, KV cache usage, and a one-minute throughput chart.

import { getElement, formatCount, h, patchChildren, setText } from "./dom.js";
import { refreshServerInfo, server } from "./server.js";

const MAX_SAMPLES = 60;
const [WIDTH, HEIGHT] = [MAX_SAMPLES - 1, 40]; // the chart's viewBox
const toggle = getElement("show-monitor");
let rates = [];
let previousSample; // {time, tokens}

function createGauge(label, value, limit) {
  const hasValue = value != null;
  const bar = h("progress", { value: value ?? 0, max: limit || 1, "aria-hidden": "true" });
  const valueNodes = [
    h("b", {}, hasValue ? formatCount(value) : "–"),
    hasValue && limit != null && ` of ${formatCount(limit)}`,
  ];
  return h("div", {}, h("dt", {}, label), h("dd", {}, valueNodes, limit !== undefined && bar));
}

function recordSample(tokens) {
  const time = performance.now();
  if (previousSample && time - previousSample.time < 500) return; // too short an interval for an accurate rate
  // The counter resets when the server restarts, so the difference is clamped at 0.
  if (previousSample) {
    const newTokens = Math.max(tokens - previousSample.tokens, 0);
    rates = [...rates, (newTokens * 1000) / (time - previousSample.time)].slice(-MAX_SAMPLES);
  }
  previousSample = { time, tokens };
}

function renderChart() {
  const peak = Math.max(...rates, 0);
  const firstX = MAX_SAMPLES - rates.length;
  const computeY = (rate) => HEIGHT - (rate / (peak || 1)) * (HEIGHT - 2);
  const points = rates.map((rate, i) => `${firstX + i},${computeY(rate).toFixed(1)}`).join(" ");
  getElement("chart").querySelector("polyline").setAttribute("points", points);
  getElement("chart")
    .querySelector("polygon")
    .setAttribute("points", points && `${firstX},${HEIGHT} ${points} ${WIDTH},${HEIGHT}`);
  setText(getElement("chart-caption"), `Tokens a second over the last minute, peak ${formatCount(peak)}`);
}

/** Renders the gauges and the chart from `info`, the /info response, which is null if the request failed. */
function renderMonitor(info) {
  const { load, limits } = info ?? { load: {}, limits: {} };
  if (info) recordSample(load.generated_tokens);
  else previousSample = undefined;
  patchChildren(getElement("gauges"), [
    createGauge("Running", load.running, limits.batch ?? null),
    createGauge("Waiting", load.waiting, limits.queue ?? null),
    createGauge("KV cache", load.kv_used, limits.kv_tokens ?? null),
    createGauge("Tokens a second", info && rates.at(-1)),
  ]);
  renderChart();
}

toggle.addEventListener("click", () => {
  const opening = !server.onPoll;
  toggle.setAttribute("aria-expanded", opening);
  getElement("monitor").hidden = !opening;
  server.onPoll = opening ? renderMonitor : null;
  rates = [];
  renderMonitor(null);
  refreshServerInfo();
});
