// The picked layer: its histograms in all runs, its quantiles over time, and its row of the heat map.

const hasSketches = () => Boolean(state.signal.frames?.sketched.some(Boolean));
const valueTitle = () => (state.log || state.signal.frames.unsigned ? `|${state.signal.title}|` : state.signal.title);

function endsAt(stop) {
  const at = 2 * (stop * groups.length + state.group);
  return [...state.signal.frames[state.log ? "log" : "linear"].ends.subarray(at, at + 2)];
}

/** One axis for all steps, so that moving the slider shows the drift; unless that would leave the histogram tiny. */
function steadyRange([low, high]) {
  const drawn = count(state.signal.frames.steps.length).filter((stop) => runs.some((run) => sharesAt(stop, state.group, run.index)?.some(Boolean)));
  const all = drawn.map(endsAt);
  const [least, most] = [Math.min(low, ...all.map((ends) => ends[0])), Math.max(high, ...all.map((ends) => ends[1]))];
  return most - least <= 2 * (high - low) ? [least, most] : [low, high];
}

function drawHistogram(all) {
  const [low, high] = endsAt(state.stop);
  const size = Math.min(...all.filter((own) => own?.count).map((own) => own.count));
  const bins = runs.map((run) => sharesAt(state.stop, state.group, run.index)).map((shares) => shares && mergeBins(shares, size));
  const drawn = runs.filter((run) => bins[run.index]?.some(Boolean));
  const floor = Math.min(...drawn.flatMap((run) => bins[run.index].filter(Boolean)), 0.01) / 2;
  const traces = drawn.flatMap(({ index, name }) => {
    const shares = bins[index];
    const x = (bin) => (state.log ? 10 ** (low + (bin * (high - low)) / shares.length) : low + (bin * (high - low)) / shares.length);
    const y = [0, ...shares, 0].map((share) => (state.logShare ? Math.max(share, floor / 10) : share));
    const fill = { fill: "tozeroy", fillcolor: faint(ink(index), drawn.length > 3 ? 0.08 : 0.28) };
    const edges = [0, ...count(shares.length + 1)].map(x);
    return [
      { x: edges, y, mode: "lines", line: { ...runLine(index), shape: "hv" }, hoverinfo: "skip", ...fill },
      { name: plain(name), x: shares.map((_, bin) => x(bin + 0.5)), y: shares, mode: "markers", marker: { color: ink(index), size: 0.1 }, hovertemplate: "%{y:.3~p}" },
    ];
  });
  const apart = [["zeros", "zero"], ["broken", "NaN, ∞"]].filter(([name]) => all.some((own) => own?.[name] > 0));
  const peak = Math.max(...drawn.flatMap((run) => bins[run.index]), 0) || 1;
  const shareRange = state.logShare ? [Math.log10(floor), Math.log10(2 * peak)] : [0, 1.05 * peak];
  const range = steadyRange([low, high]);
  const ticks = state.log && range[1] - range[0] > 2 ? { dtick: Math.ceil((range[1] - range[0]) / 6), minexponent: 2 } : { nticks: 6, minorloglabels: "complete" };
  const layout = {
    height: 270,
    xaxis: axis(valueTitle(), { type: state.log ? "log" : "linear", range, ...ticks, hoverformat: ".3~g", fixedrange: true, domain: [0, apart.length ? 0.95 - 0.13 * apart.length : 1], showticklabels: drawn.length > 0 }),
    yaxis: axis("share of values", { type: state.logShare ? "log" : "linear", range: shareRange, tickformat: ".2~p", fixedrange: true, ...(state.logShare && { dtick: 1 }) }),
  };
  if (!drawn.length) {
    const text = all.some((own) => own?.count) ? "No finite, non-zero values" : "No histogram of this layer at this step";
    layout.annotations = [{ text, xref: "x domain", yref: "paper", x: 0.5, y: 0.5, showarrow: false, font: { size: 13 } }];
    traces.push({ x: [], y: [] });
  }
  if (apart.length) {
    const highest = Math.max(...all.flatMap((own) => apart.map(([name]) => own?.[name] || 0)));
    layout.xaxis2 = axis("", { domain: [1 - 0.13 * apart.length, 1], type: "category", anchor: "y2", fixedrange: true, showgrid: false });
    layout.yaxis2 = axis("", { anchor: "x2", side: "right", range: [0, Math.min(1, Math.max(0.1, 1.5 * highest))], tickformat: ".0%", nticks: 5, fixedrange: true, showgrid: false });
    for (const { index, name } of runs.filter((run) => all[run.index]?.count)) {
      const y = apart.map(([field]) => all[index][field]);
      traces.push({ type: "bar", name: plain(name), x: apart.map(([, label]) => label), y, xaxis: "x2", yaxis: "y2", marker: { color: ink(index) }, hovertemplate: "%{y:.3~p}" });
    }
  }
  plot("histogram", traces, layout);
}

function drawFigures(all) {
  const step = state.signal.frames.steps[state.stop];
  const columns = [
    all.some((own) => own && own.step !== step) && ["Step", (own) => `${own.step}`],
    ["RMS", (own) => about(own, number(own.rms))],
    !state.signal.frames.unsigned && ["Mean", (own) => number(own.mean)],
    ["Min", (own) => dash(own.min, number)],
    ["Max", (own) => dash(own.max, number)],
    ["Zeros", (own) => percent(own.zeros)],
  ].filter(Boolean);
  const head = ["Run", ...columns.map(([label]) => label)].map((label, at) => element("th", { className: at ? "" : "text", scope: "col" }, label));
  $("figures").tHead.replaceChildren(element("tr", {}, ...head));
  const cells = (own) => (own?.count ? columns.map(([, text]) => element("td", {}, text(own))) : [element("td", { colSpan: columns.length, className: "muted" }, "no histogram")]);
  $("figures").tBodies[0].replaceChildren(...all.map((own, run) => element("tr", {}, runCell(run), ...cells(own))));
}

