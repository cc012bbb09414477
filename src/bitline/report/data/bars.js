// The timeline's bars, apart from the page. A track holds one layer's bars on one engine of a core.
"use strict";

const bars = (() => {
  const COLUMNS = 1000; // across a row; a bar takes at least one
  const { cycles, rows, tracks: packed } = dataOf("timeline-data");

  const tracks = packed.map(({ row, layer, steps, lengths }) => {
    const [core, engine] = rows[row];
    const starts = new Float64Array(steps.length);
    for (let n = 0, start = 0; n < steps.length; n++) starts[n] = start += steps[n];
    const place = core < 0 ? "host" : `core ${core} ${engine}`;
    return { row, engine, place, layer: String(layer), starts, lengths };
  });

  /** Return an SVG path that covers the columns in which any of these tracks is at work. */
  function path(some, [from, to], top, height) {
    const isBusy = new Uint8Array(COLUMNS + 1);
    const scale = COLUMNS / (to - from);
    for (const { starts, lengths } of some) {
      for (let n = 0; n < starts.length && starts[n] <= to; n++) {
        if (starts[n] + lengths[n] < from) continue;
        const first = Math.min(Math.max(Math.floor((starts[n] - from) * scale), 0), COLUMNS - 1);
        const end = Math.min(Math.round((starts[n] + lengths[n] - from) * scale), COLUMNS);
        isBusy[first] = 1;
        if (end > first + 1) isBusy.fill(1, first, end);
      }
    }
    let outline = "";
    for (let first = isBusy.indexOf(1); first >= 0; ) {
      const end = isBusy.indexOf(0, first);
      outline += `M${first} ${top}H${end}v${height}H${first}z`;
      first = isBusy.indexOf(1, end);
    }
    return outline;
  }

  /** Return the bar nearest to a cycle, if one is within `reach` cycles of it. */
  function nearest(some, cycle, reach) {
    let found = null;
    for (const track of some) {
      track.starts.forEach((start, n) => {
        const stop = start + track.lengths[n];
        const distance = Math.max(start - cycle, cycle - stop, 0);
        if (distance <= (found?.distance ?? reach)) found = { track, start, stop, distance };
      });
    }
    return found;
  }

  /** Return the first cycle and the last at which any of these tracks is at work. */
  function extent(some) {
    let [first, last] = [cycles, 0];
    for (const { starts, lengths } of some) {
      first = Math.min(first, starts[0]);
      starts.forEach((start, n) => (last = Math.max(last, start + lengths[n])));
    }
    return [first, last];
  }

  return { COLUMNS, cycles, tracks, path, nearest, extent };
})();

/** The cycles that the timeline shows, which are a choice of the reader's. */
const zoom = (() => {
  const LEAST_CYCLES = 8;

  function range() {
    const [from, to] = view.get("cycles").split("-").map(Number);
    return from >= 0 && from < to && to <= bars.cycles ? [from, to] : [0, bars.cycles];
  }

  function show(first, last) {
    const length = Math.min(Math.max(Math.round(last - first), LEAST_CYCLES), bars.cycles);
    const from = Math.min(Math.max(Math.round((first + last - length) / 2), 0), bars.cycles - length);
    view.set({ cycles: length === bars.cycles ? "" : `${from}-${from + length}` });
  }

  /** Move each end by a share of the cycles that are shown. */
  function move(startShare, endShare) {
    const [from, to] = range();
    show(from + startShare * (to - from), to + endShare * (to - from));
  }

  return { range, show, move };
})();
