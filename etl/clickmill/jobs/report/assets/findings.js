// This file builds the page's heading, and the findings that open it.

const MAX_HEADLINES = 6;  // Any further findings are listed as lesser ones.

// Says which rows the page describes, and what it means by a click.
function introduction({ stats, schema, days, columns }) {
  const labelledRows = sum(days.filter(({ clicks }) => clicks !== null).map(({ rows }) => rows));
  const rows = plural(stats.rows, stats.synthetic ? "synthetic row" : "row");
  let clicks = "The rows have no labels, so there are no click rates.";
  if (labelledRows) {
    const scope = labelledRows < stats.rows ? `Of the ${plural(labelledRows, "row")} with labels` : "Of these rows";
    clicks = `${scope}, ${integer(stats.clicks)} ${stats.clicks === 1 ? "is a click" : "are clicks"} `
      + `(${percent(2)(stats.clicks / labelledRows)}).`;
  }
  return note(
    `This report describes ${plural(columns.length, "feature column")} and ${rows} in ${plural(days.length, "day")}.`,
    clicks,
    schema.is_own && labelledRows > 0 && `A “click” is a row whose label, ${schema.label}, is positive.`,
    schema.is_own && "A “day” is one of the files or partitions that were read.",
    schema.where && `Only the rows where ${schema.where} are included.`,
    schema.weight && `Every row counts once, whatever its weight in the column ${schema.weight}.`,
  );
}

function findingsSection({ headlines }) {
  const item = ({ text, section, view, is_warning: isWarning }) => element("li", {},
    isWarning && element("strong", { className: "warning" }, "Caution: "), text, " ",
    section && viewLink(section, view, "See the figures."));
  const lesser = headlines.slice(MAX_HEADLINES);
  return [
    element("ol", {}, headlines.slice(0, MAX_HEADLINES).map(item)),
    lesser.length > 0 && titled("Further findings", element("ul", {}, lesser.map(item))),
  ];
}
