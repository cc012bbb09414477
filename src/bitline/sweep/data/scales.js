// A chart's axes. A scale has `ticks`, their `label`, and the `share` of the way at which a value is.
"use strict";

const WIDE = 30; // a range of more than so many times gets a logarithmic axis

/** Return a number in short form, such as 1.5 M. Its digits suffice to tell ticks apart. */
function shortNumber(value, isExact = false) {
  const prefixes = [[1e12, " T"], [1e9, " G"], [1e6, " M"], [1e3, " k"]];
  const [size, prefix] = prefixes.find(([size]) => Math.abs(value) >= size) ?? [1, ""];
  return `${Number((value / size).toPrecision(isExact ? 10 : 4))}${prefix}`;
}

function scaleOver(ticks, label, warp = Number) {
  const [low, high] = [warp(ticks[0]), warp(ticks.at(-1))];
  return { ticks, label, share: (value) => (warp(value) - low) / (high - low) };
}

/** A key's values lie at even distances, in the study's order or else by their size. */
function categories(column, values) {
  const ticks = [...new Set(values)].sort((a, b) => a - b);
  const label = (value) => column.texts[column.numbers ? column.numbers.indexOf(value) : value];
  return { ticks, label, share: (value) => (ticks.indexOf(value) + 0.5) / ticks.length };
}

function logarithmic(low, high) {
  const [first, last] = [Math.floor(Math.log10(low)), Math.ceil(Math.log10(high))];
  const step = Math.ceil((last - first) / 6);
  const ticks = [];
  for (let power = first; power < last + step; power += step) ticks.push(10 ** power);
  return scaleOver(ticks, shortNumber, Math.log10);
}

function linear(low, high, unit) {
  // A single value gets room below it and never above, since 100% may be all.
  if (low === high) [low, high] = low ? [low - Math.abs(low) / 10, high] : [0, 1];
  const step = roundStep(high - low, 5);
  const SLACK = 1e-9; // of a step, for the error of a division
  const ticks = [];
  for (let n = Math.floor(low / step + SLACK); n <= Math.ceil(high / step - SLACK); n++) ticks.push(n * step);
  return scaleOver(ticks, (value) => shortNumber(value, true) + unit);
}

function scaleOf(column, values) {
  if (hasBoxes(column)) return categories(column, values);
  const low = values.reduce((a, b) => Math.min(a, b));
  const high = values.reduce((a, b) => Math.max(a, b));
  const isWide = !column.unit && low > 0 && high > WIDE * low;
  return isWide ? logarithmic(low, high) : linear(low, high, column.unit ?? "");
}
