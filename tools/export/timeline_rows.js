// Draws the ranks' rows. Only what is in view is drawn, and boxes too narrow to tell apart are summed,
// so a frame costs the same for a million operations as for a thousand.

// Numbered as in timeline_page.cc: name, letter, hue, saturation.
const KINDS = [
  ["forward", "F", 212, 70], ["backward", "B", 150, 48], ["input gradient", "I", 178, 58],
  ["weight gradient", "W", 40, 85], ["activation send", "sF", 268, 45], ["activation receive", "rF", 305, 35],
  ["gradient send", "sB", 268, 45], ["gradient receive", "rB", 305, 35], ["gradient reduction", "R", 0, 0],
  ["unshard", "un", 0, 0], ["reshard", "re", 0, 0], ["wait for a send", "w", 215, 12], ["collective", "C", 0, 0],
  ["weight gather", "", 322, 68], ["gradient scatter", "", 22, 88], ["gradient reduction", "", 356, 72],
  ["sum of a tied gradient", "", 20, 28], ["optimizer step", "", 68, 48], ["trainer's collectives", "", 0, 0],
  ["collectives inside the layers", "", 268, 62],
];
const FIRST_WITHOUT_MICROBATCH = 8, WAIT = 11, FIRST_CHORE = 13, WAITING = KINDS.length - 1;
const colourOf = (kind, lightness = data.timed ? 62 : 78, alpha = 1) => `hsl(${KINDS[kind][2]} ${KINDS[kind][3]}% ${lightness}% / ${alpha})`;

const laneCount = ranks.reduce((most, rank) => Math.max(most, rank.lanes.length), 0);
const boxHeight = data.timed ? Math.max(4, Math.min(32, Math.floor(320 / ranks.length))) : ranks.length > 16 ? 18 : 26;
const laneHeight = Math.max(3, Math.floor(boxHeight / 4));
const rowHeight = data.timed ? boxHeight + laneCount * laneHeight + (boxHeight > 10 ? 3 : 1) : ranks.length > 16 ? 24 : 64;

// Each of a rank's stages gets its own shade.
const shades = ranks.map((rank) => {
  const stages = [...new Set(rank.stage)].filter((stage) => stage >= 0).sort((x, y) => x - y);
  return new Map(data.timed && stages.length > 1 ? stages.map((stage, i) => [stage, 76 - (22 * i) / (stages.length - 1)]) : []);
});

// The time that a box gives to a kind. The collectives inside its layers count as a kind of their own.
function timeIn(row, box, kind) {
  const waiting = row.waiting?.[box] ?? 0;
  return kind === WAITING ? waiting : row.kind[box] === kind ? row.end[box] - row.start[box] - waiting : 0;
}

// For each of a row's kinds, its time before each box.
function sumsOf(row) {
  const kinds = new Set(row.kind);
  if (row.waiting?.some((time) => time > 0)) kinds.add(WAITING);
  return new Map(Array.from(kinds, (kind) => {
    const sums = new Float64Array(row.end.length + 1);
    for (let box = 0; box < row.end.length; box++) sums[box + 1] = sums[box] + timeIn(row, box, kind);
    return [kind, sums];
  }));
}
for (const row of allRows) row.sums = sumsOf(row);
const kindsIn = (rows) => [...KINDS.keys()].filter((kind) => rows.some((row) => row.sums.has(kind)));

// The time that the rows give to each of `kinds` before `time`.
function timesBefore(rows, kinds, time) {
  const times = kinds.map(() => 0);
  for (const row of rows) {
    const box = firstAfter(row, time), done = row.start[box] < time ? (time - row.start[box]) / (row.end[box] - row.start[box]) : 0;
    kinds.forEach((kind, i) => {
      const sums = row.sums.get(kind);
      if (sums) times[i] += sums[box] + (done && done * (sums[box + 1] - sums[box]));
    });
  }
  return times;
}

// Each column is as high as the rows are busy there, and is divided among the kinds. The division is
// averaged over the neighbouring boxes, since single ones would only make noise.
function drawMix(pen, rows, y, height, span) {
  const step = ranks.length > 32 ? 6 : 3, count = Math.ceil(span.width / step), kinds = kindsIn(rows), reach = 12 / step;
  const length = (span.to - span.from) / count, width = span.width / count;
  const edges = Array.from({ length: count + 1 }, (_, i) => timesBefore(rows, kinds, span.from + i * length));
  const between = (i, j) => edges[Math.min(count, j)].map((time, layer) => time - edges[Math.max(0, i)][layer]);
  const sum = (times) => times.reduce((x, y) => x + y, 0);
  const columns = Array.from({ length: count }, (_, i) => {
    const busy = sum(between(i, i + 1)) / length / rows.length;
    const mix = between(i - reach, i + 1 + reach), whole = sum(mix) || 1;
    return mix.map((_, layer) => (sum(mix.slice(layer)) / whole) * busy * height);
  });
  kinds.forEach((kind, layer) => {
    pen.fillStyle = colourOf(kind);
    pen.beginPath();
    pen.moveTo(LEFT, y + height);
    columns.forEach((levels, i) => pen.lineTo(LEFT + (i + 0.5) * width, y + height - levels[layer]));
    pen.lineTo(LEFT + span.width, y + height);
    pen.fill();
  });
}

