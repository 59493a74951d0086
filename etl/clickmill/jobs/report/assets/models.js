// This file builds the section that compares the workspace's model versions.

const DASHES = ["solid", "dash", "dot"];  // Models that share a color differ in their lines.

function modelsSection({ models, schema }) {
  if (!models.length) return null;
  const styled = models.map((model, index) => ({
    ...model, color: PALETTE[index % PALETTE.length], dash: DASHES[Math.floor(index / PALETTE.length) % DASHES.length],
  }));
  const validations = [...new Set(models.map(({ validation }) => validation))];
  const onCurveRows = (rows) => styled.filter((model) => model.curve_rows === rows);
  return [
    note(
      "Models are scored on validation rows, which they did not learn from. Judge them by these scores.",
      validations.length > 1 && "Each table has other rows, so compare models only within one table.",
      "A small difference between two models can be chance.",
      models.some((model) => model.has_older_versions) && "Only the five latest versions of each model are shown.",
      models.some((model) => model.synthetic) && "Scores on synthetic rows say nothing about real data.",
    ),
    validations.map((validation, index) =>
      scoreTable(styled.filter((model) => model.validation === validation), index, index === validations.length - 1)),
    note(
      models.some((model) => model.transform_saw_validation)
        && "* The Transform was fitted on these rows too, so its ids and scaling have seen them. That can flatter a score.",
      models.some((model) => model.model_saw_validation) && "† The model had already been trained on these days.",
    ),
    pair(
      calibrationChart(styled),
      lossChart(onCurveRows("holdout"), "Log loss on the holdout rows during training",
        "The holdout is a part of each model's training days, set aside to decide when to stop. These are not the "
          + "validation rows of the tables, so the losses differ, and the models can come in another order."
          + `${schema.weight ? " Here, rows count by their weights." : ""}`),
      lossChart(onCurveRows("validation"), "Log loss on a sample of the validation rows during training",
        "These models had no holdout. The sample can be smaller than the validation rows, so the losses can differ "
          + `from those in the tables.${schema.weight ? " Here, rows count by their weights." : ""}`),
    ),
    chooser({
      section: "models", key: "model", caption: "Model", choices: choicesByName(styled), first: styled.at(-1),
      build: modelView,
    }),
  ];
}

const points = orDash((fraction) => `${(100 * fraction).toFixed(2)} points`);

// Builds the table of the models that share their validation rows. Only the last one defines the terms.
function scoreTable(models, index, isLast) {
  const rowName = (model) => [
    swatch(model.color), viewLink("models", { model: model.name }, model.name),
    model.withdrawn && " (rolled back)", model.candidate && " (candidate)",
    model.transform_saw_validation && " *", model.model_saw_validation && " †",
  ];
  const fields = [
    { title: "Version", value: (model) => model.name, cell: rowName },
    { title: "Architecture", value: (model) => model.model },
    { title: "Log loss", value: (model) => model.log_loss, format: fixed(4),
      meaning: "The error of the predicted probabilities. Lower is better." },
    { title: "Log loss without a model", value: (model) => model.baseline_log_loss, format: fixed(4),
      meaning: "What predicting these rows' average click rate for each of them gives. A useful model is below it." },
    { title: "AUC", value: (model) => model.auc, format: fixed(4),
      cell: (model) => [fixed(4)(model.auc), model.auc_interval && ` (${range(fixed(3))(model.auc_interval)})`],
      meaning: "The chance that a click is scored above a row without one. 0.5 is guessing, and 1 is perfect. "
        + "The range in brackets is an approximate 95% confidence interval." },
    { title: "Predicted ÷ observed clicks", value: (model) => model.calibration, format: fixed(3),
      meaning: "Above 1, the model predicts too many clicks in total, and below 1 too few." },
    { title: "Calibration error", value: (model) => model.calibration_error, format: points,
      meaning: "The mean gap between predicted and observed click rates over the tenths of the rows by score, in "
        + "percentage points. Lower is better. With few rows, chance alone gives a gap." },
  ];
  return table({
    section: "models", id: `models${index + 1}`, caption: `Scores on the validation rows: ${models[0].validation}`,
    items: [...models].sort((a, b) => a.log_loss - b.log_loss),
    fields: isLast ? fields : fields.map((field) => ({ ...field, meaning: null })),
  });
}

const modelLine = ({ color, dash }) => ({ mode: "lines+markers", line: { color, dash }, marker: { size: 4 } });
const modelLabel = ({ name, dash }) => name + { solid: "", dash: " (dashed)", dot: " (dotted)" }[dash];

function lossChart(models, title, reading) {
  if (!models.length) return null;
  return chart({
    title, height: 300,
    reading: `${reading} A diamond marks the weights that were kept. An epoch is one pass over the training rows.`,
    key: models.map((model) => [model.color, modelLabel(model)]),
    describe: () => ({
      traces: models.map((model) => {
        const isKept = model.curve.map(({ epoch }) => epoch === model.best_epoch);
        return {
          ...modelLine(model), x: model.curve.map(({ epoch }) => epoch), y: model.curve.map((point) => point.log_loss),
          marker: { size: isKept.map((kept) => (kept ? 12 : 4)), symbol: isKept.map((kept) => (kept ? "diamond" : "circle")),
            opacity: 1, line: { width: 0 } },
          ...hover(model.curve.map((point) => `${model.name}: ${fixed(4)(point.log_loss)} at epoch ${fixed(2)(point.epoch)}`)),
        };
      }),
      x: axisTitle("epoch"),
      y: axisTitle(`log loss on ${models[0].curve_rows} rows`),
    }),
  });
}

function calibrationChart(models) {
  const rates = models.flatMap(({ reliability }) => reliability.flatMap(({ predicted, observed }) => [predicted, observed]));
  const end = Math.min(1, 1.05 * Math.max(...rates));
  return chart({
    title: "Calibration on the validation rows", height: 300,
    reading: "Each dot is a tenth of a model's validation rows, by score. On the dotted line, predictions come true. "
      + "Above it, the model predicts too few clicks. The legend gives the mean gap in percentage points.",
    key: models.map((model) => [model.color, `${modelLabel(model)}: error ${points(model.calibration_error)}`]),
    describe: () => ({
      traces: models.map((model) => ({
        ...modelLine(model), cliponaxis: false,
        x: model.reliability.map(({ predicted }) => predicted), y: model.reliability.map(({ observed }) => observed),
        ...hover(model.reliability.map(({ predicted, observed }) =>
          `${model.name}: ${percent(2)(predicted)} predicted, ${percent(2)(observed)} observed`)),
      })),
      x: { ...PERCENT_AXIS, range: [0, end], ...axisTitle("predicted click rate") },
      y: { ...PERCENT_AXIS, range: [0, end], ...axisTitle("observed click rate") },
      shapes: [{ type: "line", x0: 0, y0: 0, x1: end, y1: end, line: dotted() }],
    }),
  });
}
