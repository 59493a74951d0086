// Builds elements. Strings become text nodes, so no name is ever read as markup.

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.flat().filter((child) => child || child === 0));
  return made;
}

const note = (...words) => element("p", {}, ...words);
const pair = (...parts) => element("div", { className: "pair" }, ...parts);
const titled = (title, ...parts) => element("div", {}, element("h3", {}, title), ...parts);
const counted = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;

const orDash = (format) => (value) => (value === null || value === undefined ? "–" : format(value));
const whole = orDash((value) => Math.round(value).toLocaleString("en-US"));
const fixed = (digits) => orDash((value) => value.toFixed(digits));
const percent = (digits) => orDash((share) => `${(100 * share).toFixed(digits)}%`);
const brief = orDash((value) =>
  value.toLocaleString("en-US", { notation: "compact", maximumSignificantDigits: 3 }));
const bytes = orDash((size) => {
  const power = Math.min(4, Math.floor(Math.log10(size || 1) / 3));
  return `${Number((size / 1000 ** power).toPrecision(3))} ${["B", "KB", "MB", "GB", "TB"][power]}`;
});

// Each field is [title, value of an item, format]. One without a format holds words.
function sortableTable(items, fields, onRow = () => {}) {
  const look = (format) => ({ className: format ? "" : "words" });
  const rows = items.map((item) => {
    const cells = fields.map(([, value, format]) =>
      element("td", look(format), (format ?? String)(value(item))));
    const row = element("tr", {}, cells);
    onRow(row, item);
    return { item, row };
  });
  const body = element("tbody", {}, rows.map(({ row }) => row));
  const heads = fields.map(([title, value, format]) => {
    const head = element("th", look(format), element("button", { type: "button" }, title));
    head.onclick = () => {
      const before = head.getAttribute("aria-sort");
      const falling = before ? before === "ascending" : Boolean(format);
      heads.forEach((other) => other.removeAttribute("aria-sort"));
      head.setAttribute("aria-sort", falling ? "descending" : "ascending");
      const sorted = [...rows].sort((a, b) => compare(value(a.item), value(b.item), falling));
      body.append(...sorted.map(({ row }) => row));
    };
    return head;
  });
  const table = element("table", {}, element("thead", {}, element("tr", {}, heads)), body);
  return element("div", { className: "scroll" }, table);
}

// What is undefined comes last either way.
function compare(a, b, falling) {
  const lacking = [a, b].map((value) => value === null || value === undefined);
  if (lacking[0] || lacking[1]) return lacking[0] - lacking[1];
  const order = typeof a === "string" ? a.localeCompare(b, "en", { numeric: true }) : a - b;
  return falling ? -order : order;
}

function picker(label, choices, onPick) {
  const options = choices.map(([value, text]) => element("option", { value }, text));
  const select = element("select", { onchange: () => onPick(select.value) }, options);
  return { select, label: element("label", {}, `${label} `, select) };
}
