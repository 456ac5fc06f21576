"use strict";
// Clients choose their own names, so all text enters the page as text nodes, never as markup.

const palette = ["#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#999933", "#882255", "#888888"];
const colours = new Map();
const byId = (id) => document.getElementById(id);
const word = (constant) => constant.replace(/^[A-Z]+_/, "").toLowerCase();

function colourOf(name) {
  if (!colours.has(name)) colours.set(name, palette[colours.size % palette.length]);
  return colours.get(name);
}

function element(tag, content = [], className = "") {
  const node = document.createElement(tag);
  node.append(...[content].flat());
  node.className = className;
  return node;
}

function fill(id, headings, rows) {
  byId(id).replaceChildren(
    element("tr", headings.map((heading) => element("th", heading))),
    ...rows.map((cells) => element("tr", cells.map((cell) => element("td", cell)))));
}

function showServers(id, servers) {
  const total = servers.reduce((sum, s) => sum + s.requestRate, 0);
  fill(id, ["Server", "Health", "Weight", "Latency", "Share", "Requests/s", "Streams", "Why"], servers.map((s) => {
    const swatch = element("span", [], "swatch");
    if (id === "servers") swatch.style.background = colourOf(s.name);
    const health = word(s.health);
    const tone = health === "unhealthy" ? "bad" : health === "healthy" && !s.draining ? "good" : "warn";
    return [
      [swatch, s.name, s.node ? ` (${s.node})` : ""],
      element("span", health + (s.draining ? ", draining" : "") + (s.leader ? ", leader" : ""), tone),
      `${Math.round(s.weight / 100)} of ${s.operatorWeight}`,
      health === "unhealthy" ? "–" : `${(parseFloat(s.latency) * 1000).toFixed(1)} ms`,
      total ? `${Math.round(100 * s.requestRate / total)}%` : "–",
      s.requestRate.toFixed(1), s.openStreams,
      [s.reason, ...s.differences.map((d) => d.detail)].filter(Boolean).join("; "),
    ];
  }));
}

function showClients(status) {
  fill("clients", ["ID", "Kind", "From", "Affinity", "State"], status.clients.map((c) => [
    c.id, c.kind, c.peer, word(c.affinity),
    c.rejection ? element("span", `rejected: ${c.rejection}`, "bad")
      : element("span", c.upToDate ? "up to date" : "behind", c.upToDate ? "good" : "warn"),
  ]));
  const more = status.clientCount - status.clients.length;
  byId("more").textContent = more > 0 ? `and ${more} more` : "";
}

function shape(tag, attributes, text = "") {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.textContent = text;
  return node;
}

function showChart(history) {
  if (history.length === 0) return;
  const end = history.at(-1).time;
  const span = Math.max(end - history[0].time, 30000);
  const peak = Math.max(1, ...history.flatMap((sample) => Object.values(sample.rates)));
  const unit = 10 ** Math.floor(Math.log10(peak)) * 0.4;
  const top = Math.ceil(peak / unit) * unit;
  const x = (time) => 995 - 945 * (end - time) / span;
  const y = (rate) => 195 - 185 * rate / top;
  const shapes = [0, top / 2, top].flatMap((rate) => [
    shape("line", { x1: 50, x2: 995, y1: y(rate), y2: y(rate) }),
    shape("text", { x: 44, y: y(rate) + 4, "text-anchor": "end" }, +rate.toPrecision(3)),
  ]);
  shapes.push(shape("text", { x: 50, y: 214 }, `${Math.round(span / 1000)} s ago`), shape("text", { x: 995, y: 214, "text-anchor": "end" }, "now"));
  for (const name of new Set(history.flatMap((sample) => Object.keys(sample.rates)))) {
    const points = history.map((sample) => `${x(sample.time)},${y(sample.rates[name] ?? 0)}`);
    shapes.push(shape("polyline", { points: points.join(" "), stroke: colourOf(name) }));
  }
  byId("chart").replaceChildren(...shapes);
}

function showProblem(text) {
  byId("problem").textContent = text;
  byId("problem").hidden = !text;
}

async function get(path) {
  const response = await fetch(path, { signal: AbortSignal.timeout(5000) });
  if (!response.ok) throw new Error(`status ${response.status}`);
  return response.json();
}

async function refresh() {
  try {
    const [status, history] = await Promise.all([get("status.json"), get("history.json")]);
    byId("summary").textContent = `${status.clientCount} clients, ${status.staleClientCount} behind · default affinity ${word(status.affinity)}`
      + (word(status.affinity) === "resource" ? " (sidecars use client)" : "");
    showProblem(status.policyError && `The last good policy stays in force: ${status.policyError}`);
    showServers("servers", status.servers);
    showServers("etcd", status.etcdMembers);
    byId("etcd-section").hidden = status.etcdMembers.length === 0;
    showClients(status);
    showChart(history);
  } catch (error) {
    showProblem(`xds-server does not answer (${error.message}). What follows is out of date.`);
  }
  setTimeout(refresh, 1000);
}

refresh();
