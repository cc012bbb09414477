"use strict";
const byId = (id) => document.getElementById(id);

byId("colouring").addEventListener("change", ({ target: { value } }) => {
  const byUse = value !== "layer";
  byId("floor").classList.toggle("use", byUse);
  byId("scale").hidden = !byUse;
  for (const core of document.querySelectorAll("[data-use]")) {
    const share = Number(core.dataset.use.split(" ")[value]);
    core.style.fill = byUse ? `hsl(28 90% ${94 - 60 * share}%)` : "";
  }
});

const data = JSON.parse(byId("spans").textContent);
const unpack = (text, Kind) => {
  const letters = atob(text);
  const bytes = new Uint8Array(letters.length);
  for (let n = 0; n < bytes.length; n++) bytes[n] = letters.charCodeAt(n);
  return new Kind(bytes.buffer);
};
const [row, layer] = [data.row, data.layer].map((text) => unpack(text, Int32Array));
const [start, stop] = [data.start, data.stop].map((text) => unpack(text, Float64Array));
const canvas = byId("timeline");
const LEFT = 112, TOP = 22, RIGHT = 30;
const count = (n) => Math.round(n).toLocaleString("en");
const rowName = ([core, engine]) => (core < 0 ? "host" : `core ${core} ${engine}`);
let [from, to] = [0, data.cycles];
let shown = [], rowHeight = 0, dragged = null;

const width = () => canvas.clientWidth - LEFT - RIGHT;
const pixel = (cycle) => LEFT + ((cycle - from) / (to - from)) * width();
const cycleAt = (x) => from + (Math.min(Math.max(x - LEFT, 0), width()) / width()) * (to - from);

function drawAxis(pen, height) {
  const power = 10 ** Math.floor(Math.log10(Math.max((to - from) / 8, 1)));
  const step = power * [1, 2, 5, 10, 20].find((n) => (to - from) / (power * n) <= width() / 110 + 1 || n === 20);
  pen.textAlign = "center";
  for (let cycle = Math.ceil(from / step) * step; cycle <= to; cycle += step) {
    pen.fillStyle = "#e6eaf0";
    pen.fillRect(pixel(cycle), TOP - 4, 1, height);
    pen.fillStyle = "#59636f";
    pen.fillText(count(cycle), pixel(cycle), 9);
  }
}

function draw() {
  const engine = byId("engines").value;
  shown = [...data.rows.keys()].filter((n) => !engine || [engine, "host"].includes(data.rows[n][1]));
  rowHeight = Math.max(Math.min(22, 560 / shown.length), Math.min(3, 4000 / shown.length));
  const places = new Int32Array(data.rows.length).fill(-1);
  shown.forEach((rowIndex, place) => (places[rowIndex] = place));
  const height = Math.ceil(TOP + shown.length * rowHeight + 8), ratio = window.devicePixelRatio;
  canvas.style.height = `${height}px`;
  [canvas.width, canvas.height] = [canvas.clientWidth * ratio, height * ratio];
  const pen = canvas.getContext("2d");
  pen.scale(ratio, ratio);
  pen.font = "12px system-ui, sans-serif";
  pen.textBaseline = "middle";
  drawAxis(pen, height);
  pen.textAlign = "right";
  for (let place = 0; place < shown.length; place += Math.ceil(14 / rowHeight)) {
    pen.fillText(rowName(data.rows[shown[place]]), LEFT - 6, TOP + (place + 0.5) * rowHeight);
  }
  const tall = rowHeight - (rowHeight > 8 ? 3 : rowHeight > 2.5 ? 0.5 : 0);
  let last = -1;
  for (let n = 0; n < row.length; n++) {
    if (places[row[n]] < 0 || stop[n] < from || start[n] > to) continue;
    if (layer[n] !== last) pen.fillStyle = data.layers[(last = layer[n])][1];
    const [a, b] = [pixel(Math.max(start[n], from)), pixel(Math.min(stop[n], to))];
    pen.fillRect(a, TOP + places[row[n]] * rowHeight, Math.max(b - a, 0.7), tall);
  }
  if (dragged) {
    pen.fillStyle = "#2563b033";
    pen.fillRect(dragged[0], 0, dragged[1] - dragged[0], height);
  }
  byId("range").textContent = `Cycles ${count(from)} to ${count(to)}`;
}

function show(first, last) {
  const length = Math.min(Math.max(last - first, 8), data.cycles);
  from = Math.min(Math.max((first + last - length) / 2, 0), data.cycles - length);
  to = from + length;
  draw();
}

function explain(event) {
  const pointedRow = shown[Math.floor((event.offsetY - TOP) / rowHeight)];
  const [early, late] = [cycleAt(event.offsetX - 1), cycleAt(event.offsetX + 1)];
  const n = row.findLastIndex((r, n) => r === pointedRow && start[n] <= late && stop[n] >= early);
  const tip = byId("tip");
  tip.hidden = n < 0;
  if (n < 0) return;
  tip.textContent = `${data.layers[layer[n]][0]}\n${rowName(data.rows[pointedRow])}, cycles ${count(start[n])} to ${count(stop[n])}`;
  tip.style.left = `${Math.max(Math.min(event.clientX + 12, innerWidth - 340), 0)}px`;
  tip.style.top = `${event.clientY + 16}px`;
}

canvas.addEventListener("pointerdown", (event) => {
  dragged = [event.offsetX, event.offsetX];
  canvas.setPointerCapture(event.pointerId);
});
canvas.addEventListener("pointermove", (event) => {
  if (!dragged) return explain(event);
  dragged[1] = event.offsetX;
  draw();
});
canvas.addEventListener("pointerup", () => {
  const [a, b] = dragged ? dragged.sort((p, q) => p - q) : [0, 0];
  dragged = null;
  b - a > 4 ? show(cycleAt(a), cycleAt(b)) : draw();
});
canvas.addEventListener("pointercancel", () => ((dragged = null), draw()));
canvas.addEventListener("pointerleave", () => (byId("tip").hidden = true));
const moves = { "zoom-in": [0.25, -0.25], "zoom-out": [-0.5, 0.5], earlier: [-0.5, -0.5], later: [0.5, 0.5] };
for (const [id, [a, b]] of Object.entries(moves)) {
  byId(id).addEventListener("click", () => show(from + a * (to - from), to + b * (to - from)));
}
byId("zoom-all").addEventListener("click", () => show(0, data.cycles));
byId("engines").addEventListener("change", draw);
addEventListener("resize", draw);
if (data.rows.length > 48) {
  const busy = { matrix: 0, vector: 0, load: 0, store: 0, host: -Infinity };
  row.forEach((rowIndex, n) => (busy[data.rows[rowIndex][1]] += stop[n] - start[n]));
  byId("engines").value = Object.keys(busy).reduce((a, b) => (busy[b] > busy[a] ? b : a));
}
draw();
