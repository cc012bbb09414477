// The chart whose axes the reader chooses, and a small one for each pair of objectives.

const KINDS = {
  front: ["on the front", "var(--orange)"],
  leaning: ["on it, with more on the host", "var(--blue)"],
  beaten: ["beaten by another", "var(--grey)"],
  beyond: ["beyond the limits", "var(--pale)"],
};
const DISTINCT = ["blue", "orange", "green", "purple", "red", "grey"].map((name) => `var(--${name})`);

/** Return a function that gives a point's place among the keys, and each key's text and colour. */
function colouring() {
  const column = columnOf(byId("colour").value);
  if (!column) return [(point) => point.kind, KINDS];
  const total = column.texts.length;
  // Beyond a few values, the hue runs from blue to red.
  const colour = (n) => (total <= DISTINCT.length ? DISTINCT[n] : `hsl(${250 - (250 * n) / (total - 1)} 65% 48%)`);
  const keys = column.texts.map((text, n) => [`${column.key} = ${text}`, colour(n)]);
  return [(point) => point.values[column.place], keys];
}

function draw(figure, axes) {
  const [keyOf, keys] = colouring();
  drawScatter(figure, passingPoints(), axes, (point) => keys[keyOf(point)][1]);
}

function drawKeys() {
  const [keyOf, keys] = colouring();
  const present = new Set(passingPoints().filter((x) => x.kind !== "none").map((x) => `${keyOf(x)}`));
  const shown = Object.entries(keys).filter(([key]) => present.has(key));
  const element = ([, [text, colour]]) =>
    html("span", { class: "key" }, [html("i", { style: `color:${colour}` }), text]);
  refill(byId("keys"), shown.map(element));
}

function setUp() {
  const chosen = html("figure");
  const objectives = sweep.objectives.map(columnOf);
  const pairs = objectives.flatMap((x, n) => objectives.slice(n + 1).map((y) => [html("figure"), [x, y]]));
  byId("chart").append(chosen);
  refill(byId("pairs"), pairs.map(([figure]) => figure));

  function drawChosen() {
    draw(chosen, ["x", "y"].map((id) => columnOf(byId(id).value)));
    markChosen();
  }

  function drawAll() {
    for (const [figure, axes] of pairs) draw(figure, axes);
    drawKeys();
    drawChosen();
  }

  for (const id of ["x", "y", "colour"]) view.bind(byId(id));
  view.watch([...FILTER_CHOICES, "colour"], drawAll);
  view.watch(["x", "y"], drawChosen);
  // Which points cover each other depends on the width, which paper changes too.
  let width = byId("chart").clientWidth;
  const redraw = () => {
    if (width === byId("chart").clientWidth) return;
    width = byId("chart").clientWidth;
    drawAll();
  };
  addEventListener("resize", redraw);
  matchMedia("print").addEventListener("change", redraw);
}

if (byId("chart")) setUp(); // which a sweep lacks if no point ran
