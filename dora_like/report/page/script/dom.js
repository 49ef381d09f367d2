// Building elements. Users' text reaches the page only through `make`, and plotly through `plain`.
const $ = (selector) => document.querySelector(selector);

function make(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

const plain = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
const pill = (state) => make("span", { className: `state ${state}` }, state);
const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);
const counted = (count) => count.toLocaleString("en-US");
const remarks = (...parts) => parts.filter(Boolean).join(" · ");
const plural = (count, noun) => `${counted(count)} ${noun}${count === 1 ? "" : "s"}`;
const themed = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();

// From the middle, since paths and names often differ at their end.
function cut(text, size) {
  const signs = [...text], left = Math.floor((size - 1) / 2);
  return signs.length <= size ? text : [...signs.slice(0, left), "…", ...signs.slice(left + 1 - size)].join("");
}

function fillTable(table, head, rows) {
  table.replaceChildren(make("thead", {}, make("tr", {}, ...head)), make("tbody", {}, ...rows));
}

function grouped(items, keyOf) {
  const groups = new Map();
  for (const item of items) {
    const key = keyOf(item);
    if (!groups.has(key)) groups.set(key, []);
    groups.get(key).push(item);
  }
  return [...groups.values()];
}
