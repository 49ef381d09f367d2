// The metric against the arguments. plotly's own parallel coordinates need WebGL, which remote
// desktops often lack, and have no place for NaN.
const MOST_TICKS = 9, SHADES = 16, LABEL_WIDTH = 14, AXIS_PIXELS = 112, APART = 0.11, AXES_IN_HALF_A_ROW = 5;
let parallelLines = [];

// On a few short lines, broken after a separator if there is one.
function wrapped(text, most) {
  const pieces = new RegExp(`.{1,${LABEL_WIDTH}}$|.{5,${LABEL_WIDTH - 1}}[ ._/,-]|.{1,${LABEL_WIDTH}}`, "gu");
  const lines = text.match(pieces) ?? ['""'];
  const shortened = () => cut(text, most * LABEL_WIDTH).match(new RegExp(`.{1,${LABEL_WIDTH}}`, "gu"));
  return (lines.length <= most ? lines : shortened()).map(plain).join("<br>");
}

// Long labels, such as paths, lose the start and the end that they all have.
function distinctParts(texts) {
  if (texts.length < 2 || texts.every((text) => text.length <= 2 * LABEL_WIDTH)) return texts;
  const words = texts.map((text) => text.split(/(?<=[ ._/,-])/));
  const shared = (at) => words[0].findIndex((_, i) => words.some((one) => one.at(at(i)) !== words[0].at(at(i))));
  const start = Math.max(shared((i) => i), 0), end = Math.max(shared((i) => -1 - i), 0);
  return words.map((one) => `${start ? "…" : ""}${one.slice(start, one.length - end).join("")}${end ? "…" : ""}`);
}

const isLongInteger = (value) => typeof value.number === "bigint" && value.text.length > 6;

// At values that some XP has, and far enough apart to be read.
function ticksAt(column, values, at) {
  const some = [];
  for (const value of values) {
    if (!some.length || at(value) - at(some.at(-1)) >= 1 / MOST_TICKS) some.push(value);
  }
  const texts = distinctParts(some.map((value) => (isLongInteger(value) ? counted(value.number) : shown(column, value))));
  return some.map((value, i) => ({ at: at(value), text: texts[i], title: whole(value) }));
}

function categories(column, values) {
  const places = new Map(values.map((value, i) => [value, values.length > 1 ? i / (values.length - 1) : 0.5]));
  const at = (value) => places.get(value);
  return { at, ticks: ticksAt(column, values, at) };
}

// An argument that spans two decades gets a log scale. So does a metric with an outlier that would
// press all the other values into one point.
function range(column, values) {
  const [low, middle, high] = [0, values.length >> 1, -1].map((i) => Number(values.at(i).number));
  const isLog = low > 0 && (column.kind === "config" ? high / low >= 100 : view.log || high / middle >= 1000);
  const [to, from] = isLog ? [Math.log, Math.exp] : [(number) => number / 2, (half) => half * 2];
  const span = to(high) - to(low), places = [0, 0.25, 0.5, 0.75, 1];
  const at = (value) => (to(Number(value.number)) - to(low)) / span;
  if (column.kind === "config") return { at, ticks: ticksAt(column, values, at) };
  const texts = (digits) => places.map((place) => significant(from(to(low) + span * place), digits));
  const digits = [4, 6, 9, 12].find((count) => new Set(texts(count)).size === places.length) ?? 17;
  return { at, ticks: texts(digits).map((text, i) => ({ at: places[i], text })) };
}

// Where a value sits on its axis, from 0 to 1. NaN, infinities and gaps get places of their own.
function scale(column, xps) {
  const all = ranked([...new Set(xps.map(column.of))], (value) => value, false);
  const isApart = (value) => value === null || isNotFinite(value);
  const values = all.filter((value) => !isApart(value));
  const below = all.filter((value) => value?.number === -Infinity);
  const above = all.filter((value) => isApart(value) && !below.includes(value));
  const spreads = values.every(isNumber) && Number(values[0]?.number) < Number(values.at(-1)?.number);
  const isRange = spreads && (column.kind !== "config" || values.length > MOST_TICKS);
  const inner = (isRange ? range : categories)(column, values);
  const squeezed = (at) => APART * below.length + at * (1 - APART * (below.length + above.length));
  const apart = new Map([
    ...below.map((value) => [value, 0]), ...above.map((value, i) => [value, 1 - APART * (above.length - 1 - i)]),
  ]);
  return {
    at: (value) => apart.get(value) ?? squeezed(inner.at(value)),
    ticks: [
      ...inner.ticks.map((tick) => ({ ...tick, at: squeezed(tick.at) })),
      ...[...apart].map(([value, at]) => ({ at, text: value?.text ?? "(none)", isBad: value !== null })),
    ],
  };
}

