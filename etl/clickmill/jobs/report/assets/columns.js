// The sections on columns: their table and charts, their pairs, and the vocabulary planner.

function columnsSection({ stats }) {
  const columns = Object.entries(stats.columns).map(([name, column]) => ({ name, ...column }));
  const hasLabels = stats.clicks !== null;
  const rows = new Map();
  let shown = columns.reduce((a, b) => (b.mutual_information > a.mutual_information ? b : a));

  const histogram = chart(260, () => histogramOf(shown));
  const rates = hasLabels && chart(260, () => clickRatesOf(shown, stats));
  const { select, label } = picker("Column", columns.map(({ name }) => [name, name]), show);

  function show(name, draw = true) {
    rows.get(shown.name).classList.remove("chosen");
    shown = columns.find((column) => column.name === name);
    rows.get(name).classList.add("chosen");
    select.value = name;
    if (draw) [histogram, rates].forEach((box) => box && box.draw());
  }

  const signal = [
    ["Information value", (c) => c.information_value, fixed(4)],
    ["Mutual information", (c) => c.mutual_information, fixed(5)],
  ];
  const table = sortableTable(columns, [
    ["Column", (c) => c.name],
    ...(hasLabels ? signal : []),
    ["Missing", (c) => c.nulls / stats.rows, percent(1)],
    ["Distinct", (c) => c.distinct, whole],
    ["Seen once", (c) => c.singletons, whole],
    ["For 90%", (c) => c.coverage["0.9"], whole],
    ["Entropy", (c) => c.entropy, fixed(2)],
    ["Zero", (c) => c.zero_share, percent(1)],
    ["Median", (c) => c.quantiles?.["0.5"], brief],
    ["Max", (c) => c.max, brief],
  ], (row, { name }) => {
    rows.set(name, row);
    row.onclick = () => show(name);
  });
  table.classList.add("pickable");
  show(shown.name, false);
  return [
    note("Exact, over all rows. Click a heading to sort, and a row for its charts. Entropy and "
      + "mutual information are in bits. “For 90%” is how many values cover 90% of the rows."),
    label,
    pair(titled("Histogram", histogram), rates && titled("Click rate, with 95% intervals", rates)),
    table,
  ];
}

function histogramOf(column) {
  const range = ({ from, to }) => (from === to ? brief(to) : `${brief(from)} to ${brief(to)}`);
  const names = column.histogram.map(range);
  const what = column.quantiles ? "value" : "times that a value occurs";
  return {
    traces: [{
      type: "bar", y: column.histogram.map((bin) => bin.rows), hovertext: names,
      hoverinfo: "text+y", marker: { color: colour("accent") },
    }],
    x: { ...namedAxis(names, 12), ...axisTitle(`${column.name}: ${what}`) },
    y: axisTitle("rows"),
  };
}

function clickRatesOf(column, stats) {
  const { by_quantile: quantiles, by_value: values, missing } = column.click_rates;
  const named = quantiles?.map((bin) => ({ ...bin, name: `≤ ${brief(bin.to)}` }))
    ?? values.map((bin) => ({ ...bin, name: bin.value }));
  const series = [[named, "accent"], [missing.rows ? [{ ...missing, name: "missing" }] : [], "warm"]];
  const traces = series.map(([bins, ink], index) => ({
    x: bins.map((_, at) => at + index * named.length),
    y: bins.map((bin) => bin.rate),
    mode: quantiles ? "lines+markers" : "markers",
    marker: { color: colour(ink) },
    hovertext: bins.map((bin) => `${bin.name}: ${percent(2)(bin.rate)} of ${counted(bin.rows, "row")}`),
    hoverinfo: "text",
    error_y: {
      array: bins.map((bin) => bin.high - bin.rate), arrayminus: bins.map((bin) => bin.rate - bin.low),
      color: colour(ink), thickness: 1, width: 2,
    },
  }));
  const days = Object.values(stats.days).filter((day) => day.clicks !== null);
  const overall = stats.clicks / days.reduce((sum, day) => sum + day.rows, 0);
  const names = series.flatMap(([bins]) => bins.map((bin) => bin.name));
  return {
    traces,
    x: { ...namedAxis(names), ...axisTitle(`${column.name}: ${quantiles ? "deciles" : "commonest values"}`) },
    y: { tickformat: ".1%", rangemode: "tozero" },
    shapes: [{ type: "line", xref: "paper", x0: 0, x1: 1, y0: overall, y1: overall,
      line: { color: colour("faint"), dash: "dot", width: 1 } }],
  };
}

function pairsSection({ stats }) {
  const { correlations, missing_together: groups } = stats;
  if (!groups) return null;
  const map = correlations && chart(380, () => ({
    traces: [{
      type: "heatmap", x: correlations.columns, y: correlations.columns, z: correlations.matrix,
      zmin: -1, zmax: 1, xgap: 1, ygap: 1, hovertemplate: "%{x}, %{y}: %{z:.2f}<extra></extra>",
      colorscale: [[0, colour("warm")], [0.5, colour("page")], [1, colour("accent")]],
      colorbar: { thickness: 10, outlinewidth: 0 },
    }],
    x: { showgrid: false, dtick: 1 },
    y: { showgrid: false, dtick: 1, autorange: "reversed" },
  }));
  const table = sortableTable(groups, [
    ["Columns", (group) => group.columns.join(", ")],
    ["Rows", (group) => group.rows / stats.rows, percent(1)],
    ["In the same rows", (group) => (group.exactly ? "exactly" : "99% or more")],
  ]);
  return [pair(
    map && titled("Correlations of the normalized dense columns", map),
    titled("Missing together", groups.length ? table : note("No two columns are.")),
  )];
}

function vocabularySection({ stats }) {
  const { plans, budget, embedding_dim: width } = stats.vocabulary;
  // Only a dense column has a share of zeros.
  const categories = Object.values(stats.columns).filter((c) => !("zero_share" in c)).length;
  const fitting = budget?.plan
    ? `--min-count ${budget.plan.min_count} is the least that fits ${bytes(budget.bytes)}.`
    : budget && `No --min-count fits ${bytes(budget.bytes)}.`;
  const cost = chart(330, () => ({
    traces: [curve(plans.map((p) => p.embedding_bytes), plans.map((p) => p.covered_share), {
      mode: "lines+markers+text", text: plans.map((p) => p.min_count), textposition: "top left",
      hoverinfo: "x+y", cliponaxis: false,
    })],
    x: { type: "log", exponentformat: "SI", ...axisTitle("bytes of embeddings, by --min-count") },
    y: { tickformat: ".0%", ...axisTitle("cells covered") },
    margin: { l: 10, r: 10, t: 24, b: 10 },
  }));
  const table = sortableTable(plans, [
    ["--min-count", (plan) => plan.min_count, whole],
    ["Ids", (plan) => plan.ids, whole],
    ["Cells covered", (plan) => plan.covered_share, percent(1)],
    ["Embeddings", (plan) => plan.embedding_bytes, bytes],
  ]);
  const scope = `For all ${categories} columns, with ${width} float32 for each id. `;
  return [note(scope, fitting), pair(cost, table)];
}
