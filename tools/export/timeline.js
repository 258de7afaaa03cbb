// Draws only what is in view, and skips boxes that share a pixel, so a frame costs the same for a
// million operations as for a thousand. Names from the model are only ever set as text.

// Numbered as in timeline_page.cc: name, letter, hue, saturation.
const KINDS = [
  ["forward", "F", 212, 70], ["backward", "B", 150, 48], ["input gradient", "I", 178, 58],
  ["weight gradient", "W", 36, 85], ["activation send", "sF", 268, 45], ["activation receive", "rF", 305, 35],
  ["gradient send", "sB", 268, 45], ["gradient receive", "rB", 305, 35], ["gradient reduction", "R", 0, 0],
  ["unshard", "un", 0, 0], ["reshard", "re", 0, 0], ["wait for a send", "w", 215, 12], ["collective", "C", 0, 0],
];
const FIRST_WITHOUT_MICROBATCH = 8, WAIT = 11;
const LEFT = 72, TOP = 22;
const ranks = data.ranks;
const rowHeight = data.timed ? Math.max(6, Math.min(34, Math.floor(520 / ranks.length))) : ranks.length > 16 ? 24 : 64;
const total = ranks.reduce((most, rank) => Math.max(most, rank.end.at(-1) ?? 0), 1);
const mostHeld = ranks.reduce((most, rank) => (rank.held ?? []).reduce((x, y) => Math.max(x, y), most), 0);
// Each of a rank's stages gets its own shade.
const shades = ranks.map((rank) => {
  const stages = [...new Set(rank.stage)].sort((x, y) => x - y);
  return new Map(stages.map((stage, i) => [stage, data.timed ? 72 - (24 * i) / Math.max(1, stages.length - 1) : 78]));
});
const view = { from: 0, to: total };
let hovered = null;

const plotWidth = () => byId("timeline").clientWidth - LEFT - 8;
const xOf = (time) => LEFT + ((time - view.from) / (view.to - view.from)) * view.width;
const timeAt = (x) => view.from + ((x - LEFT) / view.width) * (view.to - view.from);

// The first box that ends after `time`.
function firstAfter(rank, time) {
  let low = 0, high = rank.end.length;
  while (low < high) {
    const middle = (low + high) >> 1;
    if (rank.end[middle] > time) high = middle; else low = middle + 1;
  }
  return low;
}

function prepare(canvas, height) {
  const scale = window.devicePixelRatio || 1;
  canvas.style.height = `${height}px`;
  canvas.width = canvas.clientWidth * scale;
  canvas.height = height * scale;
  const pen = canvas.getContext("2d");
  pen.scale(scale, scale);
  pen.font = "11px system-ui, sans-serif";
  pen.textBaseline = "middle";
  return pen;
}

function clipToPlot(pen, height) {
  pen.beginPath();
  pen.rect(LEFT, 0, view.width + 8, height);
  pen.clip();
}

function drawAxis(pen, height) {
  const rough = ((view.to - view.from) * 110) / view.width;
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((factor) => factor * power >= rough);
  for (let tick = Math.ceil(view.from / step); tick * step <= view.to; tick++) {
    pen.fillStyle = "#e3e7ec";
    pen.fillRect(xOf(tick * step), 4, 1, height);
    pen.fillStyle = "#5a6572";
    pen.fillText(timeText(tick * step, 6), xOf(tick * step) + 4, 10);
  }
}

function boxLabel(rank, i) {
  const kind = rank.kind[i];
  if (data.timed) return `${rank.microbatch[i]}`;
  if (kind >= FIRST_WITHOUT_MICROBATCH) return KINDS[kind][1];
  return `${rank.stage[i]}${KINDS[kind][1]}${rank.microbatch[i]}`;
}

const boxHeight = () => (data.timed ? rowHeight - (rowHeight > 10 ? 3 : 1) : Math.min(26, rowHeight - 6));

function drawRank(pen, index) {
  const rank = ranks[index], y = TOP + index * rowHeight;
  pen.textAlign = "center";
  for (let i = firstAfter(rank, view.from); i < rank.end.length && rank.start[i] < view.to; ) {
    const x = Math.max(LEFT - 1, xOf(rank.start[i])), width = Math.min(LEFT + view.width + 9, xOf(rank.end[i])) - x;
    const [, , hue, saturation] = KINDS[rank.kind[i]];
    const dimmed = data.timed && hovered && rank.microbatch[i] !== ranks[hovered.rank].microbatch[hovered.box];
    pen.fillStyle = `hsl(${hue} ${saturation}% ${shades[index].get(rank.stage[i])}% / ${dimmed ? 0.35 : 1})`;
    pen.fillRect(x, y, width > 4 ? width - 1 : Math.max(width, 1), boxHeight());
    const label = width > 9 && boxHeight() >= 11 ? boxLabel(rank, i) : "";
    if (label && width > 6.2 * label.length + 2) {
      pen.fillStyle = "#10161e";
      pen.fillText(label, x + width / 2, y + boxHeight() / 2 + 1);
    }
    i = width >= 1 ? i + 1 : Math.max(i + 1, firstAfter(rank, timeAt(x + 1)));
  }
}

