// This file builds the section on days: a table with a row for each day, and a heatmap of drift.

// These are the metrics that the heatmap can show. Its color scale ends at `max`.
const DRIFT_METRICS = {
  psi: { title: "Population stability index (PSI)", max: 0.25, format: ".3f" },
  jensen_shannon: { title: "Jensen-Shannon divergence", max: 0.05, format: ".4f" },
  unseen: { title: "Share of rows with a value not seen before", max: 1, format: ".1%" },
};

function daysSection({ stats, days }) {
  // Only the latest days have daily metrics. See MAX_DAYS in page.py.
  const daily = days.filter((name) => Object.hasOwn(stats.daily, name))
    .map((name) => ({ name, ...stats.days[name], ...stats.daily[name] }));
  const columns = Object.keys(stats.columns);
  const nullCount = (day) => columns.reduce((sum, name) => sum + day.columns[name].nulls, 0);
  const maxOverColumns = (metric) => (day) => {
    if (day.columns[columns[0]].psi === null) return null;  // The first day has no drift.
    return Math.max(...columns.map((name) => day.columns[name][metric]));
  };
  const table = sortableTable(daily, [
    ["Day", (day) => day.name],
    ["Rows", (day) => day.rows, integer],
    ["Click rate", (day) => day.click_rate, percent(2)],
    ["Missing cells", (day) => nullCount(day) / day.rows / columns.length, percent(1)],
    ["Max PSI", maxOverColumns("psi"), fixed(3)],
    ["Max share unseen", maxOverColumns("unseen"), percent(1)],
  ]);
  if (daily.length < 2) return [note("Drift needs a second day."), table];

  const laterDays = daily.slice(1);
  let metric = "psi";
  const heatmap = chart(Math.min(620, 110 + 20 * laterDays.length), (width) => {
    const { max, format } = DRIFT_METRICS[metric];
    const z = laterDays.map((day) => columns.map((name) => day.columns[name][metric]));
    return {
      traces: [{
        type: "heatmap", z, zmin: 0, zmax: max, xgap: 1, ygap: 1,
        text: laterDays.map((day) => columns.map((name) => escapeLabel(`${day.name}, ${name}`))),
        hovertemplate: `%{text}: %{z:${format}}<extra></extra>`,
        colorscale: [[0, themeColor("selected")], [1, themeColor("warning")]],
        colorbar: { thickness: 10, outlinewidth: 0, nticks: 3 },
      }],
      x: namedAxis(columns, width / PIXELS_PER_LABEL),
      y: { ...namedAxis(laterDays.map((day) => day.name), 30), autorange: "reversed" },
    };
  });
  const choices = Object.entries(DRIFT_METRICS).map(([name, { title }]) => [name, title]);
  const { select, label } = dropdown("Compare each day with all earlier days by", choices, (name) => {
    metric = name;
    heatmap.draw();
  });
  select.style.maxWidth = "100%";
  return [label, heatmap, table];
}
