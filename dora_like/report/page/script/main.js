// The controls, and the order in which the page is drawn.
const TYPING_MS = 150;
const darkSystem = matchMedia("(prefers-color-scheme: dark)");
let timer;

function soon(action) {
  clearTimeout(timer);
  timer = setTimeout(action, TYPING_MS);
}

function drawControls({ errors, remark }) {
  for (const key of ["metric", "value", "theme"]) $(`#${key}`).value = view[key];
  for (const key of ["log", "only"]) $(`#${key}`).checked = view[key];
  $("#better").value = direction();
  $("#filter").value = view.typed;
  $("#filter").ariaInvalid = errors.length > 0;
  $("#message").textContent = errors.length ? `Not applied: ${errors.join(" ")}` : remark;
  $("#message").className = errors.length ? "bad" : "";
  $("#filters").replaceChildren(...view.filters.map((text) => make("button", {
    ariaLabel: `Remove the filter ${text}`,
    onclick() {
      $("#filter").focus();
      change({ filters: view.filters.filter((other) => other !== text) });
    },
  }, `${text} ✕`)));
}

function drawLeftOut(isFiltered) {
  const held = data.xps.length, all = held + data.leftOut.length;
  const totals = isFiltered ? `The filter, and so the totals, cover only these ${counted(held)}.`
    : `The totals and the failures count all ${counted(all)}.`;
  $("#left-out").hidden = held === all;
  $("#left-out").textContent =
    `This page has the first ${counted(held)} of ${plural(all, "XP")}: --top left out ${counted(all - held)}. ${totals}`;
}

// Rows are made anew, and the buttons around the table go once they have done their work.
function refocus(element) {
  (element?.offsetParent ? element : $("#after-table")).focus({ preventScroll: true });
}

function drawPage() {
  clearTimeout(timer);
  const focused = document.activeElement.id;
  const isDark = view.theme === "system" ? darkSystem.matches : view.theme === "dark";
  document.documentElement.dataset.theme = isDark ? "dark" : "light";
  view.only &&= view.chosen.length > 0;
  const found = filtered(data.xps, [...view.filters, view.typed]), matching = inOrder(found.xps);
  const counting = found.isFiltered ? matching : [...matching, ...data.leftOut];
  const colors = colorsOf(matching);
  drawControls(found);
  drawLeftOut(found.isFiltered);
  drawCards(matching, counting);
  drawTable(view.only ? matching.filter((xp) => colors.has(xp)) : matching, colors);
  drawComparison(colors);
  drawFailures(counting);
  drawCurves(matching, colors);
  drawParallel(matching);
  drawMeans(matching);
  drawHours(counting);
  $("#searches").querySelectorAll(".chart").forEach((chart, i) => drawSearch(data.searches[i], chart));
  if (focused) refocus(document.getElementById(focused));
}

// A table that is sorted by a metric goes on to show the best XPs first, and a best value stays one.
function changeMetric(changes) {
  const follows = isMetric(byLabel.get(view.sort));
  if (changes.metric && view.value === direction()) view.value = direction(changes.metric) || view.value;
  Object.assign(view, changes);
  change(follows ? { sort: metricColumn().label, reverse: isHighestFirst() } : {});
}

function keepFilter() {
  const text = view.typed.trim();
  if (!text || filtered([], [text]).errors.length) return change({});
  change({ filters: [...new Set([...view.filters, text])], typed: "" });
}

function listen() {
  const on = (id, kind, action) => $(`#${id}`).addEventListener(kind, action);
  on("filter", "input", ({ target }) => {
    view.typed = target.value;
    soon(() => change({}));
  });
  on("filter", "keydown", (event) => event.key === "Enter" && !event.isComposing && keepFilter());
  on("metric", "change", ({ target }) => changeMetric({ metric: target.value }));
  on("value", "change", ({ target }) => changeMetric({ value: target.value }));
  on("better", "change", ({ target }) => changeMetric({ better: [...new Map(view.better).set(view.metric, target.value)] }));
  on("theme", "change", ({ target }) => change({ theme: target.value }));
  for (const key of ["log", "only"]) on(key, "change", ({ target }) => change({ [key]: target.checked }));
  on("clear", "click", () => change({ chosen: [] }));
  on("skip", "click", () => $("#after-table").focus());
  on("xps", "keydown", moveInTable);
  on("more", "click", () => {
    listedRows *= 2;
    drawPage();
  });
  $("#parallel").on("plotly_selected", chooseInBox);
  darkSystem.addEventListener("change", drawPage);
  // plotly takes every touch for a drag, after which the page would not scroll.
  addEventListener("touchstart", (event) => event.stopPropagation(), { capture: true, passive: true });
  let width = innerWidth;
  addEventListener("resize", () => {
    if (width !== innerWidth) soon(drawPage);
    width = innerWidth;
  });
  addEventListener("hashchange", () => {
    readView();
    drawPage();
  });
}

document.title = $("#title").textContent = data.title;
$("#about").textContent = remarks(
  `Made ${data.made}`, data.where.length && `where ${data.where.join(" and ")}`,
  data.shared.length && `all have ${data.shared.join(" ")}`,
);
$("#metric").append(...data.metrics.map((name) => make("option", { value: name }, cut(lastColumn(name).shown, 50))));
for (const id of ["#metric", "#value", "#better"]) $(id).hidden = !data.metrics.length;
$("#charts").classList.toggle("stacked", argumentColumns.length >= AXES_IN_HALF_A_ROW);
$("#over").append(...argumentColumns.map(overBox));
$("#searches").append(...data.searches.map(searchSection));
$("#searches").hidden = !data.searches.length;
readView();
drawPage();
listen();
