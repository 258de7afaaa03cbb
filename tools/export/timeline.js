// Fills the timeline page in, and answers the pointer and the keyboard.
const hasMemory = data.timed && highest(data.memory.total.peaks) > 0;

// The length of a view in which a box has room for its label.
function readableLength() {
  if (!data.timed) return plotWidth() / 22;
  const forwards = ranks.flatMap((rank) => rank.end.map((end, box) => end - rank.start[box]).filter((time, box) => time > 0 && rank.kind[box] === 0));
  return ((Float64Array.from(forwards).sort()[forwards.length >> 1] ?? total) * plotWidth()) / 16;
}
const opening = readableLength();
// A step that nearly fits opens whole. A longer one opens at its start, under an overview.
const hasOverview = data.timed && total > 2.5 * opening;

function draw() {
  if (view.width !== plotWidth()) {
    view.width = plotWidth();
    if (hasOverview) drawOverview();
  }
  const [from, to] = [view.from, view.to].map((time) => LEFT + (time / total) * view.width);
  Object.assign(byId("window").style, { left: `${from - 2}px`, width: `${to - from + 4}px` });
  drawTimeline();
  if (hasMemory) drawMemory();
  if (!data.timed) return;
  byId("reading").textContent = ranks.some(isCrowded)
    ? "The passes are too many to tell apart, so a row's height shows how its time is divided."
    : `Numbers are microbatches${shades.some((shade) => shade.size > 0) ? ", and a rank's later stages are darker" : ""}.`;
}

let drawPending = false;
function redraw() {
  if (drawPending) return;
  drawPending = true;
  requestAnimationFrame(() => { drawPending = false; draw(); });
}

function show(from, length = view.to - view.from) {
  length = Math.min(total, Math.max(length, data.timed ? 100 : 6));
  view.from = Math.max(0, Math.min(from, total - length));
  view.to = view.from + length;
  redraw();
}

function zoom(factor, about = (view.from + view.to) / 2) {
  show(about - (about - view.from) * factor, (view.to - view.from) * factor);
}

const pan = (pixels) => show(timeAt(LEFT + pixels));

function describeBox({ rank: index, row, box }) {
  const kind = row.kind[box], stage = row.stage[box], time = row.end[box] - row.start[box];
  const ofMicrobatch = kind < FIRST_WITHOUT_MICROBATCH || kind === WAIT ? `, microbatch ${row.microbatch[box]}` : "";
  const lines = [row.names?.[box] ?? `${KINDS[kind][0]}${stage < 0 ? "" : ` of stage ${stage}`}${ofMicrobatch}`];
  if (!data.timed) return [...lines, `rank ${index}, operation ${box}`];
  lines.push(`rank ${index}: starts at ${timeText(row.start[box], 6)}, takes ${timeText(time)}`);
  if (row.waiting?.[box] > 0) lines.push(`of that, collectives inside the layers: ${timeText(row.waiting[box])}`);
  if (stage >= 0) lines.push(`layers: ${data.stages[stage]}`);
  if (kind < FIRST_CHORE) lines.push(`total memory: ${bytesText(row.total[box])}`, `activations afterwards: ${bytesText(row.held[box])}`);
  return lines;
}

function describeCurve({ rank, bytes }) {
  const { peaks, limit } = measure();
  return [`rank ${rank}: ${bytesText(bytes)}`, `its peak: ${bytesText(peaks[rank])}${limit > 0 ? `, ${percentText(peaks[rank] / limit)} of the limit` : ""}`];
}

function listenTo(canvas, find, describe) {
  canvas.addEventListener("wheel", (event) => {
    if (event.offsetX < LEFT) return;  // The page itself scrolls there.
    event.preventDefault();
    if (Math.abs(event.deltaX) > Math.abs(event.deltaY)) pan(event.deltaX);
    else zoom(Math.exp(Math.max(-1, Math.min(1, event.deltaY / (event.deltaMode ? 10 : 400)))), timeAt(event.offsetX));
  }, { passive: false });
  canvas.onpointermove = canvas.onpointerdown = canvas.onpointerleave = (event) => {
    const drags = event.type === "pointermove" && event.buttons;
    if (drags) pan(-event.movementX);
    hovered = drags || event.type === "pointerleave" ? null : find(event.offsetX, event.offsetY);
    if (hovered) showTip(describe(hovered), event.clientX, event.clientY); else hideTip();
    redraw();
  };
}

function listen() {
  listenTo(byId("timeline"), boxAt, describeBox);
  listenTo(byId("memory"), curveAt, describeCurve);
  byId("overview").onpointerdown = byId("overview").onpointermove = (event) => {
    const length = view.to - view.from < total ? view.to - view.from : opening;
    if (event.buttons) show(((event.offsetX - LEFT) / view.width) * total - length / 2, length);
  };
  const actions = {
    in: () => zoom(0.5), out: () => zoom(2), all: () => show(0, total),
    start: () => show(0, opening), end: () => show(total, opening),
  };
  for (const [id, action] of Object.entries(actions)) byId(id).onclick = action;
  const keys = {
    "+": actions.in, "=": actions.in, "-": actions.out, Home: actions.start, End: actions.end,
    ArrowLeft: () => pan(-view.width / 4), ArrowRight: () => pan(view.width / 4),
  };
  byId("timeline").onkeydown = (event) => {
    if (!keys[event.key] || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    keys[event.key]();
  };
  byId("measure").onchange = () => { describeMemory(); redraw(); };
  new ResizeObserver(redraw).observe(document.body);
  matchMedia("(prefers-color-scheme: dark)").onchange = () => { view.width = 0; draw(); };
}

function fillIn() {
  setTitle(data.title);
  addFacts(byId("layout"), data.layout);
  byId("faults").textContent = data.faults;
  for (const name of ["proved", "estimated", "assumed"]) addLines(byId(name), data[name]);
  byId("findings").hidden = data.proved.length === 0;
  byId("whole").hidden = !hasOverview;
  byId("start").hidden = byId("end").hidden = data.timed ? !hasOverview : total <= opening;
  for (const kind of kindsIn(allRows)) {
    const [name, letter] = KINDS[kind];
    addKey(byId("legend"), data.timed ? name : `${letter}: ${name}`, colourOf(kind));
  }
  if (data.cycle.length > 0) addKey(byId("legend"), "stuck, with an arrow to what it waits for", "var(--alarm)");
  if (!data.timed) return;
  const { peaks, limit } = data.memory.total;
  addFacts(byId("results"), data.results);
  byId("results").classList.toggle("over", limit > 0 && highest(peaks) > limit);
  byId("shares").hidden = sharesOf(data.shares).length === 0;
  addShares(byId("shares"), data.shares);
  byId("shares").lastChild.prepend("The busiest rank's time:");
  byId("memory-section").hidden = !hasMemory;
  describeMemory();
}

// A list without times opens on its deadlock, if it has one.
function openView() {
  if (data.timed) return show(0, hasOverview ? opening : total);
  const places = data.cycle.flatMap(([rank, stuck, other, awaited]) => [ranks[rank].start[stuck], ranks[other].end[awaited]]);
  const [low, high] = places.length > 0 ? [Math.min(...places), Math.max(...places)] : [0, 0];
  const length = Math.max(high - low + 16, opening);
  show((low + high - length) / 2, length);
}

fillIn();
listen();
openView();
draw();