function mixed(from, to, share) {
  const channel = (color, at) => parseInt(color.slice(at, at + 2), 16);
  return `rgb(${[1, 3, 5].map((at) => Math.round(channel(from, at) * (1 - share) + channel(to, at) * share))})`;
}

// Of very many lines, every few by rank. Each kind is thinned alone, so that a rare one stays.
const spreadOut = (lines) => lines.filter((_, i) => i % Math.ceil(lines.length / MOST_LINES) === 0);

function parallelTraces(lines) {
  const those = (test) => spreadOut(lines.filter(({ xp }) => test(xp)));
  const sound = (test) => those((xp) => !hasDiverged(xp) && test(xp));
  const hasNumber = (xp) => isFiniteValue(metricColumn().of(xp));
  const finite = sound((xp) => !xp.unfinished && hasNumber(xp)), [best, worst] = [themed("accent"), themed("worst")];
  const shades = grouped(finite.map((line, rank) => ({ ...line, shade: Math.floor(rank * SHADES / finite.length) })),
    (line) => line.shade);
  const chosen = new Set(view.chosen);
  const trace = (some, name, line) => (some.length ? [joined(some, { name, line, hoverinfo: "text" })] : []);
  return [
    ...trace(sound((xp) => !hasNumber(xp)), "no value", { color: themed("faint"), width: 1, dash: "dot" }),
    ...trace(sound((xp) => xp.unfinished && hasNumber(xp)), "unfinished", { color: themed("muted"), width: 1, dash: "dash" }),
    ...shades.reverse().flatMap((some) => {
      const [{ shade }] = some;
      return trace(some, "finite", { color: mixed(best, worst, shade / SHADES), width: shade ? 1.3 : 2.6 });
    }),
    ...trace(those(hasDiverged), "diverged", { color: themed("bad"), width: 1.3 }),
    ...trace(those((xp) => chosen.has(xp.sig)), "chosen", { color: themed("ink"), width: 2 }),
  ];
}

function drawParallel(matching) {
  const xps = metricColumn() ? bestFirst(matching) : [];
  const axes = xps.length ? [metricColumn(), ...argumentColumns] : [];
  const scales = axes.map((axis) => scale(axis, xps)), x = axes.map((_, i) => i);
  parallelLines = xps.map((xp) => ({ xp, label: xp.label, x, y: axes.map((axis, i) => scales[i].at(axis.of(xp))) }));
  const ticks = scales.flatMap((one, i) => one.ticks.map((tick) => ({ ...tick, x: i })));
  const annotations = ticks.map(({ x, at, text, title, isBad }) => ({
    x, y: at, text: wrapped(text, 2), showarrow: false, bgcolor: `${themed("paper")}d8`,
    font: { size: 11, color: themed(isBad ? "bad" : "ink") },
    ...(x ? { xanchor: "left", align: "left", xshift: 4 } : { xanchor: "right", align: "right", xshift: -4 }),
    ...(title?.length > 2 * LABEL_WIDTH ? { hovertext: plain(cut(title, 120)) } : {}),
  }));
  // plotly lets the reader drag a box only over a chart that has markers.
  const dots = {
    x: ticks.map((tick) => tick.x), y: ticks.map((tick) => tick.at), mode: "markers", hoverinfo: "skip",
    marker: { size: 5, color: themed("muted") }, selectedpoints: null,
  };
  $("#parallel").style.minWidth = `${axes.length * AXIS_PIXELS + 70}px`;
  draw($("#parallel"), xps.length ? [...parallelTraces(parallelLines), dots] : [], {
    annotations, dragmode: "select", selections: [], margin: { l: 0, r: 0, t: 10, b: 4 },
    xaxis: { side: "top", tickvals: x, ticktext: axes.map((axis) => wrapped(axis.shown, 3)), tickangle: 0,
      range: [-0.7, axes.length - 0.1], gridcolor: themed("border"), fixedrange: true },
    yaxis: { visible: false, range: [-0.06, 1.06], fixedrange: true },
  });
  const diverged = xps.filter((xp) => hasDiverged(xp)).length;
  $("#parallel-note").replaceChildren(
    diverged ? make("span", { className: "bad" }, `${counted(diverged)} with NaN or inf `) : "",
    hasUnfinished(xps) ? make("span", {}, "dashed if unfinished ") : "",
    xps.length > MOST_LINES ? make("span", {}, "only some are drawn, evenly by rank ") : "",
    make("span", { className: "mouse" }, "drag over an axis to choose XPs"));
}

function chooseInBox(event) {
  if (!event?.range) return;
  const within = (ends, at) => Math.min(...ends) <= at && at <= Math.max(...ends);
  const crossing = ({ y }) => y.some((at, axis) => within(event.range.x, axis) && within(event.range.y, at));
  change({ chosen: parallelLines.filter(crossing).map(({ xp }) => xp.sig) });
}