function histogramNote(all) {
  const frames = state.signal.frames;
  const names = (test) => runs.filter((run) => all[run.index]?.count && test(all[run.index], run)).map((run) => run.name).join(", ");
  const [low, high] = endsAt(state.stop);
  const nearby = names((own) => own.step !== frames.steps[state.stop]);
  const rough = names((own) => own.estimated);
  const clipped = names((_, run) => run.clipped && state.signal.name === "gradient");
  const width = state.log ? high - low : Math.log10(Math.max(high / low, low / high));
  return [
    nearby && `The nearest snapshot is shown for ${nearby}.`,
    rough && `Estimated in ${rough}, from a sample or from coarser bins.`,
    frames.unsigned && "These are magnitudes: the signs were not logged.",
    clipped && `Read after clipping in ${clipped}.`,
    width < 0.1 && all.some((own) => own?.min < own?.max) && "The values lie close together; the shape is known only to 3% of their size.",
    frames.available > frames.steps.length && `The slider has ${frames.steps.length} of ${frames.available.toLocaleString("en")} snapshots.`,
  ].filter(Boolean).join(" ");
}

function drawBands() {
  const frames = state.signal.frames;
  const quantiles = frames[state.log ? "log" : "linear"].quantiles;
  const traces = runs.flatMap(({ index, name }) => {
    const used = frames.used[index];
    const level = (stop, at) => quantiles[place(stop, state.group, index) * QUANTILE_COUNT + at];
    const stops = count(used.length).filter((stop) => used[stop] !== null && used[stop] !== used[stop - 1] && !Number.isNaN(level(stop, 2)));
    const x = stops.map((stop) => used[stop]);
    const line = (at) => stops.map((stop) => level(stop, at));
    const band = (from, to, alpha) => ({
      x: [...x, ...x.toReversed()], y: [...line(from), ...line(to).reverse()], mode: "lines", line: { width: 0 }, fill: "toself", fillcolor: faint(ink(index), alpha / Math.max(1, runs.length / 3)), hoverinfo: "skip",
    });
    const text = stops.map((stop) => `${number(level(stop, 2))} (${number(level(stop, 0))} to ${number(level(stop, 4))})`);
    return [band(0, 4, 0.13), band(1, 3, 0.22), { name: plain(name), x, y: line(2), text, mode: x.length < 20 ? "lines+markers" : "lines", marker: { size: 4 }, line: runLine(index), hovertemplate: "%{text}" }];
  });
  const yaxis = valueAxis(valueTitle(), traces.flatMap((trace) => trace.y), state.log ? 10 : Infinity);
  plot("bands", traces, { height: 185, xaxis: stepAxis(), yaxis, shapes: moments() });
}

function drawSeries() {
  $("series-part").hidden = !state.map;
  if (!state.map) return;
  let estimated = false;
  const traces = state.map.runs.flatMap((grid, run) => {
    if (!grid) return [];
    const [cells, values] = [gridRow(grid, "cells", state.group), gridRow(grid, "values", state.group)];
    const kept = count(cells.length).filter((at) => cells[at] !== Cell.ABSENT && cells[at] !== Cell.SKIPPED);
    estimated ||= cells.includes(Cell.ESTIMATED);
    return curve(run, kept.map((at) => Math.floor((grid.first[at] + grid.last[at]) / 2)), kept.map((at) => values[at]));
  });
  const widest = Math.max(...state.map.runs.filter(Boolean).map((grid) => Math.max(...grid.first.map((step, at) => grid.last[at] - step + 1))));
  const asides = [estimated && "estimated", widest > 1 && `the largest of every ${widest} steps`].filter(Boolean);
  $("series-title").replaceChildren(`${signalTitle(state.signal)} ${state.map.title} `, element("span", { className: "muted" }, asides.join(", ")));
  const values = traces.filter((trace) => !trace.yaxis).flatMap((trace) => trace.y);
  const yaxis = state.map.share ? axis("share", { tickformat: ".2~p", fixedrange: true }) : valueAxis(state.map.title, values, state.map.distance ? Infinity : 30);
  plot("series", traces, { height: 185, xaxis: stepAxis(), yaxis, yaxis2: { ...BREAKS }, shapes: moments() });
}

function drawLayer() {
  const frames = state.signal.frames;
  $("layer").value = state.group;
  $("layer").title = groups[state.group].name;
  $("layer-facts").textContent = groups[state.group].facts;
  $("distribution").hidden = !hasSketches();
  $("no-distribution").hidden = hasSketches();
  $("no-distribution").textContent = `No ${state.signal.title} histograms were recorded.`;
  if (hasSketches()) {
    const all = runs.map((run) => figuresAt(state.stop, state.group, run.index));
    $("histogram-title").textContent = `${signalTitle(state.signal)} distribution`;
    setSegments($("x-scale"), [[true, "Log"], [false, "Linear"]], state.log, (log) => update({ log }));
    Object.assign($("step"), { max: frames.steps.length - 1, value: state.stop, disabled: frames.steps.length < 2 });
    $("play").disabled = frames.steps.length < 2;
    $("step-label").textContent = `step ${frames.steps[state.stop]}`;
    $("step").setAttribute("aria-valuetext", $("step-label").textContent);
    drawHistogram(all);
    drawFigures(all);
    $("histogram-note").textContent = histogramNote(all);
    drawBands();
  }
  drawSeries();
}
