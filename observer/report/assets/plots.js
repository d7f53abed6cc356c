// What the charts share, and the loss and learning rate.

const DASHES = ["solid", "dash", "dot", "dashdot", "longdash"];

/** Plotly reads tags and entities in any text. */
const plain = (text) => text.replace(/[&<>]/g, (sign) => ({ "&": "&amp;", "<": "&lt;", ">": "&gt;" })[sign]);
const shorten = (text, most) => ([...text].length > most ? `…${[...text].slice(1 - most).join("")}` : text);

/** A layer's path in `most` letters. Its parts are cut from the left, so that encoder and decoder stay apart. */
function shortenPath(path, most) {
  const parts = path.split(".");
  for (let at = 0; at < parts.length - 1 && [...parts.join(".")].length > most; at++) {
    if (!/\d/.test(parts[at])) parts[at] = [...parts[at]].slice(0, 3).join("");
  }
  return shorten(parts.join("."), most);
}
const ink = (run) => theme(`run-${run % report.colours}`);
const faint = (hex, alpha) => `rgba(${[1, 3, 5].map((at) => parseInt(hex.slice(at, at + 2), 16))},${alpha})`;

/** The baseline is drawn wider, so that it still shows where another run lies on it. */
function runLine(run, width = 1.5) {
  const dash = DASHES[Math.floor(run / report.colours)];
  return { color: ink(run), width: run || runs.length === 1 ? width : width + 1, dash };
}

function axis(title, more = {}) {
  return {
    title: { text: plain(title), standoff: 6, font: { size: 11.5 } },
    gridcolor: theme("grid"),
    linecolor: theme("line"),
    zeroline: false,
    automargin: true,
    exponentformat: "e",
    ...more,
  };
}

function stepAxis(more = {}) {
  const margin = Math.max((report.steps[1] - report.steps[0]) / 100, 0.5);
  const [first, last] = state.span ?? [report.steps[0] - margin, report.steps[1] + margin];
  return axis("step", { exponentformat: "none", range: [first, last], ...(last - first < 8 && { dtick: 1 }), ...more });
}

/** A log axis where the values are not negative and span much; else a linear one. */
function valueAxis(title, values, factor = 30) {
  let [least, most, negative] = [Infinity, 0, false];
  for (const value of values) {
    negative ||= value < 0;
    if (value > 0 && value < Infinity) [least, most] = [Math.min(least, value), Math.max(most, value)];
  }
  const log = !negative && most > factor * least;
  const ticks = { dtick: most < 100 * least ? "D2" : Math.ceil(Math.log10(most / least) / 5), minorloglabels: "complete" };
  return axis(title, { type: log ? "log" : "linear", fixedrange: true, ...(log && ticks) });
}

function plot(id, traces, layout) {
  const base = {
    margin: { l: 52, r: 8, t: 6, b: 34 },
    font: { family: theme("sans"), size: 11, color: theme("muted") },
    hoverlabel: { bgcolor: theme("card"), bordercolor: theme("line"), font: { color: theme("text") }, namelength: 40 },
    paper_bgcolor: "rgba(0,0,0,0)",
    plot_bgcolor: "rgba(0,0,0,0)",
    showlegend: false,
    hovermode: "x unified",
    width: $(id).clientWidth,
  };
  return Plotly.react($(id), traces, { ...base, ...layout }, { displayModeBar: false, showTips: false, doubleClick: false });
}

const rule = (step, color, dash = "solid") => ({
  type: "line", x0: step, x1: step, y0: 0, y1: 1, yref: "paper", layer: "below", line: { color, dash, width: 1 },
});

/** Lines at the findings, and at the step of the histograms. */
function moments() {
  const found = marks.filter((mark) => mark.cause).slice(0, 5).map((mark) => rule(mark.step, theme("alarm"), "dot"));
  return state.signal.frames ? [...found, rule(state.signal.frames.steps[state.stop], theme("muted"))] : found;
}

/** A run's line. Its non-finite values are crosses along the top, on the axis `BREAKS`. */
function curve(run, steps, values, more = {}) {
  const name = plain(runs[run].name);
  const broken = count(steps.length).filter((at) => values[at] !== null && !Number.isFinite(values[at]));
  const y = Array.from(values, (value) => (Number.isFinite(value) ? value : null));
  const mode = y.filter((value) => value !== null).length < 20 ? "lines+markers" : "lines";
  const line = { name, x: Array.from(steps), y, mode, marker: { size: 4 }, line: runLine(run, 1.2), hovertemplate: "%{y:.4g}", ...more };
  if (!broken.length) return [line];
  const crosses = { x: broken.map((at) => steps[at]), y: broken.map(() => 0.97), yaxis: "y2", mode: "markers+text" };
  Object.assign(crosses, { text: broken.map((_, at) => (at ? "" : "NaN, ∞")), textposition: "bottom center", textfont: { size: 10 } });
  return [line, { ...crosses, name, marker: { symbol: "x", size: 6, color: ink(run) }, hovertemplate: "NaN or infinite" }];
}
const BREAKS = { overlaying: "y", range: [0, 1], visible: false, fixedrange: true };

function drawTraining() {
  const losses = runs.filter((run) => run.loss);
  const rated = runs.filter((run) => run.rates.length);
  $("training-card").hidden = !losses.length && !rated.length;
  $("loss").parentNode.hidden = !losses.length;
  $("rate").parentNode.hidden = !rated.length;
  const layout = () => ({ height: 190, xaxis: stepAxis(), yaxis2: { ...BREAKS }, shapes: moments() });
  if (losses.length) {
    const traces = losses.flatMap((run) => curve(run.index, run.loss.steps, run.loss.values));
    plot("loss", traces, { ...layout(), yaxis: valueAxis("loss", losses.flatMap((run) => [...run.loss.values])) });
  }
  if (rated.length) {
    const traces = rated.flatMap((run) =>
      run.rates.flatMap((rate, at) =>
        curve(run.index, rate.steps, rate.values, {
          name: plain(`${run.name} ${rate.name}`),
          line: { ...runLine(run.index, 1.2), dash: DASHES[at % DASHES.length] },
        }),
      ),
    );
    // Warm-up and decay span many powers of ten in any run, so only the peaks decide on the axis.
    const peaks = rated.flatMap((run) => run.rates.map((rate) => Math.max(...rate.values.filter(Number.isFinite))));
    const title = rated.some((run) => run.moreRates) ? "rate (the first schedules)" : "rate";
    const yaxis = { ...valueAxis(title, peaks), dtick: undefined, nticks: 5 };
    plot("rate", traces, { ...layout(), yaxis: { ...yaxis, minexponent: 2 } });
  }
}
