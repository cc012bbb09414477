// The tip beside a mark. Pointing at an element with `data-tip`, tapping it or focusing it shows
// its label.
"use strict";

const tip = (() => {
  const box = byId("tip");
  const GAP = 14;

  function show(text, x, y) {
    box.textContent = text;
    box.hidden = false;
    const { offsetWidth: width, offsetHeight: height } = box;
    const fitsBelow = y + GAP + height < innerHeight;
    const lastLeft = document.documentElement.clientWidth - width - 4;
    box.style.left = `${Math.max(Math.min(x + GAP, lastLeft), 0)}px`;
    box.style.top = `${Math.max(fitsBelow ? y + GAP : y - GAP - height, 0)}px`;
  }

  function hide() {
    box.hidden = true;
  }

  function showAtPointer(event) {
    const mark = event.target.closest("[data-tip]");
    if (mark) show(mark.getAttribute("aria-label"), event.clientX, event.clientY);
    else hide();
  }

  function showAtFocus() {
    const mark = document.activeElement;
    if (!mark.matches("[data-tip]:focus-visible")) return hide();
    const { right, bottom } = mark.getBoundingClientRect();
    show(mark.getAttribute("aria-label"), right - GAP / 2, bottom - GAP / 2);
  }

  // These come first, so that an element's own listener can then show a tip of its own.
  document.addEventListener("pointermove", showAtPointer, { capture: true });
  document.addEventListener("pointerdown", showAtPointer, { capture: true });
  document.addEventListener("keyup", (event) => (event.key === "Escape" ? hide() : showAtFocus()));
  addEventListener("scroll", showAtFocus);
  addEventListener("popstate", hide);
  return { show, hide };
})();
