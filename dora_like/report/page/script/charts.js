// What the charts share, and the chart of curves.
const FEW_POINTS = 12, MOST_LINES = 1000, MOST_POINTS = 100_000;
const lastDrawn = new Map();

function draw(element, traces, layout) {
  const axis = { gridcolor: themed("rule"), zeroline: false, automargin: true, exponentformat: "e" };
  const empty = [{ text: "Nothing to show", showarrow: false, xref: "paper", yref: "paper", x: 0.5, y: 0.5 }];
  const hide = traces.length ? {} : { visible: false };
  // Drawing takes most of the page's time, and would undo the reader's zoom.
  const wanted = JSON.stringify([traces, layout, element.clientWidth, themed("paper")]);
  if (lastDrawn.get(element) === wanted) return;
  lastDrawn.set(element, wanted);
  Plotly.react(element, traces, {
    font: { family: getComputedStyle(document.body).fontFamily, size: 12, color: themed("muted") },
    paper_bgcolor: themed("paper"), plot_bgcolor: themed("paper"), width: element.clientWidth,
    margin: { l: 10, r: 28, t: 10, b: 10 }, hovermode: "closest", showlegend: false,
    modebar: { orientation: "v" }, ...layout,
    xaxis: { ...axis, ...layout.xaxis, ...hide }, yaxis: { ...axis, ...layout.yaxis, ...hide },
    annotations: traces.length ? layout.annotations : empty,
  }, { displaylogo: false, showTips: false, modeBarButtons: [["toImage", "resetScale2d"]] });
}

// Many lines as one trace, which draws far faster than a trace for each.
function joined(lines, style) {
  const join = (part) => lines.flatMap((line) => [...part(line), null]);
  const text = join((line) => Array(line.x.length).fill(plain(cut(line.label, 100))));
  return { x: join((line) => line.x), y: join((line) => line.y), text, mode: "lines", hoverinfo: "text+x+y", ...style };
}

// A point between two gaps is no line, and needs a marker to be seen.
function colored(line, color, dash = "solid") {
  const isAlone = (_, i) => line.y[i] !== null && (line.y[i - 1] ?? line.y[i + 1] ?? null) === null;
  const mode = line.x.length < FEW_POINTS || line.y.some(isAlone) ? "lines+markers" : "lines";
  return joined([line], { line: { color, dash, width: 2 }, mode });
}

const axisTitle = (text) => ({ text: plain(cut(text, 40)) });
// With no format, a log axis labels 0.2 and 20 both as "2". With more ticks, 0.9 runs into 1.
const LOG_AXIS = { type: "log", tickformat: ".6~g", nticks: 3 };
const valueAxis = (text) => ({ title: axisTitle(text), ...(view.log ? LOG_AXIS : { type: "linear" }) });
const curveAxes = () => ({ xaxis: { title: axisTitle(data.x) }, yaxis: valueAxis(lastColumn()?.shown ?? "") });
const curveOf = (xp) => xp.curves[data.metrics.indexOf(view.metric)];

// A cross at the last number of each curve that ends in NaN or infinity.
function crosses(lines) {
  const ends = lines.filter(({ y }) => y.at(-1) === null && y.some((value) => value !== null)).map((line) => {
    const last = line.y.findLastIndex((value) => value !== null);
    return { label: `${line.label}: not finite after this`, x: [line.x[last]], y: [line.y[last]] };
  });
  const style = { name: "diverged", mode: "markers", marker: { symbol: "x", size: 10, color: themed("bad") } };
  return ends.length ? [joined(ends, style)] : [];
}

function drawCurves(xps, colors) {
  const isChoice = view.chosen.length > 0, wanted = isChoice ? [...colors.keys()] : xps;
  const unplaced = wanted.filter((xp) => !curveOf(xp) && lastColumn()?.of(xp)?.number !== undefined).length;
  const lines = wanted.filter(curveOf).map((xp) => {
    const [x, y] = curveOf(xp);
    return { label: xp.label, x, y, color: colors.get(xp), dash: xp.unfinished ? "dash" : "solid" };
  });
  let points = 0;
  const drawn = lines.slice(0, MOST_LINES).filter((line) => (points += line.x.length) <= MOST_POINTS);
  const traces = grouped(drawn, (line) => `${line.color} ${line.dash}`).reverse().map((group) => {
    const [{ color, dash }] = group;
    if (color && group.length === 1) return colored(group[0], color, dash);
    return joined(group, { line: { color: color ?? themed("faint"), dash, width: 1 } });
  });
  const hasPoints = drawn.some(({ y }) => y.some((value) => value !== null));
  draw($("#curves"), hasPoints ? [...traces, ...crosses(drawn)] : [], curveAxes());
  const diverged = lines.filter((line) => line.y.at(-1) === null).length;
  $("#curves-note").textContent = remarks(
    isChoice ? "of the chosen XPs" : "the table's first rows are in colour",
    drawn.some(({ dash }) => dash === "dash") && "dashed if unfinished",
    drawn.length < lines.length && `only the first ${counted(drawn.length)} are drawn`,
    view.log && drawn.some(({ y }) => y.some((value) => value !== null && value <= 0)) && "a log scale hides values up to 0",
    diverged && `✕ ${counted(diverged)} ended in NaN or inf`,
    unplaced && `${plural(unplaced, "XP")} with no ${data.x} cannot be drawn`,
  );
}
