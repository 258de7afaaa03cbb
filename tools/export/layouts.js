// The layouts of `ppc tune`: a plot, a table, and the chosen one in full.
const layouts = data.layouts;
const points = [], stems = [], rows = [];

const stepText = (layout) => timeText(1000 * layout.step_time_us);
const placeText = (index) => (index === 0 ? "Layout 1, the best" : `Layout ${index + 1}`);

// Axes that no layout uses get no column.
const AXES = ["pipeline", "tensor", "context", "expert", "data"].filter((axis) => layouts.some((layout) => layout[axis] > 1));
const SETTINGS = [
  ...AXES.map((axis) => [axis, (layout) => layout[axis]]),
  ["ZeRO", (layout) => layout.zero],
  ["microbatches", (layout) => `${layout.accumulation} of size ${layout.micro}`],
  ["schedule", (layout) => layout.schedule, "words"],
  ["stages a rank", (layout) => layout.stages_per_rank],
  ["recompute", (layout) => layout.recompute, "words"],
];
const RESULTS = [
  ["step time", stepText],
  ["tokens/s", (layout) => countText(layout.tokens_per_second)],
  ["utilisation", (layout) => percentText(layout.utilisation)],
  ["peak memory", (layout) => bytesText(layout.peak_bytes)],
];
const factsOf = (columns, layout) => columns.map(([name, value]) => [name, value(layout)]);

// "4, 18 × 5, 4" for a long list with runs in it.
function runsText(counts) {
  const runs = [];
  for (const count of counts) runs.at(-1)?.count === count ? runs.at(-1).length++ : runs.push({ count, length: 1 });
  return runs.map(({ count, length }) => (length > 2 ? `${length} × ${count}` : Array(length).fill(count).join(", "))).join(", ");
}

function showSettings({ flags, config, import_options: options }) {
  byId("launch").hidden = !flags && !config;
  byId("settings-name").textContent = flags ? "Megatron flags" : "DeepSpeed config";
  byId("settings").textContent = config ? JSON.stringify(config, null, 2) : "";
  // A line breaks between flags, and not at their hyphens.
  for (const flag of flags?.split(/(?<= )(?=--)/) ?? []) add(byId("settings"), "span", flag);
  byId("options").textContent = options ? `ppc import reads it with ${options}` : "";
  byId("copy").textContent = "Copy";
}

function choose(index) {
  const layout = layouts[index], details = byId("details");
  points.forEach((point, i) => point.setAttribute("aria-pressed", i === index));
  rows.forEach((row, i) => row.classList.toggle("chosen", i === index));
  details.replaceChildren();
  const heading = add(details, "h2", `${placeText(index)} `);
  if (layout.step_time_us > layouts[0].step_time_us) add(heading, "small", `its step is ${percentText(layout.step_time_us / layouts[0].step_time_us - 1)} longer than the best`);
  addFacts(add(details, "p", "", "facts"), factsOf(RESULTS, layout));
  addFacts(add(details, "p", "", "facts"), [...factsOf(SETTINGS, layout), ["layers in each stage", runsText(layout.layers_per_stage)]]);
  add(details, "h2", "Where its time goes");
  addShares(details, layout.time_us);
  showSettings(layout);
  byId("remarks").replaceChildren();
  for (const remark of layout.remarks) add(byId("remarks"), "li", remark);
}

function pointAt(index) {
  for (const list of [points, rows]) list.forEach((element, i) => element.classList.toggle("pointed", i === index));
}

function describe(index) {
  const line = (columns) => factsOf(columns, layouts[index]).map((fact) => fact.join(" ").replaceAll(" ", "\u00a0")).join(", ");
  return [placeText(index), line(RESULTS), line(SETTINGS)];
}

function addPoint(index) {
  stems[index] = add(byId("plot"), "div", "", "stem");
  const point = (points[index] = add(byId("plot"), "button", index + 1, index === 0 ? "point best" : "point"));
  point.setAttribute("aria-label", describe(index).join(". "));
  if (index === 0) add(point, "small", "best");
  point.onpointerenter = point.onfocus = () => {
    const { left, top, width, height } = point.getBoundingClientRect();
    pointAt(index);
    showTip(describe(index), left + width / 2, top + height / 2);
  };
  point.onpointerleave = point.onblur = () => { pointAt(-1); hideTip(); };
  point.onclick = () => choose(index);
}

