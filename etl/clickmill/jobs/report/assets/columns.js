// This file builds the three sections on columns: their table and charts, pairs of columns, and the
// vocabulary planner.

function columnsSection({ stats }) {
  const columns = Object.entries(stats.columns).map(([name, column]) => ({ name, ...column }));
  const hasLabels = stats.clicks !== null;
  const rowsByName = new Map();
  // The charts start with the column that tells most about the label.
  let selected = columns.reduce((best, column) =>
    (column.mutual_information > best.mutual_information ? column : best));

  const histogram = chart(260, () => histogramChart(selected));
  const clickRates = hasLabels ? chart(260, () => clickRateChart(selected, stats)) : null;
  const { select, label } = dropdown("Column", columns.map(({ name }) => [name, name]), selectAndDraw);

  function selectColumn(name) {
    rowsByName.get(selected.name).classList.remove("selected");
    selected = columns.find((column) => column.name === name);
    rowsByName.get(name).classList.add("selected");
    select.value = name;
  }

  function selectAndDraw(name) {
    selectColumn(name);
    histogram.draw();
    clickRates?.draw();
  }

  const labelFields = [
    ["Information value", (column) => column.information_value, fixed(4)],
    ["Mutual information", (column) => column.mutual_information, fixed(5)],
  ];
  const table = sortableTable(columns, [
    ["Column", (column) => column.name],
    ...(hasLabels ? labelFields : []),
    ["Missing", (column) => column.nulls / stats.rows, percent(1)],
    ["Distinct", (column) => column.distinct, integer],
    ["Seen once", (column) => column.singletons, integer],
    ["90% coverage", (column) => column.coverage["0.9"], integer],
    ["Entropy", (column) => column.entropy, fixed(2)],
    ["Zeros", (column) => column.zero_share, percent(1)],
    ["Median", (column) => column.quantiles?.["0.5"], compact],
    ["Max", (column) => column.max, compact],
  ], (row, { name }) => {
    rowsByName.set(name, row);
    row.onclick = () => selectAndDraw(name);
  });
  table.classList.add("selectable");
  selectColumn(selected.name);
  return [
    note("These statistics are exact, over all rows. Click a heading to sort the table, or a row to see its "
      + "charts. Entropy and mutual information are in bits. “90% coverage” is the number of values that "
      + "cover 90% of the cells that are not missing."),
    label,
    pair(
      titled("Histogram", histogram),
      clickRates ? titled("Click rate, with 95% confidence intervals", clickRates) : null,
    ),
    table,
  ];
}

// Describes a column's histogram. A dense column, which has quantiles, is binned by value. A
// categorical column is binned by how often each value occurs.
function histogramChart(column) {
  const binName = ({ from, to }) => (from === to ? compact(to) : `${compact(from)} to ${compact(to)}`);
  const names = column.histogram.map(binName);
  const quantity = column.quantiles ? "value" : "occurrences of a value";
  return {
    traces: [{
      type: "bar", y: column.histogram.map((bin) => bin.rows), hovertext: names,
      hoverinfo: "text+y", marker: { color: themeColor("accent") },
    }],
    x: { ...namedAxis(names, 12), ...axisTitle(`${column.name}: ${quantity}`) },
    y: axisTitle("rows"),
  };
}

