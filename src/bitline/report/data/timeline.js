// The timeline on the page: its rows, its axis, and what pointers and keys do there.

const box = byId("timeline");
const ROW_HEIGHT = 24; // in the units of a row's picture
// In a layer's row each engine has a lane, with its top and its height. The host's work is a
// transfer, and shares the lane of the stores.
const LANES = { load: [2, 4], matrix: [6, 7], vector: [13, 5], store: [18, 4], host: [18, 4] };
const TICK_PIXELS = 90;
const LEAST_DRAG_PIXELS = 12;
const tracksOfRow = new WeakMap();

function grouped(tracks, key) {
  const groups = new Map();
  for (const track of tracks) {
    if (!groups.has(track[key])) groups.set(track[key], []);
    groups.get(track[key]).push(track);
  }
  return [...groups];
}

function rowOf(label, tracks, attributes, paths) {
  const size = { viewBox: `0 0 ${bars.COLUMNS} ${ROW_HEIGHT}`, preserveAspectRatio: "none" };
  const item = { class: "row", role: "button", tabindex: -1, "data-item": "" };
  const row = html("div", { ...item, ...attributes }, [html("span", {}, label), svg("svg", size, paths)]);
  tracksOfRow.set(row, tracks);
  return row;
}

function layerRow([tag, tracks]) {
  const range = zoom.range();
  const paths = grouped(tracks, "engine").map(([engine, own]) =>
    svg("path", { d: bars.path(own, range, ...LANES[engine]), "data-engine": engine }),
  );
  const { name, colour } = layers[tag];
  const label = [html("i", { style: `color:${colour}` }), name];
  return rowOf(label, tracks, { "data-layer": tag, "data-tip": "", "aria-label": name }, paths);
}

function engineRow([, tracks]) {
  const range = zoom.range();
  const paths = tracks.map((track) => {
    const d = bars.path([track], range, 3, ROW_HEIGHT - 6);
    return svg("path", { d, fill: layers[track.layer].colour, "data-layer": track.layer });
  });
  const tags = tracks.map((track) => track.layer).join(" ");
  return rowOf([tracks[0].place], tracks, { "data-layers": tags }, paths);
}

function drawRows() {
  const [kind, engine, tag] = [byId("rows").value, byId("engines").value, selectedLayer()];
  const tracks = bars.tracks.filter((track) => !engine || track.engine === engine);
  const isWanted = ([, own]) => kind === "engines" || !tag || own.some((x) => x.layer === tag);
  const rows =
    kind === "layers"
      ? grouped(tracks, "layer").sort(([a], [b]) => a - b).map(layerRow)
      : grouped(tracks, "row").filter(isWanted).map(engineRow);
  const focused = all(".row", box).indexOf(document.activeElement);
  refill(byId("timeline-rows"), rows.length ? rows : [html("p", {}, ["No such engine has work."])]);
  rows[focused]?.focus({ preventScroll: true });
  byId("engine-keys").hidden = kind !== "layers";
  markSelected(box);
}

function drawAxis() {
  const [from, to] = zoom.range();
  const step = Math.max(roundStep(to - from, Math.max(byId("cycles").clientWidth / TICK_PIXELS, 2)), 1);
  const ticks = [];
  for (let cycle = Math.ceil(from / step) * step; cycle < to; cycle += step) {
    const left = (100 * (cycle - from)) / (to - from);
    ticks.push(html("span", { style: `left:${left}%` }, [count(cycle)]));
  }
  refill(byId("cycles"), ticks);
  byId("range").textContent = `Cycles ${count(from)} to ${count(to)}`;
}

function cycleAt(clientX) {
  const [from, to] = zoom.range();
  const { left, width } = byId("cycles").getBoundingClientRect();
  return from + Math.min(Math.max((clientX - left) / width, 0), 1) * (to - from);
}

