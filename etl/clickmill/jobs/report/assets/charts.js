// This file draws Plotly charts in the page's colors. A chart is drawn again when its width or the
// color scheme changes.

const PALETTE = ["#4e79a7", "#f28e2b", "#59a14f", "#e15759", "#b07aa1", "#17becf", "#d4b106",
  "#ff9da7", "#9c755f", "#8cd17d", "#7b6fde", "#d37295"];
const GREY = "#88888888";
const MAX_LABEL_LENGTH = 19;
const PIXELS_PER_LABEL = 24;  // A slanted label needs this much of an x axis.
const PIXELS_PER_UPRIGHT_LABEL = 11;
const PIXELS_PER_LETTER = 7;
const Y_AXIS_PIXELS = 70;
const MAX_MARKERS = 60;  // A line with more points than this is clearer without markers.

// Returns the current value of one of the color variables in page.css.
const themeColor = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`).trim();

// Plotly interprets some HTML tags in its labels, so names from the data must be escaped.
const escapeLabel = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");

// Escapes a name for an axis, and cuts out its middle if it is too long.
function tickLabel(text) {
  // Cutting a range of numbers would change them.
  if (text.length <= MAX_LABEL_LENGTH || /^(over )?[-+.,\de]+ to [-+.,\de]+$/.test(text)) return escapeLabel(text);
  return escapeLabel(`${text.slice(0, 9)}…${text.slice(-9)}`);
}

// Returns an axis that labels the positions 0, 1, 2 and so on with names. Given the names
// themselves, Plotly would merge equal ones, and take some for numbers or dates.
function namedAxis(names, maxLabels) {
  const step = Math.ceil(names.length / maxLabels);
  const last = names.length - 1;
  const tickvals = names.map((_, index) => index).filter((index) => (last - index) % step === 0);
  const ticktext = tickvals.map((index) => tickLabel(names[index]));
  return { tickvals, ticktext, range: [-0.5, last + 0.5], ticklabeloverflow: "allow", showgrid: false };
}

// Returns a named x axis. It sets the labels' angle, because Plotly's own choice can fail to settle.
function namesAcross(names, width) {
  const room = Math.max(width - Y_AXIS_PIXELS, PIXELS_PER_LABEL);
  const isTight = names.length * PIXELS_PER_LABEL > room;
  if (isTight && names.length * PIXELS_PER_UPRIGHT_LABEL <= room) {
    return { ...namedAxis(names, names.length), tickangle: -90, tickfont: { size: 10 } };
  }
  const axis = namedAxis(names, Math.floor(room / PIXELS_PER_LABEL));
  const lengths = axis.tickvals.map((index) => Math.min(names[index].length, MAX_LABEL_LENGTH));
  let tickangle = -90;
  if ((Math.max(...lengths) + 1) * PIXELS_PER_LETTER * lengths.length <= room) tickangle = 0;
  else if (lengths[0] * PIXELS_PER_LETTER <= Y_AXIS_PIXELS + room / lengths.length / 2) tickangle = -45;
  return { ...axis, tickangle };
}

const namesDown = (names, maxLabels = names.length) =>
  ({ ...namedAxis(names, maxLabels), range: [names.length - 0.5, -0.5] });
const axisTitle = (text) => ({ title: { text: escapeLabel(text), standoff: 8 } });
const PERCENT_AXIS = { tickformat: "~%", rangemode: "tozero" };

// Builds a figure whose title is also the chart's accessible name. `reading` says how to read it, and
// `key` holds the entries of its legend. describe(width) returns the traces, the x and y axes, and any
// other entries of Plotly's layout.
function chart({ title, reading, key, height = 260, describe }) {
  const container = element("div", { className: "chart", role: "img", ariaLabel: title, describe });
  container.style.height = `${height}px`;
  return element("figure", {},
    element("figcaption", {}, element("h3", {}, title), reading && note(reading)), key && legend(key), container);
}

function drawChart(container) {
  const width = container.clientWidth;
  const appearance = `${width} ${themeColor("text")}`;
  if (container.appearance === appearance) return null;
  container.appearance = appearance;
  const { traces, x, y, ...overrides } = container.describe(width);
  const axis = { gridcolor: themeColor("line"), zeroline: false, fixedrange: true };
  const layout = {
    width,
    height: container.clientHeight,
    font: { color: themeColor("muted"), family: "system-ui, sans-serif", size: 12 },
    paper_bgcolor: "rgba(0,0,0,0)",
    plot_bgcolor: "rgba(0,0,0,0)",
    margin: { l: 10, r: 18, t: 10, b: 10 },
    showlegend: false,
    // If both axes may widen the same margin, Plotly's layout can fail to settle.
    xaxis: { ...axis, automargin: "height", ...x },
    yaxis: { ...axis, automargin: "width", ...y },
    ...overrides,
  };
  return Plotly.react(container, traces, layout, { displayModeBar: false });
}

// Draws the charts that are new or out of date. A program that drives a browser can wait for the
// body's attribute data-drawn.
async function drawCharts() {
  if (!window.Plotly) return;
  delete document.body.dataset.drawn;
  const charts = [...document.querySelectorAll(".chart")];
  await Promise.all(charts.map(drawChart));
  document.body.dataset.drawn = charts.length;
}

// Frees what Plotly holds for the charts in an element that is about to be emptied.
const forgetCharts = (parent) => parent.querySelectorAll(".chart").forEach((each) => window.Plotly?.purge(each));

const lineTrace = (x, y, overrides) => ({
  x, y, mode: y.length > MAX_MARKERS ? "lines" : "lines+markers", line: { color: themeColor("accent") }, ...overrides,
});

// Returns the attributes of a trace that show these texts under the pointer.
const hover = (texts) => ({ hovertext: texts.map(escapeLabel), hoverinfo: "text" });

// Returns error bars from the values to their bounds, each of which is [low, high] or missing.
const errorBars = (values, bounds, color) => ({
  array: values.map((value, index) => (bounds[index] ? bounds[index][1] - value : 0)),
  arrayminus: values.map((value, index) => (bounds[index] ? value - bounds[index][0] : 0)),
  color, thickness: 1, width: values.length > MAX_MARKERS ? 0 : 2,
});

// Returns a trace of click rates with their intervals. Each group is { name, rows, clicks }.
function rateTrace(groups, unit = "row") {
  const rates = groups.map(({ clicks, rows }) => clickRate(clicks, rows));
  const y = rates.map((each) => each?.rate ?? null);
  const color = themeColor("accent");
  return {
    y, mode: "markers", marker: { color, size: groups.length > MAX_MARKERS ? 3 : 6 }, cliponaxis: false,
    error_y: errorBars(y, rates.map((each) => each && [each.low, each.high]), color),
    ...hover(groups.map(({ name, rows }, index) => `${name}: ${rateWithInterval(rates[index])} of ${plural(rows, unit)}`)),
  };
}

const dotted = () => ({ color: themeColor("muted"), dash: "dot", width: 1.5 });
const horizontalLine = (y) => ({ type: "line", xref: "paper", x0: 0, x1: 1, y0: y, y1: y, line: dotted() });
const verticalLine = (x) => ({ type: "line", yref: "paper", y0: 0, y1: 1, x0: x, x1: x, line: dotted() });
