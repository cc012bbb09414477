// A picture or a table with `data-items` is one stop for Tab, and the arrow keys move among its
// elements with `data-item`. A number in `data-items` says how many of them make a row.

const itemsOf = (group) => all("[data-item]", group).filter((item) => !item.closest("[hidden]"));

/** Make one item the group's stop for Tab. */
function makeStop(group, stop) {
  for (const item of all("[data-item][tabindex='0']", group)) item.tabIndex = -1;
  if (stop) stop.tabIndex = 0;
}

// Items come and go as pictures are drawn and rows are hidden, so stops are chosen at each Tab.
function chooseStops() {
  for (const group of all("[data-items]")) {
    const items = itemsOf(group);
    const focused = items.find((item) => item === document.activeElement);
    makeStop(group, focused ?? items.find((item) => item.closest(".selected")) ?? items[0]);
  }
}

function move(event, item) {
  const group = item.closest("[data-items]");
  const items = itemsOf(group);
  const place = items.indexOf(item);
  const row = Number(group.dataset.items) || 1;
  const target = {
    ArrowLeft: place - 1,
    ArrowRight: place + 1,
    ArrowUp: place - row,
    ArrowDown: place + row,
    Home: 0,
    End: items.length - 1,
  }[event.key];
  if (target === undefined) return;
  event.preventDefault();
  if (!items[target]) return;
  makeStop(group, items[target]);
  items[target].focus();
}

document.addEventListener("keydown", (event) => {
  if (event.key === "Tab") return chooseStops();
  const item = event.target.closest("[data-item]");
  // Alt with an arrow is the browser's Back or Forward.
  if (!item || event.defaultPrevented || event.altKey || event.ctrlKey || event.metaKey) return;
  if (item.tagName !== "BUTTON" && ["Enter", " "].includes(event.key)) {
    event.preventDefault();
    item.dispatchEvent(new MouseEvent("click", { bubbles: true }));
  } else {
    move(event, item);
  }
});
chooseStops();
