// Wires the controls to the state, and redraws what a change touches.

const TIME_PLOTS = ["heat", "loss", "rate", "bands", "series"];
const wired = new Set();
const revived = new Map();
let player = null;

function update(changes, everything = false) {
  const changed = Object.keys(changes).filter((name) => changes[name] !== state[name]);
  const touches = (...names) => everything || changed.some((name) => name === "signal" || names.includes(name));
  if (touches("filter", "map", "view") && !everything) state.rowSpan = null;
  Object.assign(state, changes);
  if (touches()) setSegments($("signal"), report.signals.map((signal) => [signal, signalTitle(signal)]), state.signal, (signal) => show(signal));
  if (touches("stop", "filter", "sort", "log")) drawTable();
  if (changed.includes("group") && !$("table-card").hidden) markTable();
  else if (changed.includes("sort") || changed.includes("filter")) $("ranking").parentNode.scrollTop = 0;
  if (touches("map", "filter", "view", "relative", "tall", "span", "rowSpan")) drawHeat();
  else if (touches("group")) markHeat();
  if (touches("group", "stop", "map", "log", "logShare", "span")) drawLayer();
  if (touches("stop", "span")) drawTraining();
  TIME_PLOTS.filter((id) => $(id).on && !wired.has(id)).forEach(wirePlot);
}

/** Turn to a signal, staying as near to the present step as it allows. */
async function show(signal, { step, statistic, ...changes } = {}) {
  if (!revived.has(signal)) {
    const withDistances = () => signal.frames?.ranked && signal.maps.splice(1, 0, distanceMap(signal.frames));
    revived.set(signal, revive(signal).then(withDistances));
  }
  await revived.get(signal);
  const before = state.signal?.frames;
  if (before && state.stop !== before.opening) step ??= before.steps[state.stop];
  const stop = !signal.frames ? 0 : step === undefined ? signal.frames.opening : nearest(signal.frames.steps, step);
  const kept = signal === state.signal || state.map !== state.signal?.maps[0] ? state.map?.name : null;
  const map = signal.maps.find((each) => each.name === (statistic ?? kept)) ?? signal.maps[0] ?? null;
  update({ signal, map, stop, ...changes });
}

function pick(group, step) {
  const frames = state.signal.frames;
  update({ group, stop: frames && step !== undefined ? nearest(frames.steps, step) : state.stop });
}

/** In a narrow window the histograms are below the fold. */
function reveal() {
  if (getComputedStyle($("layer-card")).position !== "sticky") $("layer-card").scrollIntoView({ behavior: "smooth" });
}

function wirePlot(id) {
  wired.add(id);
  $(id).on("plotly_relayout", (event) => {
    const ends = (name) => {
      const key = Object.keys(event).find((each) => each.startsWith(name) && each.endsWith("range[0]"));
      return key && [event[key], event[key.replace("[0]", "[1]")]].sort((a, b) => a - b);
    };
    const [span, rowSpan] = [ends("xaxis"), id === "heat" && ends("yaxis")];
    if (span || rowSpan) update({ span: span || state.span, rowSpan: rowSpan || state.rowSpan });
  });
  $(id).on("plotly_doubleclick", () => update({ span: null, rowSpan: null }));
  if (id !== "heat") return $(id).on("plotly_click", ({ points }) => pick(state.group, points[0].x));
  $(id).on("plotly_click", ({ points }) => {
    const { group, step } = cellAt(points[0]);
    pick(group, step);
    reveal();
  });
  $(id).on("plotly_hover", ({ points, event }) => {
    const tip = Object.assign($("tooltip"), { textContent: cellAt(points[0]).text, hidden: false });
    tip.style.left = `${Math.max(Math.min(event.clientX + 14, innerWidth - 400), 0)}px`;
    tip.style.top = `${event.clientY + 16 + tip.offsetHeight > innerHeight ? event.clientY - 10 - tip.offsetHeight : event.clientY + 16}px`;
  });
  $(id).on("plotly_unhover", () => ($("tooltip").hidden = true));
  $(id).addEventListener("mouseleave", () => ($("tooltip").hidden = true));
}

function play(on) {
  clearInterval(player);
  player = null;
  $("play").setAttribute("aria-pressed", on);
  if (!on) return;
  const last = () => (state.signal.frames?.steps.length ?? 1) - 1;
  if (state.stop === last()) update({ stop: 0 });
  player = setInterval(() => (state.stop < last() ? update({ stop: state.stop + 1 }) : play(false)), 250);
}

function wireControls() {
  $("filter").oninput = ({ target }) => update({ filter: target.value.trim().toLowerCase() });
  $("statistic").onchange = ({ target }) => update({ map: state.signal.maps.find((map) => map.name === target.value) });
  $("view").onchange = ({ target }) => update({ view: target.value });
  $("layer").onchange = ({ target }) => pick(Number(target.value));
  $("step").oninput = ({ target }) => (play(false), update({ stop: Number(target.value) }));
  $("play").onclick = () => play(player === null);
  for (const [id, name] of [["relative", "relative"], ["tall", "tall"], ["log-y", "logShare"]]) {
    $(id).checked = state[name]; // a browser may restore them on reload
    $(id).onchange = ({ target }) => update({ [name]: target.checked });
  }
  $("filter").value = "";
  $("ranking").parentNode.onscroll = extendTable;
  const body = $("ranking").tBodies[0];
  body.onclick = ({ target }) => target.closest("tr") && (pick(Number(target.closest("tr").dataset.row)), reveal());
  body.onkeydown = (event) => {
    const line = event.target.closest("tr");
    const next = { ArrowDown: line.nextElementSibling, ArrowUp: line.previousElementSibling }[event.key];
    if (!next) return;
    event.preventDefault();
    next.querySelector("button").focus();
    pick(Number(next.dataset.row));
  };
  $("answer").onclick = async ({ target }) => {
    const { group, step, signal, statistic } = target.dataset;
    if (group === undefined) return;
    const wanted = report.signals.find((each) => each.name === signal) ?? state.signal;
    await show(wanted, { group: groupIndex.get(group) ?? state.group, step: Number(step), statistic: statistic || undefined });
    reveal();
  };
  let [width, timer] = [document.body.clientWidth, null];
  new ResizeObserver(() => {
    if (width === document.body.clientWidth) return;
    width = document.body.clientWidth;
    clearTimeout(timer);
    timer = setTimeout(() => update({}, true), 100);
  }).observe(document.body);
  matchMedia("screen and (prefers-color-scheme: dark)").onchange = () => update({}, true);
}

async function start() {
  const [library] = await Promise.all([inflate($("plotly").textContent), revive(runs)]);
  // Plotly would hand itself to a module loader, where the page is put into one that has such a loader.
  document.head.append(element("script", { textContent: `(function (define) {${new TextDecoder().decode(library)}\n}).call(window)` }));
  setOptions($("layer"), groups.map((group, index) => [index, shortenPath(group.label, 44)]));
  $("toolbar").hidden = $("layer-card").hidden = false;
  const first = groupIndex.get(report.group) ?? 0;
  const found = marks.find((mark) => mark.cause);
  if (found && runs.length > SIDE_BY_SIDE) state.view = `run ${found.run}`;
  await show(report.signals.find((signal) => signal.name === report.signal), { group: first });
  if (runs.length > 1) $("ranking").parentNode.scrollTop = 0;
  wireControls();
  document.body.dataset.ready = "";
}

start().catch((error) => {
  Object.assign($("failure"), { hidden: false, textContent: `The charts could not be drawn: ${error.message}. They need a browser from 2023 or later.` });
  throw error;
});
