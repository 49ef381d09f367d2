// The cards, the failures, the GPU-hours and the searches.
const MOST_BARS = 12, MOST_SIGS = 40, MOST_REASONS = 5;
const commonestFirst = (groups) => groups.sort((a, b) => b.length - a.length);

const card = (id, title, big, ...lines) => make("div", { id, className: "card" },
  make("small", {}, title), make("b", {}, big), ...lines.map((line) => make("div", { className: "muted" }, ...line)));

function bestCard(xps) {
  const column = metricColumn(), isPart = data.leftOut.length > 0;
  if (!column || !xps.length) return "";
  // As in a search, only an XP that ran to its end can be the best.
  const candidates = bestFirst(xps).filter((xp) => isNumber(column.of(xp))), [first] = candidates;
  const best = candidates.find((xp) => !xp.unfinished && !hasDiverged(xp));
  const end = isHighestFirst() ? "Highest" : "Lowest";
  const name = direction() ? `Best ${column.shown} (${end.toLowerCase()})` : `${end} ${column.shown}`;
  const title = name + (isPart ? ` of these ${counted(xps.length)}` : "");
  if (!first) return card("best", title, "none", ["No XP has a number for it."]);
  const lines = [[best ? cut(best.label, 140) : "No XP has completed without diverging."]];
  if (first !== best && !hasDiverged(first)) {
    lines.push([`Unfinished: ${marked(column, first)}, by ${first.sig} `, pill(first.state), ` ${cut(first.reason, 140)}`]);
  }
  return card("best", title, best ? marked(column, best) : "none", ...lines);
}

function drawCards(xps, counting) {
  const states = commonestFirst(grouped(counting, (xp) => xp.state))
    .map((group) => `${counted(group.length)} ${group[0].state.toLowerCase()}`);
  const hours = sum(counting.map((xp) => xp.hours)), failed = sum(counting.map((xp) => xp.failedHours));
  $("#cards").replaceChildren(
    card("total", "XPs", counted(counting.length), [states.join(", ")], ...(hasStale(counting) ? [[data.stale]] : [])),
    bestCard(xps),
    card("cost", "GPU-hours", rounded(hours), [`${Math.round(100 * failed / hours || 0)}% in failed attempts`]));
}

function sigList(xps) {
  const more = xps.length > MOST_SIGS ? ` and ${counted(xps.length - MOST_SIGS)} more` : "";
  return make("div", { className: "sig muted" }, xps.slice(0, MOST_SIGS).map((xp) => xp.sig).join(" ") + more);
}

// XPs with one cause. Each stands under its own reason, since those differ in ranks and numbers.
function failure(state, xps, reasonOf, hint, logged, isOpen) {
  const alike = commonestFirst(grouped(xps, reasonOf)), rest = alike.slice(MOST_REASONS).flat();
  return make("div", { className: "failure" },
    ...alike.slice(0, MOST_REASONS).flatMap((same) => [pill(state), ` ${reasonOf(same[0])}`, sigList(same)]),
    ...(rest.length ? [`${plural(rest.length, "more XP")} with a reason like these`, sigList(rest)] : []),
    make("div", { className: "hint" }, hint),
    logged ? make("details", { open: isOpen },
      make("summary", { className: "muted" }, `The end of ${logged.sig}'s log`), make("pre", {}, logged.log)) : "");
}

function drawFailures(xps) {
  const causes = commonestFirst(grouped(xps.filter((xp) => "cause" in xp), (xp) => xp.cause));
  const damaged = xps.filter((xp) => xp.problem);
  const parts = causes.map((group) => failure(
    group[0].state, group, (xp) => xp.reason, group[0].hint, group.find((xp) => xp.log), causes.length < 3));
  if (damaged.length) parts.push(failure("DAMAGED", damaged, (xp) => xp.problem, ""));
  $("#failures").replaceChildren(...(parts.length ? parts : ["None."]));
}

function drawHours(all) {
  const xps = all.filter((xp) => xp.hours).sort((a, b) => b.hours - a.hours).slice(0, MOST_BARS).reverse();
  const bars = (name, color, of) => ({
    type: "bar", orientation: "h", name, marker: { color: themed(color) }, x: xps.map(of), y: xps.map((xp) => xp.sig),
    hovertext: xps.map((xp) => plain(cut(xp.label ?? xp.sig, 100))), hoverinfo: "x+text",
  });
  const traces = [
    bars("other attempts", "accent", (xp) => xp.hours - xp.failedHours),
    bars("failed attempts", "bad", (xp) => xp.failedHours),
  ];
  draw($("#hours"), xps.length ? traces : [], {
    barmode: "stack", showlegend: true, yaxis: { type: "category", ticksuffix: " " },
    legend: { orientation: "h", y: 1, yanchor: "bottom", itemclick: false, itemdoubleclick: false },
  });
}

function searchSection({ grid, line }) {
  return make("section", {},
    make("h2", {}, `Search of ${grid} `, make("small", {}, "the best value over time, of all its trials")),
    make("div", { className: "muted" }, line),
    make("div", { className: "chart", role: "img", ariaLabel: "The best value over time" }));
}

function drawSearch({ metric, points }, element) {
  const at = (some, of) => ({
    x: some.map((point) => point.time), y: some.map(of),
    text: some.map((point) => plain(cut(bySig.get(point.sig)?.label ?? point.sig, 100))),
  });
  const valueless = points.filter((point) => point.value === null);
  const traces = [
    { name: "a trial", ...at(points, (point) => point.value), mode: "markers", hoverinfo: "text+x+y",
      marker: { color: themed("muted"), size: 6 } },
    { name: "best so far", ...at(points, (point) => point.best), mode: "lines", hoverinfo: "x+y",
      line: { color: themed("accent"), width: 2.5, shape: "hv" } },
    { name: "no value", ...at(valueless, () => 0.97), yaxis: "y2", mode: "markers", hoverinfo: "text+x",
      marker: { color: themed("bad"), symbol: "x", size: 8 } },
  ];
  draw(element, points.length ? traces : [], {
    showlegend: true, legend: { orientation: "h", y: 1, yanchor: "bottom" }, xaxis: { type: "date" },
    yaxis: valueAxis(metric),
    yaxis2: { overlaying: "y", visible: false, range: [0, 1], fixedrange: true },
  });
}
