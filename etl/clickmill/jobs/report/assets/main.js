// This file builds the first and last sections, assembles the page, and draws its charts once Plotly
// has loaded.

function findingsSection({ stats, cautions }) {
  const texts = [...stats.findings.map((finding) => finding.text), ...cautions];
  if (stats.partial_days.length) {
    texts.push(`These days were only partly downloaded: ${stats.partial_days.join(", ")}.`);
  }
  if (stats.rejected_rows) texts.push(`The statistics leave out ${plural(stats.rejected_rows, "bad row")}.`);
  if (stats.normalized) texts.push("Another tool has normalized these rows, so these are not the raw values.");
  if (!texts.length) return [note("No constant column, small day, jump or drift was found.")];
  return [element("ul", { className: "scroll" }, texts.map((text) => element("li", {}, text)))];
}

// Returns the settings that the table shows. Saved centers and a recipe's text are too long for it,
// and a sweep is shown as the value of k.
function visibleSettings({ sweep, saved, recipe_text, ...values }) {
  return sweep?.length ? { ...values, k: sweep } : values;
}

function runSection({ settings, runs, version }) {
  const options = Object.entries(settings).flatMap(([job, values]) =>
    Object.entries(visibleSettings(values)).filter(([, value]) => value !== "")
      .map(([name, value]) => ({ job, name: name.replaceAll("_", "-"), value })));
  const timings = runs.flatMap(({ name, backend, seconds }) =>
    Object.entries(seconds).map(([stage, duration]) => ({ name, backend, stage, duration })));
  return [note(`clickmill ${version}`), pair(
    sortableTable(options, [
      ["Job", (option) => option.job],
      ["Option", (option) => option.name],
      ["Value", (option) => `${option.value}`],
    ]),
    sortableTable(timings, [
      ["Run", (timing) => timing.name],
      ["Stage", (timing) => timing.stage],
      ["Backend", (timing) => timing.backend ?? "–"],
      ["Seconds", (timing) => timing.duration, fixed(1)],
    ]),
  )];
}

// Each section is [id, title, build]. build(results) returns the section's elements, or null to
// leave the section out.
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
  const sections = SECTIONS.map(([id, title, build]) => ({ id, title, children: build(results) }))
    .filter(({ children }) => children);
  const rows = plural(stats.rows, stats.synthetic ? "synthetic row" : "row");
  const clicks = stats.clicks === null ? "no labels" : plural(stats.clicks, "click");
  document.title = `${name} · clickmill report`;
  document.querySelector("main").append(
    element("h1", {}, name),
    note(`${rows} in ${plural(days.length, "day")}, with ${clicks}`),
    element("nav", {}, sections.map(({ id, title }) => element("a", { href: `#${id}` }, title))),
    ...sections.map(({ id, title, children }) => element("section", { id }, element("h2", {}, title), children)),
  );
  await loadPlotly();
  await drawAll();
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", drawAll);
  // A program that drives a browser can wait for this attribute.
  document.body.dataset.drawn = charts.length;
}

main();
