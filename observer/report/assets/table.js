// The table of layers at the slider's step: ranked by their distance from the baseline, or for one run in model order.

const PAGE = 100; // rows added at a time
let tableRows = [];

const dash = (value, format) => (Number.isNaN(value) ? "–" : format(value));
const about = (row, text) => (row.estimated ? `≈ ${text}` : text);
const fold = (ratio) => (Number.isNaN(ratio) ? Infinity : Math.abs(Math.log(ratio)));
const figure = (label, name, help) => ({ label, help, value: (row) => row.own[name], cell: (row) => about(row, number(row.own[name])) });

function outline(row) {
  const svg = (tag, attributes) => {
    const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
    for (const name in attributes) made.setAttribute(name, attributes[name]);
    return made;
  };
  const picture = svg("svg", { width: 128, height: 20, "aria-hidden": true });
  const shown = [...new Set([0, row.run])].map((run) => [run, sharesAt(state.stop, row.group, run)]).filter(([, shares]) => shares);
  const merged = shown.map(([run, shares]) => [run, mergeBins(shares, row.own.count)]);
  const peak = Math.max(...merged.flatMap(([, shares]) => shares)) || 1;
  const visible = count(merged[0]?.[1].length ?? 0).filter((bin) => merged.some(([, shares]) => shares[bin] > peak / 40));
  for (const [run, all] of merged) {
    const shares = all.slice(Math.max(visible[0] - 1, 0), visible.at(-1) + 2);
    const width = 128 / shares.length;
    const steps = shares.map((share, bin) => `V${(20 - (19 * share) / peak).toFixed(1)}H${(bin + 1) * width}`);
    picture.append(svg("path", { d: `M0,20${steps.join("")}V20Z`, style: `fill: ${runColour(run)}; opacity: 0.62` }));
  }
  return picture;
}

function layerCell(row) {
  const found = marks.filter((mark) => mark.cause && mark.group === row.group && [0, row.run].includes(mark.run));
  const name = element("button", { type: "button", className: "link", title: groups[row.group].name }, shortenPath(groups[row.group].label, 34));
  return element("span", {}, name, ...found.slice(0, 2).map((mark) => element("span", { className: "number", title: mark.text }, `${mark.number}`)));
}

function tableColumns() {
  const { sketched, ranked } = state.signal.frames;
  const columns = [{ label: "Layer", text: true, rising: true, value: (row) => row.group, cell: layerCell }];
  const shape = { label: state.log ? "Histogram (log)" : "Histogram", text: true, cell: outline };
  const broken = { label: "NaN or ∞", value: (row) => row.own.broken, cell: (row) => element("span", { className: row.own.broken ? "alarm" : "" }, percent(row.own.broken)) };
  const ifBroken = (rows) => (rows.some((row) => row.own.broken) ? [broken] : []);
  if (runs.length === 1) {
    if (!sketched[0]) return () => [...columns, figure("Norm", "norm")];
    const zeros = { label: "Zeros", value: (row) => row.own.zeros, cell: (row) => percent(row.own.zeros) };
    const mean = state.signal.frames.unsigned ? [] : [figure("Mean", "mean")];
    return (rows) => [...columns, shape, figure("Norm", "norm"), figure("RMS", "rms"), ...mean, zeros, ...ifBroken(rows)];
  }
  if (runs.length > 2) {
    const cell = (row) => element("span", { title: runs[row.run].name }, swatch(runColour(row.run)), shorten(runs[row.run].name, 18));
    columns.push({ label: "Run", text: true, rising: true, value: (row) => row.run, cell });
  }
  const ratio = (label) => ({
    label,
    help: "The run's over the baseline's",
    leads: !ranked,
    value: (row) => fold(row.own.ratio),
    cell: (row) => about(row, number(row.own.ratio)) + (Number.isFinite(row.own.ratio) ? "×" : ""),
  });
  if (!ranked) {
    const base = { label: "Baseline's norm", value: (row) => row.base.norm, cell: (row) => about(row.base, number(row.base.norm)) };
    return () => [...columns, base, figure("Norm", "norm"), ratio("Norm ratio")];
  }
  const bar = (share) => element("span", { className: "bar" }, element("i", { style: `width: ${100 * share}%` }));
  const change = (row) => row.own.zeros - row.base.zeros;
  return (rows) => [
    ...columns,
    shape,
    {
      label: "KS distance",
      help: "Kolmogorov-Smirnov: the largest gap between the two distribution functions. 0 is the same, 1 is no overlap.",
      leads: true,
      value: (row) => row.own.ks,
      cell: (row) => element("span", {}, bar(row.own.ks), about(row, row.own.ks.toFixed(3))),
    },
    {
      label: "Wasserstein",
      help: "Between the magnitudes, in octaves: 1 is a factor of two",
      value: (row) => row.own.wasserstein,
      cell: (row) => dash(row.own.wasserstein, (value) => value.toFixed(2)),
    },
    ratio("RMS ratio"),
    {
      label: "Zeros",
      help: "The share of exact zeros in the baseline, and in the run",
      value: (row) => Math.abs(change(row)),
      cell: (row) => dash(change(row), (gap) => (gap ? `${percent(row.base.zeros)} → ${percent(row.own.zeros)}` : percent(row.own.zeros))),
    },
    ...ifBroken(rows),
  ];
}

