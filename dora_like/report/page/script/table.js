// The table of XPs, and the configs of those that are chosen in it.
const ROWS_AT_ONCE = 100, LONGEST_CELL = 40, MOST_COMPARED = 16, COPIED_MS = 6000;
let listedRows = ROWS_AT_ONCE, copiedTimer;

const isText = (column) => column.distinct().some((value) => value && value.number === undefined);
const isEmpty = (column) => column.distinct().every((value) => !whole(value));

function tableColumns() {
  const fields = (...names) => names.map((name) => columnOf("field", name));
  const ifAny = (...names) => fields(...names).filter((column) => !isEmpty(column));
  const usual = [...new Set([
    ...fields("sig", "state"), metricColumn(), ...ifAny("tags"), ...argumentColumns, ...metricColumns(data.measured),
    ...fields(...data.lengths, "gpu_hours"), ...ifAny("note", "commit"),
  ])].filter(Boolean);
  const sorted = byLabel.get(view.sort);
  if (sorted && !usual.includes(sorted)) usual.splice(2, 0, sorted);
  return usual;
}

function cell(column, xp, isTextual) {
  const value = column.of(xp), className = isNotFinite(value) ? "bad" : isTextual ? "text" : "";
  return make("td", { title: whole(value), className }, cut(shown(column, value), LONGEST_CELL) + markOf(column, xp));
}

const hasUnfinished = (xps) => xps.some((xp) => xp.unfinished && xp.length);
const legends = (xps) => [hasUnfinished(xps) && "* from an unfinished XP", hasStale(xps) && "† from a stale XP"];

function heading(column) {
  const isSorted = column.label === view.sort;
  const button = make("button", {
    id: `sort-${columns.indexOf(column)}`, title: column.shown,
    onclick: () => change({ sort: column.label, reverse: isSorted && !view.reverse }),
  }, cut(column.shown, LONGEST_CELL));
  const ariaSort = isSorted ? (view.reverse ? "descending" : "ascending") : null;
  return make("th", { scope: "col", ariaSort, className: isText(column) ? "text" : "" }, button);
}

async function copyCommand(xp) {
  let said = "Copied ";
  try {
    await navigator.clipboard.writeText(xp.command);
  } catch {
    said = "The browser refused to copy. Select this, and copy it: ";
  }
  $("#copied").replaceChildren(said, make("code", {}, xp.command));
  clearTimeout(copiedTimer);
  if (said === "Copied ") copiedTimer = setTimeout(() => $("#copied").replaceChildren(), COPIED_MS);
}

function tableRow(xp, rest, color) {
  const checked = view.chosen.includes(xp.sig);
  const box = make("input", {
    type: "checkbox", id: `choose-${xp.sig}`, checked,
    onchange: () => change({ chosen: checked ? view.chosen.filter((sig) => sig !== xp.sig) : [...view.chosen, xp.sig] }),
  });
  const copy = make("button", {
    id: `copy-${xp.sig}`, title: xp.command, ariaLabel: `Copy the command of ${xp.sig}`,
    onclick: () => copyCommand(xp),
  }, "copy");
  return make("tr", { className: checked ? "chosen" : "", style: `--color: ${color ?? "transparent"}` },
    make("td", { className: "sig text" }, make("label", {}, box, xp.sig)),
    make("td", { className: "text", title: xp.reason }, pill(xp.state), xp.stale ? " (stale)" : ""),
    ...rest.map(({ column, isTextual }) => cell(column, xp, isTextual)),
    make("td", {}, copy));
}

function drawTable(xps, colors) {
  const all = tableColumns(), rest = all.slice(2).map((column) => ({ column, isTextual: isText(column) }));
  const rows = xps.slice(0, listedRows).map((xp) => tableRow(xp, rest, colors.get(xp)));
  fillTable($("#xps"), [...all.map(heading), make("th", { scope: "col" }, "command")], rows);
  const capped = rows.length < xps.length ? `, of which the first ${counted(rows.length)} are listed` : "";
  const chosen = view.chosen.length ? `${counted(view.chosen.length)} chosen` : "tick rows to compare them";
  $("#count").textContent = remarks(`${counted(xps.length)} of ${counted(data.xps.length)}${capped}`, chosen, ...legends(xps));
  $("#more").hidden = !capped;
  $("#choice").hidden = !view.chosen.length;
}

// For one XP, its whole config. For several, the keys in which they differ.
function drawComparison(colors) {
  const xps = view.chosen.slice(0, MOST_COMPARED).map((sig) => bySig.get(sig));
  $("#comparing").hidden = !xps.length;
  const tells = (column) => (xps.length === 1 ? column.of(xps[0]) : new Set(xps.map(column.place)).size > 1);
  const config = columns.filter((column) => column.kind === "config" && tells(column));
  const rows = [columnOf("field", "state"), ...config, ...metricColumns(data.measured)].map((column) => make("tr", {},
    make("th", { scope: "row" }, column.shown),
    ...xps.map((xp) => make("td", { className: isNotFinite(column.of(xp)) ? "bad" : "" }, marked(column, xp)))));
  const head = xps.map((xp) => make("th", { scope: "col", className: "sig", style: `--color: ${colors.get(xp)}` }, xp.sig));
  fillTable($("#compared"), [make("th", { scope: "col" }, "key"), ...head], rows);
  const capped = xps.length < view.chosen.length ? `, for the first ${xps.length}` : "";
  $("#compared-note").textContent =
    remarks(xps.length === 1 ? "its whole config" : `the keys in which they differ${capped}`, ...legends(xps));
}

// The arrow keys go from a row's control to the same control of the next row.
function moveInTable(event) {
  const row = event.target.closest("tbody tr");
  const next = { ArrowDown: row?.nextElementSibling, ArrowUp: row?.previousElementSibling }[event.key];
  if (!next) return;
  event.preventDefault();
  next.querySelector(event.target.tagName).focus();
}
