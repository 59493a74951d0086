// This file builds the view of one model version: how it was trained, and how well it is calibrated.

function modelView(model) {
  const { name, reliability } = model;
  return [
    facts([
      ["Training days", someNames(model.train_days, 6)],
      ["Training rows", integer(model.train_rows)],
      ["Holdout rows", integer(model.holdout_rows ?? 0), "They decide when to stop."],
      ["Validation rows", integer(model.rows), "They give the scores."],
      ["Epochs trained", fixed(2)(model.epochs)],
      ["Weights kept from epoch", fixed(2)(model.best_epoch)],
      ["Rows trained per second", integer(model.samples_per_second), `${plural(model.ranks, "process", "processes")}, `
        + `${model.backend} backend, ${model.precision}`],
    ]),
    table({
      section: "models", id: "calibration", caption: `${name}: calibration on the validation rows`,
      items: reliability.map((group, index) => ({ ...group, rank: index + 1 })),
      fields: [
        { title: "Group", value: ({ rank }) => rank, format: integer,
          meaning: "About a tenth of the rows, from the lowest scores to the highest. Equal scores stay together." },
        { title: "Rows", value: ({ rows }) => rows, format: integer },
        { title: "Predicted click rate", value: ({ predicted }) => predicted, format: percent(2) },
        { ...clickRateField(({ observed, rows }) => clickRate(Math.round(observed * rows), rows)), title: "Observed click rate" },
      ],
    }),
    settingsTable("models", "training", `Settings of ${name}`, model.settings),
  ];
}
