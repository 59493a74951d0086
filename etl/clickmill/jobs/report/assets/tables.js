// This file builds tables that can be sorted, searched and paged, and that define their own terms.

const PAGE_ROWS = 50;
const NATURAL_ORDER = new Intl.Collator("en", { numeric: true });

// Builds a table with a row for each item. The first field names the row.
//
// Each field is { title, value, format, cell, meaning, prose }. value(item) is what the rows are sorted
// by. A field with a format holds numbers, and any other holds text. cell(item) replaces the formatted
// value, `meaning` is printed under the table, and `prose` lets long text wrap. `order` says how the
// items are ordered. The parameters of the URL that hold the sort, the search and the page start with `id`.
function table({ section, id, caption, order, items, fields: optionalFields, pageRows = PAGE_ROWS }) {
  const fields = optionalFields.filter(Boolean);
  const [sortKey, findKey, pageKey] = ["sort", "find", "page"].map((name) => `${id}.${name}`);
  const change = (changes) => changeView(section, { [pageKey]: null, ...changes }, { replace: true });
  const headings = fields.map((field) => {
    const onclick = () => change({ [sortKey]: nextOrder(field, parameter(sortKey)) });
    return element("th", { scope: "col", className: cellClass(field) },
      element("button", { type: "button", onclick }, field.title));
  });
  const body = element("tbody", {});
  const grid = element("table", { ariaLabel: caption }, element("thead", {}, element("tr", {}, headings)), body);
  const search = element("input", { type: "search", placeholder: "Search", ariaLabel: `Search: ${caption}`,
    oninput: () => change({ [findKey]: search.value }) });
  const status = element("span", { role: "status" });
  const [previous, next] = ["Previous", "Next"].map((text) => element("button", { type: "button" }, text));
  const heading = element("h3", {});
  const isLong = items.length > pageRows;
  const container = element("div", { className: "table", tabIndex: -1 },
    heading,
    isLong && element("div", { className: "controls" }, search, previous, next, status),
    sidewaysScroller(grid, caption),
    definitions(fields.filter(({ meaning }) => meaning).map(({ title, meaning }) => [title, meaning])));
  container.dataset.key = id;

  onView(container, [sortKey, findKey, pageKey], () => {
    const query = isLong ? parameter(findKey) ?? "" : "";
    const found = sortItems(findItems(items, fields, query), fields, parameter(sortKey));
    const size = isPrinting ? Math.max(found.length, 1) : pageRows;
    const pageCount = Math.max(Math.ceil(found.length / size), 1);
    const page = Math.min(Math.max(parseInt(parameter(pageKey), 10) || 1, 1), pageCount);
    const first = (page - 1) * size;
    const shown = found.slice(first, first + size);
    body.replaceChildren(...shown.map((item) => tableRow(item, fields)));
    fields.forEach(({ title }, index) => {
      headings[index].ariaSort = { [title]: "ascending", [`-${title}`]: "descending" }[parameter(sortKey)] ?? null;
    });
    heading.textContent = order && !parameter(sortKey) ? `${caption}, ${order}` : caption;
    search.value = query;
    const span = shown.length ? `${integer(first + 1)} to ${integer(first + shown.length)}` : "0";
    const scope = query ? ` that match “${query}”, of ${integer(items.length)} in all` : "";
    status.textContent = `Showing ${span} of ${integer(found.length)}${scope}`;
    Object.assign(previous, { disabled: page === 1, onclick: () => change({ [pageKey]: page - 1 }) });
    Object.assign(next, { disabled: page === pageCount, onclick: () => change({ [pageKey]: page + 1 }) });
  });
  return container;
}

// Wraps a table, and adds a hint whenever it is too wide for the screen.
function sidewaysScroller(grid, caption) {
  const hint = element("p", { className: "hint", hidden: true }, "Scroll the table sideways for more.");
  const scroller = element("div", { className: "scroll", tabIndex: 0, role: "group", ariaLabel: caption }, grid);
  const observer = new ResizeObserver(() => {
    hint.hidden = scroller.scrollWidth <= scroller.clientWidth;
  });
  [scroller, grid].forEach((each) => observer.observe(each));
  return [hint, scroller];
}

const cellClass = ({ format, prose }) => (format ? "" : `text${prose ? " prose" : ""}`);

function tableRow(item, fields) {
  return element("tr", {}, fields.map((field, index) => {
    const content = field.cell ? field.cell(item) : (field.format ?? orDash(String))(field.value(item));
    const className = cellClass(field);
    if (index) return element("td", { className }, content);
    return element("th", { scope: "row", className }, element("div", {}, content));
  }));
}

// An order is a field's title, after a minus sign if it descends. Numbers descend at the first click.
function nextOrder({ title, format }, order) {
  if (order === title) return `-${title}`;
  if (order === `-${title}`) return title;
  return format ? `-${title}` : title;
}

function sortItems(items, fields, order) {
  const field = fields.find(({ title }) => order === title || order === `-${title}`);
  if (!field) return items;
  const direction = order === field.title ? 1 : -1;
  return [...items].sort((first, second) => {
    const [a, b] = [field.value(first), field.value(second)];
    if (isMissing(a) || isMissing(b)) return isMissing(a) - isMissing(b);  // Missing values come last.
    return direction * (typeof a === "string" ? NATURAL_ORDER.compare(a, b) : a - b);
  });
}

function findItems(items, fields, query) {
  if (!query) return items;
  const textFields = fields.filter(({ format }) => !format);
  return items.filter((item) =>
    textFields.some(({ value }) => String(value(item) ?? "").toLowerCase().includes(query.toLowerCase())));
}

const INTERVAL_MEANING = "The range in brackets is its 95% confidence interval, which is wide where there are few rows.";

// Returns the field for a click rate, which always comes with its interval. rateOf(item) is a clickRate().
const clickRateField = (rateOf, meaning = "The share of the rows that are clicks.") => ({
  title: "Click rate",
  value: (item) => rateOf(item)?.rate,
  format: percent(2),
  cell: (item) => rateWithInterval(rateOf(item)),
  meaning: `${meaning} ${INTERVAL_MEANING}`,
});
