// This file builds the section on columns, and defines the figures that describe a column.

// Returns the fields that the table of all columns and the view of a single one share.
function columnFields({ stats }) {
  return {
    missing: {
      title: "Missing, of all rows", value: (column) => column.nulls / stats.rows, format: percent(1),
      meaning: "The share of rows whose cell, or list, is empty. The other cells are called filled.",
    },
    zero: {
      title: "Zero, of all rows", value: (column) => shareOfRows(column, column.zero_share, stats), format: percent(1),
      meaning: "The share of rows whose value is 0. A missing cell is not a zero.",
    },
    distinct: { title: "Distinct values", value: (column) => column.distinct, format: integer },
    singletons: { title: "Values seen once", value: (column) => column.singletons, format: integer },
    coverage: {
      title: "Values for 90% of filled cells", value: (column) => column.coverage["0.9"], format: integer,
      meaning: "This many of the most frequent values account for 90% of the filled cells.",
    },
    entropy: {
      title: "Entropy", value: (column) => column.entropy, format: fixed(2),
      meaning: "How varied the filled cells are, in bits. One value gives 0, and 1,024 equally common values give 10.",
    },
    information: {
      title: "Mutual information", value: (column) => column.mutual_information, format: fixed(5),
      meaning: "How much the column alone tells about clicks, in bits, where 0 is nothing. Chance adds a little, and "
        + "more with few rows. Rare values are pooled, so a column of ids scores low even if it helps a model.",
    },
    informationValue: {
      title: "Information value", value: (column) => column.information_value, format: fixed(4),
      meaning: "Another measure of the same. By convention, below 0.02 is negligible and above 0.3 is strong.",
    },
  };
}

// Converts a share of a numeric column's filled cells, as stats.json has it, to a share of all rows.
const shareOfRows = (column, share, stats) => (isMissing(share) ? null : (share * column.filled) / stats.rows);

function columnsSection(results) {
  const { columns } = results;
  const fields = columnFields(results);
  const has = (kind) => columns.some((column) => column.kind === kind);
  const hasInformation = columns.some((column) => column.mutual_information !== null);
  const mostInformative = columns.reduce((best, column) =>
    (column.mutual_information > best.mutual_information ? column : best));
  return [
    note("These figures are exact. They describe the rows of all days, before any recipe changes them.",
      "Choose a heading to sort a table, or a column's name to see more about it.",
      has("list") && "In a column of lists, each item counts as one filled cell, apart from any that the schema cuts off."),
    table({
      section: "columns", id: "columns", caption: "All columns", items: columns,
      fields: [
        { title: "Column", value: (column) => column.name, cell: (column) => columnLink(column.name) },
        { title: "Kind", value: (column) => column.kind },
        fields.missing,
        has("numeric") && fields.zero,
        hasInformation && fields.information,
        hasInformation && fields.informationValue,
        fields.distinct,
        fields.singletons,
        fields.coverage,
        fields.entropy,
        has("numeric") && {
          title: "Median", value: (column) => column.quantiles?.["0.5"], format: number,
          meaning: "The middle value of the filled cells. A dash marks a figure that does not apply.",
        },
        has("numeric") && { title: "Maximum", value: (column) => column.max, format: number },
      ],
    }),
    chooser({
      section: "columns", key: "column", caption: "Column", choices: choicesByName(columns), first: mostInformative,
      build: (column) => columnView(column, results),
    }),
  ];
}
