// The report's script. Users' text reaches the page only through `make`, and plotly through `plain`.
"use strict";
const $ = (selector) => document.querySelector(selector);
const data = JSON.parse($("#data").textContent);
const COLORS = ["#2563eb", "#ea580c", "#16a34a", "#db2777", "#7c3aed", "#0891b2", "#ca8a04", "#92400e"];
const MOST_ROWS = 1000, MOST_BARS = 12, MOST_TICKS = 9, SHADES = 16;

function make(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}
const plain = (text) => String(text).replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
const cut = (text, size) => (text.length > size ? text.slice(0, size - 1) + "…" : text);
const isNumber = (value) => typeof value === "number";
const round = (value) => (!isNumber(value) || Number.isInteger(value) ? value : Number(value.toPrecision(4)));
const sum = (xps, key) => xps.reduce((total, xp) => total + xp[key], 0);
const pill = (state) => make("span", { className: `state ${state}` }, state);
const compare = (a, b) => (isNumber(a) && isNumber(b) ? a - b : String(a).localeCompare(b));

const argumentColumns = data.arguments.map((name, i) => ({ name, of: (xp) => xp.arguments[i], exact: true }));
const metricColumns = data.metrics.map((name, i) => ({ name, of: (xp) => xp[$("#value").value][i] }));
const columns = [
  { name: "sig", of: (xp) => xp.sig }, { name: "state", of: (xp) => xp.state },
  ...argumentColumns, ...metricColumns,
  { name: "steps", of: (xp) => xp.steps }, { name: "gpu_hours", of: (xp) => xp.hours },
];
const metric = () => metricColumns[$("#metric").value];
let order, selected = null;

function matches(xp, term) {
  const [, name, sign, text] = term.match(/^(.+?)(<=|>=|!=|=|<|>)(.+)$/) ?? [];
  const column = columns.find((one) => one.name === name);
  if (!column) {
    const all = [xp.label, xp.state, xp.reason, ...xp.arguments].join(" ");
    return all.toLowerCase().includes(term.toLowerCase());
  }
  const value = column.of(xp), gap = isNumber(value) ? value - Number(text) : NaN;
  const same = gap === 0 || String(value).toLowerCase() === text.toLowerCase();
  return { "=": same, "!=": !same, "<": gap < 0, "<=": gap <= 0, ">": gap > 0, ">=": gap >= 0 }[sign];
}

function sorted(xps, { column, sign }) {
  const has = (xp) => column.of(xp) !== null;
  const ranked = xps.filter(has).sort((a, b) => sign * compare(column.of(a), column.of(b)));
  return [...ranked, ...xps.filter((xp) => !has(xp))];
}
const bestFirst = () => ({ column: metric() ?? columns[0], sign: $("#reverse").checked ? -1 : 1 });

function draw(id, traces, layout) {
  const axis = { gridcolor: "#eef0f4", zeroline: false, automargin: true };
  const empty = [{ text: "Nothing to show", showarrow: false, xref: "paper", yref: "paper", x: 0.5, y: 0.5 }];
  const hide = traces.length ? {} : { visible: false };
  return Plotly.react(id, traces, {
    font: { family: getComputedStyle(document.body).fontFamily, size: 12, color: "#475467" },
    margin: { l: 10, r: 28, t: 10, b: 10 }, hovermode: "closest", showlegend: false,
    modebar: { orientation: "v" }, ...layout,
    xaxis: { ...axis, ...layout.xaxis, ...hide }, yaxis: { ...axis, ...layout.yaxis, ...hide },
    annotations: traces.length ? layout.annotations : empty,
  }, { responsive: true, displaylogo: false, modeBarButtons: [["toImage", "resetScale2d"]] });
}

// Many lines as one trace, which draws far faster than a trace for each.
function joined(lines, style) {
  const join = (part) => lines.flatMap((line) => [...part(line), null]);
  const text = join((line) => line.x.map(() => plain(cut(line.xp.label, 100))));
  return { x: join((line) => line.x), y: join((line) => line.y), text,
    customdata: join((line) => line.x.map(() => line.xp.sig)), mode: "lines", hoverinfo: "text", ...style };
}

