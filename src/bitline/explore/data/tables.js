// Tables that sort by a heading. A cell's `data-value` is its number, and other cells sort as text.

const collator = new Intl.Collator("en", { numeric: true });

function comparison(heading) {
  const cell = (row) => row.cells[heading.cellIndex];
  const value = (row) => Number(cell(row).dataset.value ?? -Number.MAX_VALUE);
  return heading.classList.contains("name")
    ? (a, b) => collator.compare(cell(a).textContent, cell(b).textContent)
    : (a, b) => value(a) - value(b);
}

function makeSortable(table) {
  const key = `${table.id}-order`;
  const headings = all("thead th", table);
  const unsorted = [...table.tBodies[0].rows];

  for (const heading of headings) {
    const sort = () => {
      const was = heading.getAttribute("aria-sort");
      const rises = was ? was === "descending" : heading.classList.contains("name");
      view.set({ [key]: `${heading.cellIndex}-${rises ? "ascending" : "descending"}` });
    };
    heading.tabIndex = 0;
    heading.addEventListener("click", sort);
    heading.addEventListener("keydown", (event) => {
      if (!["Enter", " "].includes(event.key)) return;
      event.preventDefault();
      sort();
    });
  }

  view.watch([key], () => {
    const [column, direction] = view.get(key).split("-");
    const heading = headings[parseInt(column)];
    const before = table.querySelector("[aria-sort]");
    if (!heading && !before) return;
    before?.removeAttribute("aria-sort");
    if (!heading) return refill(table.tBodies[0], unsorted);
    heading.setAttribute("aria-sort", direction);
    const [compare, sign] = [comparison(heading), direction === "ascending" ? 1 : -1];
    refill(table.tBodies[0], [...unsorted].sort((a, b) => sign * compare(a, b)));
  });
}

all("table.sortable").forEach(makeSortable);
