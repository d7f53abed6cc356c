// Wires the controls of a sweep's page to the state and the address.

const wired = new Set();

function update(changes, everything = false) {
  const changed = Object.keys(changes).filter((name) => changes[name] !== state[name]);
  const touches = (...names) => everything || changed.some((name) => names.includes(name));
  Object.assign(state, changes);
  showFilter();
  if (touches("runSort")) (drawRuns(), runTable.toTop());
  if (touches("run")) (runTable.mark(state.run), drawFindings());
  if (touches("run", "step")) drawLosses();
  if (state.signal) {
    setSegments($("signal"), report.signals.map((signal) => [signal, signalTitle(signal)]), state.signal, async ({ name }) => go({ signal: await unpackSignal(name) }));
    if (touches("signal", "filter", "sort")) (drawEffects(), layerTable.toTop());
    else if (touches("group")) layerTable.mark(state.group);
    if (touches("signal", "filter", "group")) drawAllLayers();
    if (touches("signal", "group", "run", "step")) drawSweepLayer();
  }
  for (const id of ["loss", "final", "dots", "series", "all"].filter((id) => $(id).on && !wired.has(id))) {
    wired.add(id);
    $(id).on("plotly_click", ({ points: [point] }) => go(id === "all" ? { group: point.customdata } : { run: point.customdata ?? point.data.meta ?? null }));
  }
}

function go(changes, gesture) {
  update(changes);
  const { signal, group, run, step, filter, sort, runSort } = state;
  address.write({ signal: signal?.name, layer: groups[group]?.name, run: runs[run]?.name, step, filter, sort, runSort }, gesture);
}

async function restore(view) {
  const signal = await unpackSignal(view.signal);
  const group = groupIndex.get(view.layer) ?? signal?.effects.find((row) => !groups[row.group].total)?.group ?? 0;
  const run = runs.find((run) => run.name === view.run)?.index ?? null;
  const step = /^\d+$/.test(view.step) ? Number(view.step) : null;
  update({ signal, group, run, step, filter: (view.filter ?? "").toLowerCase(), sort: view.sort ?? "", runSort: view.runSort ?? "" }, true);
}

async function openEvidence({ group, signal, step }) {
  const isFinding = Number.isInteger(step);
  go({ signal: await unpackSignal(signal), group: groupIndex.get(group) ?? state.group, step: isFinding ? step : null, filter: "", sort: "" });
  if (!state.signal) return $("loss").scrollIntoView({ block: "nearest" });
  layerTable.mark(state.group);
  reveal(isFinding ? "series" : "dots");
}

async function prepare() {
  await revive(runs);
  setOptions($("layer"), groups.map((group, index) => [index, shortenPath(group.label, 44)]));
  for (const id of ["toolbar", "table-card", "all-card", "layer-card"]) $(id).hidden = !report.signals.length;
}

function wire() {
  handle($("layer"), "change", ({ target }) => go({ group: Number(target.value) }));
  handle($("answer"), "click", ({ target }) => "group" in target.dataset && openEvidence(target.dataset));
}

startPage({ prepare, restore, redraw: () => update({}, true), wire });