// Describes the chart of click rates: by decile for a dense column, and for the most frequent values
// of a categorical one. Missing cells come last, and a dotted line marks the overall rate.
function clickRateChart(column, stats) {
  const { by_quantile: quantiles, by_value: values, missing } = column.click_rates;
  const valueBins = quantiles
    ? quantiles.map((bin) => ({ ...bin, name: `≤ ${compact(bin.to)}` }))
    : values.map((bin) => ({ ...bin, name: bin.value }));
  const missingBins = missing.rows ? [{ ...missing, name: "missing" }] : [];
  const trace = (bins, firstPosition, color) => ({
    x: bins.map((_, index) => firstPosition + index),
    y: bins.map((bin) => bin.rate),
    mode: quantiles ? "lines+markers" : "markers",
    marker: { color },
    hovertext: bins.map((bin) => escapeLabel(`${bin.name}: ${percent(2)(bin.rate)} of ${plural(bin.rows, "row")}`)),
    hoverinfo: "text",
    error_y: {
      array: bins.map((bin) => bin.high - bin.rate),
      arrayminus: bins.map((bin) => bin.rate - bin.low),
      color, thickness: 1, width: 2,
    },
  });
  const labelledDays = Object.values(stats.days).filter((day) => day.clicks !== null);
  const overallRate = stats.clicks / labelledDays.reduce((sum, day) => sum + day.rows, 0);
  const names = [...valueBins, ...missingBins].map((bin) => bin.name);
  return {
    traces: [trace(valueBins, 0, themeColor("accent")), trace(missingBins, valueBins.length, themeColor("warning"))],
    x: { ...namedAxis(names), ...axisTitle(`${column.name}: ${quantiles ? "deciles" : "most frequent values"}`) },
    y: { tickformat: ".1%", rangemode: "tozero" },
    shapes: [{ type: "line", xref: "paper", x0: 0, x1: 1, y0: overallRate, y1: overallRate,
      line: { color: themeColor("muted"), dash: "dot", width: 1 } }],
  };
}

function pairsSection({ stats }) {
  const { correlations, missing_together: groups } = stats;
  if (!groups) return null;
  const table = sortableTable(groups, [
    ["Columns", (group) => group.columns.join(", ")],
    ["Rows", (group) => group.rows / stats.rows, percent(1)],
    ["Overlap", (group) => (group.exactly ? "exact" : "99% or more")],
  ]);
  return [pair(
    correlations ? titled("Correlations of the dense columns' logarithms", correlationHeatmap(correlations)) : null,
    titled("Columns that are missing together", groups.length ? table : note("No two columns are missing in the same rows.")),
  )];
}

function correlationHeatmap({ columns, matrix }) {
  return chart(380, () => ({
    traces: [{
      type: "heatmap", z: matrix,
      text: columns.map((y) => columns.map((x) => escapeLabel(`${x}, ${y}`))),
      zmin: -1, zmax: 1, xgap: 1, ygap: 1, hovertemplate: "%{text}: %{z:.2f}<extra></extra>",
      colorscale: [[0, themeColor("warning")], [0.5, themeColor("page")], [1, themeColor("accent")]],
      colorbar: { thickness: 10, outlinewidth: 0 },
    }],
    x: namedAxis(columns, 24),
    y: { ...namedAxis(columns, 24), autorange: "reversed" },
  }));
}

function vocabularySection({ stats }) {
  const { plans, budget, embedding_dim: width } = stats.vocabulary;
  // Only a dense column has a share of zeros.
  const categories = Object.values(stats.columns).filter((column) => !("zero_share" in column)).length;
  if (!categories) return null;
  let fitting = null;
  if (budget?.plan) {
    fitting = `The smallest --min-count that fits in ${bytes(budget.bytes)} is ${budget.plan.min_count}.`;
  } else if (budget) {
    fitting = `No --min-count makes the embeddings fit in ${bytes(budget.bytes)}.`;
  }
  const cost = chart(330, () => ({
    traces: [lineTrace(plans.map((plan) => plan.embedding_bytes), plans.map((plan) => plan.covered_share), {
      mode: "lines+markers+text", text: plans.map((plan) => plan.min_count), textposition: "top left",
      hoverinfo: "x+y", cliponaxis: false,
    })],
    x: { type: "log", exponentformat: "SI", ...axisTitle("embedding size in bytes (labels show --min-count)") },
    y: { tickformat: ".0%", ...axisTitle("cells covered") },
    margin: { l: 10, r: 10, t: 24, b: 10 },
  }));
  const table = sortableTable(plans, [
    ["--min-count", (plan) => plan.min_count, integer],
    ["Ids", (plan) => plan.ids, integer],
    ["Cells covered", (plan) => plan.covered_share, percent(1)],
    ["Embeddings", (plan) => plan.embedding_bytes, bytes],
  ]);
  const scope = `For all ${categories} columns, with ${width} float32 for each id. `;
  return [note(scope, fitting), pair(cost, table)];
}
