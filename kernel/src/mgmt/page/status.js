// Asks for the status once a second and shows it. Names only ever become text nodes.
"use strict";

const PERIOD_MS = 1000;
const SPAN_SECONDS = 60;
const COUNTERS = ["reads", "writes", "bytes_read", "bytes_written", "read_seconds", "write_seconds"];

const $ = (selector, within = document) => within.querySelector(selector);
const samples = [];
let previous = null;

// Shows what would otherwise be invisible, or turn the text around.
const plain = (text) =>
  String(text).replace(/[\p{Cc}\p{Cf}\p{Zl}\p{Zp}]/gu, (it) => `\\u{${it.codePointAt(0).toString(16)}}`);

function element(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children.map((child) => (child instanceof Node ? child : plain(child))));
  return node;
}

function scaled(value, step, units) {
  let power = 0;
  while (value >= step && power < units.length - 1) [value, power] = [value / step, power + 1];
  return `${Number(value.toFixed(value < 100 ? 1 : 0))}${units[power]}`;
}
const size = (bytes) => scaled(bytes, 1024, [" B", " KiB", " MiB", " GiB", " TiB"]);
const speed = (bytes) => `${size(bytes)}/s`;
const rate = (count) => `${scaled(count, 1000, ["", "k", "M"])}/s`;
const delay = (seconds) => scaled(seconds * 1e6, 1000, [" µs", " ms", " s"]);

function uptime(seconds) {
  const clock = new Date(seconds * 1000).toISOString().slice(11, 19);
  return seconds < 86400 ? clock : `${Math.floor(seconds / 86400)} d ${clock}`;
}

// Leaves a part alone while the user has text in it selected.
function replace(part, children) {
  const selection = getSelection();
  if (selection.isCollapsed || !part.contains(selection.anchorNode)) part.replaceChildren(...children);
}

// A column is a heading, a class, and what gives a cell's content.
function table(id, list, ifEmpty, columns) {
  const row = (cells) => element("tr", "", ...cells);
  const headings = row(columns.map(([title, kind]) => element("th", kind === "number" ? kind : "", title)));
  const rows = list.map((item) => row(columns.map(([, kind, cell]) => element("td", kind, cell(item)))));
  replace($(id), rows.length ? [headings, ...rows] : [row([element("td", "faint", ifEmpty)])]);
}

// Gives each namespace its `rates`, and adds their sum to the samples.
function measure(status) {
  const elapsed = status.uptime_seconds - (previous?.uptime_seconds ?? Infinity);
  if (elapsed <= 0) [previous, samples.length] = [null, 0];
  const key = (it) => `${it.id} ${it.uuid} ${it.subsystem}`;
  const before = new Map(previous?.namespaces.map((it) => [key(it), it]));
  const total = Object.fromEntries(COUNTERS.map((name) => [name, 0]));
  for (const it of status.namespaces) {
    const old = before.get(key(it));
    it.rates = {};
    for (const name of COUNTERS) {
      it.rates[name] = old ? Math.max(0, it[name] - old[name]) / elapsed : 0;
      total[name] += it.rates[name];
    }
  }
  const busy = (of) => of.cores.reduce((sum, core) => sum + core.busy_seconds, 0) / of.cores.length;
  status.load = previous ? Math.min(1, (busy(status) - busy(previous)) / elapsed) : 0;
  if (previous) samples.push({ ...total, at: status.uptime_seconds });
  while (samples[0]?.at < status.uptime_seconds - SPAN_SECONDS) samples.shift();
  previous = status;
}

function graph(id, format, series) {
  const figure = $(id);
  if (!$("svg", figure)) figure.append($("#graph").content.cloneNode(true));
  const top = 1.15 * Math.max(0, ...Object.values(series).flatMap((value) => samples.map(value)));
  const last = samples.at(-1);
  for (const [name, value] of Object.entries(series)) {
    const point = (it) => `${SPAN_SECONDS - last.at + it.at},${100 - (100 * value(it)) / (top || 1)}`;
    $(`polyline.${name}`, figure).setAttribute("points", samples.map(point).join(" "));
    $(`span.${name}`, figure).textContent = `${name} ${format(last ? value(last) : 0)}`;
  }
  $(".top", figure).textContent = `0 to ${format(top)}`;
}