function drawCurves(xps) {
  const lines = xps.flatMap((xp, row) => {
    const curve = xp.curves[$("#metric").value];
    return curve ? [{ xp, x: curve[0], y: curve[1], color: COLORS[row] }] : [];
  });
  const grey = lines.filter((line) => !line.color), hoverinfo = "text+x+y";
  const traces = lines.filter((line) => line.color).reverse().map((line) => joined([line], {
    line: { color: line.color, width: 2 }, hoverinfo, mode: line.x.length < 12 ? "lines+markers" : "lines",
  }));
  if (grey.length) traces.unshift(joined(grey, { line: { color: "#d3d8e0", width: 1 }, hoverinfo }));
  draw("curves", traces, { xaxis: { title: { text: "step" } },
    yaxis: { title: { text: plain(metric()?.name ?? "") }, type: $("#log").checked ? "log" : "linear" } });
}

// Where a value sits on an axis from 0 to 1, and that axis's ticks.
function scale(column, xps) {
  const values = [...new Set(xps.map(column.of))].sort(compare);
  if (!values.every(isNumber) || values.length === 1 || (column.exact && values.length <= MOST_TICKS)) {
    const places = new Map(values.map((value, i) => [value, values.length > 1 ? i / (values.length - 1) : 0.5]));
    const every = Math.ceil(values.length / MOST_TICKS);
    return { at: (value) => places.get(value), ticks: values.filter((_, i) => i % every === 0) };
  }
  const isLog = values[0] > 0 && (column.exact ? values.at(-1) / values[0] >= 100 : $("#log").checked);
  const [to, from] = isLog ? [Math.log, Math.exp] : [Number, Number];
  const low = to(values[0]), span = to(values.at(-1)) - low;
  return { at: (value) => (to(value) - low) / span, ticks: [0, 1, 2, 3, 4].map((i) => from(low + span * i / 4)) };
}

// plotly's own parallel coordinates need WebGL, which remote desktops often lack.
function drawParallel(all) {
  const xps = metric() ? sorted(all, bestFirst()).filter((xp) => metric().of(xp) !== null) : [];
  const axes = xps.length ? [...argumentColumns, metric()] : [], scales = axes.map((axis) => scale(axis, xps));
  const shades = Array.from({ length: SHADES }, () => []), x = axes.map((_, i) => i);
  xps.forEach((xp, rank) => shades[Math.floor(rank * SHADES / xps.length)].push(
    { xp, x, y: axes.map((axis, i) => scales[i].at(axis.of(xp))) }));
  const traces = shades.flatMap((lines, i) => {
    const worse = i / SHADES, color = `hsl(${222 - 45 * worse}, ${85 - 50 * worse}%, ${36 + 46 * worse}%)`;
    const style = { mode: "lines+markers", line: { color, width: i ? 1.3 : 2.4 }, marker: { size: 5 } };
    return lines.length ? [joined(lines, style)] : [];
  }).reverse();
  const annotations = scales.flatMap(({ at, ticks }, i) => ticks.map((tick) => ({
    x: i, y: at(tick), text: plain(cut(String(round(tick) ?? "(none)"), 16)), showarrow: false, font: { size: 11 },
    bgcolor: "#ffffffd8", ...(i < axes.length - 1 ? { xanchor: "right", xshift: -4 } : { xanchor: "left", xshift: 4 }),
  })));
  draw("parallel", traces, { annotations, dragmode: "select", selections: [],
    xaxis: { side: "top", tickvals: x, ticktext: axes.map((axis) => plain(cut(axis.name, 22))),
      range: [-0.45, axes.length - 0.55], gridcolor: "#98a2b3", fixedrange: true },
    yaxis: { visible: false, range: [-0.05, 1.05], fixedrange: true } });
}

function drawHours(all) {
  const xps = all.filter((xp) => xp.hours).sort((a, b) => b.hours - a.hours).slice(0, MOST_BARS).reverse();
  const bars = (name, color, of) => ({ type: "bar", orientation: "h", name, marker: { color }, x: xps.map(of),
    y: xps.map((xp) => xp.sig), hovertext: xps.map((xp) => plain(cut(xp.label, 100))), hoverinfo: "x+text" });
  draw("hours", xps.length ? [bars("other attempts", "#7ea4f3", (xp) => xp.hours - xp.failedHours),
    bars("failed attempts", "#e5675c", (xp) => xp.failedHours)] : [],
  { barmode: "stack", showlegend: true, legend: { orientation: "h" }, yaxis: { type: "category", ticksuffix: " " } });
}

