// The layouts of `ppc tune`: a plot, a table, and the chosen one in full.
const layouts = data.layouts;
const points = [], rows = [];

const stepText = (layout) => timeText(1000 * layout.step_time_us);
const placeText = (index) => (index === 0 ? "Layout 1, the best" : `Layout ${index + 1}`);

// Axes that no layout uses get no column.
const AXES = ["pipeline", "tensor", "context", "expert", "data"].filter((axis) => layouts.some((layout) => layout[axis] > 1));
const SETTINGS = [
  ...AXES.map((axis) => [axis, (layout) => layout[axis]]),
  ["ZeRO", (layout) => layout.zero],
  ["microbatch size", (layout) => layout.micro],
  ["microbatches", (layout) => layout.accumulation],
  ["schedule", (layout) => layout.schedule, "words"],
  ["stages on a rank", (layout) => layout.stages_per_rank],
  ["recompute", (layout) => layout.recompute, "words"],
];
const RESULTS = [
  ["step time", stepText],
  ["tokens a second", (layout) => countText(layout.tokens_per_second)],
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
  if (index > 0) add(heading, "small", `its step takes ${percentText(layout.step_time_us / layouts[0].step_time_us)} of the best one's time`);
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

function addPoint(index, left, bottom) {
  const point = (points[index] = add(byId("plot"), "button", index + 1, index === 0 ? "point best" : "point"));
  Object.assign(point.style, { left, bottom, zIndex: Math.max(1, 90 - index) });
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

function drawPlot() {
  const plot = byId("plot"), times = layouts.map((layout) => 1000 * layout.step_time_us);
  const [fastest, slowest] = [Math.min(...times), Math.max(...times)];
  const spread = Math.max(slowest - fastest, fastest / 50);
  const [from, to] = [fastest - 0.2 * spread, fastest + 1.05 * spread];
  const most = 1.08 * Math.max(data.memory_bytes, ...layouts.map((layout) => layout.peak_bytes));
  const left = (time) => `${(100 * (time - from)) / (to - from)}%`, bottom = (bytes) => `${(100 * bytes) / most}%`;
  const addRule = (className, text, place) => {
    const rule = add(plot, "div", "", className);
    Object.assign(rule.style, place);
    add(rule, "small", text);
    return rule;
  };
  for (const time of ticks(Math.max(0, from), to, plot.clientWidth / 70)) addRule("time-tick", timeText(time, 6), { left: left(time) });
  for (const bytes of byteTicks(most, 9)) addRule("memory-tick", bytesText(bytes, 4), { bottom: bottom(bytes) });
  addRule("", `limit ${bytesText(data.memory_bytes)}`, { bottom: bottom(data.memory_bytes) }).id = "limit";
  layouts.forEach((layout, index) => addPoint(index, left(times[index]), bottom(layout.peak_bytes)));
}

function drawTable() {
  const columns = [...RESULTS, ...SETTINGS], head = byId("table").createTHead().insertRow(), body = byId("table").createTBody();
  const longest = Math.max(...layouts.map((layout) => layout.step_time_us));
  for (const [name, , className] of [["#"], ...columns, ["where its time goes", null, "bar"]]) add(head, "th", name, className);
  layouts.forEach((layout, index) => {
    const row = (rows[index] = body.insertRow());
    add(add(row, "td"), "button", index + 1).setAttribute("aria-label", `Choose layout ${index + 1}`);
    for (const [, value, className] of columns) add(row, "td", value(layout), className);
    addShareBar(add(row, "td", "", "bar"), layout.time_us).style.width = `${(100 * layout.step_time_us) / longest}%`;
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
drawPlot();
drawTable();
choose(0);
