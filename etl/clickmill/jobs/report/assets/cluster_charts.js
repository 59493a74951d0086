// This file draws a clustering: a map of a sample, the clusters' shares of each day, and DBSCAN's eps.

// Returns the legend of the clusters that have a color, and of the grey that all other rows share.
function clusterLegend({ profiles, sizes, noise }, colors) {
  const entries = profiles.filter(({ cluster }) => colors.has(cluster))
    .map((profile) => [colors.get(profile.cluster), clusterName(profile)]);
  const rest = present([sizes.length > colors.size && "smaller clusters", noise && "noise"]).join(" and ");
  return rest ? [...entries, [GREY, rest]] : entries;
}

function clusterMap(clustering, colors) {
  if (!clustering.map) return null;
  const { x, y, cluster: labels, variance_share: varianceShare } = clustering.map;
  return chart({
    title: `${clustering.name}: a map of ${plural(x.length, "sampled row")}`,
    reading: `The axes have no units. They keep ${percent(0)(varianceShare)} of the variation between the rows. `
      + `${varianceShare < 0.995 ? "Clusters that overlap here may still be apart. " : ""}Equal rows share a dot.`,
    key: clusterLegend(clustering, colors), height: 320,
    describe: () => ({
      traces: [{
        x, y, mode: "markers", ...hover(labels.map((cluster) => clusterName({ cluster }))),
        marker: { size: 4, opacity: 0.75, color: labels.map((cluster) => colors.get(cluster) ?? GREY) },
      }],
      x: { showticklabels: false, showgrid: false },
      y: { showticklabels: false, showgrid: false },
    }),
  });
}

function clustersByDay(clustering, colors) {
  const { days, profiles } = clustering;
  if (days.length < 2) return null;
  const key = clusterLegend(clustering, colors);
  const shares = profiles.filter(({ cluster }) => colors.has(cluster)).map((profile) => profile.days);
  const rest = days.map((_, day) => Math.max(0, 1 - sum(shares.map((each) => each[day]))));
  return chart({
    title: `${clustering.name}: each cluster's share of each day`,
    reading: "Only the days that were clustered are shown.",
    key, height: 320,
    describe: (width) => ({
      traces: key.map(([color, name], index) => ({
        type: "bar", y: shares[index] ?? rest, marker: { color, line: { width: 0 } },
        ...hover((shares[index] ?? rest).map((share, day) => `${days[day]}, ${name}: ${percent(1)(share)}`)),
      })),
      barmode: "stack",
      bargap: days.length > MAX_MARKERS ? 0 : 0.2,
      x: namesAcross(days, width),
      y: { ...PERCENT_AXIS, range: [0, 1], ...axisTitle("share of the day's rows") },
    }),
  });
}

function neighbourDistanceChart({ name, k_distances: distances, eps, min_samples: minSamples }) {
  return chart({
    title: `${name}: how eps was chosen`,
    reading: `The curve is the distance within which a row has ${plural(minSamples, "row")}, itself included. `
      + "The dotted line is eps, which was chosen where the curve bends.",
    height: 220,
    describe: () => ({
      traces: [lineTrace(distances.map((_, percentile) => percentile / 100), distances, { hoverinfo: "x+y" })],
      x: { ...PERCENT_AXIS, ...axisTitle("share of rows with at most this distance") },
      y: axisTitle("distance"),
      shapes: [horizontalLine(eps)],
    }),
  });
}
