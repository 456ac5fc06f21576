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

// A column's style is short (never wrapped), name, text or prose. Where rows stack, a labelled cell has its heading before it.
const column = (heading, style) => ({ heading, style });
const labelled = (heading, style = "short") => ({ heading, style, label: true });

// fill leaves an unchanged table alone, so that its text can be selected.
function fill(id, columns, rows) {
  const cell = (content, i) => {
    const node = element("td", content, columns[i].style);
    if (columns[i].label) node.dataset.label = columns[i].heading;
    return node;
  };
  const table = element("table", [
    element("thead", element("tr", columns.map((c) => element("th", c.heading)))),
    element("tbody", rows.map((cells) => element("tr", cells.map(cell))))]);
  table.id = id;
  table.removeAttribute("class");
  if (!table.isEqualNode(byId(id))) byId(id).replaceWith(table);
}

const toned = (content, tone = "") => element("span", content, tone);

function named(name) {
  const swatch = element("span", [], "swatch");
  swatch.style.background = colours.get(name) ?? "";
  return element("span", [swatch, name], "server");
}

// startOf returns when this replica started, the time of its last record before that, and whether that record is of its stop. Each may be undefined.
function startOf(history) {
  const i = history.findLastIndex((change) => change.kind === "CHANGE_KIND_STARTED");
  const timeOf = (change) => change && Date.parse(change.time);
  // Clients may report a failover from the time when it was down.
  const before = history.slice(0, Math.max(i, 0)).findLast((change) => change.kind !== "CHANGE_KIND_FAILOVER");
  return { time: timeOf(history[i]), lastRecord: timeOf(before), stopped: before?.kind === "CHANGE_KIND_STOPPED" && !before.server };
}

function describeStart(start) {
  const started = `This xds-server started at ${clock(start.time)}, and has no load from before then.`;
  if (!start.lastRecord) return started;
  const down = start.stopped ? "since" : "for some or all of the time since its last record, at";
  return `${started} It had been down ${down} ${clock(start.lastRecord)}, and the history lacks what happened meanwhile.`;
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
  const findings = [["problems", "with a problem"], ["differences", "unlike the others"]]
    .map(([field, text]) => [servers.filter((s) => s[field].length).length, text]).filter(([n]) => n).map((parts) => parts.join(" "));
  byId("findings").textContent = findings.join(", ");
  byId("findings").hidden = findings.length === 0;
  byId("headline").className = count("lost") || count("unhealthy") || servers.length === 0 ? "bad" : rest.length || findings.length ? "warn" : "good";
}

// why lists what is against a server, and who drained it.
function why(s) {
  const item = (title, tone, detail) => element("li", [toned(title, tone), detail ? `: ${detail}` : ""]);
  const items = [
    // A problem that takes a server out is also its reason.
    ...(s.reason && !s.problems.some((p) => p.detail === s.reason) ? [element("li", s.reason)] : []),
    ...s.problems.map((p) => item(p.shared ? "Problem on every server" : "Problem", "bad", p.detail)),
    ...s.differences.map((d) => item("Differs", "warn", d.detail)),
    ...(s.draining && (s.drainOwner || s.drainReason) ? [item(s.drainOwner ? `Drained by ${s.drainOwner}` : "Drained", "warn", s.drainReason)] : []),
  ];
  return items.length ? element("ul", items) : [];
}

// firstVerdict is how long after its start a replica may take to judge a server, in milliseconds.
const firstVerdict = 5000;

function since(s, start) {
  if (!s.since) return "–";
  const age = Date.parse(s.since) - start.time;
  return age >= 0 && age < firstVerdict ? [clock(s.since), " ", toned("or earlier", "dim aside")] : clock(s.since);
}

