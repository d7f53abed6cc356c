// What every page uses: its data, numbers as text, elements, the address and the start. The scripts share one scope.

const $ = (id) => document.getElementById(id);
const report = JSON.parse($("data").textContent);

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

/** A button that does `action` when it is clicked. */
function clickable(properties, label, action) {
  const made = element("button", { type: "button", ...properties }, label);
  handle(made, "click", action);
  return made;
}

const theme = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
const runColour = (run) => `var(--run-${run})`;
const swatch = (colour) => element("i", { className: "swatch", style: `background: ${colour}` });
const dash = (value, format) => (Number.isNaN(value) ? "–" : format(value));
const withBar = (share, text, className = "") =>
  element("span", { className }, element("span", { className: "bar" }, element("i", { style: `width: ${100 * Math.min(share || 0, 1)}%` })), element("span", { className: "beside-bar" }, text));
const largest = (values) => values.reduce((most, value) => (Number.isFinite(value) && value > most ? value : most), 0);

function setOptions(select, options, chosen) {
  select.replaceChildren(...options.map(([value, label]) => new Option(label, value, false, value === chosen)));
}

function setSegments(holder, options, chosen, choose) {
  if (!holder.children.length) {
    holder.append(...options.map(([value, label]) => clickable({}, label, () => choose(value))));
  }
  options.forEach(([value], index) => holder.children[index].setAttribute("aria-pressed", value === chosen));
}

// Each page defines its `state`, which has a `filter`, and `go(changes, gesture)`, which changes the state.
const passesFilter = (name) => name.toLowerCase().includes(state.filter);
const typedFilter = () => $("filter").value.trim().toLowerCase();
const showFilter = () => typedFilter() !== state.filter && ($("filter").value = state.filter);

// The layers and signals of a page about runs.
const { groups = [] } = report;
const groupIndex = new Map(groups.map((group, index) => [group.name, index]));
const matches = (group) => passesFilter(groups[group].name);
const revived = new Map();

/** A signal by its name, with its data unpacked and given to `finish` once; the page's own for an unknown name. */
async function unpackSignal(name, finish = () => {}) {
  const signal = report.signals.find((signal) => signal.name === name) ?? report.signals.find((signal) => signal.name === report.signal);
  if (signal && !revived.has(signal)) revived.set(signal, revive(signal).then(() => finish(signal)));
  await revived.get(signal);
  return signal ?? null;
}

/** The view, kept after the # of the address, so that it survives a reload and can be sent. */
const address = {
  lastGesture: null,
  read: () => Object.fromEntries(new URLSearchParams(location.hash.slice(1))),

  /** Each change is an entry for Back, except that a gesture such as typing or dragging makes only one. */
  write(view, gesture = null) {
    const hash = `#${new URLSearchParams(Object.entries(view).filter(([, value]) => value || value === 0))}`;
    if (hash === (location.hash || "#")) return;
    try {
      history[gesture && gesture === this.lastGesture ? "replaceState" : "pushState"](null, "", hash);
    } catch {
      // A sandboxed frame, such as W&B's panel, has no address to change.
    }
    this.lastGesture = gesture;
  },
};

/**
 * Set a target's handler of an event, in place of an earlier one. Its result is dropped, because a browser takes
 * `false` as an order to cancel the event, and a cancelled click opens no fold.
 */
function handle(target, event, handler) {
  target[`on${event}`] = (happened) => void handler(happened);
}

/** Bring the parts of the side card that hold the evidence on screen. The first matters most. */
function reveal(...ids) {
  $("layer-card").scrollTop = 0;
  for (const id of ids.reverse()) if ($(id).offsetParent) $(id).scrollIntoView({ block: "nearest" });
}

/** Load plotly and start a page. `restore` shows the view of an address, and `redraw` draws the present one again. */
async function startPage({ prepare, restore, redraw, wire }) {
  try {
    const [library] = await Promise.all([inflate($("plotly").textContent), prepare()]);
    // Plotly would hand itself to a module loader, where the page is put into one that has such a loader.
    document.head.append(element("script", { textContent: `(function (define) {${new TextDecoder().decode(library)}\n}).call(window)` }));
    await restore(address.read());
  } catch (error) {
    Object.assign($("failure"), { hidden: false, textContent: `The charts could not be drawn: ${error.message}. They need a browser from 2023 or later.` });
    throw error;
  }
  wire();
  handle($("filter"), "input", () => go({ filter: typedFilter() }, "filter"));
  addEventListener("popstate", () => ((address.lastGesture = null), restore(address.read())));
  let [width, timer] = [document.body.clientWidth, null];
  new ResizeObserver(() => {
    if (width === document.body.clientWidth) return;
    width = document.body.clientWidth;
    clearTimeout(timer);
    timer = setTimeout(redraw, 100);
  }).observe(document.body);
  handle(matchMedia("screen and (prefers-color-scheme: dark)"), "change", redraw);
  document.body.dataset.ready = "";
}
