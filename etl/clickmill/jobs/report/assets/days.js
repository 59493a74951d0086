// The section on days: their table, and the map of drift.

const DRIFTS = {
  psi: ["PSI", 0.25, ".3f"],
  jensen_shannon: ["Jensen-Shannon divergence", 0.05, ".4f"],
  unseen: ["Share of rows with a value not seen before", 1, ".1%"],
};

function daysSection({ stats, days }) {
  const daily = days.filter((name) => Object.hasOwn(stats.daily, name))
    .map((name) => ({ name, ...stats.days[name], ...stats.daily[name] }));
  const columns = Object.keys(stats.columns);
  const nulls = (day) => columns.reduce((sum, name) => sum + day.columns[name].nulls, 0);
  const worst = (figure) => (day) =>
    day.columns[columns[0]].psi === null
      ? null
      : Math.max(...columns.map((c) => day.columns[c][figure]));
  const table = sortableTable(daily, [
    ["Day", (day) => day.name],
    ["Rows", (day) => day.rows, whole],
    ["Click rate", (day) => day.click_rate, percent(2)],
    ["Missing cells", (day) => nulls(day) / day.rows / columns.length, percent(1)],
    ["Greatest PSI", worst("psi"), fixed(3)],
    ["Most unseen", worst("unseen"), percent(1)],
  ]);
  if (daily.length < 2) return [note("Drift needs a second day."), table];

  const later = daily.slice(1);
  let figure = "psi";
  const map = chart(Math.min(620, 110 + 20 * later.length), (width) => {
    const [, full, format] = DRIFTS[figure];
    const z = later.map((day) => columns.map((name) => day.columns[name][figure]));
    return {
      traces: [{
        type: "heatmap", z, zmin: 0, zmax: full, xgap: 1, ygap: 1,
        text: later.map((day) => columns.map((name) => `${plain(day.name)}, ${name}`)),
        hovertemplate: `%{text}: %{z:${format}}<extra></extra>`,
        colorscale: [[0, colour("chosen")], [1, colour("warm")]],
        colorbar: { thickness: 10, outlinewidth: 0, nticks: 3 },
      }],
      x: namedAxis(columns, width / 22),
      y: { ...namedAxis(later.map((day) => day.name), 30), autorange: "reversed" },
    };
  });
  const choices = Object.entries(DRIFTS).map(([name, [title]]) => [name, title]);
  const { select, label } = picker("Each day against all before it, by", choices, (name) => {
    figure = name;
    map.draw();
  });
  select.style.maxWidth = "100%";
  return [label, map, table];
}
