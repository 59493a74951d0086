// This file builds the section on pairs of columns: correlations, and cells that are missing together.

const PAIR_PAGE_ROWS = 10;
const MAX_PAIRS = 50;

function pairsSection(results) {
  const { correlations, missing_together: groups } = results.stats;
  if (!groups || results.columns.length < 2) return null;
  return [correlations?.columns.length > 1 && correlationViews(correlations, results), missingGroups(groups, results)];
}

function correlationViews({ columns: names, matrix }, { columns, schema }) {
  const numericCount = columns.filter(({ kind }) => kind === "numeric").length;
  const pairs = names.flatMap((second, row) =>
    names.slice(0, row).map((first, column) => ({ first, second, value: matrix[row][column] })))
    .filter(({ value }) => value !== null).sort((a, b) => Math.abs(b.value) - Math.abs(a.value));
  const heatmap = chart({
    title: "Correlations of the numeric columns", height: 400,
    reading: "A blank cell belongs to a column that does not vary.",
    describe: (width) => ({
      traces: [{
        type: "heatmap", z: matrix, zmin: -1, zmax: 1, xgap: 1, ygap: 1, hoverinfo: "text", hoverongaps: false,
        text: names.map((y, row) => names.map((x, column) => escapeLabel(`${x}, ${y}: ${fixed(2)(matrix[row][column])}`))),
        colorscale: [[0, themeColor("warning")], [0.5, themeColor("line")], [1, themeColor("accent")]],
        colorbar: { thickness: 10, outlinewidth: 0 },
      }],
      x: namesAcross(names, width - 80),
      y: namesDown(names, 22),
    }),
  });
  return [
    note(
      "A correlation runs from -1, where one column falls as the other rises, through 0 to 1, where they rise together.",
      `These are Pearson's correlations of ${schema.is_own ? "sign(x) × ln(1 + |x|)" : "ln(1 + max(x, 0))"}.`,
      "A missing cell counts as 0 here, so two columns also correlate if they are missing in the same rows.",
      names.length < numericCount && `Only the first ${names.length} of ${integer(numericCount)} numeric columns are compared.`,
    ),
    pair(heatmap, pairs.length > 0 && table({
      section: "pairs", id: "pairs", items: pairs.slice(0, MAX_PAIRS), pageRows: PAIR_PAGE_ROWS,
      caption: pairs.length > MAX_PAIRS ? `The ${MAX_PAIRS} strongest correlations` : "All correlations",
      fields: [
        { title: "Columns", value: ({ first, second }) => `${first} and ${second}` },
        { title: "Correlation", value: ({ value }) => value, format: fixed(2) },
      ],
    })),
  ];
}

function missingGroups(groups, { stats, columns, schema }) {
  const caption = "Columns that are missing together";
  const scope = schema.paired_features < columns.length
    && `Only the first ${schema.paired_features} of ${integer(columns.length)} columns were searched.`;
  if (!groups.length) {
    return titled(caption, note("No two columns were found that are nearly always missing in the same rows.", scope));
  }
  return [table({
    section: "pairs", id: "missing", caption, items: groups,
    fields: [
      { title: "Columns", value: (group) => group.columns.join(", ") },
      { title: "Missing, of all rows", value: (group) => group.rows / stats.rows, format: percent(1) },
      { title: "Overlap", value: (group) => (group.exactly ? "exact" : "99% or more"),
        meaning: "Of the rows in which either of two columns is missing, the share in which both are." },
    ],
  }), scope && note(scope)];
}
