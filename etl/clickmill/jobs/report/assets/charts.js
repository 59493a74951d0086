// This file draws Plotly charts in the page's colors. A chart is redrawn when the color scheme
// changes, or when the user chooses other data for it.

const PALETTE = ["#4e79a7", "#f28e2b", "#59a14f", "#e15759", "#b07aa1", "#17becf", "#d4b106",
  "#ff9da7", "#9c755f", "#8cd17d", "#7b6fde", "#d37295"];
const NOISE_COLOR = "#8888";
const MAX_LABEL_LENGTH = 18;
const PIXELS_PER_LABEL = 22;  // A label that is turned upright needs this much of an x axis.
const charts = [];

// Returns the current value of one of the color variables in page.css.
const themeColor = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`).trim();

// Returns the color of a cluster or a model. DBSCAN's noise has the index -1.
const seriesColor = (index) => (index < 0 ? NOISE_COLOR : PALETTE[index % PALETTE.length]);

// Plotly interprets some HTML tags in its labels, so names from the data must be escaped.
const escapeLabel = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");

// Escapes a name for an axis, and cuts out its middle if it is too long.
function tickLabel(text) {
  if (text.length <= MAX_LABEL_LENGTH) return escapeLabel(text);
  return escapeLabel(`${text.slice(0, 8)}…${text.slice(-9)}`);
}

// Returns an axis that labels the positions 0, 1, 2 and so on with names. Given the names
// themselves, Plotly would merge equal ones, and take some for numbers or dates.
function namedAxis(names, maxLabels = 40) {
  const step = Math.ceil(names.length / maxLabels);
  const tickvals = names.map((_, index) => index).filter((index) => index % step === 0);
  const ticktext = tickvals.map((index) => tickLabel(names[index]));
  return { tickvals, ticktext, ticklabeloverflow: "allow", showgrid: false };
}

// Returns an empty element whose draw() method draws a chart in it. Each time, describe(width) is
// called for the traces, the x and y axes, and any other entries of Plotly's layout.
function chart(height, describe) {
  const container = element("div", { className: "chart" });
  container.style.height = `${height}px`;
  container.draw = () => {
    const { traces, x, y, ...overrides } = describe(container.clientWidth);
    const axis = { gridcolor: themeColor("line"), zeroline: false, automargin: true, fixedrange: true };
    const layout = {
      font: { color: themeColor("muted"), family: "system-ui, sans-serif", size: 12 },
      paper_bgcolor: "rgba(0,0,0,0)",
      plot_bgcolor: "rgba(0,0,0,0)",
      margin: { l: 10, r: 10, t: 10, b: 10 },
      showlegend: false,
      xaxis: { ...axis, ...x },
      yaxis: { ...axis, ...y },
      ...overrides,
    };
    return Plotly.react(container, traces, layout, { displayModeBar: false, responsive: true });
  };
  charts.push(container);
  return container;
}

const drawAll = () => Promise.all(charts.map((container) => container.draw()));
const axisTitle = (text) => ({ title: { text: escapeLabel(text), standoff: 8 } });
const lineTrace = (x, y, overrides) =>
  ({ x, y, mode: "lines+markers", line: { color: themeColor("accent") }, ...overrides });

// Decompresses and runs the copy of plotly.js that page.py embeds as base64 of gzip.
async function loadPlotly() {
  const compressed = atob(document.getElementById("plotly").textContent);
  const stream = new Blob([Uint8Array.from(compressed, (char) => char.charCodeAt(0))]).stream();
  const source = await new Response(stream.pipeThrough(new DecompressionStream("gzip"))).text();
  document.head.append(element("script", { textContent: source }));
}
