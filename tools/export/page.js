"use strict";
// What both pages use. Whatever comes from `data` is only ever set as text.
const data = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);

function add(parent, tag, text = "", className = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { textContent: text, className }));
}

function withUnit(value, step, units, format) {
  let unit = 0;
  for (; unit + 1 < units.length && value >= step; unit++) value /= step;
  return `${format(value, unit)} ${units[unit]}`;
}
const significant = (digits) => (value) => Number(value.toPrecision(digits));
// Without `digits`, these two round as the command line does.
const timeText = (ns, digits) =>
  withUnit(ns, 1000, ["ns", "µs", "ms", "s"], digits ? significant(digits) : (value, unit) => value.toFixed([0, 2, 2, 3][unit]));
const bytesText = (bytes, digits) =>
  withUnit(bytes, 1024, ["B", "KiB", "MiB", "GiB", "TiB"], digits ? significant(digits) : (value, unit) => value.toFixed(unit && 2));
const percentText = (share) => (share > 0 && share < 0.0005 ? "<0.1%" : `${(100 * share).toFixed(1)}%`);
const countText = (count) => Math.round(count).toLocaleString("en-US");

// Round values from `from` to `to`, at most about `count` of them.
function ticks(from, to, count) {
  const rough = (to - from) / Math.max(1, count), power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((factor) => factor * power >= rough), values = [];
  for (let tick = Math.ceil(from / step); tick * step <= to; tick++) values.push(tick * step);
  return values;
}

// The same, round in the unit that `to` is shown in.
function byteTicks(from, to, count) {
  const unit = 1024 ** Math.max(0, Math.floor(Math.log2(to) / 10));
  return ticks(from / unit, to / unit, count).map((value) => value * unit);
}

function setTitle(title) {
  document.title = byId("title").textContent = title;
}

function addFacts(parent, facts) {
  for (const [name, value] of facts) add(add(parent, "span", `${name} `), "b", value);
}

function addKey(legend, name, background) {
  const entry = add(legend, "span");
  add(entry, "i").style.background = background;
  entry.append(name);
}

function addLines(section, lines) {
  section.hidden = lines.length === 0;
  const list = add(section, "ul");
  for (const line of lines) add(list, "li", line);
}

// The parts of a step's time. page.css has a colour for each.
const SHARES = {
  compute: "compute", recomputation: "recomputation", tensor: "tensor collectives", context: "context collectives",
  expert: "expert collectives", data: "data collectives", optimizer: "optimizer", bubble: "bubble",
};

// Each part that takes any time, as [key, its share of the whole].
function sharesOf(times) {
  const parts = Object.entries(times).filter(([, time]) => time > 0);
  const whole = parts.reduce((sum, [, time]) => sum + time, 0);
  return parts.map(([key, time]) => [key, time / whole]);
}

function addShareBar(parent, times) {
  const bar = add(parent, "div", "", "shares");
  for (const [key, share] of sharesOf(times)) {
    const part = Object.assign(add(bar, "i"), { title: `${SHARES[key]} ${percentText(share)}` });
    Object.assign(part.style, { flexGrow: 1000 * share, background: `var(--${key})` });
  }
  return bar;
}

function addShares(parent, times) {
  addShareBar(parent, times);
  const legend = add(parent, "div", "", "legend");
  for (const [key, share] of sharesOf(times)) addKey(legend, `${SHARES[key]} ${percentText(share)}`, `var(--${key})`);
}

// Beside a point of the window, and never over it.
function showTip(lines, x, y) {
  const tip = Object.assign(byId("tip"), { hidden: false, textContent: lines.join("\n") });
  const { clientWidth, clientHeight } = document.documentElement;
  tip.style.left = `${Math.max(4, Math.min(x + 14, clientWidth - tip.offsetWidth - 4))}px`;
  tip.style.top = `${y + 20 + tip.offsetHeight < clientHeight ? y + 16 : Math.max(0, y - 16 - tip.offsetHeight)}px`;
}

function hideTip() {
  byId("tip").hidden = true;
}
