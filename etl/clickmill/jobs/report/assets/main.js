// This file reads the embedded results, assembles the page, and then loads Plotly to draw its charts.

// Returns each section as [id, title, elements]. The elements of a section that does not apply are null.
function listSections(results) {
  return [
    ["findings", "Findings", findingsSection(results)],
    ["columns", "Columns", columnsSection(results)],
    ["days", "Days and drift", daysSection(results)],
    ["pairs", "Pairs of columns", pairsSection(results)],
    ["vocabulary", "Vocabulary planner", vocabularySection(results)],
    ...results.clusterings.map((each) => [clusteringId(each), `Clusters: ${each.name}`, clusteringSection(each, results)]),
    ["models", "Models", modelsSection(results)],
    ["run", "Settings and timings", settingsSection(results)],
  ].filter(([, , children]) => children);
}

// Returns the text of an element that page.py filled, either plainly or with base64 of gzip.
async function embeddedText(id) {
  const { type, textContent } = document.getElementById(id);
  if (type !== "application/octet-stream") return textContent;
  const compressed = atob(textContent);
  const content = new Uint8Array(compressed.length);
  for (let index = 0; index < content.length; index += 1) content[index] = compressed.charCodeAt(index);
  return new Response(new Blob([content]).stream().pipeThrough(new DecompressionStream("gzip"))).text();
}

async function main() {
  const results = JSON.parse(await embeddedText("results"));
  const sections = listSections(results);
  document.title = `${results.name} · clickmill report`;
  document.querySelector("main").append(
    element("h1", {}, results.name),
    introduction(results),
    element("nav", { ariaLabel: "Sections" }, sections.map(([id, title]) => viewLink(id, {}, title))),
    ...sections.map(([id, title, children]) =>
      element("section", { id, tabIndex: -1 }, element("h2", {}, viewLink(id, {}, title)), children)),
  );
  const scrollToUrl = () => scrollToView([...currentView.parameters.keys()]);
  scrollToUrl();
  // This event also follows the browser's back and forward buttons.
  addEventListener("hashchange", () => {
    showView();
    scrollToUrl();
  });
  addEventListener("resize", drawCharts);
  followPrinting();
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", drawCharts);
  document.head.append(element("script", { textContent: await embeddedText("plotly") }));
  await drawCharts();
}

main();
