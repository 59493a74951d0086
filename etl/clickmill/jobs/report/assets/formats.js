// This file turns numbers into text. No format rounds a figure to "none" or "all" unless it is so.

const Z_95 = 1.959963984540054;
const BYTE_UNITS = ["B", "KB", "MB", "GB", "TB"];

const isMissing = (value) => value === null || value === undefined;
const sum = (values) => values.reduce((total, value) => total + value, 0);

// Returns a quotient, or null if it is not defined.
const ratio = (part, whole) => (isMissing(part) || !whole ? null : part / whole);

// Wraps a format, so that it shows a missing value as a dash.
const orDash = (format) => (value) => (isMissing(value) ? "–" : format(value));

const WHOLE_NUMBERS = new Intl.NumberFormat("en-US", { maximumFractionDigits: 0 });
const integer = orDash((value) => WHOLE_NUMBERS.format(value));

// Returns a format with so many decimals. It drops the sign of a figure that rounds to zero.
const fixed = (decimals) => orDash((value) => Number(value.toFixed(decimals)).toFixed(decimals));

// Returns a format for a fraction, as in percent(1)(0.25), which gives "25.0%".
const percent = (decimals) => orDash((fraction) => {
  const text = (100 * fraction).toFixed(decimals);
  const step = 10 ** -decimals;
  if (fraction > 0 && Number(text) === 0) return `<${step.toFixed(decimals)}%`;
  if (fraction < 1 && Number(text) === 100) return `>${(100 - step).toFixed(decimals)}%`;
  return `${text}%`;
});

// Formats a value of a column. It keeps every digit before the point, and `digits` in all.
function withDigits(value, digits) {
  const size = Math.abs(value);
  if (size >= 1e15 || (size > 0 && size < 1e-4)) return Number(value.toPrecision(digits)).toExponential();
  if (Number.isInteger(value) || size >= 10 ** digits) return integer(value + 0);
  return value.toLocaleString("en-US", { maximumSignificantDigits: digits });
}
const number = orDash((value) => withDigits(value, 6));

// Returns the shortest format that keeps these values apart, such as the edges of bins.
function formatApart(values) {
  const distinct = new Set(values).size;
  let digits = 3;
  while (digits < 17 && new Set(values.map((value) => withDigits(value, digits))).size < distinct) digits += 1;
  return (value) => withDigits(value, digits);
}

const bytes = orDash((size) => {
  const power = Math.min(BYTE_UNITS.length - 1, Math.floor(Math.log10(Math.max(size, 1)) / 3));
  return `${Number((size / 1000 ** power).toPrecision(3))} ${BYTE_UNITS[power]}`;
});

// Returns a count with its noun, such as "1 row" or "2,000 rows".
const plural = (count, noun, nouns = `${noun}s`) => `${integer(count)} ${count === 1 ? noun : nouns}`;

// Joins the first few names, and says how many more there are.
function someNames(names, maxNames = 20) {
  const shown = names.slice(0, maxNames).join(", ");
  return names.length > maxNames ? `${shown} and ${integer(names.length - maxNames)} more` : shown;
}

// Returns a click rate with its 95% Wilson interval, or null if there are no rows or no labels.
function clickRate(clicks, rows) {
  if (isMissing(clicks) || !rows) return null;
  const center = clicks + Z_95 ** 2 / 2;
  const margin = Z_95 * Math.sqrt((clicks * (rows - clicks)) / rows + Z_95 ** 2 / 4);
  const scale = rows + Z_95 ** 2;
  return {
    rate: clicks / rows,
    low: clicks === 0 ? 0 : (center - margin) / scale,
    high: clicks === rows ? 1 : (center + margin) / scale,
  };
}

// Returns a format for a pair of bounds.
const range = (format) => orDash(([low, high]) => `${format(low)} to ${format(high)}`);

const rateWithInterval = orDash(({ rate, low, high }) => `${percent(2)(rate)} (${range(percent(2))([low, high])})`);
