// This file builds the view of one cluster: its raw values beside those of all clustered rows.

const PROFILE_PAGE_ROWS = 20;

function clusterView(profile, clustering, results) {
  const section = clusteringId(clustering);
  const caption = (subject) => `${clustering.name}, ${clusterName(profile)}: ${subject}`;
  const columns = Object.entries(profile.columns ?? {})
    .map(([name, own]) => ({ name, own, all: clustering.overall.columns[name] }));
  const isClustered = ({ name }) => clustering.columns.includes(name);
  const numeric = columns.filter(({ own }) => !own.top).sort((a, b) => isClustered(b) - isClustered(a));
  const categories = columns.filter(({ own }) => own.top);
  const columnField = { title: "Column", value: ({ name }) => name };
  const roleField = { title: "Clustered by", value: (column) => (isClustered(column) ? "yes" : "no") };
  const numericCount = results.columns.filter(({ kind }) => kind === "numeric").length;
  const missingFields = [
    { title: "Missing, of its rows", value: ({ own }) => own.missing, format: percent(1) },
    { title: "Missing, of all rows", value: ({ all }) => all.missing, format: percent(1) },
  ];
  const spread = (side) => ({
    value: (column) => column[side].median,
    format: number,
    cell: ({ [side]: { median, quartiles } }) => (isMissing(median) ? "–" : `${number(median)} (${range(number)(quartiles)})`),
  });
  const commonest = (side) => ({
    value: (column) => column[side].top.map(({ value, share }) => `${value} (${percent(0)(share)})`).join(", ") || null,
    prose: true,
  });
  const profileTable = (id, subject, items, fields) => items.length > 0 && table({
    section, id: `${clustering.name}.${id}`, caption: caption(subject), items, fields, pageRows: PROFILE_PAGE_ROWS,
  });
  return [
    note(profile.description,
      numeric.length < numericCount && `The profile covers ${numeric.length} of the ${plural(numericCount, "numeric column")}.`),
    profile.clicks !== null && note(`Its click rate is ${rateWithInterval(clickRate(profile.clicks, profile.size))}.`,
      INTERVAL_MEANING),
    profileTable("numeric", "numeric columns", numeric, [
      columnField,
      ...missingFields,
      { title: "Its median", ...spread("own"),
        meaning: "The middle raw value of the filled cells. Half of them lie between the quartiles in brackets." },
      { title: "Overall median", ...spread("all") },
      roleField,
    ]),
    profileTable("categories", "the category columns that were clustered", categories, [
      columnField,
      ...missingFields,
      { title: "Its commonest values", ...commonest("own"),
        meaning: "Each value comes with its share of the rows, including those in which the cell is missing. "
          + "Only values that are among the column's most frequent ones overall are considered." },
      { title: "Overall commonest values", ...commonest("all") },
    ]),
    profileTable("typical", "values that are more common in it than overall", profile.categories ?? [], [
      { title: "Column", value: ({ column }) => column },
      { title: "Value", value: ({ value }) => value ?? "(missing)", prose: true },
      { title: "Share of its rows", value: ({ share }) => share, format: percent(1) },
      { title: "Share of all rows", value: (typical) => typical.overall_share, format: percent(1) },
    ]),
  ];
}