function showServers(id, servers, start) {
  const total = servers.reduce((sum, s) => sum + s.requestRate, 0);
  const columns = [
    column("Server", "name"), column("Health", "short"), labelled(`Since (${zone})`), labelled("Weight"), labelled("Latency"),
    labelled("Share"), labelled("Requests/s"), labelled("Streams"), column("Why", "prose"),
  ];
  fill(id, columns, servers.map((s) => {
    const health = healthOf(s);
    const tone = health === "unhealthy" || health === "lost" ? "bad" : health === "healthy" && !s.draining && !s.problems.length ? "good" : "warn";
    const role = s.draining && !s.lost ? "draining" : s.leader ? "leader" : "";
    return [
      [named(s.name), ...(s.node ? [" ", toned(s.node, "dim aside")] : [])],
      toned([health, ...(role ? [", ", toned(role, "aside")] : [])], tone),
      since(s, start),
      `${Math.round(s.weight / 100)} of ${s.operatorWeight}`,
      word(s.health) === "unhealthy" || !s.latency ? "–" : `${(parseFloat(s.latency) * 1000).toFixed(1)} ms`,
      total ? `${Math.round(100 * s.requestRate / total)}%` : "–",
      s.requestRate.toFixed(1), s.openStreams, why(s),
    ];
  }));
}

const tones = {
  healthy: "good", resolved: "good", degraded: "warn", differs: "warn", stopped: "warn", drained: "warn", unhealthy: "bad", lost: "bad", problem: "bad",
};

function describeMoves(change) {
  const destinations = Map.groupBy(change.moves, (move) => move.to);
  const parts = [...destinations].map(([to, moves]) => moves.map((move) => move.client).join(", ") + (to ? ` → ${to}` : ""));
  if (change.moveCount > change.moves.length) parts.push(`and ${change.moveCount - change.moves.length} more`);
  return `${plural(change.moveCount, "client")} left, as ${change.cause}: ${parts.join("; ")}`;
}

function showHistory(status) {
  const columns = [column(`Time (${zone})`, "short"), column("Server", "text"), column("Change", "short"), column("Why", "prose")];
  fill("history", columns, status.history.toReversed().map((change) => {
    const kind = change.kind.replace("CHANGE_KIND_", "").toLowerCase().replaceAll("_", " ");
    return [
      clock(change.time),
      change.server ? [named(change.server), change.cluster === "etcd" ? " (etcd)" : ""] : [],
      toned(kind, tones[kind]),
      change.moveCount ? describeMoves(change) : change.cause,
    ];
  }));
  byId("scope").textContent = status.replicas.length > 1
    ? `Load, clients and failovers are this replica's. apilb status and apilb history add up all ${status.replicas.length}.` : "";
}

