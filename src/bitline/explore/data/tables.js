"use strict";
for (const heading of document.querySelectorAll(".sortable th")) {
  const table = heading.closest("table");
  const sort = () => {
    const isText = heading.classList.contains("name");
    const was = heading.getAttribute("aria-sort");
    const rising = was ? was === "descending" : isText;
    for (const other of table.querySelectorAll("th")) other.removeAttribute("aria-sort");
    heading.setAttribute("aria-sort", rising ? "ascending" : "descending");
    const cell = (row) => row.cells[heading.cellIndex];
    const value = (row) => Number(cell(row).dataset.value ?? -Number.MAX_VALUE);
    const compare = isText
      ? (a, b) => cell(a).textContent.localeCompare(cell(b).textContent, undefined, { numeric: true })
      : (a, b) => value(a) - value(b);
    const rows = [...table.tBodies[0].rows].sort((a, b) => (rising ? 1 : -1) * compare(a, b));
    for (const row of rows) table.tBodies[0].append(row);
  };
  heading.tabIndex = 0;
  heading.addEventListener("click", sort);
  heading.addEventListener("keydown", (event) => event.key === "Enter" && sort());
}
