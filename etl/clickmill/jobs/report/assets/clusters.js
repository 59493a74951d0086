// This file builds the KMeans and DBSCAN sections: the clusters' profiles, a scatter plot of a
// sample, and the charts that show how k or eps was chosen.

const CATEGORIES_SHOWN = 3;  // The table lists this many over-represented values for a cluster.
const MAX_K_TICKS = 20;

function kmeansSection({ kmeans, days }) {
  if (!kmeans) return null;
  let outcome = "It used saved centers.";
  if (kmeans.iterations) {
    const iterations = plural(kmeans.iterations, "iteration");
    outcome = kmeans.converged ? `It converged after ${iterations}.` : `It had not converged after ${iterations}.`;
  }
  return [
    note(`KMeans put ${plural(kmeans.rows, "row")} into ${plural(kmeans.sizes.length, "cluster")}. ${outcome} `
      + `The inertia is ${integer(kmeans.inertia)}.`),
    ...clusterProfiles(kmeans, days),
    kmeans.sweep ? sweepCharts(kmeans.sweep) : null,
  ];
}

function dbscanSection({ dbscan, days }) {
  if (!dbscan) return null;
  return [
    note(
      `With eps ${compact(dbscan.eps)} and min-samples ${dbscan.min_samples}, DBSCAN found `
        + `${plural(dbscan.clusters, "cluster")}, and ${percent(1)(dbscan.noise / dbscan.rows)} of the rows are noise. `,
      dbscan.approximate ? `The result is approximate, since the fit used a sample of ${plural(dbscan.sample_rows, "row")}.` : null,
    ),
    ...clusterProfiles(dbscan, days),
    dbscan.k_distances ? kDistanceChart(dbscan) : null,
  ];
}

// Plots the percentiles of the k-distance curve, with the eps that was chosen at its knee.
function kDistanceChart({ k_distances: distances, eps, min_samples: minSamples }) {
  const fractions = distances.map((_, percentile) => percentile / 100);
  return titled(`Distance to the kth nearest row (k = ${minSamples}), and the chosen eps`, chart(220, () => ({
    traces: [lineTrace(fractions, distances, { mode: "lines" })],
    x: { tickformat: ".0%", ...axisTitle("percentile of rows") },
    shapes: [{ type: "line", xref: "paper", x0: 0, x1: 1, y0: eps, y1: eps,
      line: { color: themeColor("warning"), dash: "dot" } }],
  })));
}

// Returns the elements that describe the clusters of either algorithm, if the fit has profiles.
function clusterProfiles(fit, days) {
  if (!fit.profiles) return [];
  const caveats = [];
  if (fit.profiles.length < fit.sizes.length) {
    caveats.push(`The table shows the largest ${fit.profiles.length} of ${integer(fit.sizes.length)} clusters. `);
  }
  if (fit.profile_sample_rows < fit.rows) {
    caveats.push("The scatter plot and the over-represented values come from a sample of "
      + `${plural(fit.profile_sample_rows, "row")}.`);
  }
  return [
    pair(scatterPlot(fit.map), clustersByDay(fit, days)),
    fit.profiles.length > 0 ? profileTable(fit.profiles) : null,
    note(...caveats),
  ];
}

function profileTable(profiles) {
  const distinctiveColumns = ({ distinctive, center }) => distinctive
    .map(({ column, deviation }) => `${column} ${deviation > 0 ? "↑" : "↓"} ${compact(center[column])}`)
    .join(", ");
  const overRepresented = ({ categories }) => {
    if (!categories?.length) return "–";
    return categories.slice(0, CATEGORIES_SHOWN)
      .map(({ column, value, lift }) => `${column} ${value ?? "missing"} ×${lift.toFixed(1)}`)
      .join(", ");
  };
  return sortableTable(profiles, [
    ["Cluster", (profile) => profile.cluster, integer],
    ["Rows", (profile) => profile.size, integer],
    ["Click rate", (profile) => profile.click_rate, percent(2)],
    ["Lift", (profile) => profile.lift, fixed(2)],
    ["Distinctive columns (value at center)", distinctiveColumns],
    ["Over-represented values", overRepresented],
  ], (row, { cluster }) => {
    row.cells[0].style.borderLeft = `8px solid ${seriesColor(cluster)}`;
  });
}

// Plots a sample of rows in a two-dimensional projection, colored by cluster.
function scatterPlot({ x, y, cluster: labels, variance_share: varianceFraction }) {
  const title = `A sample of ${plural(x.length, "row")}, on two axes that explain `
    + `${percent(0)(varianceFraction)} of the variance`;
  return titled(title, chart(340, () => ({
    traces: [{
      x, y, mode: "markers", hoverinfo: "text",
      hovertext: labels.map((label) => (label < 0 ? "noise" : `cluster ${label}`)),
      marker: { size: 4, opacity: 0.75, color: labels.map(seriesColor) },
    }],
    x: { showticklabels: false, showgrid: false },
    y: { showticklabels: false, showgrid: false },
  })));
}

// Plots each cluster's share of each day as stacked bars, or returns null if the fit has no days.
function clustersByDay(fit, orderedDays) {
  const fitDays = Object.keys(fit.profiles[0]?.days ?? {});
  if (!fitDays.length) return null;
  // The days follow the order of the statistics. Any that only the fit knows come last.
  const days = [...new Set([...orderedDays.filter((day) => fitDays.includes(day)), ...fitDays])];
  return titled("Each cluster's share of each day", chart(340, (width) => ({
    traces: fit.profiles.map((profile) => ({
      type: "bar", y: days.map((day) => profile.days[day]), name: `cluster ${profile.cluster}`,
      marker: { color: seriesColor(profile.cluster) }, hoverinfo: "name+y",
    })),
    barmode: "stack",
    x: namedAxis(days, width / PIXELS_PER_LABEL),
    y: { tickformat: ".0%", range: [0, 1] },
  })));
}

// Plots each metric against k, with a dotted line at the suggested k.
function sweepCharts({ fits, suggested_k: suggestedK, silhouette_rows: sampleRows }) {
  const metrics = [
    ["silhouette", `Silhouette, on a sample of ${plural(sampleRows, "row")} (higher is better)`],
    ["davies_bouldin", "Davies-Bouldin index (lower is better)"],
    ["inertia", "Inertia"],
  ];
  const ks = fits.map((fit) => fit.k);
  const suggestionLines = () => {
    if (suggestedK === null) return [];
    return [{ type: "line", yref: "paper", y0: 0, y1: 1, x0: suggestedK, x1: suggestedK,
      line: { color: themeColor("warning"), dash: "dot" } }];
  };
  const plots = metrics.map(([metric, title]) => titled(title, chart(190, () => ({
    traces: [lineTrace(ks, fits.map((fit) => fit[metric]), { hoverinfo: "x+y" })],
    x: { ...axisTitle("k"), tickvals: ks.length <= MAX_K_TICKS ? ks : undefined },
    shapes: suggestionLines(),
  }))));
  const heading = suggestedK ? `The silhouette suggests k = ${suggestedK}` : "The silhouette is undefined for every k";
  return titled(heading, pair(plots));
}
