// This file builds the view of one day: the checks that it fails, and how each column changed on it.

const DAY_PAGE_ROWS = 15;

function dayView(day, { days, columns, daily, findings }) {
  const dayIndex = days.indexOf(day);
  const hasEarlier = dayIndex > 0;
  const earlierRows = sum(days.slice(0, dayIndex).map(({ rows }) => rows));
  const own = findings.filter((finding) => finding.day === day.name);
  const items = columns.map(({ name }, index) => ({ name, index }));
  const metric = (name) => ({ ...DRIFT_METRICS[name], value: ({ index }) => daily[name][index][dayIndex] });
  const drift = metric("psi");
  return [
    own.length > 0 && element("ul", { className: "crossed" }, own.map((each) => element("li", {}, findingSentence(each)))),
    note(
      hasEarlier && !own.length && `${day.name} crossed no limit.`,
      hasEarlier
        ? `With ${plural(day.rows, "row")} against ${integer(earlierRows)} on the earlier days, a column counts as `
          + `drifted above a PSI of ${fixed(2)(day.psi_limit)}.`
        : `${day.name} is the first day, so only its size could be checked.`,
    ),
    table({
      section: "days", id: "day-columns", pageRows: DAY_PAGE_ROWS,
      caption: `${day.name}: all columns`, order: hasEarlier && "starting with the highest drift",
      items: items.sort((a, b) => drift.value(b) - drift.value(a)),
      fields: [
        { title: "Column", value: ({ name }) => name, cell: ({ name }) => columnLink(name) },
        hasEarlier && drift,
        hasEarlier && metric("jensen_shannon"),
        hasEarlier && metric("unseen"),
        { title: "Missing, of the day's rows", format: percent(1),
          value: ({ index }) => daily.nulls[index][dayIndex] / day.rows },
        hasEarlier && { title: "Missing, of earlier rows", format: percent(1),
          value: ({ index }) => sum(daily.nulls[index].slice(0, dayIndex)) / earlierRows },
      ],
    }),
  ];
}
