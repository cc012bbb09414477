// The filters' controls: a box for each value of a key, or two bounds. They hide rows of the table.

function boxes(column) {
  const [choice] = filterChoices(column);
  const inputs = column.texts.map(() => html("input", { type: "checkbox" }));
  for (const input of inputs) {
    input.addEventListener("change", () => {
      view.set({ [choice]: [...inputs.keys()].filter((n) => !inputs[n].checked).join(".") });
    });
  }
  view.watch([choice], () => {
    const leftOut = view.get(choice).split(".");
    inputs.forEach((input, n) => (input.checked = !leftOut.includes(`${n}`)));
  });
  return inputs.map((input, n) => html("label", {}, [input, column.texts[n]]));
}

function bounds(column) {
  const [least, most] = filterChoices(column).map((id, n) => {
    const [placeholder, label] = [["least", "most"][n], `${["Least", "Most"][n]} ${column.title}`];
    const input = html("input", { id, type: "number", step: "any", placeholder, "aria-label": label });
    view.bind(input);
    return input;
  });
  return [least, " to ", most];
}

refill(
  byId("filters"),
  filtered.map((column) => {
    const legend = html("legend", {}, [column.unit ? `${column.title} (${column.unit})` : column.title]);
    return html("fieldset", {}, [legend, ...(hasBoxes(column) ? boxes : bounds)(column)]);
  }),
);
view.bind(byId("show"));
byId("unfilter").addEventListener("click", () => {
  view.set(Object.fromEntries(FILTER_CHOICES.map((choice) => [choice, ""])));
});

view.watch(FILTER_CHOICES, () => {
  const passing = new Set(passingPoints());
  for (const point of points) point.row.hidden = !passing.has(point);
  byId("passing").textContent = `${count(passing.size)} of ${count(points.length)} points are shown.`;
});
