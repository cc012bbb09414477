// Small helpers for finding and making elements. Text only ever goes in as text.
"use strict";

const byId = (id) => document.getElementById(id);
const all = (selector, within = document) => [...within.querySelectorAll(selector)];
const dataOf = (id) => JSON.parse(byId(id).textContent);
const wholeNumbers = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const count = (number) => wholeNumbers.format(number);

function filled(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  for (const child of children) element.append(child);
  return element;
}

function html(tag, attributes = {}, children = []) {
  return filled(document.createElement(tag), attributes, children);
}

function svg(tag, attributes = {}, children = []) {
  return filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

/** Replace an element's children, of which there may be more than a call takes arguments. */
function refill(element, children) {
  element.replaceChildren(filled(new DocumentFragment(), {}, children));
}

/** Scroll a box until one of its rows shows, and leave the page where it is. */
function revealIn(box, row) {
  const [outer, inner] = [box.getBoundingClientRect(), row.getBoundingClientRect()];
  const headingHeight = 30;
  if (inner.top < outer.top + headingHeight || inner.bottom > outer.bottom) {
    box.scrollTop += inner.top - outer.top - outer.height / 3;
  }
}

/** Return the least of 1, 2, 5, 10, 20 and so on that cuts a span into at most so many steps. */
function roundStep(span, mostSteps) {
  const power = 10 ** Math.floor(Math.log10(span / mostSteps));
  return power * ([1, 2, 5].find((factor) => span / (power * factor) <= mostSteps) ?? 10);
}