function showSummary(status) {
  const { configuration: config, pool } = status;
  $("#identity").textContent = `${status.version} at ${status.address}, up ${uptime(status.uptime_seconds)}`;
  const notices = config.awaiting_restart.map((part) => ["warning", `[${part}] takes effect at the next restart.`]);
  if (config.unsaved && !config.changing) {
    notices.push(["warning", `A restart undoes the changes, which are unsaved: ${config.cannot_save}.`]);
  }
  if (config.booted_from === "rescue" && !status.subsystems.length) {
    notices.push(["error", "The saved configuration cannot be read, so nothing is served: apply it again."]);
  }
  if (status.boot.on_trial) notices.push(["warning", "This firmware is on trial."]);
  if (status.boot.fell_back) notices.push(["error", "The last upgrade failed its trial, so this is the firmware of before."]);
  if (config.bytes_to_zero !== null) {
    notices.push(["warning", `Zeroing new space: ${size(config.zeroed_bytes)} of ${size(config.bytes_to_zero)}.`]);
  }
  replace($("#notices"), notices.map(([level, text]) => element("li", level, text)));
  const figures = {
    "Controllers": status.hosts.length,
    "I/O queues": status.queues.io,
    "Polling cores": `${status.cores.length}, ${Math.round(100 * status.load)}% busy`,
    "Buffer pool": `${size(pool.bytes)} of ${size(pool.max_bytes)}`,
    "Free memory": size(status.memory.free_bytes),
    "Adapter resets": status.adapter.resets,
    "Configuration": config.changing ? "changing" : config.unsaved ? "unsaved changes" : "no unsaved changes",
  };
  const figure = ([name, value]) => element("div", "", element("dt", "", name), element("dd", "", value));
  replace($("#figures"), Object.entries(figures).map(figure));
}

function namespaceState(it) {
  if (!it.served) return element("span", "error", `not served: ${it.problem}`);
  const words = [
    it.ana_state,
    it.read_only && "read-only",
    it.write_back && "write-back",
    it.max_iops && `≤ ${rate(it.max_iops)}`,
    it.max_bandwidth && `≤ ${speed(it.max_bandwidth)}`,
    it.reservations.type && `reserved by ${it.reservations.holder ?? "its registrants"}`,
  ];
  return element("span", it.ana_state === "optimized" ? "" : "warning", words.filter(Boolean).join(", "));
}

function showTables(status) {
  table("#hosts", status.hosts, "No host is connected.", [
    ["NQN", "name", (it) => it.nqn],
    ["Address", "", (it) => it.address],
    ["Transport", "", (it) => it.transport + (it.tls ? ", TLS" : "")],
    ["Subsystem", "name", (it) => it.subsystem],
    ["Controller", "number", (it) => it.controller],
    ["I/O queues", "number", (it) => it.io_queues],
    ["Admitted by", "", (it) => (it.authenticated ? element("span", "good", "key") : "name")],
  ]);
  table("#namespaces", status.namespaces, "The configuration has no namespace.", [
    ["Subsystem", "name", (it) => it.subsystem],
    ["Id", "number", (it) => it.id],
    ["On", "name", (it) => it.partition ? `${it.drive}, partition ${it.partition}` : it.drive ?? it.volume ?? "RAM"],
    ["Size", "number", (it) => size(it.bytes)],
    ["Operations", "number", (it) => rate(it.rates.reads + it.rates.writes)],
    ["Throughput", "number", (it) => speed(it.rates.bytes_read + it.rates.bytes_written)],
    ["Errors", "number", (it) => element("span", it.errors ? "error" : "", it.errors)],
    ["State", "", namespaceState],
  ]);
  table("#drives", status.drives, "The machine has no drive.", [
    ["Serial number", "name", (it) => it.serial],
    ["Namespace", "number", (it) => it.namespace ?? "none"],
    ["Size", "number", (it) => size(it.bytes)],
    ["Use", "", (it) => (it.exported ? "exported" : it.boot_medium ? "store" : "not exported")],
    ["Health", "", (it) => element("span", it.health === "healthy" ? "good" : "error", it.health)],
    ["Temperature", "number", (it) => (it.temperature_kelvins ? `${it.temperature_kelvins - 273} °C` : "")],
    ["Wear", "number", (it) => (it.used_percent === null ? "" : `${it.used_percent}%`)],
    ["Description", "faint", (it) => it.description],
  ]);
}

