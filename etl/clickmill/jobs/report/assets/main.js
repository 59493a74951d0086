// Puts the sections together, and draws their charts once Plotly is unpacked.

function findingsSection({ stats, cautions }) {
  const texts = [...stats.findings.map((finding) => finding.text), ...cautions];
  if (stats.partial_days.length) texts.push(`Only partly downloaded: ${stats.partial_days.join(", ")}.`);
  if (stats.rejected_rows) texts.push(`${counted(stats.rejected_rows, "bad row")} left out.`);
  if (stats.normalized) texts.push("Another tool has normalized these rows, so these are not the raw values.");
  if (!texts.length) return [note("No constant column, small day, jump or drift was found.")];
  return [element("ul", { className: "scroll" }, texts.map((text) => element("li", {}, text)))];
}

function runSection({ settings, runs, version }) {
  const shown = ({ sweep, saved, recipe_text, ...values }) => sweep?.length ? { ...values, k: sweep } : values;
  const options = Object.entries(settings).flatMap(([job, values]) =>
    Object.entries(shown(values)).filter(([, value]) => value !== "")
      .map(([name, value]) => ({ job, name: name.replaceAll("_", "-"), value })));
  const stages = runs.flatMap(({ name, backend, seconds }) =>
    Object.entries(seconds).map(([stage, took]) => ({ name, backend, stage, took })));
  return [note(`clickmill ${version}`), pair(
    sortableTable(options, [["Job", (o) => o.job], ["Option", (o) => o.name], ["Value", (o) => `${o.value}`]]),
    sortableTable(stages, [
      ["Run", (s) => s.name], ["Stage", (s) => s.stage], ["Backend", (s) => s.backend ?? "–"],
      ["Seconds", (s) => s.took, fixed(1)],
    ]),
  )];
}

const SECTIONS = [
  ["findings", "Findings", findingsSection],
  ["columns", "Columns", columnsSection],
  ["days", "Days and drift", daysSection],
  ["pairs", "Pairs of columns", pairsSection],
  ["vocabulary", "Vocabulary planner", vocabularySection],
  ["kmeans", "KMeans", kmeansSection],
  ["dbscan", "DBSCAN", dbscanSection],
  ["models", "Models", modelsSection],
  ["run", "Settings and timings", runSection],
];

async function main() {
  const results = JSON.parse(document.getElementById("results").textContent);
  const { stats, name, days } = results;
  const sections = SECTIONS.map(([id, title, build]) => ({ id, title, parts: build(results) }))
    .filter(({ parts }) => parts);
  const rows = counted(stats.rows, stats.synthetic ? "synthetic row" : "row");
  const clicks = stats.clicks === null ? "no labels" : counted(stats.clicks, "click");
  document.title = `${name} · clickmill report`;
  document.querySelector("main").append(
    element("h1", {}, name),
    note(`${rows} in ${counted(days.length, "day")}, with ${clicks}`),
    element("nav", {}, sections.map(({ id, title }) => element("a", { href: `#${id}` }, title))),
    ...sections.map(({ id, title, parts }) => element("section", { id }, element("h2", {}, title), parts)),
  );
  await loadPlotly();
  await drawAll();
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", drawAll);
  document.body.dataset.drawn = charts.length;
}

main();
