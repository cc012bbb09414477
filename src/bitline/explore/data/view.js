// What the reader has chosen. It is kept in the address, so that Back, Forward and links work.
"use strict";

const view = (() => {
  const watchers = [];
  const read = () => new URLSearchParams(location.hash.slice(1));
  let chosen = read();

  function follow() {
    const before = chosen;
    chosen = read();
    for (const { keys, show } of watchers) {
      if (keys.some((key) => before.get(key) !== chosen.get(key))) show();
    }
  }

  /** Return a choice, or "" if it has its default. */
  const get = (key) => chosen.get(key) ?? "";

  /** Make some choices, as one step of the history. "" puts one back to its default. */
  function set(changes) {
    const next = read();
    for (const [key, value] of Object.entries(changes)) {
      if (value === "") next.delete(key);
      else next.set(key, value);
    }
    if (`${next}` === `${chosen}`) return;
    history.pushState(null, "", `#${next}`);
    follow();
  }

  /** Call `show` now, and whenever one of these choices changes. */
  function watch(keys, show) {
    watchers.push({ keys, show });
    show();
  }

  /** Tie a menu or a field to the choice that has its id. */
  function bind(control) {
    const usual = control.value;
    control.addEventListener("change", () => {
      set({ [control.id]: control.value === usual ? "" : control.value });
    });
    watch([control.id], () => {
      control.value = get(control.id) || usual;
      if (control.selectedIndex === -1) control.value = usual; // the address names no option
    });
  }

  // A plain link within the page would replace the choices, so it is followed here.
  document.addEventListener("click", (event) => {
    const link = event.target.closest("a[href^='#']");
    if (!link) return;
    event.preventDefault();
    const target = byId(link.hash.slice(1));
    history.pushState(null, "", `#${chosen}`);
    target.tabIndex = -1;
    target.focus({ preventScroll: true });
    target.scrollIntoView();
  });
  addEventListener("popstate", follow);
  return { get, set, watch, bind };
})();
