"use strict";
// Clients choose their own names, so all text enters the page as text nodes, never as markup.

const palette = ["#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#999933", "#882255", "#888888"];
const colours = new Map();
const byId = (id) => document.getElementById(id);
const word = (constant) => constant.replace(/^[A-Z]+_/, "").toLowerCase();

const zone = new Intl.DateTimeFormat([], { timeZoneName: "short" }).formatToParts().find((part) => part.type === "timeZoneName").value;
const plural = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;

// A colour follows from the server's name, so it outlasts a change of members and a reload. A name takes the next if its own is in use.
function assignColours(names) {
  for (const name of colours.keys()) if (!names.includes(name)) colours.delete(name);
  for (const name of names.toSorted()) {
    if (colours.has(name)) continue;
    const own = [...name].reduce((sum, letter) => sum + letter.codePointAt(0), 0) % palette.length;
    const inTurn = [...palette.slice(own), ...palette.slice(0, own)];
    colours.set(name, inTurn.find((colour) => ![...colours.values()].includes(colour)) ?? inTurn[0]);
  }
}

// clock gives the local time, and the date too unless it is today.
function clock(time) {
  const date = new Date(time);
  const day = date.toDateString() === new Date().toDateString() ? "" : date.toLocaleDateString([], { month: "short", day: "numeric" }) + " ";
  return day + date.toLocaleTimeString([], { hourCycle: "h23", hour: "2-digit", minute: "2-digit", second: "2-digit" });
}

function element(tag, content = [], className = "") {
  const node = document.createElement(tag);
  node.append(...[content].flat());
  node.className = className;
  return node;
}

// fill leaves an unchanged table alone, so that its text can be selected.
function fill(id, headings, rows) {
  const table = element("table", [
    element("tr", headings.map((heading) => element("th", heading))),
    ...rows.map((cells) => element("tr", cells.map((cell) => element("td", cell))))]);
  table.id = id;
  table.removeAttribute("class");
  if (!table.isEqualNode(byId(id))) byId(id).replaceWith(table);
}

const whole = (content, tone = "") => element("span", content, `whole ${tone}`);

function named(name, suffix = "") {
  const swatch = element("span", [], "swatch");
  swatch.style.background = colours.get(name) ?? "";
  return whole([swatch, name, suffix]);
}

function healthOf(s) {
  if (!s.lost) return word(s.health);
  return s.draining ? "down on purpose" : "lost";
}

function showHeadline(servers) {
  const states = servers.map((s) => s.draining && !s.lost ? "draining" : healthOf(s));
  const count = (state) => states.filter((other) => other === state).length;
  const rest = ["lost", "unhealthy", "degraded", "down on purpose", "draining"].filter(count).map((state) => `${count(state)} ${state}`);
  byId("headline").textContent = servers.length === 0 ? "No apiserver is known yet; see xds-server's log"
    : `${count("healthy")} of ${servers.length} apiservers serving${rest.length ? ": " : ""}${rest.join(", ")}`;
  byId("headline").className = count("lost") || count("unhealthy") || servers.length === 0 ? "bad" : rest.length ? "warn" : "good";
}

function showServers(id, servers) {
  const total = servers.reduce((sum, s) => sum + s.requestRate, 0);
  fill(id, ["Server", "Health", `Since (${zone})`, "Weight", "Latency", "Share", "Requests/s", "Streams", "Why"], servers.map((s) => {
    const health = healthOf(s);
    const tone = health === "unhealthy" || health === "lost" ? "bad" : health === "healthy" && !s.draining ? "good" : "warn";
    return [
      named(s.name, s.node ? ` (${s.node})` : ""),
      whole(health + (s.draining && !s.lost ? ", draining" : "") + (s.leader ? ", leader" : ""), tone),
      whole(s.since ? clock(s.since) : "–"),
      whole(`${Math.round(s.weight / 100)} of ${s.operatorWeight}`),
      whole(word(s.health) === "unhealthy" ? "–" : `${(parseFloat(s.latency) * 1000).toFixed(1)} ms`),
      total ? `${Math.round(100 * s.requestRate / total)}%` : "–",
      s.requestRate.toFixed(1), s.openStreams,
      [s.reason, ...s.differences.map((d) => d.detail)].filter(Boolean).join("; "),
    ];
  }));
}