function showLog(lines) {
  const log = $("#log");
  const follows = log.scrollTop + log.clientHeight >= log.scrollHeight - 4;
  const time = (line) => element("time", "", `${line.seconds.toFixed(3).padStart(10)}  `);
  replace(log, lines.map((line) => element("li", line.level, time(line), line.text)));
  if (follows) log.scrollTop = log.scrollHeight;
}

function showCrash(crash) {
  $("#crash").hidden = !crash;
  if (!crash) return;
  $("#crash p").textContent = plain(`${crash.cause} at ${crash.time}, in ${crash.version}. pollux status names the functions.`);
  replace($("#crash ol"), crash.console.trimEnd().split("\n").slice(-8).map((line) => element("li", "", line)));
}

function show(status) {
  measure(status);
  $("main").hidden = false;
  graph("#operations", rate, { read: (it) => it.reads, write: (it) => it.writes });
  graph("#throughput", speed, { read: (it) => it.bytes_read, write: (it) => it.bytes_written });
  graph("#latency", delay, {
    read: (it) => it.read_seconds / it.reads || 0,
    write: (it) => it.write_seconds / it.writes || 0,
  });
  showSummary(status);
  showTables(status);
  showCrash(status.boot.last_crash);
  showLog(status.log);
}

function showStanding(isLive) {
  const [textContent, level] = isLive ? ["live", "good"] : ["no answer, trying again", "error"];
  Object.assign($("#standing"), { textContent, className: `tag ${level}`, hidden: false });
  $("main").classList.toggle("stale", !isLive);
}

function askForToken(refusal) {
  sessionStorage.removeItem("token");
  $("main").hidden = $("#standing").hidden = true;
  $("#identity").textContent = "";
  $("#gate").hidden = false;
  $("#refusal").textContent = refusal;
  $("#token").focus();
}

async function refresh() {
  const token = sessionStorage.getItem("token");
  if (!token) return;
  if (!/^[!-~]+$/.test(token)) return askForToken("A token has only ASCII characters, and no spaces.");
  const headers = { Authorization: `Bearer ${token}` };
  try {
    const reply = await fetch("api/v1/status", { headers, signal: AbortSignal.timeout(10000) });
    if (reply.status === 401) return askForToken("The appliance refuses this token.");
    show(await reply.json());
    showStanding(true);
  } catch (error) {
    console.error(error);
    showStanding(false);
  }
}

function useToken(token) {
  sessionStorage.setItem("token", token.trim());
  $("#gate").hidden = true;
}

// A fragment is never sent, and this takes it out of the address bar.
function takeFragment() {
  const [, token] = location.hash.match(/^#token=(.+)/) ?? [];
  if (!token) return;
  history.replaceState(null, "", location.pathname);
  useToken(token.replace(/%([0-9a-f]{2})/gi, (_, hex) => String.fromCharCode(parseInt(hex, 16))));
}

$("#gate").addEventListener("submit", (event) => {
  event.preventDefault();
  useToken($("#token").value);
  $("#token").value = "";
});
addEventListener("hashchange", takeFragment);
takeFragment();
if (!sessionStorage.getItem("token")) askForToken("");
(async function poll() {
  await refresh();
  setTimeout(poll, PERIOD_MS);
})();