function showClients(status) {
  const columns = [
    column("ID", "prose name"), labelled("Kind", "text"), labelled("From", "text"), labelled("Affinity"), labelled("Server", "text"), labelled("State", "text"),
  ];
  fill("clients", columns, status.clients.map((c) => [
    c.id, c.kind, c.peer, word(c.affinity),
    c.servers.length ? c.servers.flatMap((s) => [named(s.name), " "]) : "–",
    c.rejection ? toned(`rejected: ${c.rejection}`, "bad") : toned(c.upToDate ? "up to date" : "behind", c.upToDate ? "good" : "warn"),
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

// The chart covers at most chartSpan. Samples that are more than chartGap apart are not joined. Both are in milliseconds.
const chartSpan = 30 * 60000, chartGap = 10000;

// runsOf splits the samples wherever the replica took none for a time.
function runsOf(samples) {
  const runs = [];
  samples.forEach((sample, i) => i > 0 && sample.time - samples[i - 1].time <= chartGap ? runs.at(-1).push(sample) : runs.push([sample]));
  return runs;
}

function showChart(samples, start) {
  if (samples.length === 0) return;
  const end = samples.at(-1).time;
  const justStarted = end - start.time < chartSpan;
  byId("blind").textContent = justStarted ? describeStart(start) : "";
  // After a restart, up to a third of the chart shows the time before it.
  const sampled = end - samples[0].time;
  const span = Math.max(justStarted && start.lastRecord ? Math.min(1.5 * sampled, chartSpan) : 0, sampled, 30000);
  const peak = Math.max(1, ...samples.flatMap((sample) => Object.values(sample.rates)));
  const unit = 10 ** Math.floor(Math.log10(peak)) * 0.4;
  const top = Math.ceil(peak / unit) * unit;
  // It is drawn at its real width, since scaling would shrink its text on a phone.
  const left = 44, right = byId("chart").clientWidth - 2;
  const x = (time) => right - (right - left) * (end - time) / span;
  const y = (rate) => 145 - 135 * rate / top;
  const runs = runsOf(samples);
  const shapes = runs.flatMap((run, i) => {
    const from = i ? x(runs[i - 1].at(-1).time) : left, width = x(run[0].time) - from;
    return width < 1 ? [] : [
      shape("rect", { x: from, width, y: y(top), height: y(0) - y(top) }),
      shape("text", { x: from + width / 2, y: y(0.7 * top), "text-anchor": "middle" }, width > 55 ? "no data" : ""),
    ];
  });
  for (const rate of [0, top / 2, top]) {
    shapes.push(shape("line", { x1: left, x2: right, y1: y(rate), y2: y(rate) }), shape("text", { x: left - 6, y: y(rate) + 4, "text-anchor": "end" }, +rate.toPrecision(3)));
  }
  const step = 1000 * ([10, 30, 60, 120, 300, 600].find((seconds) => x(end) - x(end - 1000 * seconds) >= 90) ?? 900);
  for (let time = Math.ceil((end - span) / step) * step; x(time) < right - 30; time += step) {
    shapes.push(shape("line", { x1: x(time), x2: x(time), y1: y(0), y2: y(0) + 4 }), shape("text", { x: x(time), y: 164, "text-anchor": "middle" }, clock(time)));
  }
  for (const name of new Set(samples.flatMap((sample) => Object.keys(sample.rates)))) {
    for (const run of runs) {
      const points = run.map((sample) => `${x(sample.time)},${y(sample.rates[name] ?? 0)}`);
      shapes.push(shape("polyline", { points: points.join(" "), stroke: colours.get(name) }));
    }
  }
  byId("chart").replaceChildren(...shapes);
}

function showProblem(text) {
  byId("problem").textContent = text;
  byId("problem").hidden = !text;
}

async function get(path) {
  const response = await fetch(path, { signal: AbortSignal.timeout(5000) });
  if (response.status === 401 || response.status === 403 || response.status === 503) throw new Error((await response.text()).trim());
  if (!response.ok) throw new Error(`status ${response.status}`);
  return response.json();
}

async function refresh() {
  try {
    const [status, history] = await Promise.all([get("status.json"), get("history.json")]);
    const servers = [...status.servers, ...status.lostServers].sort((a, b) => a.name < b.name ? -1 : 1);
    assignColours([...new Set([...servers.map((s) => s.name), ...history.flatMap((sample) => Object.keys(sample.rates))])]);
    const start = startOf(status.history);
    showHeadline(servers);
    byId("summary").textContent = `at ${clock(Date.now())} · ${plural(status.clientCount, "client")}, ${status.staleClientCount} behind`
      + ` · default affinity ${word(status.affinity)}` + (word(status.affinity) === "resource" ? " (sidecars use client)" : "");
    showProblem([status.policyError && `The last good policy stays in force: ${status.policyError}`, ...status.warnings].filter(Boolean).join("\n"));
    showServers("servers", servers, start);
    showHistory(status);
    showServers("etcd", status.etcdMembers, start);
    byId("etcd-section").hidden = status.etcdMembers.length === 0;
    showClients(status);
    showChart(history, start);
  } catch (error) {
    showProblem(`xds-server does not answer (${error.message}). What follows is out of date.`);
  }
  setTimeout(refresh, 2000);
}

refresh();
