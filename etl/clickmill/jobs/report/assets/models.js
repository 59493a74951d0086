// This file builds the section that compares the workspace's model versions.

function modelsSection({ models }) {
  if (!models?.length) return null;
  const traceForEachModel = (points) => models.map((model, index) => ({
    ...points(model), mode: "lines+markers", marker: { size: 4 }, line: { color: seriesColor(index) },
    name: escapeLabel(model.name), hoverinfo: "name+x+y",
  }));
  const table = sortableTable(models, [
    ["Version", (model) => (model.withdrawn ? `${model.name} (rolled back)` : model.name)],
    ["Model", (model) => model.model],
    ["AUC", (model) => model.auc, fixed(4)],
    ["Log loss", (model) => model.log_loss, fixed(4)],
    ["Calibration", (model) => model.calibration, fixed(3)],
    ["Epochs", (model) => model.best_epoch, fixed(2)],
    ["Samples/s", (model) => model.samples_per_second, integer],
    ["Training rows", (model) => model.train_rows, integer],
    ["Validated on", (model) => validationSet(model) + footnoteMarks(model)],
  ], (row, model) => {
    row.cells[0].style.borderLeft = `8px solid ${seriesColor(models.indexOf(model))}`;
  });
  const learningCurves = chart(280, () => ({
    traces: traceForEachModel(({ curve }) => ({
      x: curve.map((point) => point.epoch),
      y: curve.map((point) => point.log_loss),
    })),
    x: axisTitle("epoch"),
  }));
  const maxPredicted = Math.max(...models.flatMap((model) => model.reliability.map((bin) => bin.predicted)));
  const reliabilityDiagram = chart(280, () => ({
    traces: traceForEachModel(({ reliability }) => ({
      x: reliability.map((bin) => bin.predicted),
      y: reliability.map((bin) => bin.observed),
    })),
    x: { tickformat: ".0%", ...axisTitle("predicted click rate") },
    y: { tickformat: ".0%" },
    // A perfectly calibrated model lies on this diagonal.
    shapes: [{ type: "line", x0: 0, y0: 0, x1: maxPredicted, y1: maxPredicted,
      line: { color: themeColor("muted"), dash: "dot" } }],
  }));
  return [
    table,
    note(...modelFootnotes(models)),
    pair(
      titled("Log loss during training", learningCurves),
      titled("Observed click rate, by decile of the score", reliabilityDiagram),
    ),
  ];
}

// Describes the rows that a model was validated on, such as "day_23" or "10.0% of day_0".
function validationSet(model) {
  const days = model.valid_days.join(", ");
  return model.valid_fraction ? `${percent(1)(model.valid_fraction)} of ${days}` : days;
}

function footnoteMarks(model) {
  let marks = "";
  if (model.transform_saw_validation) marks += " *";
  if (model.model_saw_validation) marks += " †";
  return marks;
}

function modelFootnotes(models) {
  const sentences = ["Calibration is the number of predicted clicks divided by the number of observed clicks. "];
  const validationSets = new Set(models.map((model) => `${validationSet(model)} ${model.rows}`));
  if (validationSets.size > 1) {
    sentences.push("The models were validated on different rows, so not all metrics are comparable. ");
  }
  if (models.some((model) => model.transform_saw_validation)) {
    sentences.push("* The Transform was fitted on these rows too. ");
  }
  if (models.some((model) => model.model_saw_validation)) {
    sentences.push("† The model had already been trained on these days. ");
  }
  if (models.some((model) => model.synthetic)) {
    sentences.push("Metrics from synthetic rows say nothing about real data.");
  }
  return sentences;
}
