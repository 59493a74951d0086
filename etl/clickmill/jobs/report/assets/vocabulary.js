// This file builds the vocabulary planner, which shows what each --min-count costs and keeps.

function vocabularySection(results) {
  const { vocabulary, columns, schema } = results;
  if (!vocabulary) return null;
  const choices = vocabulary.by_dim.map((item) => {
    const value = String(item.embedding_dim);
    return { value, item, text: item.embedding_dim === vocabulary.train_dim ? `${value} (the default of train)` : value };
  });
  const categoryCount = columns.filter(({ kind }) => kind !== "numeric").length;
  return [
    note(
      "A model learns a vector of numbers, an embedding, for each id of a category column.",
      "A value gets an id of its own if it occurs at least --min-count times, and rarer values share one.",
      `The figures are totals for ${plural(categoryCount, "column")} over all days, so a fit on fewer days has fewer ids.`,
      schema.shared_vocabularies.length > 0 && "Each column is counted alone. Columns that share a vocabulary, as "
        + `${someNames(schema.shared_vocabularies)} does, get more ids than this.`,
    ),
    chooser({
      section: "vocabulary", key: "dim", caption: "Floats in each embedding", choices,
      first: vocabulary.by_dim.find((item) => item.embedding_dim === vocabulary.first_dim),
      build: (planned) => vocabularyView(planned, results),
    }),
  ];
}

function vocabularyView({ plans: standardPlans, budget, embedding_dim: dim }, { vocabulary, stats }) {
  const fitting = budget?.plan;
  const plans = [...standardPlans.filter((plan) => plan.min_count !== fitting?.min_count), ...present([fitting])]
    .sort((a, b) => a.min_count - b.min_count);
  const prepare = (minCount) => `clickmill prepare --min-count ${minCount}`;
  let advice = "Choose a row of the table, and run its command with this workspace's --base-dir.";
  if (fitting) {
    advice = `With ${plural(dim, "float")} in each embedding, the smallest --min-count that fits in `
      + `${bytes(budget.bytes)} is ${fitting.min_count}. To use it, run this with the workspace's --base-dir:`;
  } else if (budget) {
    advice = `With ${plural(dim, "float")} in each embedding, no --min-count fits in ${bytes(budget.bytes)}. ${advice}`;
  }
  return [
    note(advice),
    fitting && command(prepare(fitting.min_count)),
    stats.clicks > 0 && [
      note("Then train a model with embeddings of this size, for example:"),
      command(`clickmill train --model dcnv2 --embedding-dim ${dim} --valid-fraction 0.1`),
    ],
    dim !== vocabulary.stats_dim && note(`stats.json and the tables of clickmill stats assume ${vocabulary.stats_dim}`,
      `floats instead. With --embedding-dim ${dim}, they give the figures that are shown here.`),
    table({
      section: "vocabulary", id: "plans", caption: `Embeddings of ${plural(dim, "float")}, by --min-count`, items: plans,
      fields: [
        { title: "--min-count", value: (plan) => plan.min_count, format: integer },
        { title: "Ids", value: (plan) => plan.ids, format: integer,
          meaning: "These include three reserved ids in each column." },
        { title: "Own id, of filled cells", value: (plan) => plan.covered_share, format: percent(1),
          meaning: "The share of the filled category cells whose value keeps an id of its own." },
        { title: "Size", value: (plan) => plan.embedding_bytes, format: bytes,
          meaning: "The embeddings alone, at 4 bytes a float. The models fm, wdl and deepfm add one float to each id, "
            + "and training needs about twice the size, for the optimizer's state." },
        { title: "Command", value: (plan) => prepare(plan.min_count),
          cell: (plan) => element("code", {}, prepare(plan.min_count)) },
      ],
    }),
    planChart(plans),
  ];
}

function planChart(plans) {
  return chart({
    title: "What a larger --min-count gives up", height: 320,
    describe: (width) => ({
      traces: [lineTrace(undefined, plans.map((plan) => plan.covered_share), { cliponaxis: false,
        ...hover(plans.map((plan) => `${percent(1)(plan.covered_share)} for ${bytes(plan.embedding_bytes)}`)) })],
      x: {
        ...namesAcross(plans.map((plan) => `${plan.min_count} (${bytes(plan.embedding_bytes)})`), width),
        ...axisTitle("--min-count (size of the embeddings)"),
      },
      y: { ...PERCENT_AXIS, ...axisTitle("filled cells with own id") },
    }),
  });
}
