// The selected points. A mark selects all of its own, and lists them under the chart.

const MOST_LISTED = 500;

function copyOf(row) {
  const copy = row.cloneNode(true);
  for (const element of [copy, ...copy.children]) {
    for (const name of ["tabindex", "data-item", "data-point", "aria-sort"]) element.removeAttribute(name);
  }
  copy.classList.remove("selected");
  copy.hidden = false;
  return copy;
}

function listChosen() {
  const ids = chosenIds();
  const chosen = points.filter((point) => ids.has(point.id));
  if (chosen.length && !chosen[0].row.hidden) revealIn(byId("points").parentElement, chosen[0].row);
  const list = byId("chosen");
  if (!list) return;
  list.hidden = !chosen.length;
  const cut = chosen.length > MOST_LISTED ? `, of which the first ${MOST_LISTED} are listed` : "";
  const selected = chosen.length > 1 ? `${count(chosen.length)} points are` : "One point is";
  list.querySelector("b").textContent = `${selected} selected${cut}`;
  refill(list.querySelector("table"), [
    html("thead", {}, [copyOf(byId("points").tHead.rows[0])]),
    html("tbody", {}, chosen.slice(0, MOST_LISTED).map((point) => copyOf(point.row))),
  ]);
}

document.addEventListener("click", (event) => {
  const target = event.target.closest("[data-point], [data-points]");
  if (!target) return;
  view.set({ points: target.dataset.point ?? target.dataset.points });
  if (target.matches("#chart .mark")) byId("chosen").scrollIntoView({ block: "nearest" });
});
document.addEventListener("keydown", (event) => {
  if (event.key === "Escape") view.set({ points: "" });
});
byId("unchoose")?.addEventListener("click", () => view.set({ points: "" }));

view.watch(["points"], () => {
  markChosen();
  listChosen();
});