const tones = { healthy: "good", degraded: "warn", unhealthy: "bad", lost: "bad", stopped: "warn", drained: "warn" };

function describeMoves(change) {
  const destinations = Map.groupBy(change.moves, (move) => move.to);
  const parts = [...destinations].map(([to, moves]) => moves.map((move) => move.client).join(", ") + (to ? ` → ${to}` : ""));
  if (change.moveCount > change.moves.length) parts.push(`and ${change.moveCount - change.moves.length} more`);
  return `${plural(change.moveCount, "client")} left, as ${change.cause}: ${parts.join("; ")}`;
}

function showHistory(status) {
  fill("history", [`Time (${zone})`, "Server", "Change", "Why"], status.history.toReversed().map((change) => {
    const kind = change.kind.replace("CHANGE_KIND_", "").toLowerCase();
    return [
      whole(clock(change.time)),
      change.server ? named(change.server, change.cluster === "etcd" ? " (etcd)" : "") : "–",
      whole(kind, tones[kind]),
      change.moveCount ? describeMoves(change) : change.cause,
    ];
  }));
  byId("scope").textContent = status.replicas.length > 1
    ? `Load, clients and failovers are this replica's. apilb status and apilb history add up all ${status.replicas.length}.` : "";
}

function showClients(status) {
  fill("clients", ["ID", "Kind", "From", "Affinity", "Server", "State"], status.clients.map((c) => [
    c.id, c.kind, c.peer, word(c.affinity),
    c.servers.length ? c.servers.flatMap((s) => [named(s.name), " "]) : "–",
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
  const y = (rate) => 145 - 135 * rate / top;
  const shapes = [0, top / 2, top].flatMap((rate) => [
    shape("line", { x1: 50, x2: 995, y1: y(rate), y2: y(rate) }),
    shape("text", { x: 44, y: y(rate) + 4, "text-anchor": "end" }, +rate.toPrecision(3)),
  ]);
  const step = 1000 * ([10, 30, 60, 120].find((seconds) => span <= 7000 * seconds) ?? 300);
  for (let time = Math.ceil((end - span) / step) * step; x(time) < 965; time += step) {
    shapes.push(shape("line", { x1: x(time), x2: x(time), y1: y(0), y2: y(0) + 4 }), shape("text", { x: x(time), y: 164, "text-anchor": "middle" }, clock(time)));
  }
  for (const name of new Set(history.flatMap((sample) => Object.keys(sample.rates)))) {
    const points = history.map((sample) => `${x(sample.time)},${y(sample.rates[name] ?? 0)}`);
    shapes.push(shape("polyline", { points: points.join(" "), stroke: colours.get(name) }));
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
    const servers = [...status.servers, ...status.lostServers].sort((a, b) => a.name < b.name ? -1 : 1);
    assignColours([...new Set([...servers.map((s) => s.name), ...history.flatMap((sample) => Object.keys(sample.rates))])]);
    showHeadline(servers);
    byId("summary").textContent = `at ${clock(Date.now())} · ${plural(status.clientCount, "client")}, ${status.staleClientCount} behind`
      + ` · default affinity ${word(status.affinity)}` + (word(status.affinity) === "resource" ? " (sidecars use client)" : "");
    showProblem([status.policyError && `The last good policy stays in force: ${status.policyError}`, ...status.warnings].filter(Boolean).join("\n"));
    showServers("servers", servers);
    showHistory(status);
    showServers("etcd", status.etcdMembers);
    byId("etcd-section").hidden = status.etcdMembers.length === 0;
    showClients(status);
    showChart(history);
  } catch (error) {
    showProblem(`xds-server does not answer (${error.message}). What follows is out of date.`);
  }
  setTimeout(refresh, 2000);
}

refresh();