// A red frame is where a rank is stuck. Its arrow leads to the operation that it waits for.
function drawCycle(pen) {
  const frame = (index, box, dashes) => {
    const x = xOf(ranks[index].start[box]), width = xOf(ranks[index].end[box]) - x - 1, y = TOP + index * rowHeight;
    pen.setLineDash(dashes);
    pen.strokeRect(x, y, width, boxHeight());
    pen.setLineDash([]);
    return [x + width / 2, y];
  };
  pen.strokeStyle = pen.fillStyle = "#c62828";
  pen.lineWidth = 2.5;
  for (const [rank, stuck, awaitedRank, awaited] of data.cycle) {
    let [x0, y0] = frame(rank, stuck, []), [x1, y1] = frame(awaitedRank, awaited, [4, 3]);
    if (y0 <= y1) y0 += boxHeight();
    if (y0 > y1) y1 += boxHeight();
    const angle = Math.atan2(y1 - y0, x1 - x0);
    pen.beginPath();
    pen.moveTo(x0, y0);
    pen.lineTo(x1, y1);
    for (const side of [-0.4, 0.4]) {
      pen.moveTo(x1, y1);
      pen.lineTo(x1 - 12 * Math.cos(angle + side), y1 - 12 * Math.sin(angle + side));
    }
    pen.stroke();
  }
}

function drawTimeline() {
  const height = TOP + ranks.length * rowHeight;
  const pen = prepare(byId("timeline"), height);
  pen.fillStyle = "#1c2430";
  for (let index = 0; index < ranks.length; index += Math.ceil(12 / rowHeight)) {
    pen.fillText(`rank ${index}`, 0, TOP + index * rowHeight + boxHeight() / 2);
  }
  clipToPlot(pen, height);
  if (data.timed) drawAxis(pen, height);
  ranks.forEach((_, index) => drawRank(pen, index));
  drawCycle(pen);
}

// A forward takes its memory when it starts, and a gradient frees it when it ends.
function traceMemory(pen, rank, yOf) {
  const first = firstAfter(rank, view.from);
  let level = first > 0 ? rank.held[first - 1] : 0, lastX = LEFT, highest = level;
  pen.beginPath();
  pen.moveTo(LEFT, yOf(level));
  for (let i = first; i < rank.end.length && rank.start[i] < view.to; i++) {
    const x = xOf(rank.kind[i] === 0 ? rank.start[i] : rank.end[i]);
    highest = Math.max(highest, rank.held[i]);
    if (x - lastX < 1 && i + 1 < rank.end.length) continue;
    pen.lineTo(x, yOf(level));
    pen.lineTo(x, yOf(highest));
    pen.lineTo(x, yOf(rank.held[i]));
    [level, highest, lastX] = [rank.held[i], 0, x];
  }
  pen.lineTo(LEFT + view.width, yOf(level));
  pen.stroke();
}

function drawMemory() {
  const height = 190, pen = prepare(byId("memory"), height);
  const yOf = (bytes) => height - 8 - (bytes / mostHeld) * (height - 8 - TOP);
  pen.fillStyle = "#5a6572";
  for (const share of [0, 0.5, 1]) pen.fillText(bytesText(mostHeld * share), 0, yOf(mostHeld * share));
  clipToPlot(pen, height);
  drawAxis(pen, height);
  const colour = (index, alpha) => `hsl(${215 + (150 * index) / Math.max(1, ranks.length - 1)} 65% 48% / ${alpha})`;
  ranks.forEach((rank, index) => {
    const chosen = hovered?.rank === index;
    pen.strokeStyle = colour(index, !hovered || chosen ? 0.9 : 0.15);
    pen.lineWidth = chosen ? 2 : 1;
    traceMemory(pen, rank, yOf);
  });
  pen.textAlign = "right";
  [...new Set([ranks.length - 1, 0])].forEach((index, i) => {
    pen.fillStyle = colour(index, 1);
    pen.fillText(`rank ${index}`, LEFT + view.width, TOP + 22 - 14 * i);
  });
}

