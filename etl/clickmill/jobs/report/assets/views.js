// This file keeps the page and its URL in step. The fragment names a section, and its parameters hold
// every choice that the reader has made, as in #days?day=day_3&column=C9. The page follows from the
// URL alone, so a link, a reload and the browser's history all restore a view.

let viewListeners = [];
let currentView = parseView(location.hash);
let isPrinting = false;

function parseView(hash) {
  const [encoded, ...query] = hash.slice(1).split("?");
  // Unlike decodeURIComponent, this does not throw on a link that was cut short.
  const section = new URLSearchParams(`section=${encoded}`).get("section");
  return { section, parameters: new URLSearchParams(query.join("?")) };
}

const parameter = (key) => currentView.parameters.get(key);

// Returns the fragment of a view. `changes` are applied to the given parameters, and null removes one.
function viewHash(section, changes, base = "") {
  const parameters = new URLSearchParams(base);
  for (const [key, value] of Object.entries(changes)) {
    parameters.delete(key);  // The latest choice goes last, which is the one that a link scrolls to.
    if (!isMissing(value) && value !== "") parameters.append(key, value);
  }
  return `#${present([encodeURIComponent(section), parameters.toString()]).join("?")}`;
}

// Calls update() now, and again whenever one of these parameters changes or printing starts or ends,
// for as long as `owner` is on the page.
function onView(owner, keys, update) {
  let shown;
  const listener = () => {
    const wanted = JSON.stringify([isPrinting, keys.map(parameter)]);
    if (wanted === shown) return;
    shown = wanted;
    update();
  };
  viewListeners.push({ owner, listener });
  listener();
}

// Brings the page up to date with the URL, and returns a promise for the drawing of its charts.
function showView() {
  currentView = parseView(location.hash);
  viewListeners = viewListeners.filter(({ owner }) => owner.isConnected);
  // A listener may add others, which have then already run.
  [...viewListeners].forEach(({ listener }) => listener());
  return drawCharts();
}

// Changes some parameters and keeps the rest. With `replace`, it adds no entry to the history.
function changeView(section, changes, { replace = false } = {}) {
  const hash = viewHash(section, changes, currentView.parameters);
  if (hash !== location.hash) history[replace ? "replaceState" : "pushState"](null, "", hash);
  showView();
}

// Scrolls to the section's panel or table that the last of these parameters belongs to, or else to the
// section. It returns that element.
function scrollToView(keys) {
  const section = document.getElementById(currentView.section);
  const parts = [...section?.querySelectorAll("[data-key]") ?? []];
  const ownerOf = (key) => parts.find(({ dataset }) => dataset.key === key.replace(/\.(sort|find|page)$/, ""));
  const target = keys.map(ownerOf).findLast(Boolean) ?? section;
  target?.scrollIntoView();
  return target;
}

function viewLink(section, changes, ...children) {
  const onclick = (event) => {
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;  // The browser opens a new tab.
    event.preventDefault();
    changeView(section, changes);
    scrollToView(Object.keys(changes))?.focus({ preventScroll: true });
  };
  return element("a", { href: viewHash(section, changes), onclick }, ...children);
}

const columnLink = (name) => viewLink("columns", { column: name }, name);
const dayLink = (name) => viewLink("days", { day: name }, name);

// Builds a panel with a drop-down list, which shows the item that the parameter `key` names.
//
// Each choice is { value, text, item }, `first` is the item to show when the URL names none, and
// build(item) returns the panel's elements.
function chooser({ section, key, caption, choices, first, build }) {
  const options = choices.map(({ value, text }) => element("option", { value }, text ?? value));
  const select = element("select", { onchange: () => changeView(section, { [key]: select.value }) }, options);
  select.ariaLabel = caption;
  const body = element("div", {});
  const panel = element("div", { className: "panel", tabIndex: -1 }, element("label", {}, `${caption} `, select), body);
  panel.dataset.key = key;
  let shown;
  onView(panel, [key], () => {
    const wanted = parameter(key);
    if (wanted === shown) return;
    shown = wanted;
    const named = choices.find(({ value }) => value === wanted);
    const choice = named ?? choices.find(({ item }) => item === first);
    const isUnknown = wanted !== null && !named;
    select.value = choice.value;
    forgetCharts(body);
    body.replaceChildren(...present([
      isUnknown && element("p", { className: "warning" }, `The link names “${wanted}”, which is not in this report.`),
      build(choice.item),
    ]));
  });
  return panel;
}

const choicesByName = (items) => items.map((item) => ({ value: item.name, item }));

// Printing shows every row of every table, and draws the charts again for the width of the paper.
// Chromium leaves and enters the print media while it counts pages, so that alone must not end it.
function followPrinting() {
  const media = matchMedia("print");
  const update = (isUnderWay) => {
    isPrinting = isUnderWay || media.matches;
    document.documentElement.classList.toggle("printing", isPrinting);
    media.onchange = () => update(isUnderWay);
    showView();
  };
  addEventListener("beforeprint", () => update(true));
  addEventListener("afterprint", () => update(false));
  update(false);
}
