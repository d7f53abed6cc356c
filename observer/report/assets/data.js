// The page's data, what is picked, and small tools that every part uses. The scripts share one scope.

const Cell = { ABSENT: 0, MEASURED: 1, ESTIMATED: 2, NON_FINITE: 3, SKIPPED: 4 };
const QUANTILE_COUNT = 5;

const $ = (id) => document.getElementById(id);
const report = JSON.parse($("data").textContent);
const runs = report.runs.map((run, index) => Object.assign(run, { index }));
const groups = report.groups;
const groupIndex = new Map(groups.map((group, index) => [group.name, index]));
const marks = report.marks.map((mark) => ({ ...mark, group: groupIndex.get(mark.group) ?? (groups[0].total ? 0 : -1) }));

const state = {
  signal: null, // an entry of report.signals
  map: null, // one of its maps
  group: 0,
  stop: 0, // a place in its frames
  filter: "",
  view: "all",
  relative: false,
  tall: false,
  log: report.log,
  logShare: false,
  sort: null,
  span: null, // the steps zoomed into, on every chart over time
  rowSpan: null,
};

async function inflate(text) {
  const coded = atob(text);
  const bytes = new Uint8Array(coded.length);
  for (let at = 0; at < coded.length; at++) bytes[at] = coded.charCodeAt(at);
  const reader = new ReadableStream({ start: (source) => (source.enqueue(bytes), source.close()) });
  return new Uint8Array(await new Response(reader.pipeThrough(new DecompressionStream("deflate"))).arrayBuffer());
}

async function unpack({ width, packed }) {
  const planes = await inflate(packed);
  const count = planes.length / width;
  const bytes = new Uint8Array(count * 8);
  for (let plane = 0; plane < width; plane++) {
    for (let at = 0; at < count; at++) bytes[at * 8 + 8 - width + plane] = planes[plane * count + at];
  }
  return new Float64Array(bytes.buffer);
}

/** Replaces each packed array within `holder` by its numbers. */
async function revive(holder) {
  const nested = Object.entries(holder).filter(([, value]) => value && typeof value === "object" && !ArrayBuffer.isView(value));
  await Promise.all(nested.map(async ([key, value]) => ("packed" in value ? (holder[key] = await unpack(value)) : revive(value))));
}

const count = (length) => Array.from({ length }, (_, index) => index);
const capital = (text) => text[0].toUpperCase() + text.slice(1);
const signalTitle = (signal) => (/_/.test(signal.title) ? signal.title : capital(signal.title));
const matches = (group) => groups[group].name.toLowerCase().includes(state.filter);

/** The place of the nearest among sorted steps; the earlier of two equally near. */
function nearest(steps, step) {
  let [low, high] = [0, steps.length - 1];
  while (high - low > 1) {
    const middle = (low + high) >> 1;
    if (steps[middle] <= step) low = middle;
    else high = middle;
  }
  return Math.abs(steps[high] - step) < Math.abs(steps[low] - step) ? high : low;
}

/** Where a run's layer is, at a stop, in the arrays of the signal's frames. */
const place = (stop, group, run) => (stop * groups.length + group) * runs.length + run;

/** A run's figures for a layer at a stop; null if it has none. */
function figuresAt(stop, group, run) {
  const { figures, used } = state.signal.frames;
  const at = place(stop, group, run);
  if (Number.isNaN(figures.count[at])) return null;
  const own = { step: used[run][stop] };
  for (const name in figures) own[name] = figures[name][at];
  return own;
}

function sharesAt(stop, group, run) {
  const start = place(stop, group, run) * report.bins;
  const shares = state.signal.frames[state.log ? "log" : "linear"].shares.subarray(start, start + report.bins);
  return Number.isNaN(shares[0]) ? null : shares;
}

/** Few values make a ragged histogram, so their bins are merged. */
function mergeBins(shares, size) {
  const width = size < 400 ? 4 : size < 3000 ? 2 : 1;
  return count(shares.length / width).map((bin) => shares.subarray(bin * width, (bin + 1) * width).reduce((a, b) => a + b));
}

function number(value) {
  if (!Number.isFinite(value)) return Number.isNaN(value) ? "NaN" : value > 0 ? "∞" : "−∞";
  if (value === 0) return "0";
  const size = Math.abs(Number(value.toPrecision(3)));
  const text = size < 1e-3 || size >= 1e5 ? size.toExponential(2).replace("e+", "e") : size >= 1e3 ? size.toLocaleString("en") : size.toPrecision(3);
  return (value < 0 ? "−" : "") + text;
}

/** A share that is not quite none or all never reads as 0% or 100%. */
function percent(share) {
  if (Number.isNaN(share)) return "–";
  if (share > 0 && share < 0.001) return "<0.1%";
  if (share > 0.999 && share < 1) return ">99.9%";
  return `${Number((100 * share).toFixed(1))}%`;
}

/** An element. Its children that are strings stay text, whatever they hold. */
function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter((child) => child !== null));
  return made;
}

const theme = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
const runColour = (run) => `var(--run-${run % report.colours})`;
const swatch = (colour) => element("i", { className: "swatch", style: `background: ${colour}` });
const runCell = (run) => element("td", { className: "text", title: runs[run].name }, swatch(runColour(run)), runs[run].name);

function setOptions(select, options, chosen) {
  select.replaceChildren(...options.map(([value, label]) => new Option(label, value, false, value === chosen)));
}

function setSegments(holder, options, chosen, choose) {
  if (!holder.children.length) {
    holder.append(...options.map(([value, label]) => element("button", { type: "button", onclick: () => choose(value) }, label)));
  }
  options.forEach(([value], index) => holder.children[index].setAttribute("aria-pressed", value === chosen));
}
