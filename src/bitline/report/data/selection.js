// The selected layer. An element with `data-layer` selects that layer, and is marked while it is
// selected. One with `data-layers`, such as a core, goes through its layers at each press.
"use strict";

const layers = dataOf("layer-data");

/** Return the selected layer's tag as text, or "". */
const selectedLayer = () => (Object.hasOwn(layers, view.get("layer")) ? view.get("layer") : "");

/** Select a layer, or none, and show its instructions from the first on. */
const selectLayer = (tag) => view.set({ layer: tag, line: "", find: "" });

function markSelected(within = document) {
  const tag = selectedLayer();
  for (const element of all(".selected", within)) element.classList.remove("selected");
  if (!tag) return;
  for (const element of all(`[data-layer="${tag}"], [data-layers~="${tag}"]`, within)) {
    element.classList.add("selected");
  }
}

function describeSelected() {
  const layer = layers[selectedLayer()];
  const panel = byId("selection");
  panel.hidden = !layer;
  document.body.classList.toggle("has-selection", Boolean(layer));
  if (!layer) return;
  panel.querySelector("i").style.color = layer.colour;
  panel.querySelector("b").textContent = layer.name;
  byId("summary").textContent = layer.summary;
  byId("awaits").hidden = layer.awaits === undefined;
  if (layer.awaits === undefined) return;
  const link = byId("awaits").querySelector("button");
  link.textContent = layers[layer.awaits].name;
  link.dataset.layer = layer.awaits;
}

document.addEventListener("click", (event) => {
  const target = event.target.closest("[data-layer], [data-layers]");
  if (!target || event.defaultPrevented) return;
  if ("layer" in target.dataset) return selectLayer(target.dataset.layer);
  const tags = target.dataset.layers.split(" ");
  selectLayer(tags[(tags.indexOf(selectedLayer()) + 1) % tags.length]);
});
document.addEventListener("keydown", (event) => {
  if (event.key === "Escape" && selectedLayer() && !event.target.matches("input")) selectLayer("");
});
byId("unselect").addEventListener("click", () => selectLayer(""));

view.watch(["layer"], () => {
  markSelected();
  describeSelected();
  for (const row of all("tr.selected")) revealIn(row.closest(".scroll"), row);
});
