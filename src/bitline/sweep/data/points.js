// The sweep's points and columns, and which points pass the filters.
// A column is a key of the grid, which has the `texts` of its values, or a figure.
"use strict";

const sweep = dataOf("sweep-data");
const columns = sweep.columns.map((column, place) => ({ ...column, place }));
const columnOf = (key) => columns.find((column) => column.key === key);
const points = all("#points tbody tr").map((row) => {
  return { ...sweep.points[row.dataset.point], id: row.dataset.point, row };
});

const MOST_BOXES = 12; // a key with more numbers is filtered by a range

/** Return a point's number in a column, or its place among values that are no numbers, or null. */
function valueIn(column, point) {
  const value = point.values[column.place];
  return column.numbers ? column.numbers[value] : value;
}

const hasBoxes = (column) => column.texts && (!column.numbers || column.texts.length <= MOST_BOXES);
const filtered = columns.filter((column) => column.texts || sweep.objectives.includes(column.key));

/** Return the names of the choices that filter by a column: the values left out, or two bounds. */
function filterChoices(column) {
  return (hasBoxes(column) ? ["without"] : ["min", "max"]).map((kind) => `${kind}-${column.key}`);
}

const FILTER_CHOICES = ["show", ...filtered.flatMap(filterChoices)];
const SHOWN_KINDS = new Map([
  ["front", ["front", "leaning"]],
  ["allowed", ["front", "leaning", "beaten"]],
]);

function testOf(column) {
  const [first, second] = filterChoices(column).map(view.get);
  if (!first && !second) return () => true;
  if (hasBoxes(column)) {
    const leftOut = new Set(first.split(".").map(Number));
    return (point) => !leftOut.has(point.values[column.place]);
  }
  const [least, most] = [Number(first || -Infinity), Number(second || Infinity)];
  return (point) => {
    const value = valueIn(column, point);
    return value !== null && value >= least && value <= most;
  };
}

function passingPoints() {
  const tests = filtered.map(testOf);
  const kinds = SHOWN_KINDS.get(view.get("show"));
  return points.filter((x) => (!kinds || kinds.includes(x.kind)) && tests.every((test) => test(x)));
}

/** Return the ids of the selected points. */
const chosenIds = () => new Set(view.get("points").split(".").filter(Boolean));
