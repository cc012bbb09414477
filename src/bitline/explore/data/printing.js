// Paper cannot be unfolded, so folded parts are open while the page is printed.

let opened = [];
addEventListener("beforeprint", () => {
  opened = all("details:not([open], .screen-only)");
  for (const details of opened) details.open = true;
});
addEventListener("afterprint", () => {
  for (const details of opened) details.open = false;
});
