// Draws each rank's memory over time, against the limit.
const MEMORY_HEIGHT = 200;

// `level` is what a rank holds from the time `since` of a pass. A forward takes its activations when
// it starts, and a gradient frees them when it ends.
const MEASURES = {
  total: { level: (rank, box) => rank.total[box], since: (rank, box) => rank.start[box] },
  activations: { level: (rank, box) => rank.held[box], since: (rank, box) => (rank.kind[box] === 0 ? rank.start[box] : rank.end[box]) },
};
const measure = () => ({ ...MEASURES[byId("measure").value], ...data.memory[byId("measure").value] });
const highest = (values) => values.reduce((x, y) => Math.max(x, y), 0);
const rankColour = (index, alpha = 1) => `hsl(${195 + (200 * index) / Math.max(1, ranks.length - 1)} 66% 52% / ${alpha})`;

// A limit far above the peak would flatten the curves, so it is only named.
const showsLimit = ({ peaks, limit }) => limit > 0 && limit <= 5 * highest(peaks);

function memoryScale(chosen) {
  const most = Math.max(highest(chosen.peaks), showsLimit(chosen) ? chosen.limit : 0, 1);
  return { most, yOf: (bytes) => MEMORY_HEIGHT - 8 - (bytes / most) * (MEMORY_HEIGHT - 22 - TOP) };
}

// Levels that fall in one column are drawn as their highest, so that no peak is lost.
function traceMemory(pen, rank, { level, since }, yOf, columns) {
  const passes = rank.held.length;
  let box = Math.max(0, Math.min(firstAfter(rank, view.from), passes) - 1), y = null;
  pen.beginPath();
  while (box < passes && (y === null || since(rank, box) < view.to)) {
    const x = xOf(since(rank, box)), until = timeAt(x + columns);
    let most = level(rank, box++);
    for (; box + 1 < passes && since(rank, box + 1) < until; box++) most = Math.max(most, level(rank, box));
    if (y !== null) pen.lineTo(Math.max(0, x), y);
    pen.lineTo(Math.max(0, x), (y = yOf(most)));
  }
  pen.lineTo(Math.max(0, xOf(Math.min(view.to, rank.end[passes - 1]))), y);
  pen.stroke();
}

function drawLevel(pen, y, colour, thickness, text, side) {
  pen.fillStyle = themed(colour);
  for (let x = 0; x < view.width; x += 5 * thickness) pen.fillRect(LEFT + x, Math.round(y) - 1, 3 * thickness, thickness);
  const [x, middle] = side === "left" ? [LEFT + 4, y + 9] : [LEFT + view.width, y - 9];
  Object.assign(pen, { textAlign: side, strokeStyle: themed("paper"), lineWidth: 4, lineJoin: "round" });
  pen.strokeText(text, x, middle);
  pen.fillText(text, x, middle);
}

function drawMemory() {
  const pen = prepare(byId("memory"), MEMORY_HEIGHT), chosen = measure(), { most, yOf } = memoryScale(chosen);
  const levels = byteTicks(0, most, 6).filter(Number.isInteger);
  for (const bytes of levels) pen.fillText(bytesText(bytes, 4), 0, yOf(bytes));
  clipToPlot(pen, MEMORY_HEIGHT);
  pen.fillStyle = themed("rule");
  for (const bytes of levels) pen.fillRect(LEFT, Math.round(yOf(bytes)), view.width, 1);
  drawAxis(pen, MEMORY_HEIGHT - 12);
  const columns = ranks.some(isCrowded) ? 6 : 1;
  ranks.forEach((rank, index) => {
    const pointed = hovered?.rank === index;
    pen.strokeStyle = rankColour(index, !hovered || pointed ? 1 : 0.2);
    pen.lineWidth = pointed ? 2 : 1.25;
    traceMemory(pen, rank, chosen, yOf, columns);
  });
  // The peak may lie outside the view.
  const peak = highest(chosen.peaks);
  if (view.to - view.from < total) drawLevel(pen, yOf(peak), "faint", 1, `peak of the step ${bytesText(peak)}`, "left");
  if (showsLimit(chosen)) drawLevel(pen, yOf(chosen.limit), "alarm", 2, `limit ${bytesText(chosen.limit)}`, "right");
}

// The curve nearest to a point, with its level there.
function curveAt(x, y) {
  const chosen = measure(), { yOf } = memoryScale(chosen), time = timeAt(x);
  const curves = ranks.flatMap((rank, index) => {
    let box = firstAfter(rank, time);
    if (x < LEFT || box >= rank.held.length) return [];
    if (chosen.since(rank, box) > time) box--;
    return box < 0 ? [] : [{ rank: index, bytes: chosen.level(rank, box) }];
  });
  return curves.sort((a, b) => Math.abs(yOf(a.bytes) - y) - Math.abs(yOf(b.bytes) - y))[0] ?? null;
}

function describeMemory() {
  const chosen = measure(), { peaks, limit } = chosen, peak = highest(peaks), fullest = peaks.indexOf(peak);
  const isTotal = byId("measure").value === "total";
  const notes = [`${data.estimate ? "estimated, " : ""}on one device of each rank${isTotal ? ": the most during each pass" : ""}`];
  if (limit > 0 && !showsLimit(chosen)) notes.push(`The limit of ${bytesText(limit)} lies far above`);
  if (isTotal && peak > highest(ranks[fullest].total)) notes.push("The peak comes after the passes, or in evaluation");
  byId("memory-note").textContent = notes.join(". ");
  byId("peaks").replaceChildren("Peaks:");
  peaks.forEach((bytes, index) => {
    if (index % Math.ceil(ranks.length / 16) > 0 && index !== fullest) return;
    addKey(byId("peaks"), `rank ${index}: ${bytesText(bytes)}${limit > 0 && bytes > limit ? ", over the limit" : ""}`, rankColour(index));
  });
}
