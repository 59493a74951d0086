// This file builds the view of one column: its figures, its distribution, its click rates and its days.

function columnView(column, results) {
  const { stats, days } = results;
  if (!column.filled) return note(`${column.name} is missing in all ${plural(stats.rows, "row")}.`);
  const fields = columnFields(results);
  const fact = ({ title, value, format }) => !isMissing(value(column)) && [title, format(value(column))];
  const isNumeric = column.kind === "numeric";
  return [
    facts([
      ["Kind", column.kind],
      fact(fields.missing),
      [column.kind === "list" ? "Items" : "Filled cells", integer(column.filled)],
      column.kind === "list" && ["Longest list", plural(column.max_length, "item")],
      fact(fields.zero),
      isNumeric && ["Negative, of all rows", percent(1)(shareOfRows(column, column.negative_share, stats))],
      ...[fields.distinct, fields.singletons, fields.coverage, fields.entropy, fields.information].map(fact),
    ]),
    isNumeric && titled(`${column.name}: the values of the filled cells`, numericFacts(column)),
    pair(
      isNumeric ? valueHistogram(column) : frequencyHistogram(column),
      column.click_rates && clickRateChart(column, results),
      days.length > 1 && columnByDay(column, results),
    ),
    !isNumeric && topValuesTable(column),
  ];
}

function numericFacts({ min, max, mean, std, quantiles }) {
  return facts([
    ["Minimum", min], ["1st percentile", quantiles["0.01"]], ["Lower quartile", quantiles["0.25"]],
    ["Median", quantiles["0.5"]], ["Upper quartile", quantiles["0.75"]], ["99th percentile", quantiles["0.99"]],
    ["Maximum", max], ["Mean", mean], ["Standard deviation", std],
  ].map(([title, value]) => [title, number(value)]));
}

function histogramChart({ title, reading, bins, format, axis, unit }) {
  const names = bins.map(({ from, to }) => (from === to ? format(to) : `${format(from)} to ${format(to)}`));
  return chart({
    title, reading, height: 320,
    describe: (width) => ({
      traces: [{
        type: "bar", y: bins.map((bin) => bin.rows), marker: { color: themeColor("accent") },
        ...hover(bins.map((bin, index) => `${names[index]}: ${plural(bin.rows, unit)}`)),
      }],
      x: { ...namesAcross(names, width), ...axisTitle(axis) },
      y: axisTitle(`${unit}s`),
    }),
  });
}

function valueHistogram({ name, histogram: bins }) {
  // Bins of equal width share their edges, and those of whole numbers that double in width do not.
  const areEqual = bins.length < 2 || bins[1].from === bins[0].to;
  return histogramChart({
    title: `${name}: rows by value`,
    reading: `Missing cells are left out. ${areEqual
      ? "A value on the edge between two bins is in the lower one."
      : "The bins double in width away from zero, so a taller bar may only be a wider bin."}`,
    bins, format: formatApart(bins.flatMap(({ from, to }) => [from, to])), axis: "value", unit: "row",
  });
}

function frequencyHistogram({ name, kind, histogram: bins }) {
  const unit = kind === "list" ? "item" : "row";
  return histogramChart({
    title: `${name}: ${unit}s by how common their value is`,
    reading: `Bars on the left are ${unit}s with rare values, and bars on the right those with common ones. `
      + "Missing cells are left out.",
    bins, format: integer, axis: "times that the value occurs", unit,
  });
}

// Returns the groups of rows whose click rates are known: ranges of a numeric column, or else values.
function clickRateGroups({ min, click_rates: { by_quantile: ranges, by_value: values, missing } }) {
  let groups = values.map((group) => ({ ...group, name: group.value }));
  if (ranges) {
    const format = formatApart([min, ...ranges.map(({ to }) => to)]);
    const name = (to, index) => {
      if (index) return `over ${format(ranges[index - 1].to)} to ${format(to)}`;
      return to === min ? format(to) : `${format(min)} to ${format(to)}`;
    };
    groups = ranges.map((group, index) => ({ ...group, name: name(group.to, index) }));
  }
  return missing.rows ? [...groups, { ...missing, name: "(missing)" }] : groups;
}

function clickRateChart(column, { stats, days }) {
  const groups = clickRateGroups(column);
  const overallRate = stats.clicks / sum(days.filter((day) => day.clicks !== null).map((day) => day.rows));
  const scope = {
    numeric: "Each range holds about a tenth of the filled cells, unless many are equal.",
    category: "These are the most frequent values, starting with the commonest.",
    list: "These are the most frequent items. A row counts once for each time that its list has the item.",
  }[column.kind];
  return chart({
    title: `${column.name}: click rate by value`,
    reading: `${scope} Bars are 95% confidence intervals, and the dotted line is the rate of all labelled rows.`,
    height: 320,
    describe: (width) => ({
      traces: [rateTrace(groups, column.kind === "list" ? "item" : "row")],
      x: namesAcross(groups.map(({ name }) => name), width),
      y: { ...PERCENT_AXIS, ...axisTitle("click rate") },
      shapes: [horizontalLine(overallRate)],
    }),
  });
}

function columnByDay(column, { columns, days, daily }) {
  const index = columns.indexOf(column);
  const missing = days.map((day, dayIndex) => daily.nulls[index][dayIndex] / day.rows);
  return [
    column.nulls > 0 && dayChart(days, { title: `${column.name}: missing cells by day`, values: missing, format: percent(1),
      y: { ...PERCENT_AXIS, ...axisTitle("share of the day's rows") } }),
    dayChart(days, { title: `${column.name}: drift by day`, reading: DRIFT_METRICS.psi.meaning,
      values: daily.psi[index], format: fixed(3), y: { rangemode: "tozero", ...axisTitle("PSI") } }),
  ];
}

function topValuesTable({ name, kind, top, filled, distinct, click_rates: rates }) {
  const isList = kind === "list";
  const scope = top.length < distinct ? `the ${top.length} most frequent of ${integer(distinct)} values` : "all values";
  const labelled = (entry) => rates.by_value.find(({ value }) => value === entry.value);
  return table({
    section: "columns", id: "values", caption: `${name}: ${scope}`, items: top,
    fields: [
      { title: "Value", value: (entry) => entry.value },
      { title: isList ? "Items" : "Rows", value: (entry) => entry.count, format: integer },
      { title: `Share of ${isList ? "items" : "filled cells"}`, value: (entry) => entry.count / filled, format: percent(1) },
      rates && clickRateField((entry) => clickRate(labelled(entry).clicks, labelled(entry).rows),
        "The share of clicks among the labelled rows with the value."),
    ],
  });
}