function drawTable(xps) {
  $("thead").replaceChildren(make("tr", {}, ...columns.map((column) => make("th", {
    title: column.name, ariaSort: column === order.column ? (order.sign > 0 ? "ascending" : "descending") : null,
    onclick() { order = { column, sign: column === order.column ? -order.sign : 1 }; update(); },
  }, column.name))));
  $("tbody").replaceChildren(...xps.slice(0, MOST_ROWS).map((xp, row) => make("tr",
    { style: `--color: ${COLORS[row] ?? "transparent"}` }, ...columns.map((column, i) => {
      const value = column.of(xp) ?? "";
      return i === 1 ? make("td", { title: xp.reason }, pill(value))
        : make("td", { title: value }, column.exact ? value : round(value));
    }))));
  const capped = xps.length > MOST_ROWS ? `, of which the first ${MOST_ROWS} are listed` : "";
  $("#count").textContent = `${xps.length} of ${data.xps.length}${capped}`;
}

function drawCards(xps) {
  const card = (title, big, small) => make("div", { className: "card" },
    make("small", {}, title), make("b", {}, big), make("small", {}, small));
  const states = [...new Set(xps.map((xp) => xp.state))].map(
    (state) => `${xps.filter((xp) => xp.state === state).length} ${state.toLowerCase()}`);
  const [best] = sorted(xps, bestFirst()), hours = sum(xps, "hours"), value = best && metric()?.of(best);
  $("#cards").replaceChildren(
    card("XPs", xps.length, states.join(", ")),
    isNumber(value) ? card(`Best ${metric().name}`, round(value), cut(best.label, 140)) : "",
    card("GPU-hours", round(hours), `${Math.round(100 * sum(xps, "failedHours") / hours || 0)}% in failed attempts`));
}

function update(keepParallel) {
  const terms = $("#filter").value.replace(/\s*(<=|>=|!=|=|<|>)\s*/g, "$1").split(/\s+/).filter(Boolean);
  const matching = data.xps.filter((xp) => terms.every((term) => matches(xp, term)));
  const xps = sorted(matching.filter((xp) => !selected || selected.has(xp.sig)), order);
  for (const part of [drawCards, drawTable, drawCurves, drawHours]) part(xps);
  if (!keepParallel && !selected) drawParallel(matching);
}

document.title = $("#title").textContent = data.title;
$("#about").textContent = [`Made ${data.made}`, data.where.length && `where ${data.where.join(" and ")}`,
  data.shared.length && `all have ${data.shared.join(" ")}`].filter(Boolean).join(" · ");
$("#metric").append(...data.metrics.map((name, i) => make("option", { value: i }, name)));
$("#metric").value = data.metric;
$("#value").value = data.value;
$("#reverse").checked = data.reverse;
$("#failures").append(...data.failures.map(({ state, reason, hint, sigs, log }) => make("div", { className: "failure" },
  pill(state), ` ${reason}`, make("div", { className: "muted" }, hint),
  make("code", {}, sigs.slice(0, 40).join(" ") + (sigs.length > 40 ? ` and ${sigs.length - 40} more` : "")),
  log && make("details", { open: data.failures.length < 3 },
    make("summary", { className: "muted" }, `The end of ${sigs[0]}'s log`), make("pre", {}, log)),
)), data.failures.length ? "" : "None.");
$("#controls").addEventListener("input", ({ target }) => {
  if (!["filter", "log"].includes(target.id)) order = bestFirst();
  selected = null;
  update();
});
order = bestFirst();
update();
$("#parallel").on("plotly_selected", (event) => {
  if (!event) return;
  selected = event.points.length ? new Set(event.points.map((point) => point.customdata)) : null;
  update(true);
});
$("#parallel").on("plotly_deselect", () => { selected = null; update(true); });
