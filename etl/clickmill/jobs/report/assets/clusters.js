// The sections on clusters: profiles, the map of a sample, and how k or eps was chosen.

function kmeansSection({ kmeans, days }) {
  if (!kmeans) return null;
  const ending = kmeans.iterations
    ? `${kmeans.converged ? "converged" : "not converged"} after ${counted(kmeans.iterations, "iteration")}`
    : "from saved centers";
  return [
    note(`${counted(kmeans.sizes.length, "cluster")} of ${counted(kmeans.rows, "row")}, ${ending}. `
      + `Inertia ${whole(kmeans.inertia)}.`),
    ...profiles(kmeans, days),
    kmeans.sweep && sweep(kmeans.sweep),
  ];
}

function dbscanSection({ dbscan, days }) {
  if (!dbscan) return null;
  const distances = dbscan.k_distances;
  const knee = distances && chart(220, () => ({
    traces: [curve(distances.map((_, at) => at / 100), distances, { mode: "lines" })],
    x: { tickformat: ".0%", ...axisTitle("of rows") },
    shapes: [{ type: "line", xref: "paper", x0: 0, x1: 1, y0: dbscan.eps, y1: dbscan.eps,
      line: { color: colour("warm"), dash: "dot" } }],
  }));
  return [
    note(`${counted(dbscan.clusters, "cluster")} and ${percent(1)(dbscan.noise / dbscan.rows)} noise, `
      + `with eps ${brief(dbscan.eps)} and min-samples ${dbscan.min_samples}. `,
    dbscan.approximate && `Approximate: from a sample of ${counted(dbscan.sample_rows, "row")}.`),
    ...profiles(dbscan, days),
    knee && titled(`Distance to neighbour ${dbscan.min_samples}, and the chosen eps`, knee),
  ];
}

function profiles(fit, days) {
  if (!fit.profiles) return [];
  const standsOut = ({ distinctive, center }) => distinctive
    .map(({ column, deviation }) => `${column} ${deviation > 0 ? "↑" : "↓"} ${brief(center[column])}`);
  const values = ({ categories }) => (categories ?? []).slice(0, 3)
    .map(({ column, value, lift }) => `${column} ${value ?? "missing"} ×${lift.toFixed(1)}`);
  const table = sortableTable(fit.profiles, [
    ["Cluster", (p) => p.cluster, whole],
    ["Rows", (p) => p.size, whole],
    ["Click rate", (p) => p.click_rate, percent(2)],
    ["Lift", (p) => p.lift, fixed(2)],
    ["Stands out by, with its center", (p) => standsOut(p).join(", ")],
    ["Over-represented", (p) => values(p).join(", ") || "–"],
  ], (row, { cluster }) => (row.cells[0].style.borderLeft = `8px solid ${clusterColour(cluster)}`));
  const all = fit.sizes.length;
  const sampled = fit.profile_sample_rows < fit.rows;
  const { x, y, cluster, variance_share: share } = fit.map;
  const map = chart(340, () => ({
    traces: [{
      x, y, mode: "markers", hoverinfo: "text",
      hovertext: cluster.map((each) => (each < 0 ? "noise" : `cluster ${each}`)),
      marker: { size: 4, opacity: 0.75, color: cluster.map(clusterColour) },
    }],
    x: { showticklabels: false, showgrid: false },
    y: { showticklabels: false, showgrid: false },
  }));
  const title = `A sample of ${counted(x.length, "row")}, on two axes with ${percent(0)(share)} of the variance`;
  return [
    pair(titled(title, map), sharesByDay(fit, days)),
    fit.profiles.length > 0 && table,
    note(fit.profiles.length < all && `These are the largest ${fit.profiles.length} of ${whole(all)}. `,
      sampled && `The map and the over-represented values are from a sample of `
        + `${counted(fit.profile_sample_rows, "row")}.`),
  ];
}

function sharesByDay(fit, allDays) {
  const known = Object.keys(fit.profiles[0]?.days ?? {});
  if (!known.length) return null;
  const days = [...new Set([...allDays.filter((day) => known.includes(day)), ...known])];
  return titled("Share of each day", chart(340, (width) => ({
    traces: fit.profiles.map((profile) => ({
      type: "bar", y: days.map((day) => profile.days[day]), name: `cluster ${profile.cluster}`,
      marker: { color: clusterColour(profile.cluster) }, hoverinfo: "name+y",
    })),
    barmode: "stack",
    x: namedAxis(days, width / 22),
    y: { tickformat: ".0%", range: [0, 1] },
  })));
}

function sweep({ fits, suggested_k: suggested, silhouette_rows: rows }) {
  const figures = [
    ["silhouette", `Silhouette, on a sample of ${counted(rows, "row")} (higher is better)`],
    ["davies_bouldin", "Davies-Bouldin (lower is better)"],
    ["inertia", "Inertia"],
  ];
  const ks = fits.map((fit) => fit.k);
  const drawn = figures.map(([figure, title]) => titled(title, chart(190, () => ({
    traces: [curve(ks, fits.map((fit) => fit[figure]), { hoverinfo: "x+y" })],
    x: { ...axisTitle("k"), tickvals: ks.length <= 20 ? ks : undefined },
    shapes: suggested === null ? [] : [{ type: "line", yref: "paper", y0: 0, y1: 1, x0: suggested, x1: suggested,
      line: { color: colour("warm"), dash: "dot" } }],
  }))));
  return titled(suggested ? `The silhouette suggests k = ${suggested}` : "No k has a silhouette", pair(drawn));
}
