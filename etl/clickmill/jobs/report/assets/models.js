// The section that compares the workspace's models.

function modelsSection({ models }) {
  if (!models?.length) return null;
  const lines = (trace) => models.map((model, at) => ({
    ...trace(model), mode: "lines+markers", marker: { size: 4 }, line: { color: clusterColour(at) },
    name: plain(model.name), hoverinfo: "name+x+y",
  }));
  const validated = (m) => (m.valid_fraction ? `${percent(1)(m.valid_fraction)} of ` : "") + m.valid_days.join(", ");
  const table = sortableTable(models, [
    ["Version", (m) => m.name + (m.withdrawn ? " (rolled back)" : "")],
    ["Model", (m) => m.model],
    ["AUC", (m) => m.auc, fixed(4)],
    ["Log loss", (m) => m.log_loss, fixed(4)],
    ["Calibration", (m) => m.calibration, fixed(3)],
    ["Epochs", (m) => m.best_epoch, fixed(2)],
    ["Samples/s", (m) => m.samples_per_second, whole],
    ["Trained on", (m) => m.train_rows, whole],
    ["Validated on", (m) => `${validated(m)}${m.transform_saw_validation ? " *" : ""}${m.model_saw_validation ? " †" : ""}`],
  ], (row, model) => (row.cells[0].style.borderLeft = `8px solid ${clusterColour(models.indexOf(model))}`));
  const curves = chart(280, () => ({
    traces: lines(({ curve }) => ({ x: curve.map((p) => p.epoch), y: curve.map((p) => p.log_loss) })),
    x: axisTitle("epoch"),
  }));
  const most = Math.max(...models.flatMap((m) => m.reliability.map((g) => g.predicted)));
  const reliability = chart(280, () => ({
    traces: lines((m) => ({ x: m.reliability.map((g) => g.predicted), y: m.reliability.map((g) => g.observed) })),
    x: { tickformat: ".0%", ...axisTitle("predicted") },
    y: { tickformat: ".0%" },
    shapes: [{ type: "line", x0: 0, y0: 0, x1: most, y1: most, line: { color: colour("faint"), dash: "dot" } }],
  }));
  return [
    table,
    note("Calibration is predicted over observed clicks. ",
      new Set(models.map((m) => `${validated(m)} ${m.rows}`)).size > 1 && "The validation rows differ, so not all figures compare. ",
      models.some((m) => m.transform_saw_validation) && "* The Transform was fitted on these rows too. ",
      models.some((m) => m.model_saw_validation) && "† The model had learned from these days. ",
      models.some((m) => m.synthetic) && "Figures from synthetic rows say nothing of real ones."),
    pair(titled("Log loss while learning", curves), titled("Observed click rate, by tenths of the score", reliability)),
  ];
}
