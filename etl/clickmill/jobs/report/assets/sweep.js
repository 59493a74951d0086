// This file shows the evidence for each number of clusters, k, that a sweep compared.

const MAX_K_TICKS = 20;

function sweepView(clustering) {
  const { name, sizes, sweep: { fits, verdict, candidates, silhouette_rows: sampleRows } } = clustering;
  const has = (field) => fits.some((fit) => !isMissing(fit[field]));
  const measure = (field, title, meaning, format = fixed(3)) =>
    has(field) && { field, title, meaning, format, value: (fit) => fit[field] };
  const silhouette = measure("silhouette", "Silhouette", "How much nearer a row is to its own cluster than to the next, "
    + `from -1 to 1, on a sample of ${plural(sampleRows, "row")}. Higher is better, and below 0.25 the clusters overlap much.`
    + `${has("silhouette_interval") ? " The range is its 95% confidence interval." : ""}`);
  const stability = measure("stability", "Stability", "How well fits on different samples agree, as the adjusted Rand "
    + "index. 1 is the same clusters, and 0 is what chance gives.");
  const silhouetteCell = (fit) =>
    [fixed(3)(fit.silhouette), fit.silhouette_interval && ` (${range(fixed(3))(fit.silhouette_interval)})`];
  const isTie = candidates?.length > 1;
  const role = ({ k }) => present([k === sizes.length && "shown above", isTie && candidates.includes(k) && "candidate"]).join(", ");
  return titled(`${name}: the choice of k, the number of clusters`,
    note(verdict || (silhouette
      ? "The k with the highest silhouette was used. It has no interval, so a small lead may be chance."
      : "No k has a silhouette, so the smallest was used.")),
    table({
      section: clusteringId(clustering), id: `${name}.sweep`, caption: `${name}: the evidence for each k`, items: fits,
      fields: [
        { title: "k", value: (fit) => fit.k, format: integer },
        { title: "Status", value: role,
          meaning: isTie && "The evidence does not separate the candidates from each other." },
        silhouette && { ...silhouette, cell: silhouetteCell },
        stability,
        measure("stability_across_days", "Stability across days", "The same, for fits on different days."),
        has("click_rate_range") && {
          title: "Click rates", format: percent(1), cell: (fit) => range(percent(1))(fit.click_rate_range),
          value: ({ click_rate_range: rates }) => rates && rates[1] - rates[0],
          meaning: "The lowest and the highest click rate among the clusters, without those under 1% of the rows.",
        },
        measure("davies_bouldin", "Davies-Bouldin index", "The clusters' spread, relative to the distance between them. Lower is better."),
        measure("inertia", "Inertia", "The sum of the rows' squared distances to their centers. It falls as k grows, "
          + "so the lowest is not the best.", number),
      ],
    }),
    pair(present([silhouette, stability]).map((each) => sweepChart(clustering, each))));
}

function sweepChart({ name, sizes, sweep: { fits } }, { field, title }) {
  const ks = fits.map(({ k }) => k);
  const values = fits.map((fit) => fit[field]);
  const bounds = fits.map((fit) => fit[`${field}_interval`]);
  return chart({
    title: `${name}: ${title.toLowerCase()} by k`,
    reading: "Higher is better. The dotted line is the k that is shown above.",
    height: 200,
    describe: () => ({
      traces: [lineTrace(ks, values, { hoverinfo: "x+y", cliponaxis: false,
        error_y: { ...errorBars(values, bounds, themeColor("accent")), visible: bounds.some(Boolean) } })],
      x: { ...axisTitle("k"), tickvals: ks.length <= MAX_K_TICKS ? ks : undefined },
      y: { rangemode: "tozero", ...axisTitle(title.toLowerCase()) },
      shapes: [verticalLine(sizes.length)],
    }),
  });
}
