// This file builds the section on days: their table, their charts and the heatmap of drift.

const MAX_HEATMAP_COLUMNS = 40;
const FINDING_PAGE_ROWS = 10;

// These metrics compare a column in one day with all earlier days. The heatmap's colors end at `max`.
const DRIFT_METRICS = {
  psi: {
    title: "Drift (PSI)", max: 0.25, format: fixed(3),
    meaning: "The population stability index (PSI) measures how far a column's distribution, with its missing cells, "
      + "is from that of all earlier days. 0 is no change. By convention, below 0.1 is little and above 0.25 is much, "
      + "but a small day reaches that by chance. Rare categories are pooled, so it misses changes among them.",
  },
  jensen_shannon: {
    title: "Jensen-Shannon divergence", max: 0.05, format: fixed(4),
    meaning: "This measures the change in a column's distribution from that of all earlier days, from 0 for none "
      + "to 1 for no overlap.",
  },
  unseen: {
    title: "New values, of filled cells", max: 1, format: percent(1), tickformat: ".0%",
    meaning: "The share of the day's filled cells whose value occurs on no earlier day. It is always high for ids "
      + "and for measurements with many digits.",
  },
};

function daysSection(results) {
  const { days, stats } = results;
  if (days.length === 1) {
    return [note("Drift needs a second day. With one day, nothing could be checked."), daysTable(results)];
  }
  const metrics = Object.keys(DRIFT_METRICS);
  return [
    note("Each day is compared with all the days before it together, in the order of their names.",
      "The first day has no earlier one, so it has no figures for drift."),
    pair(
      dayChart(days, { title: "Rows by day", values: days.map(({ rows }) => rows), format: integer,
        y: { rangemode: "tozero", ...axisTitle("rows") } }),
      stats.clicks !== null && chart({
        title: "Click rate by day, with 95% confidence intervals", height: 260,
        describe: (width) => ({
          traces: [rateTrace(days)],
          x: namesAcross(days.map(({ name }) => name), width),
          y: { ...PERCENT_AXIS, ...axisTitle("click rate") },
        }),
      }),
    ),
    daysTable(results),
    crossedLimitsTable(results),
    chooser({
      section: "days", key: "metric", caption: "Compare the days by", first: "psi",
      choices: metrics.map((metric) => ({ value: metric, text: DRIFT_METRICS[metric].title, item: metric })),
      build: (metric) => driftHeatmap(metric, results),
    }),
    chooser({
      section: "days", key: "day", caption: "Day", choices: choicesByName(days), first: days.at(-1),
      build: (day) => dayView(day, results),
    }),
  ];
}

// Plots one value for each day.
function dayChart(days, { title, reading, values, format, y }) {
  return chart({
    title, reading, height: 260,
    describe: (width) => ({
      traces: [lineTrace(undefined, values,
        { cliponaxis: false, ...hover(days.map(({ name }, index) => `${name}: ${format(values[index])}`)) })],
      x: namesAcross(days.map(({ name }) => name), width),
      y,
    }),
  });
}

function daysTable({ days, columns, stats, findings }) {
  const hasDrift = days.length > 1;
  const hasCategories = columns.some(({ kind }) => kind !== "numeric");
  const crossed = (day) => findings.filter((finding) => finding.day === day.name).length;
  const highest = (field, { format }) => ({
    value: (day) => day[field]?.value,
    format,
    cell: (day) => [format(day[field]?.value), day[field]?.value > 0 && [" in ", columnLink(day[field].column)]],
  });
  const isLong = days.length > PAGE_ROWS;
  return table({
    section: "days", id: "days", caption: "All days", order: isLong && "starting with the last",
    items: isLong ? [...days].reverse() : days,
    fields: [
      { title: "Day", value: (day) => day.name, cell: (day) => (hasDrift ? dayLink(day.name) : day.name) },
      { title: "Rows", value: (day) => day.rows, format: integer },
      stats.clicks !== null && clickRateField((day) => clickRate(day.clicks, day.rows),
        "The share of the day's rows that are clicks, or a dash for a day without labels."),
      { title: "Missing, of all cells", value: (day) => day.nulls / day.rows / columns.length, format: percent(1) },
      hasDrift && { title: "Highest drift (PSI)", ...highest("highest_psi", DRIFT_METRICS.psi),
        meaning: DRIFT_METRICS.psi.meaning },
      hasDrift && hasCategories && {
        title: "Most new categories, of filled cells", ...highest("highest_unseen", DRIFT_METRICS.unseen),
        meaning: "The category column with the largest share of filled cells whose value occurs on no earlier day.",
      },
      hasDrift && { title: "Limits crossed", value: crossed, format: integer,
        meaning: "The number of checks that the day fails. Choose the day to see them. The limits are under Settings." },
    ],
  });
}

// Lists the findings of all days, unless the view of the last day already shows them all.
function crossedLimitsTable({ days, findings }) {
  const items = [...days].reverse().flatMap(({ name }) => findings.filter(({ day }) => day === name));
  if (items.every(({ day }) => day === days.at(-1).name)) return null;
  return table({
    section: "days", id: "crossed", caption: "Limits that were crossed", order: "starting with the last day", items,
    pageRows: FINDING_PAGE_ROWS,
    fields: [
      { title: "Day", value: ({ day }) => day, cell: ({ day }) => dayLink(day) },
      { title: "Finding", value: findingSentence, prose: true },
    ],
  });
}

// Returns a day's finding without the day's name, with which stats.json starts it.
function findingSentence({ day, text }) {
  const rest = text.startsWith(`${day}: `) ? text.slice(day.length + 2) : text;
  return rest[0].toUpperCase() + rest.slice(1);
}

function driftHeatmap(metric, { columns, days, daily }) {
  const { title, meaning, max, format, tickformat } = DRIFT_METRICS[metric];
  const rows = columns.map(({ name }, index) => {
    const values = daily[metric][index].slice(1);
    return { name, values, peak: values.reduce((peak, value) => Math.max(peak, value), 0) };
  }).sort((a, b) => b.peak - a.peak).slice(0, MAX_HEATMAP_COLUMNS);
  const dayNames = days.slice(1).map(({ name }) => name);
  const scope = rows.length < columns.length
    ? `These are the ${rows.length} of ${integer(columns.length)} columns that reach the highest values.`
    : "The columns that reach the highest values come first.";
  return chart({
    title: `${title}, by column and day`,
    reading: `${meaning} ${scope} Every value from ${format(max)} up has the strongest color.`,
    height: 130 + 15 * rows.length,
    describe: (width) => ({
      traces: [{
        type: "heatmap", z: rows.map(({ values }) => values), zmin: 0, zmax: max,
        xgap: dayNames.length > MAX_MARKERS ? 0 : 1, ygap: 1, hoverinfo: "text", hoverongaps: false,
        text: rows.map(({ name, values }) =>
          values.map((value, day) => escapeLabel(`${name}, ${dayNames[day]}: ${format(value)}`))),
        colorscale: [[0, themeColor("selected")], [1, themeColor("warning")]],
        colorbar: { thickness: 10, outlinewidth: 0, nticks: 4, tickformat },
      }],
      x: namesAcross(dayNames, width - 120),
      y: namesDown(rows.map(({ name }) => name)),
    }),
  });
}
