// What the reader has asked for. It lives in the address, so that Back, a reload and a link keep it.
// Every control and chart is drawn from it, and from nothing else.
const OPENING = {
  filters: [], typed: "", log: false, chosen: [], only: false, better: [], theme: "system", ...data.opening,
  over: argumentColumns.filter(({ name }) => /(^|[._])seed$/.test(name)).map(({ label }) => label),
};
const bySig = new Map(data.xps.map((xp) => [xp.sig, xp]));
const byLabel = new Map(columns.map((column) => [column.label, column]));
let view;

// The address may come from an earlier report at the same path.
const STILL_FITS = {
  metric: (name) => data.metrics.includes(name),
  value: (kind) => ["last", "min", "max"].includes(kind),
  sort: (label) => label === "" || byLabel.has(label),
  theme: (name) => ["light", "dark"].includes(name),
  filters: (texts) => texts.every((text) => typeof text === "string"),
  chosen: (sigs) => sigs.every((sig) => bySig.has(sig)),
  over: (labels) => labels.every((label) => argumentColumns.includes(byLabel.get(label))),
  better: (pairs) => pairs.every((pair) => ["min", "max"].includes(pair?.[1])),
};

function readView() {
  view = { ...OPENING };
  const address = new URLSearchParams(location.hash.slice(1));
  for (const key of Object.keys(OPENING).filter((key) => address.has(key))) {
    try {
      const value = JSON.parse(address.get(key));
      if (value.constructor === OPENING[key].constructor && (STILL_FITS[key]?.(value) ?? true)) view[key] = value;
    } catch {
      // An address that was cut short loses only that part.
    }
  }
}

function change(changes) {
  Object.assign(view, changes);
  drawPage();
  const written = Object.entries(view).map(([key, value]) => [key, JSON.stringify(value)]);
  const changed = written.filter(([key, text]) => text !== JSON.stringify(OPENING[key]));
  history.replaceState(null, "", `#${new URLSearchParams(changed)}`);
}

const metricColumn = () => columnOf(view.value, view.metric);
const lastColumn = (name = view.metric) => columnOf("last", name);
// The page's metric comes first, so that no screen is too narrow for it.
const metricColumns = (names) => [...new Set([metricColumn(), ...names.map((name) => lastColumn(name))])].filter(Boolean);
const isMetric = (column) => ["last", "min", "max"].includes(column?.kind);
// Also where the value looks fine: it is the lowest or highest one, or it is the XP's loss that has diverged.
const hasDiverged = (xp, column = metricColumn()) =>
  isMetric(column) && (xp.diverged || [column, lastColumn(column.name)].some((one) => isNotFinite(one?.of(xp))));
const hasStale = (xps) => xps.some((xp) => xp.stale);

// What follows a metric's value: `mark` of formats.py.
function markOf(column, xp) {
  if (!isMetric(column) || column.of(xp) === null) return "";
  return (xp.unfinished ? "*" : "") + (xp.stale ? "†" : "") + (hasDiverged(xp, column) && !isNotFinite(column.of(xp)) ? " (diverged)" : "");
}
const marked = (column, xp) => shown(column, column.of(xp)) + markOf(column, xp);

// "min", "max", or "" if nothing says which is better.
const direction = (name = view.metric) =>
  new Map(view.better).get(name) ?? data.directions[data.metrics.indexOf(name)] ?? "";

// A metric that has no direction follows the table, if that is sorted by it.
function isHighestFirst() {
  const sorted = byLabel.get(view.sort);
  return direction() ? direction() === "max" : isMetric(sorted) && sorted.name === view.metric && view.reverse;
}

const bestFirst = (xps) => ranked(xps, metricColumn().of, isHighestFirst(), hasDiverged);

function inOrder(xps) {
  if (!view.sort) return xps;
  const column = byLabel.get(view.sort), { kind, name, of } = column;
  const isLabel = kind === "field" && ["tags", "note", "grids"].includes(name);
  return ranked(xps, (xp) => (isLabel && !of(xp).text ? null : of(xp)), view.reverse, (xp) => hasDiverged(xp, column));
}

// The chosen XPs, or else the first rows.
function colorsOf(xps) {
  const lines = themed("lines").split(" ");
  const some = view.chosen.length ? view.chosen.map((sig) => bySig.get(sig)) : xps.slice(0, lines.length);
  return new Map(some.map((xp, place) => [xp, lines[place % lines.length]]));
}
