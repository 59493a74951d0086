// This file builds the tables of settings, and the section with the workspace's settings and timings.

function settingsTable(section, id, caption, settings) {
  return table({
    section, id, caption, items: settings,
    fields: [
      { title: "Option", value: ({ flag }) => flag },
      { title: "Value", value: ({ value }) => value, cell: ({ value }) => element("span", { className: "value" }, value) },
      { title: "What the option does", value: ({ meaning }) => meaning, prose: true },
    ],
  });
}

function settingsSection({ settings, runs, version, clusterings, models }) {
  const timings = runs.flatMap(({ name, backend, seconds }) =>
    Object.entries(seconds).map(([stage, duration]) => ({ name, backend, stage, duration })));
  const elsewhere = [
    ...clusterings.map((clustering) => viewLink(clusteringId(clustering), {}, clustering.name)),
    ...models.map(({ name }) => viewLink("models", { model: name }, name)),
  ];
  return [
    note(`clickmill ${version} wrote this report.`),
    elsewhere.length > 0 && element("p", {}, "Each clustering and each model is shown with the settings that made it: ",
      elsewhere.flatMap((link, index) => [index > 0 && ", ", link]), "."),
    Object.entries(settings).map(([job, rows]) => settingsTable("run", `${job}-settings`, `Settings of ${job}`, rows)),
    timings.length > 0 && table({
      section: "run", id: "timings", caption: "Timings of the latest commands before this report", items: timings,
      fields: [
        { title: "Run", value: ({ name }) => name, meaning: "The command's folder in runs/." },
        { title: "Stage", value: ({ stage }) => stage },
        { title: "Backend", value: ({ backend }) => backend },
        { title: "Seconds", value: ({ duration }) => duration, format: fixed(2),
          meaning: "The wall time. A stage that was already up to date takes almost none." },
      ],
    }),
  ];
}
