// This file builds the page's HTML elements, and formats numbers. Strings always become text
// nodes, so no name in the data is ever read as markup.

// Creates an element. Arrays of children are flattened, and null, false and "" are skipped, so a
// caller can pass null for an optional child.
function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.flat().filter((child) => child || child === 0));
  return node;
}

const note = (...sentences) => element("p", {}, ...sentences);
const titled = (title, ...children) => element("div", {}, element("h3", {}, title), ...children);

// Lays its children out in two columns, or in one on a narrow screen.
const pair = (...children) => element("div", { className: "pair" }, ...children);

const isMissing = (value) => value === null || value === undefined;

// Wraps a format, so that it shows a missing value as a dash.
const orDash = (format) => (value) => (isMissing(value) ? "–" : format(value));

// These format a number: 1,234,567 as an integer, and 1.23M in compact form.
const integer = orDash((value) => Math.round(value).toLocaleString("en-US"));
const compact = orDash((value) =>
  value.toLocaleString("en-US", { notation: "compact", maximumSignificantDigits: 3 }));

// These return a format with so many decimals, as in percent(1)(0.25), which gives "25.0%".
const fixed = (decimals) => orDash((value) => value.toFixed(decimals));
const percent = (decimals) => orDash((fraction) => `${(100 * fraction).toFixed(decimals)}%`);

const BYTE_UNITS = ["B", "KB", "MB", "GB", "TB"];
const bytes = orDash((size) => {
  const power = Math.min(BYTE_UNITS.length - 1, Math.floor(Math.log10(Math.max(size, 1)) / 3));
  return `${Number((size / 1000 ** power).toPrecision(3))} ${BYTE_UNITS[power]}`;
});

// Returns a count with its noun, such as "1 row" or "2,000 rows".
const plural = (count, noun) => `${integer(count)} ${noun}${count === 1 ? "" : "s"}`;

// Builds a table with a row for each item, which sorts when a heading is clicked.
//
// Each field is [title, getValue, format], and a field without a format holds text. The first click
// sorts numbers in descending order, and text in ascending order. onRow(row, item) is called once
// for each row, and may decorate it.
function sortableTable(items, fields, onRow = () => {}) {
  const cellProperties = (format) => ({ className: format ? "" : "text" });
  const rows = items.map((item) => {
    const cells = fields.map(([, getValue, format]) =>
      element("td", cellProperties(format), (format ?? String)(getValue(item))));
    const row = element("tr", {}, cells);
    onRow(row, item);
    return { item, row };
  });
  const body = element("tbody", {}, rows.map(({ row }) => row));
  const headings = fields.map(([title, getValue, format]) => {
    const heading = element("th", cellProperties(format), element("button", { type: "button" }, title));
    heading.onclick = () => {
      const oldOrder = heading.getAttribute("aria-sort");
      const descending = oldOrder ? oldOrder === "ascending" : Boolean(format);
      headings.forEach((other) => other.removeAttribute("aria-sort"));
      heading.setAttribute("aria-sort", descending ? "descending" : "ascending");
      const sorted = [...rows].sort((a, b) => compare(getValue(a.item), getValue(b.item), descending));
      body.append(...sorted.map(({ row }) => row));
    };
    return heading;
  });
  const table = element("table", {}, element("thead", {}, element("tr", {}, headings)), body);
  return element("div", { className: "scroll" }, table);
}

// Compares two cells for sorting. Missing values come last in either direction.
function compare(a, b, descending) {
  if (isMissing(a) && isMissing(b)) return 0;
  if (isMissing(a)) return 1;
  if (isMissing(b)) return -1;
  const order = typeof a === "string" ? a.localeCompare(b, "en", { numeric: true }) : a - b;
  return descending ? -order : order;
}

// Builds a drop-down list from [value, text] choices. It returns the list, and the label that
// contains it.
function dropdown(caption, choices, onChange) {
  const options = choices.map(([value, text]) => element("option", { value }, text));
  const select = element("select", { onchange: () => onChange(select.value) }, options);
  return { select, label: element("label", {}, `${caption} `, select) };
}
