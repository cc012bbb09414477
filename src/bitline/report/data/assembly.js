// The assembly: all of it or the selected layer's, a page at a time. Lines have the numbers that
// `bitline inspect --stage asm` and the debugger give them.

const PAGE_LINES = 200;
// Comments, strings, mnemonics, memories with their types, and fields, in the order of the classes.
const TOKEN = /(#.*)|('[^']*')|\b([A-Z]{3,})\b|\b([a-z]+\.[a-z]+[0-9]*)\b|\b([a-z_]+=)/g;
const CLASSES = ["comment", "string", "mnemonic", "memory", "field"];
const { deflated, linesOf } = dataOf("assembly-data");
const code = byId("code");

async function inflated() {
  const letters = atob(deflated);
  const bytes = new Uint8Array(letters.length);
  for (let n = 0; n < bytes.length; n++) bytes[n] = letters.charCodeAt(n);
  const stream = new Response(bytes).body.pipeThrough(new DecompressionStream("deflate"));
  return new Response(stream).text();
}

const text = await inflated();
const lines = text.split("\n");

/** Return the indices of the lines that the selection and the search leave. */
function wantedLines() {
  const indices = selectedLayer() ? linesOf[selectedLayer()] : [...lines.keys()];
  const sought = view.get("find").toLowerCase();
  return sought ? indices.filter((index) => lines[index].toLowerCase().includes(sought)) : indices;
}

/** Return where the page begins among the wanted lines. */
function pageStart(wanted) {
  // Thousands of counters may be declared before the first instruction.
  const usual = view.get("find") ? 0 : lines.findIndex((line) => line.startsWith("QUEUE"));
  const first = view.get("line") ? Number(view.get("line")) - 1 : usual;
  return Math.max(wanted.findIndex((index) => index >= first), 0);
}

function lineElement(index) {
  const parts = [];
  let end = 0;
  for (const found of lines[index].matchAll(TOKEN)) {
    const kind = CLASSES[found.slice(1).findIndex(Boolean)];
    parts.push(lines[index].slice(end, found.index), html("span", { class: kind }, [found[0]]));
    end = found.index + found[0].length;
  }
  return html("div", { "data-line": index + 1 }, [...parts, `${lines[index].slice(end)}\n`]);
}

function showLines(wanted, start, end) {
  refill(code, wanted.slice(start, end).map(lineElement));
  const whose = layers[selectedLayer()]?.name ?? "the whole program";
  const which = view.get("find") ? ` that hold “${view.get("find")}”` : "";
  const part = end - start < wanted.length ? `${count(start + 1)} to ${count(end)} of ` : "";
  byId("lines-shown").textContent = `Lines of ${whose}${which}: ${part}${count(wanted.length)}.`;
}

function showPage() {
  const wanted = wantedLines();
  const start = pageStart(wanted);
  const end = Math.min(start + PAGE_LINES, wanted.length);
  showLines(wanted, start, end);
  code.scrollTop = 0;
  byId("lines-first").disabled = byId("lines-before").disabled = start === 0;
  byId("lines-last").disabled = byId("lines-after").disabled = end === wanted.length;
}

const TURNS = {
  "lines-first": () => 0,
  "lines-before": (start) => Math.max(start - PAGE_LINES, 0),
  "lines-after": (start) => start + PAGE_LINES,
  "lines-last": (start, total) => total - 1 - ((total - 1) % PAGE_LINES),
};
for (const [id, turn] of Object.entries(TURNS)) {
  byId(id).addEventListener("click", () => {
    const wanted = wantedLines();
    const start = turn(pageStart(wanted), wanted.length);
    view.set({ line: wanted[start] + 1 });
    if (byId(id).disabled) code.focus(); // which a disabled button would lose
  });
}

byId("find").addEventListener("change", ({ target }) => view.set({ find: target.value, line: "" }));
byId("save-code").addEventListener("click", () => {
  const href = URL.createObjectURL(new Blob([text, "\n"], { type: "text/plain" }));
  html("a", { href, download: `${document.title}.s` }).click();
});

// Paper gets all lines of the selected layer. Those of a whole program could fill a book.
addEventListener("beforeprint", () => {
  const wanted = wantedLines();
  if (selectedLayer()) return showLines(wanted, 0, wanted.length);
  code.replaceChildren();
  const total = `The program has ${count(lines.length)} lines.`;
  byId("lines-shown").textContent = `${total} Select a layer to print its own.`;
});
addEventListener("afterprint", showPage);

view.watch(["find"], () => (byId("find").value = view.get("find")));
view.watch(["layer", "line", "find"], showPage);
code.removeAttribute("aria-busy");
