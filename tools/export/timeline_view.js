// The part of the step that is in view, and what the canvases share.
// A row holds boxes that do not overlap, in order, as columns. Each rank is a row, and has further
// rows in `lanes` for the collectives that run beside its passes.
const ranks = data.ranks;
const allRows = ranks.flatMap((rank) => [rank, ...rank.lanes]);
const LEFT = 64, RIGHT = 2, TOP = 22;
const total = allRows.reduce((most, row) => Math.max(most, row.end.at(-1) ?? 0), 1);
const view = { from: 0, to: total, width: 1 };
let hovered = null;  // { rank, row, box }, or only { rank }

const plotWidth = () => Math.max(1, byId("timeline").clientWidth - LEFT - RIGHT);
const xOf = (time, span = view) => LEFT + ((time - span.from) / (span.to - span.from)) * span.width;
const timeAt = (x, span = view) => span.from + ((x - LEFT) / span.width) * (span.to - span.from);
const themed = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`);

// The first box that ends after `time`.
function firstAfter(row, time) {
  let low = 0, high = row.end.length;
  while (low < high) {
    const middle = (low + high) >> 1;
    if (row.end[middle] > time) high = middle; else low = middle + 1;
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
  pen.fillStyle = themed("faint");
  return pen;
}

function clipToPlot(pen, height) {
  pen.beginPath();
  pen.rect(LEFT, 0, view.width + 1, height);
  pen.clip();
}

function drawAxis(pen, height) {
  for (const time of ticks(view.from, view.to, view.width / 90)) {
    const x = Math.round(xOf(time)), text = time === 0 ? "0" : timeText(time, 12);
    pen.fillStyle = themed("rule");
    pen.fillRect(x, 4, 1, height);
    pen.fillStyle = themed("faint");
    if (x + 4 + pen.measureText(text).width < LEFT + view.width + 1) pen.fillText(text, x + 4, 10);
  }
}