function boxLabel(row, box) {
  const kind = row.kind[box];
  if (kind >= FIRST_CHORE) return KINDS[kind][0];
  if (data.timed) return `${row.microbatch[box]}`;
  if (kind >= FIRST_WITHOUT_MICROBATCH) return KINDS[kind][1];
  return `${row.stage[box]}${KINDS[kind][1]}${row.microbatch[box]}`;
}

function drawBoxes(pen, index, row, y, height) {
  const followed = data.timed ? hovered?.row?.microbatch[hovered.box] ?? -1 : -1;
  pen.textAlign = "center";
  for (let box = firstAfter(row, view.from); box < row.end.length && row.start[box] < view.to; ) {
    const x = Math.max(LEFT - 1, xOf(row.start[box])), width = Math.min(LEFT + view.width + 2, xOf(row.end[box])) - x;
    const kind = row.kind[box], drawn = width > 4 ? width - 1 : Math.max(width, 1);
    const alpha = followed >= 0 && row.microbatch[box] !== followed ? 0.4 : 1;
    const waiting = (height * timeIn(row, box, WAITING)) / (row.end[box] - row.start[box] || 1);
    pen.fillStyle = colourOf(kind, kind < FIRST_CHORE ? shades[index].get(row.stage[box]) : undefined, alpha);
    pen.fillRect(x, y, drawn, height - waiting);
    pen.fillStyle = colourOf(WAITING, 68, alpha);
    pen.fillRect(x, y + height - waiting, drawn, waiting);
    const label = width > 9 && height >= 11 ? boxLabel(row, box) : "";
    if (label && drawn > pen.measureText(label).width) {
      pen.fillStyle = "#10161e";
      pen.fillText(label, x + drawn / 2, y + Math.max(5.5, height * (row.sums.has(WAITING) ? 0.38 : 0.5)) + 1);
    }
    box = width >= 1 ? box + 1 : Math.max(box + 1, firstAfter(row, timeAt(x + 1)));
  }
}

// Whether a rank's boxes in view are too many to tell apart.
const isCrowded = (rank) => data.timed && firstAfter(rank, view.to) - firstAfter(rank, view.from) > view.width / 3;

// A red frame is where a rank is stuck. Its arrow leads to the operation that it waits for.
function drawCycle(pen) {
  const frame = (index, box, dashes) => {
    const x = xOf(ranks[index].start[box]), width = xOf(ranks[index].end[box]) - x - 1, y = TOP + index * rowHeight;
    pen.setLineDash(dashes);
    pen.strokeRect(x, y, width, boxHeight);
    pen.setLineDash([]);
    return [x + width / 2, y];
  };
  pen.strokeStyle = pen.fillStyle = themed("alarm");
  pen.lineWidth = 2.5;
  for (const [rank, stuck, awaitedRank, awaited] of data.cycle) {
    let [x0, y0] = frame(rank, stuck, []), [x1, y1] = frame(awaitedRank, awaited, [4, 3]);
    if (y0 <= y1) y0 += boxHeight;
    if (y0 > y1) y1 += boxHeight;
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
  const height = TOP + ranks.length * rowHeight, pen = prepare(byId("timeline"), height), crowded = ranks.some(isCrowded);
  for (let index = 0; index < ranks.length; index += Math.ceil(12 / rowHeight)) {
    pen.fillText(`rank ${index}`, 0, TOP + index * rowHeight + boxHeight / 2);
  }
  clipToPlot(pen, height);
  if (data.timed) drawAxis(pen, height);
  ranks.forEach((rank, index) => {
    const y = TOP + index * rowHeight;
    if (crowded) drawMix(pen, [rank], y, boxHeight, view); else drawBoxes(pen, index, rank, y, boxHeight);
    rank.lanes.forEach((lane, i) => {
      const top = y + boxHeight + i * laneHeight + 1;
      if (isCrowded(lane)) drawMix(pen, [lane], top, laneHeight - 1, view); else drawBoxes(pen, index, lane, top, laneHeight - 1);
    });
  });
  drawCycle(pen);
}

function drawOverview() {
  const height = 28, pen = prepare(byId("overview"), height);
  pen.fillText("all ranks", 0, height / 2);
  drawMix(pen, ranks, 0, height, { from: 0, to: total, width: view.width });
}

// What lies at a point of the timeline. A box narrower than a pixel can be pointed at too.
function boxAt(x, y) {
  const index = Math.floor((y - TOP) / rowHeight), rank = ranks[index];
  if (!rank || x < LEFT) return null;
  const below = y - TOP - index * rowHeight - boxHeight, row = below < 0 ? rank : rank.lanes[Math.floor(below / laneHeight)];
  if (!row) return null;
  const box = [firstAfter(row, timeAt(x)), firstAfter(row, timeAt(x - 1))].find((near, i) => row.start[near] <= timeAt(x + i));
  return box === undefined ? null : { rank: index, row, box };
}