/** The rows in their order, the columns, and the layers that only some runs have. */
function ranking() {
  const [rows, partial] = [[], []];
  for (const group of count(groups.length).filter(matches)) {
    const all = runs.map((run) => figuresAt(state.stop, group, run.index));
    const here = runs.filter((run) => state.signal.frames.used[run.index][state.stop] !== null);
    if (all.some(Boolean) && here.some((run) => !all[run.index])) partial.push(group);
    all.forEach((own, run) => {
      if (own && all[0] && (run || runs.length === 1)) rows.push({ group, run, own, base: all[0], estimated: own.estimated || all[0].estimated });
    });
  }
  const columns = tableColumns()(rows);
  const asked = columns.find((column) => column.label === state.sort?.label);
  const key = asked ?? columns.find((column) => column.leads) ?? columns[0];
  const rising = asked ? state.sort.rising : Boolean(key.rising);
  const order = (a, b) => (Number.isNaN(a) || Number.isNaN(b) ? Number.isNaN(b) - Number.isNaN(a) : (a > b) - (a < b));
  rows.sort(
    (a, b) =>
      (rising ? 1 : -1) * order(key.value(a), key.value(b)) ||
      groups[a.group].total - groups[b.group].total ||
      order(b.own.wasserstein, a.own.wasserstein),
  );
  return { rows, columns, key, rising, partial };
}

function drawTable() {
  const frames = state.signal.frames;
  $("table-card").hidden = !frames;
  if (!frames) return;
  const { rows, columns, key, rising, partial } = ranking();
  const heads = columns.map((column) => {
    const head = element("th", { className: column.text ? "text" : "", scope: "col", title: column.help ?? "" }, column.label);
    if (!column.value) return head;
    const onclick = () => update({ sort: { label: column.label, rising: column === key ? !rising : Boolean(column.rising) } });
    head.replaceChildren(element("button", { type: "button", onclick }, column.label));
    if (column === key) head.setAttribute("aria-sort", rising ? "ascending" : "descending");
    return head;
  });
  $("ranking").tHead.replaceChildren(element("tr", {}, ...heads));
  const make = (row) => {
    const cells = columns.map((column) => element("td", { className: column.text ? "text" : "" }, column.cell(row)));
    const line = element("tr", { className: row.group === state.group ? "picked" : "" }, ...cells);
    line.dataset.row = row.group;
    return line;
  };
  tableRows = rows.map((row) => ({ group: row.group, make: () => make(row) }));
  const body = $("ranking").tBodies[0];
  body.replaceChildren(...tableRows.slice(0, Math.max(PAGE, body.rows.length)).map((row) => row.make()));

  $("table-title").textContent = runs.length > 1 ? "What differs most" : "Layers";
  $("table-note").textContent = `${state.signal.title} at step ${frames.steps[state.stop]}`;
  const names = partial.slice(0, 12).map((group) => groups[group].label).join(", ");
  const lacking = runs.filter((run) => frames.used[run.index][state.stop] === null).map((run) => run.name);
  $("table-foot").textContent = [
    !rows.length && state.filter && "No layer in the table matches the filter.",
    lacking.length && `Nothing at this step from ${lacking.join(", ")}.`,
    partial.length && `Only in some runs: ${names}${partial.length > 12 ? ` and ${partial.length - 12} more` : ""}.`,
    rows.some((row) => row.estimated) && "≈ marks an estimate, from a sample or from coarser bins.",
  ].filter(Boolean).join(" ");
}

function extendTable() {
  const [holder, body] = [$("ranking").parentNode, $("ranking").tBodies[0]];
  if (holder.scrollTop + 2 * holder.clientHeight < holder.scrollHeight) return;
  body.append(...tableRows.slice(body.rows.length, body.rows.length + PAGE).map((row) => row.make()));
}

/** Bring the picked layer's row into the table's window, without scrolling the page. */
function scrollTable() {
  const [holder, body] = [$("ranking").parentNode, $("ranking").tBodies[0]];
  const at = tableRows.findIndex((row) => row.group === state.group);
  if (at < 0) return;
  body.append(...tableRows.slice(body.rows.length, at + 10).map((row) => row.make()));
  const lines = [...body.rows].filter((line) => Number(line.dataset.row) === state.group);
  const head = $("ranking").tHead.offsetHeight;
  const inView = (line) => line.offsetTop - head >= holder.scrollTop - 20 && line.offsetTop <= holder.scrollTop + holder.clientHeight - 8;
  if (!lines.some(inView)) holder.scrollTop = lines[0].offsetTop - head - 2 * lines[0].offsetHeight;
}

function markTable() {
  scrollTable();
  for (const line of $("ranking").tBodies[0].rows) line.classList.toggle("picked", Number(line.dataset.row) === state.group);
}