// The nearest place for a point that hides none of those `taken`. It is never higher than its own, so
// that no point seems to be over the limit.
function freePlace(x, y, taken, { clientWidth, clientHeight }) {
  for (let reach = 0; reach < clientHeight; reach += reach === 0 ? 18 : 6) {
    for (const degrees of [90, 60, 120, 30, 150, 0]) {
      const angle = (degrees * Math.PI) / 180, place = { x: x + reach * Math.cos(angle), y: y + reach * Math.sin(angle), reach, angle };
      const isInside = place.x > 0 && place.x < clientWidth && place.y < clientHeight - 10;
      if (isInside && taken.every((other) => Math.hypot(other.x - place.x, other.y - place.y) > 21)) return place;
    }
  }
  return { x, y, reach: 0, angle: 0 };
}

// From a little below the least value to a little above the most, with some width even if they are equal.
function rangeOf(values, below, above) {
  const least = Math.min(...values), spread = Math.max(Math.max(...values) - least, least / 50);
  return [Math.max(0, least - below * spread), least + (1 + above) * spread];
}

function drawPlot() {
  const plot = byId("plot"), rules = byId("rules"), times = layouts.map((layout) => 1000 * layout.step_time_us);
  const [from, to] = rangeOf(times, 80 / plot.clientWidth, 0.05);
  const [least, most] = rangeOf([data.memory_bytes, ...layouts.map((layout) => layout.peak_bytes)], 0.15, 0.1);
  const xOf = (time) => (plot.clientWidth * (time - from)) / (to - from), yOf = (bytes) => (plot.clientHeight * (most - bytes)) / (most - least);
  const addRule = (className, text, side, pixels) => {
    const rule = add(rules, "div", "", className);
    rule.style[side] = `${pixels}px`;
    add(rule, "small", text);
    return rule;
  };
  rules.replaceChildren();
  for (const time of ticks(from, to, plot.clientWidth / 70)) addRule("time-tick", timeText(time, 6), "left", xOf(time));
  for (const bytes of byteTicks(least, most, 9)) addRule("memory-tick", bytesText(bytes, 5), "top", yOf(bytes));
  addRule("", `limit ${bytesText(data.memory_bytes)}`, "top", yOf(data.memory_bytes)).id = "limit";
  const taken = [];
  layouts.forEach((layout, index) => {
    const x = xOf(times[index]), y = yOf(layout.peak_bytes), place = (taken[index] = freePlace(x, y, taken, plot));
    Object.assign(points[index].style, { left: `${place.x}px`, top: `${place.y}px` });
    Object.assign(stems[index].style, { left: `${x}px`, top: `${y}px`, width: `${place.reach}px`, rotate: `${place.angle}rad` });
  });
}

function drawTable() {
  const head = byId("table").createTHead().insertRow(), body = byId("table").createTBody();
  const longest = Math.max(...layouts.map((layout) => layout.step_time_us));
  for (const [name, , className] of [["#"], ...RESULTS, ["where its time goes", null, "bar"], ...SETTINGS]) add(head, "th", name, className);
  layouts.forEach((layout, index) => {
    const row = (rows[index] = body.insertRow());
    add(add(row, "td"), "button", index + 1).setAttribute("aria-label", `Choose layout ${index + 1}`);
    const addCells = (columns) => columns.forEach(([, value, className]) => add(row, "td", value(layout), className));
    addCells(RESULTS);
    addShareBar(add(row, "td", "", "bar"), layout.time_us).style.width = `${(100 * layout.step_time_us) / longest}%`;
    addCells(SETTINGS);
    row.onpointerenter = () => pointAt(index);
    row.onpointerleave = () => pointAt(-1);
    row.onclick = () => { choose(index); byId("chosen").scrollIntoView({ block: "nearest" }); };
  });
  for (const [key, name] of Object.entries(SHARES)) {
    if (layouts.some((layout) => layout.time_us[key] > 0)) addKey(byId("legend"), name, `var(--${key})`);
  }
}

// A browser may refuse the clipboard to a page, so the text is selected as well.
async function copySettings() {
  getSelection().selectAllChildren(byId("settings"));
  try {
    await navigator.clipboard.writeText(byId("settings").textContent);
    byId("copy").textContent = "Copied";
  } catch {
    byId("copy").textContent = "Selected: copy it with the keyboard";
  }
}

setTitle(`Layouts of ${data.name}`);
addFacts(byId("job"), [
  ["parameters", countText(data.parameters)], ["cluster", `${data.nodes} node${data.nodes > 1 ? "s" : ""} × ${data.devices_per_node} ${data.device}`],
  ["global batch", countText(data.global_batch)], ["sequence length", countText(data.seq_len)], ["for", data.for],
]);
addLines(byId("assumed"), data.assumed);
addLines(byId("not-modelled"), data.not_modelled);
byId("copy").onclick = copySettings;
layouts.forEach((_, index) => addPoint(index));
drawTable();
choose(0);
drawPlot();
new ResizeObserver(drawPlot).observe(byId("plot"));
