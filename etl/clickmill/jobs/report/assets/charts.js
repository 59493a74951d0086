// Charts in the page's colours. Each is drawn again when those or its own choices change.

const PALETTE = ["#4e79a7", "#f28e2b", "#59a14f", "#e15759", "#b07aa1", "#17becf", "#d4b106",
  "#ff9da7", "#9c755f", "#8cd17d", "#7b6fde", "#d37295"];
const charts = [];

const colour = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`).trim();
const clusterColour = (cluster) => (cluster < 0 ? "#8888" : PALETTE[cluster % PALETTE.length]);

// Plotly reads some tags in its labels.
const plain = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
const shortened = (text) => plain(text.length > 18 ? `${text.slice(0, 8)}…${text.slice(-9)}` : text);

// By position, since Plotly would join equal names, and take some for numbers or dates.
function namedAxis(names, most = 40) {
  const step = Math.ceil(names.length / most);
  const tickvals = names.map((_, index) => index).filter((index) => index % step === 0);
  const ticktext = tickvals.map((at) => shortened(names[at]));
  return { tickvals, ticktext, ticklabeloverflow: "allow", showgrid: false };
}

function chart(height, describe) {
  const box = element("div", { className: "chart" });
  box.style.height = `${height}px`;
  box.draw = () => {
    const { traces, x, y, ...more } = describe(box.clientWidth);
    const axis = { gridcolor: colour("line"), zeroline: false, automargin: true, fixedrange: true };
    const layout = {
      font: { color: colour("faint"), family: "system-ui, sans-serif", size: 12 },
      paper_bgcolor: "rgba(0,0,0,0)",
      plot_bgcolor: "rgba(0,0,0,0)",
      margin: { l: 10, r: 10, t: 10, b: 10 },
      showlegend: false,
      xaxis: { ...axis, ...x },
      yaxis: { ...axis, ...y },
      ...more,
    };
    return Plotly.react(box, traces, layout, { displayModeBar: false, responsive: true });
  };
  charts.push(box);
  return box;
}

const drawAll = () => Promise.all(charts.map((box) => box.draw()));
const axisTitle = (text) => ({ title: { text, standoff: 8 } });
const curve = (x, y, more) =>
  ({ x, y, mode: "lines+markers", line: { color: colour("accent") }, ...more });

async function loadPlotly() {
  const packed = atob(document.getElementById("plotly").textContent);
  const stream = new Blob([Uint8Array.from(packed, (letter) => letter.charCodeAt(0))]).stream();
  const source = await new Response(stream.pipeThrough(new DecompressionStream("gzip"))).text();
  document.head.append(element("script", { textContent: source }));
}
