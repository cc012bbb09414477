// The floor plan's colours: by layer, or by how much of a unit is in use.

view.bind(byId("colouring"));
view.watch(["colouring"], () => {
  const unit = byId("colouring").value;
  const isByUse = unit !== "layer";
  byId("floor").classList.toggle("use", isByUse);
  byId("scale").hidden = !isByUse;
  for (const core of all("[data-use]")) {
    const share = Number(core.dataset.use.split(" ")[unit]);
    core.style.fill = isByUse ? `hsl(28 90% ${94 - 60 * share}%)` : "";
  }
});

// A program may span more chips than their box shows.
view.watch(["layer"], () => {
  const core = byId("floor").querySelector("g.selected");
  if (core && byId("floor").matches(".many")) revealIn(byId("floor"), core);
});
