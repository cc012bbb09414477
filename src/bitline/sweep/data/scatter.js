// One scatter chart. Points that would cover each other share a mark, which is a pie of their colours.
"use strict";

const APART_PIXELS = 18; // between marks, at least
const MOST_ERROR_BARS = 200;
const MOST_IN_TIP = 4;
const percent = (share) => `${(100 * share).toFixed(2)}%`;

/** Gather places into marks. Each mark lies at its first place, so the front should come first. */
function marksOf(places, width, height) {
  const marks = [];
  const byCell = new Map();
  for (const place of places) {
    const [x, y] = [(place.across * width) / APART_PIXELS, (place.down * height) / APART_PIXELS];
    const cell = (right, down) => (Math.floor(x) + right) * 1e4 + Math.floor(y) + down;
    const around = [-1, 0, 1].flatMap((a) => [-1, 0, 1].flatMap((b) => byCell.get(cell(a, b)) ?? []));
    let mark = around.find((other) => Math.hypot(other.x - x, other.y - y) < 1);
    if (!mark) {
      mark = { ...place, x, y, members: [] };
      marks.push(mark);
      byCell.set(cell(0, 0), [...(byCell.get(cell(0, 0)) ?? []), mark]);
    }
    mark.members.push(place.point);
  }
  return marks;
}

function pie(colours, radius) {
  const kinds = [...new Set(colours)];
  const rim = (n) => {
    const angle = (2 * Math.PI * n) / kinds.length;
    return `${(radius * Math.sin(angle)).toFixed(1)} ${(-radius * Math.cos(angle)).toFixed(1)}`;
  };
  // Slices are equal, so that one point of the front among a hundred still shows.
  return kinds.map((colour, n) => {
    const d = `M0 0L${rim(n)}A${radius} ${radius} 0 0 1 ${rim(n + 1)}z`;
    const style = `fill:${colour}`;
    return kinds.length > 1 ? svg("path", { d, style }) : svg("circle", { r: radius, style });
  });
}

function markLabel(members, axes) {
  const keysOf = (point) =>
    columns.filter((x) => x.texts).map((x) => `${x.key} = ${x.texts[point.values[x.place]]}`);
  if (members.length === 1) {
    const figureOf = (x) => `${x.title} ${shortNumber(valueIn(x, members[0]))}${x.unit}`;
    return [...keysOf(members[0]), ...axes.filter((x) => !x.texts).map(figureOf)].join("\n");
  }
  const lines = members.slice(0, MOST_IN_TIP).map((point) => keysOf(point).join(", "));
  const more = members.length > MOST_IN_TIP ? [`and ${count(members.length - MOST_IN_TIP)} more`] : [];
  return [`${count(members.length)} points`, ...lines, ...more].join("\n");
}

function markElement({ across, down, members }, axes, colourOf) {
  const radius = members.length > 1 ? 8.5 : 5;
  const number = members.length > 99 ? "99+" : `${members.length}`;
  const attributes = {
    class: "mark",
    role: "button",
    "aria-label": markLabel(members, axes),
    "data-points": members.map((point) => point.id).join("."),
    "data-item": "",
    "data-tip": "",
  };
  const mark = svg("g", attributes, [
    svg("circle", { class: "rim", r: radius + 3 }),
    ...pie(members.map(colourOf), radius),
    ...(members.length > 1 ? [svg("text", { y: 3.5 }, [number])] : []),
  ]);
  return svg("svg", { x: percent(across), y: percent(down) }, [mark]);
}

function gridElements(x, y, width) {
  const CHARACTER_PIXELS = 7.5;
  const longest = Math.max(...x.ticks.map((tick) => x.label(tick).length));
  const every = Math.ceil((x.ticks.length * (longest + 1) * CHARACTER_PIXELS) / (width + 40));
  const upright = x.ticks.flatMap((tick, n) => {
    const at = percent(x.share(tick));
    const place = { class: "x-tick", x: at, y: "100%", dy: 22, "text-anchor": "middle" };
    const line = svg("line", { class: "grid", x1: at, x2: at, y2: "100%" });
    return n % every ? [line] : [line, svg("text", place, [x.label(tick)])];
  });
  const level = y.ticks.flatMap((tick) => {
    const at = percent(1 - y.share(tick));
    const place = { class: "y-tick", x: -12, y: at, dy: 4, "text-anchor": "end" };
    const line = svg("line", { class: "grid", x2: "100%", y1: at, y2: at });
    return [line, svg("text", place, [y.label(tick)])];
  });
  // The margin has room for numbers, and a key's values may be longer.
  const marginPixels = 14 + CHARACTER_PIXELS * Math.max(...y.ticks.map((tick) => y.label(tick).length));
  return [[...upright, ...level], marginPixels];
}

function errorBars(point, axes, [x, y], colour) {
  const [across, up] = axes.map((column) => valueIn(column, point));
  const bar = ([x1, x2], [y1, y2]) => {
    const ends = { x1: x.share(x1), x2: x.share(x2), y1: 1 - y.share(y1), y2: 1 - y.share(y2) };
    for (const end in ends) ends[end] = percent(ends[end]);
    return svg("line", { class: "error-bar", style: `color:${colour}`, ...ends });
  };
  const [wide, tall] = axes.map((column) => point.intervals[column.key]);
  return [wide && bar(wide, [up, up]), tall && bar([across, across], tall)].filter(Boolean);
}

/** Draw points into a figure that is on the page, by the two columns in `axes`. */
function drawScatter(figure, shown, axes, colourOf) {
  const [across, up] = axes;
  const drawn = shown.filter((x) => x.kind !== "none" && axes.every((a) => valueIn(a, x) !== null));
  if (!drawn.length) return refill(figure, [html("p", {}, ["No point with these figures passes the filters."])]);
  const name = `${up.title} against ${across.title}`;
  const plot = svg("svg", { class: "plot", role: "group", "aria-label": name, "data-items": "" });
  const titles = [up, across].map((x, n) => html("p", { class: `axis-title ${n ? "across" : ""}` }, [x.title]));
  refill(figure, [titles[0], plot, titles[1]]);

  const hasBars = drawn.length <= MOST_ERROR_BARS;
  const [x, y] = axes.map((column) => {
    const ends = (hasBars ? drawn : []).flatMap((point) => point.intervals[column.key] ?? []);
    return scaleOf(column, [...drawn.map((point) => valueIn(column, point)), ...ends]);
  });
  const [grid, marginPixels] = gridElements(x, y, plot.getBoundingClientRect().width);
  figure.style.setProperty("--margin", `clamp(60px, ${marginPixels}px, 40%)`);
  const { width, height } = plot.getBoundingClientRect();
  const places = drawn.map((point) => {
    return { point, across: x.share(valueIn(across, point)), down: 1 - y.share(valueIn(up, point)) };
  });
  // From left to right, which is the way that the arrow keys then go.
  const marks = marksOf(places, width, height).sort((a, b) => a.across - b.across);
  refill(plot, [
    ...grid,
    ...(hasBars ? marks : []).flatMap(({ point }) => errorBars(point, axes, [x, y], colourOf(point))),
    ...marks.map((mark) => markElement(mark, axes, colourOf)),
  ]);
}

/** Mark the selected points, in the charts and in the table. */
function markChosen() {
  const ids = chosenIds();
  for (const mark of all(".mark")) {
    mark.classList.toggle("selected", mark.dataset.points.split(".").some((id) => ids.has(id)));
  }
  for (const { id, row } of points) row.classList.toggle("selected", ids.has(id));
}
