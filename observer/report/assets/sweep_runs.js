// The runs of a sweep: their table, their findings and their losses. A run has the colour of its setting.

const { settings } = report;
const runs = report.runs.map((run, index) => Object.assign(run, { index, key: index }));
const state = { signal: null, group: 0, run: null, step: null, filter: "", sort: "", runSort: "" };

const isLogAxis = settings.every((setting) => setting.number > 0);
const settingX = (setting) => (isLogAxis ? settings[setting].number : setting);
const settingName = (setting) => `${report.by} = ${settings[setting].text}`;
const result = (run, name) => (run.results[name] === null ? null : Number(run.results[name].replace("inf", "Infinity")));

function settingAxis() {
  const ticks = count(settings.length).filter((at) => at % Math.ceil(settings.length / 6) === 0);
  const ticktext = ticks.map((at) => plain(settings[at].text.length > 8 && isLogAxis ? `${Number(settings[at].number.toPrecision(3))}` : shorten(settings[at].text, 16)));
  return axis(report.by, { type: isLogAxis ? "log" : "linear", tickvals: ticks.map(settingX), ticktext, fixedrange: true });
}

/** A dot for each run, at its setting. The picked run's is larger. */
function runDots(value) {
  return count(settings.length).map((setting) => {
    const shown = runs.filter((run) => run.setting === setting && Number.isFinite(value(run)));
    const marker = { color: ink(setting), size: shown.map((run) => (run.index === state.run ? 13 : 7)), opacity: 0.8, line: { width: 0 } };
    return { legendgroup: plain(settingName(setting)), x: shown.map(() => settingX(setting)), y: shown.map(value), text: shown.map((run) => plain(run.short)), customdata: shown.map((run) => run.index), mode: "markers", marker, hovertemplate: "%{text}: %{y:.4g}<extra></extra>" };
  });
}

/** A line for each run that has `series(run)`. If a run is picked, it is on top and the others fade. */
function runCurves(series) {
  return runs.toSorted((a, b) => (a.index === state.run) - (b.index === state.run)).flatMap((run) => {
    const [steps, values] = series(run) ?? [[]];
    if (!steps.length) return [];
    const isFaded = state.run !== null && run.index !== state.run;
    const line = { color: faint(ink(run.setting), isFaded ? 0.18 : runs.length > 12 && state.run === null ? 0.6 : 1), width: run.index === state.run ? 2.2 : 1 };
    if (steps.length < 20) line.dash = "dot"; // nothing is known of the steps between so few
    return curve(run.short, line, steps, values, { legendgroup: plain(settingName(run.setting)), meta: run.index, hovertemplate: "step %{x}: %{y:.4g}" });
  });
}

const overTime = (height, yaxis) => ({
  height, hovermode: "closest", yaxis, yaxis2: { ...BREAKS }, xaxis: axis("step", { exponentformat: "none", fixedrange: true }),
  shapes: state.step === null ? [] : [rule(state.step, theme("alarm"), "dot")],
});

function drawLosses() {
  $("training-card").hidden = !runs.some((run) => run.loss.steps.length);
  if ($("training-card").hidden) return;
  // Runs that blew up would flatten all the others, so the axis ends at three times the usual starting loss.
  const starts = runs.map((run) => run.loss.values[0]).filter(Number.isFinite).sort((a, b) => a - b);
  const all = runs.flatMap((run) => [...run.loss.values]).filter(Number.isFinite);
  const [lowest, ceiling] = [all.reduce((a, b) => Math.min(a, b), Infinity), 3 * starts[starts.length >> 1]];
  const isCut = lowest > 0 && largest(all) > ceiling && !(state.run !== null && largest([...runs[state.run].loss.values]) > ceiling);
  const yaxis = isCut ? axis("loss (cut above)", { type: "log", range: [Math.log10(0.9 * lowest), Math.log10(ceiling)], fixedrange: true, minorloglabels: "complete", dtick: ceiling < 100 * lowest ? "D2" : undefined }) : valueAxis("loss", all);
  plot("loss", "Loss", runCurves((run) => [run.loss.steps, run.loss.values]), overTime(170, yaxis));
  const late = runs.map((run) => result(run, "late_loss"));
  const broken = late.filter((loss) => loss !== null && !Number.isFinite(loss)).length;
  const layout = { height: 170, hovermode: "closest", xaxis: settingAxis(), yaxis: valueAxis(broken ? `loss (${broken} not finite)` : "loss", late, 10) };
  plot("final", `Mean loss of the last tenth of the steps, by ${report.by}`, runDots((run) => late[run.index]), layout);
}

const runTable = new Table("runs", {
  onPick: (run, clicked) => go({ run: clicked && run.index === state.run ? null : run.index, step: null }, !clicked && "arrows"),
  onSort: (runSort) => go({ runSort }),
});

function drawRuns() {
  const setting = (key, at) => ({
    label: key,
    rising: true,
    leads: !at,
    text: runs.some((run) => Number.isNaN(Number(run.config[at]))),
    value: (run) => (!at ? run.setting : Number.isNaN(Number(run.config[at])) ? run.config[at] : Number(run.config[at])),
    cell: (run) => element("span", { title: run.config[at] }, shorten(run.config[at], 24)),
  });
  const measure = (label, name, help, unit = "") => ({
    label, help, rising: ["final_loss", "late_loss"].includes(name), nanIsLargest: true,
    value: (run) => result(run, name) ?? -Infinity,
    cell: (run) => (result(run, name) === null ? "–" : number(result(run, name)) + (Number.isFinite(result(run, name)) ? unit : "")),
  });
  const serious = (run) => run.findings.filter((finding) => finding.severity !== "note");
  const findings = (run) => element("span", { className: serious(run).length ? "alarm" : "muted" }, run.findings.length ? run.findings[0].title + (run.findings.length > 1 ? ` +${run.findings.length - 1}` : "") : "");
  const [by, ...others] = report.keys.map(setting);
  const columns = [
    { label: "Run", text: true, rising: true, value: (run) => run.name, cell: (run) => element("span", {}, swatch(runColour(run.setting)), nameButton(run.name, shorten(run.short, 24))) },
    by,
    measure("Final loss", "final_loss", "The loss of the last step"),
    measure("Late loss", "late_loss", "The mean loss of the last tenth of the steps"),
    { label: "Findings", text: true, value: (run) => serious(run).length, cell: findings },
    measure("Gradient spike", "gradient_spike", "The largest total gradient norm over the median of the steps before it", "×"),
    measure("Loss spike", "loss_spike", "The largest loss over the median of the steps before it", "×"),
    measure("Update ratio", "largest_update_ratio", "The largest norm of the whole update over that of the weights"),
    ...others.slice(0, 12),
  ];
  runTable.draw(runs, columns, { sort: state.runSort, picked: state.run });
}

function drawFindings() {
  const cards = (runs[state.run]?.findings ?? []).map((finding, at) => {
    const link = clickable({ className: "link" }, finding.group, () => openEvidence(finding));
    const where = element("p", {}, element("strong", {}, finding.title), " in ", link, ` at step ${finding.step}`, element("span", { className: "badge" }, finding.severity));
    return element("li", { className: `finding ${finding.severity}` }, element("span", { className: `number ${finding.severity}` }, `${at + 1}`), element("div", {}, where, element("p", {}, finding.message)));
  });
  $("findings").replaceChildren(...cards);
}