function draw() {
  view.width = plotWidth();
  drawTimeline();
  if (mostHeld > 0) drawMemory();
}

let drawPending = false;
function redraw() {
  if (drawPending) return;
  drawPending = true;
  requestAnimationFrame(() => { drawPending = false; draw(); });
}

function show(from, length) {
  length = Math.min(total, Math.max(length, data.timed ? 10 : 6));
  view.from = Math.max(0, Math.min(from, total - length));
  view.to = view.from + length;
  redraw();
}

function zoom(factor, about = (view.from + view.to) / 2) {
  show(about - (about - view.from) * factor, (view.to - view.from) * factor);
}

function details(index, box) {
  const rank = ranks[index], kind = rank.kind[box], stage = rank.stage[box];
  const ofMicrobatch = kind < FIRST_WITHOUT_MICROBATCH || kind === WAIT ? `, microbatch ${rank.microbatch[box]}` : "";
  const lines = [rank.names?.[box] ?? `${KINDS[kind][0]} of stage ${stage}${ofMicrobatch}`];
  if (!data.timed) return [...lines, `rank ${index}, operation ${box}`].join("\n");
  lines.push(`rank ${index}: starts at ${timeText(rank.start[box])}, takes ${timeText(rank.end[box] - rank.start[box])}`);
  lines.push(`layers: ${data.stages[stage]}`, `activations afterwards: ${bytesText(rank.held[box])}`);
  return lines.join("\n");
}

function hover(event) {
  const index = Math.floor((event.offsetY - TOP) / rowHeight), time = timeAt(event.offsetX), tip = byId("tip");
  const rank = event.type === "pointermove" && event.offsetX >= LEFT ? ranks[index] : undefined;
  const box = rank ? firstAfter(rank, time) : -1;
  hovered = rank && rank.start[box] <= time ? { rank: index, box } : null;
  tip.hidden = !hovered;
  if (hovered) {
    tip.textContent = details(index, box);
    tip.style.left = `${Math.max(0, Math.min(event.clientX + 14, window.innerWidth - tip.offsetWidth - 20))}px`;
    tip.style.top = `${Math.min(event.clientY + 16, window.innerHeight - tip.offsetHeight - 4)}px`;
  }
  redraw();
}

function listen() {
  for (const canvas of [byId("timeline"), byId("memory")]) {
    canvas.addEventListener("wheel", (event) => {
      event.preventDefault();
      zoom(Math.exp(Math.max(-1, Math.min(1, event.deltaY / (event.deltaMode ? 10 : 400)))), timeAt(event.offsetX));
    }, { passive: false });
    canvas.addEventListener("pointermove", (event) => {
      const length = view.to - view.from;
      if (event.buttons) show(view.from - (event.movementX / view.width) * length, length);
    });
  }
  byId("timeline").addEventListener("pointermove", hover);
  byId("timeline").addEventListener("pointerleave", hover);
  byId("in").onclick = () => zoom(0.5);
  byId("out").onclick = () => zoom(2);
  byId("all").onclick = () => show(0, total);
  window.addEventListener("resize", redraw);
}

function fillIn() {
  document.title = byId("title").textContent = data.title;
  byId("faults").textContent = data.faults;
  byId("memory-section").hidden = mostHeld === 0;
  for (const [name, value] of data.facts) add(add(byId("facts"), "span", name), "b", value);
  const present = new Set(ranks.flatMap((rank) => [...new Set(rank.kind)]));
  const entries = KINDS.filter((_, kind) => present.has(kind)).map(([name, letter, hue, saturation]) =>
    [data.timed ? name : `${letter}: ${name}`, `hsl(${hue} ${saturation}% ${data.timed ? 62 : 78}%)`]);
  if (data.cycle.length > 0) entries.push(["stuck, with an arrow to what it waits for", "#c62828"]);
  for (const [name, colour] of entries) {
    const entry = add(byId("legend"), "span");
    add(entry, "i").style.background = colour;
    entry.append(name);
  }
}

// A list without times opens where its labels can be read, on the deadlock if there is one.
function openView() {
  if (data.timed) return;
  const places = data.cycle.flatMap(([rank, stuck, other, awaited]) => [ranks[rank].start[stuck], ranks[other].end[awaited]]);
  const [low, high] = places.length > 0 ? [Math.min(...places), Math.max(...places)] : [0, 0];
  const length = Math.max(high - low + 16, plotWidth() / 22);
  show((low + high - length) / 2, length);
}

fillIn();
listen();
openView();
draw();
