// The maps of heads by layer and of experts by layer, at the snapshot nearest to the page's step.

function drawParts() {
  $("parts-card").hidden = !report.parts.length;
  if (!report.parts.length) return;
  const map = report.parts.find((map) => map.name === state.parts) ?? report.parts[0];
  const having = runs.filter((run) => map.runs[run.index]);
  const run = having.find((run) => String(run.index) === state.partsRun) ?? having[0];
  const { layers, width, steps, sampled, values } = map.runs[run.index];
  const stop = state.step === null ? steps.length - 1 : nearest(steps, state.step);
  setOptions($("parts-figure"), report.parts.map(({ name, part, title }) => [name, `${capital(part)}s: ${title}`]), map.name);
  setOptions($("parts-run"), having.map((run) => [run.index, run.name]), run.index);
  $("parts-run").hidden = runs.length === 1;
  Object.assign($("parts-step"), { max: steps.length - 1, value: stop, disabled: steps.length < 2 });
  handle($("parts-step"), "input", ({ target }) => go({ step: steps[Number(target.value)] }, "slider"));
  $("parts-label").textContent = `step ${steps[stop]}${sampled[stop] ? ", from a sample" : ""}`;
  $("parts-title").textContent = `${capital(map.part)}s by layer`;

  // All snapshots share one scale, so that growth shows as the slider moves.
  const finite = values.filter(Number.isFinite);
  const [low, high] = [finite.reduce((a, b) => Math.min(a, b), 0), largest(finite) || 1];
  const isLog = map.name.endsWith("max_logit") && high > 100;
  const scale = (value) => (!Number.isFinite(value) ? null : isLog ? Math.log10(Math.max(value, 1)) : value);
  const grid = layers.map((_, row) => Array.from(values.subarray((stop * layers.length + row) * width).subarray(0, width)));
  const ticks = isLog ? count(Math.floor(Math.log10(high)) + 1) : count(5).map((at) => low + (at * (high - low)) / 4);
  const trace = {
    type: "heatmap",
    z: grid.map((row) => row.map(scale)),
    text: grid.map((row, at) => row.map((value, part) => `${plain(layers[at])}, ${map.part} ${part}: ${number(value)}`)),
    hovertemplate: "%{text}<extra></extra>",
    hoverongaps: false,
    zmin: scale(low),
    zmax: scale(high),
    colorscale: "Viridis",
    colorbar: { thickness: 10, outlinewidth: 0, ypad: 0, tickvals: ticks, ticktext: ticks.map((tick) => number(isLog ? 10 ** tick : tick)) },
    ...(width <= 64 && layers.length <= 40 && { xgap: 1, ygap: 1 }),
  };
  const labelled = count(layers.length).filter((row) => row % Math.ceil(layers.length / 40) === 0);
  const names = { tickvals: labelled, ticktext: labelled.map((row) => plain(shortenPath(layers[row], 32))) };
  plot("parts", `${capital(map.title)} of each ${map.part} in ${run.name}, step ${steps[stop]}`, [trace], {
    height: 50 + Math.min(Math.max(18 * layers.length, 100), 640),
    hovermode: "closest",
    xaxis: axis(map.part, { fixedrange: true, showgrid: false, dtick: Math.ceil(width / 16) }),
    yaxis: axis("", { fixedrange: true, showgrid: false, autorange: "reversed", ...names }),
  });
}

function wireParts() {
  handle($("parts-figure"), "change", ({ target }) => go({ parts: target.value }));
  handle($("parts-run"), "change", ({ target }) => go({ partsRun: target.value }));
}