/** Return the bar at a pointer. A finger need not be as close to it as a mouse. */
function barAt(event) {
  const row = event.target.closest(".row");
  if (!row || event.target.closest("span")) return null;
  const reachPixels = event.pointerType === "touch" ? 14 : 4;
  const reach = cycleAt(event.clientX + reachPixels) - cycleAt(event.clientX - reachPixels);
  const { engine } = event.target.dataset;
  const tracks = tracksOfRow.get(row).filter((track) => !engine || track.engine === engine);
  return bars.nearest(tracks, cycleAt(event.clientX), reach / 2);
}

function describeBar(event) {
  const bar = barAt(event);
  if (!bar) return;
  const when = `${bar.track.place}, cycles ${count(bar.start)} to ${count(bar.stop)}`;
  tip.show(`${layers[bar.track.layer].name}\n${when}`, event.clientX, event.clientY);
}

let pressedX = null; // while a pointer is down
let wasDrag = false;

function endDrag() {
  pressedX = null;
  byId("stretch").hidden = true;
}

box.addEventListener("pointerdown", (event) => {
  wasDrag = false;
  if (event.button === 0 && event.target.closest("svg, #cycles")) pressedX = event.clientX;
  describeBar(event);
});
box.addEventListener("pointermove", (event) => {
  const width = Math.abs(event.clientX - pressedX);
  if (pressedX === null || (!wasDrag && width < LEAST_DRAG_PIXELS)) return describeBar(event);
  wasDrag = true;
  box.setPointerCapture(event.pointerId);
  tip.hide();
  const left = Math.min(event.clientX, pressedX) - box.getBoundingClientRect().left;
  byId("stretch").style = `left:${left}px; width:${width}px; top:${box.scrollTop}px`;
  byId("stretch").hidden = false;
});
box.addEventListener("pointerup", (event) => {
  if (wasDrag && pressedX !== null) {
    zoom.show(cycleAt(Math.min(pressedX, event.clientX)), cycleAt(Math.max(pressedX, event.clientX)));
  }
  endDrag();
});
box.addEventListener("pointercancel", endDrag);
box.addEventListener("pointerleave", endDrag);
box.addEventListener("click", (event) => {
  const isByPointer = event.detail > 0;
  const bar = isByPointer && !wasDrag && barAt(event);
  if (bar) selectLayer(bar.track.layer);
  if (bar || (isByPointer && wasDrag)) event.preventDefault(); // so the row selects nothing more
});

const MOVES = [
  { button: "zoom-in", keys: ["+", "="], shares: [0.25, -0.25] },
  { button: "zoom-out", keys: ["-"], shares: [-0.5, 0.5] },
  { button: "earlier", keys: ["ArrowLeft"], shares: [-0.5, -0.5] },
  { button: "later", keys: ["ArrowRight"], shares: [0.5, 0.5] },
];
for (const { button, shares } of MOVES) {
  byId(button).addEventListener("click", () => zoom.move(...shares));
}
box.addEventListener("keydown", (event) => {
  const move = MOVES.find(({ keys }) => keys.includes(event.key));
  if (!move || event.altKey || event.ctrlKey || event.metaKey) return;
  event.preventDefault();
  zoom.move(...move.shares);
});
byId("zoom-all").addEventListener("click", () => zoom.show(0, bars.cycles));
byId("zoom-layer").addEventListener("click", () => {
  zoom.show(...bars.extent(bars.tracks.filter((track) => track.layer === selectedLayer())));
});

view.bind(byId("rows"));
view.bind(byId("engines"));
view.watch(["rows", "engines", "cycles"], drawRows);
view.watch(["cycles"], drawAxis);
view.watch(["layer"], () => {
  byId("zoom-layer").disabled = !selectedLayer();
  if (byId("rows").value === "selected") drawRows();
});
view.watch(["layer", "rows"], () => {
  const rows = all(".row.selected", box);
  // A row that the reader has just pressed stays where it is.
  if (rows.length && !rows.includes(document.activeElement)) revealIn(box, rows[0]);
});
addEventListener("resize", drawAxis);
