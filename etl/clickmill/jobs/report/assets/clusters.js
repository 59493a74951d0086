// This file builds a clustering's section: how it was fitted, and the table of its clusters.

const CLUSTER_PAGE_ROWS = 20;
const MIN_CLUSTER_ROWS = 30;  // The click rate of fewer rows is not compared with the overall one.
const TYPICAL_VALUES_SHOWN = 3;

const clusteringId = ({ name }) => `clusters-${name}`;

function clusterName({ cluster, name }) {
  if (cluster < 0) return "noise";
  return name ? `cluster ${cluster} (${name})` : `cluster ${cluster}`;
}

function clusteringSection(clustering, results) {
  const { algorithm, sizes, noise, rows, columns, overall, settings } = clustering;
  const section = clusteringId(clustering);
  const bySize = [...clustering.profiles].sort((a, b) => b.size - a.size);
  // Noise is ranked by its size too, so that much noise is never on a later page of the table.
  const profiles = present([bySize, noise]).sort((a, b) => b.size - a.size);
  // Colors are never repeated, so only the largest clusters get one.
  const colors = new Map(bySize.slice(0, PALETTE.length).map(({ cluster }, rank) => [cluster, PALETTE[rank]]));
  return [
    clustering.is_outdated && element("p", { className: "warning" },
      "The workspace's rows have changed since this fit. These figures describe the earlier rows."),
    note(
      `${algorithm === "dbscan" ? "DBSCAN" : "KMeans"} put ${plural(rows - (noise?.size ?? 0), "row")} into `
        + `${plural(sizes.length, "cluster")}, by ${someNames(columns)}.`,
      algorithm === "dbscan" ? dbscanSentences(clustering) : kmeansSentences(clustering),
    ),
    note(
      rows < results.stats.rows && `It covers ${integer(rows)} of the ${plural(results.stats.rows, "row")} in this report.`,
      clustering.missing_note ?? "Missing cells were filled in before clustering, so a cluster can be a pattern of missing cells.",
      !overall && "An earlier version of clickmill made this clustering, without medians or shares of missing cells.",
      bySize.length < sizes.length && `The ${plural(sizes.length - bySize.length, "smallest cluster")} `
        + `without a name ${sizes.length - bySize.length === 1 ? "is" : "are"} left out.`,
    ),
    profiles.length > 0 && clusterTable(clustering, profiles, colors),
    overall && profiles.length > 0 && chooser({
      section, key: `${clustering.name}.cluster`, caption: "Cluster", first: bySize[0] ?? noise,
      choices: profiles.map((item) => ({ value: String(item.cluster), text: clusterName(item), item })),
      build: (profile) => clusterView(profile, clustering, results),
    }),
    bySize.length > 0 && pair(clusterMap(clustering, colors), clustersByDay(clustering, colors)),
    clustering.sweep && sweepView(clustering),
    clustering.k_distances && neighbourDistanceChart(clustering),
    settingsTable(section, `${clustering.name}.settings`, `Settings of ${clustering.name}`, settings),
  ];
}

function kmeansSentences({ iterations, converged, inertia }) {
  const passes = `${plural(iterations, "pass", "passes")} over all rows`;
  let search = "The centers were taken from an earlier fit.";
  if (iterations && converged) {
    search = `The centers came from a first fit, on a sample if there are many rows, and settled in ${passes}. `
      + "That ends the search, but does not show that the clusters are well separated.";
  } else if (iterations) {
    search = `The centers were still moving after ${passes}, so a higher --max-iter may change the clusters.`;
  }
  return [search, `The inertia, which is the sum of the rows' squared distances to their centers, is ${number(inertia)}.`];
}

function dbscanSentences({ eps, min_samples: minSamples, noise, rows, approximate, sample_rows: sampleRows }) {
  return [
    `A cluster grows from rows that have at least ${plural(minSamples, "row")} (min-samples) within a distance of `
      + `${withDigits(eps, 3)} (eps), in normalized units.`,
    noise
      ? `The other ${plural(noise.size, "row")} (${percent(1)(noise.size / rows)}) are near no such row, and are called noise.`
      : "No row is left over as noise.",
    approximate && `The result is approximate, since the fit used a sample of ${plural(sampleRows, "row")}.`,
  ];
}

// Says how a cluster's click rate compares with that of all rows, as far as its interval allows.
function compareRate(profile, overallRate) {
  const own = clickRate(profile.clicks, profile.size);
  if (!own) return null;
  if (profile.size < MIN_CLUSTER_ROWS) return "too few rows";
  if (own.low > overallRate) return "higher";
  return own.high < overallRate ? "lower" : "no clear difference";
}

function clusterTable(clustering, profiles, colors) {
  const { name, rows, clicks, overall, profile_sample_rows: sampleRows } = clustering;
  const section = clusteringId(clustering);
  const rowName = (profile) => [
    swatch(colors.get(profile.cluster) ?? GREY),
    overall ? viewLink(section, { [`${name}.cluster`]: profile.cluster }, clusterName(profile)) : clusterName(profile),
  ];
  const description = ({ description: text, is_missing_pattern: isPattern }) =>
    [isPattern && element("strong", { className: "warning" }, "Mainly a pattern of missing cells. "), text ?? "–"];
  const typicalValues = ({ categories }) => (categories ?? []).slice(0, TYPICAL_VALUES_SHOWN)
    .map(({ column, value, share, lift }) =>
      `${column} is ${value ?? "missing"} in ${percent(0)(share)} (${percent(0)(share / lift)} overall)`)
    .join("; ") || null;
  return table({
    section, id: `${name}.clusters`, caption: `The clusters of ${name}`, order: "starting with the largest",
    items: profiles, pageRows: CLUSTER_PAGE_ROWS,
    fields: [
      { title: "Cluster", value: clusterName, cell: rowName },
      { title: "Rows", value: (profile) => profile.size, format: integer },
      { title: "Share of rows", value: (profile) => profile.size / rows, format: percent(1) },
      profiles.some((profile) => profile.clicks !== null) && clickRateField((profile) => clickRate(profile.clicks, profile.size)),
      clicks > 0 && {
        title: "Lift", value: (profile) => (profile.size < MIN_CLUSTER_ROWS ? null : profile.lift), format: fixed(2),
        meaning: `The cluster's click rate divided by that of all clustered rows, which is ${percent(2)(clicks / rows)}. `
          + `It is left out for fewer than ${MIN_CLUSTER_ROWS} rows.`,
      },
      clicks > 0 && {
        title: "Against all rows", value: (profile) => compareRate(profile, clicks / rows),
        meaning: "Whether the whole interval lies above or below that rate. One cluster in twenty does so by chance.",
      },
      overall
        ? { title: "Description", value: (profile) => profile.description, cell: description, prose: true }
        : { title: "Typical values", value: typicalValues, prose: true,
          meaning: "Categories that are more common in the cluster than overall, as shares of rows"
            + `${sampleRows < rows ? ` in a sample of ${integer(sampleRows)}` : ""}.` },
    ],
  });
}
