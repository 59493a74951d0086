// This file builds the page's HTML elements. Strings always become text nodes, so no name in the
// data is ever read as markup.

// Flattens arrays of children and skips null, false and "", so that a child can be optional.
const present = (children) => children.flat(Infinity).filter((child) => child || child === 0);

function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...present(children));
  return node;
}

// Builds a paragraph from sentences, with a space between each two.
const note = (...sentences) => element("p", {}, present(sentences).flatMap((sentence) => [sentence, " "]));
const titled = (title, ...children) => element("div", {}, element("h3", {}, title), ...children);
const command = (line) => element("pre", {}, line);

// Lays its children out in two columns, or in one on a narrow screen.
const pair = (...children) => element("div", { className: "pair" }, ...children);

// Builds a list of figures, each of which is [title, value, meaning].
function facts(entries) {
  return element("dl", { className: "facts" }, entries.filter(Boolean).map(([title, value, meaning]) =>
    element("div", {},
      element("dt", {}, title),
      element("dd", {}, value),
      meaning ? element("dd", { className: "meaning" }, meaning) : null)));
}

// Builds the definitions that stand under a table, each of which is [term, meaning].
function definitions(entries) {
  if (!entries.length) return null;
  return element("dl", { className: "terms" }, entries.map(([term, meaning]) =>
    element("div", {}, element("dt", {}, `${term}:`), " ", element("dd", {}, meaning))));
}

function swatch(color) {
  const node = element("span", { className: "swatch" });
  node.style.background = color;
  return node;
}

// Builds a chart's legend, each entry of which is [color, name].
const legend = (entries) =>
  element("ul", { className: "legend" }, entries.map(([color, name]) => element("li", {}, swatch(color), name)));
