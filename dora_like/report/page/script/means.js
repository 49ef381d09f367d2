// Means over seeds: report/means.py and `mean_curve` of report/curves.py, for the XPs that the filter leaves.
const MOST_MEANS = 100;

function meanOf(numbers) {
  // Equal values have no deviation, whatever their sum rounds to.
  const count = numbers.length, areEqual = numbers.every((number) => number === numbers[0]);
  const mean = areEqual ? numbers[0] ?? null : sum(numbers) / count;
  const spread = numbers.reduce((total, number) => Math.hypot(total, number - mean), 0);
  return { mean, std: count > 1 ? spread / Math.sqrt(count - 1) : null, count };
}

const completed = (xps) => xps.filter((xp) => !xp.unfinished);

function meanOfColumn(column, xps) {
  const sound = xps.filter((xp) => !hasDiverged(xp, column)), values = completed(sound).map(column.of).filter(isFiniteValue);
  return { ...meanOf(values.map((value) => Number(value.number))), diverged: xps.length - sound.length, stale: hasStale(xps) };
}

function meanCell({ mean, std, count, diverged, stale }, size) {
  const numbers = [mean, std].filter((part) => part !== null).map(rounded).join(" ± ");
  const coverage = count < size ? ` (${count} of ${size}${diverged ? `, ${diverged} diverged` : ""})` : "";
  return make("td", { className: diverged ? "bad" : "" }, (numbers + (stale && numbers ? "†" : "") + coverage).trim());
}

// Python has said what stands for an XP's parents. The last choice within `over` is the nearest.
const lineageFor = (over) => data.grouping.lineages.findLast((one) => one.over.every((name) => over.includes(name)));
const toldBy = (column, texts) => ({ ...column, place: (xp) => texts[xp.sig], of: (xp) => decode(texts[xp.sig] ?? null) });

// The columns that tell groups apart.
function splitting(over) {
  const { splitting: names, groups } = data.grouping, narrower = new Map(groups), meant = new Map(Object.entries(lineageFor(over)?.meant ?? {}));
  const splits = (name) => !over.includes(name) && over.every((other) => narrower.get(other)?.includes(name) ?? true);
  return names.filter(splits).map((name) => (meant.has(name) ? toldBy(columnOf("config", name), meant.get(name)) : columnOf("config", name)));
}

// Parents get a column only if they split a group. An XP whose parents are not known yet goes with the first.
function withParents(keys, over, xps) {
  const known = lineageFor(over)?.after, texts = {};
  if (!known) return keys;
  for (const some of groupedBy(keys, xps)) {
    const first = some.find((xp) => xp.sig in known);
    for (const xp of some) texts[xp.sig] = known[(xp.sig in known ? xp : first ?? xp).sig];
  }
  return ifItSplits(keys, toldBy({ shown: data.grouping.after }, texts), xps);
}

// Python has said which versions conflict. A group shows the version of one of its own XPs.
function withVersion(keys, xps) {
  const { versions } = data.grouping, place = (xp) => versions[xp.sig]?.[0], labels = new Map();
  for (const some of groupedBy([...keys, { place }], xps)) {
    const label = some.map((xp) => versions[xp.sig]?.[1]).find(Boolean) ?? null;
    for (const xp of some) labels.set(xp, label);
  }
  return ifItSplits(keys, { ...columnOf("field", "version"), place, of: (xp) => decode(labels.get(xp)) }, xps);
}

const groupedBy = (keys, xps) => grouped(xps, (xp) => JSON.stringify(keys.map((key) => key.place(xp))));
const ifItSplits = (keys, key, xps) => (groupedBy([...keys, key], xps).length > groupedBy(keys, xps).length ? [...keys, key] : keys);

// At places in ascending order. Null outside the curve, and NaN for ever after one that ends so.
function valuesAt([written, numbers], places) {
  const latest = new Map(written.map((step, i) => [step, numbers[i] ?? NaN]));
  const steps = [...latest.keys()].sort((a, b) => a - b), values = steps.map((step) => latest.get(step));
  let right = 0;
  return places.map((place) => {
    while (steps[right] < place) right += 1;
    if (right === steps.length) return Number.isNaN(values.at(-1)) ? NaN : null;
    if (steps[right] === place) return values[right];
    if (right === 0) return null;
    const share = (place - steps[right - 1]) / (steps[right] - steps[right - 1]);
    return values[right - 1] + share * (values[right] - values[right - 1]);
  });
}

// A thinned curve is exact only at its ends, and at the multiples of its stride: see thinning.py.
function placesOfMean(xps) {
  const steps = [...new Set(xps.flatMap((xp) => curveOf(xp)[0]))].sort((a, b) => a - b);
  const stride = Math.max(...xps.map((xp) => xp.strides[data.metrics.indexOf(view.metric)]));
  if (!stride) return steps;
  const first = Math.ceil(steps[0] / stride), length = Math.floor(steps.at(-1) / stride) - first + 1;
  if (length > steps.length) return [steps[0], steps.at(-1)]; // The curves lie far apart.
  return [...new Set([steps[0], ...Array.from({ length }, (_, i) => (first + i) * stride), steps.at(-1)])];
}

function bandTraces({ xps, label }, color) {
  const drawn = completed(xps).filter((xp) => curveOf(xp) && !hasDiverged(xp));
  if (!drawn.length) return [];
  const x = placesOfMean(drawn), rows = drawn.map((xp) => valuesAt(curveOf(xp), x));
  const means = x.map((_, i) => meanOf(rows.map((row) => row[i]).filter((value) => value !== null)));
  const line = { label, x, y: means.map(({ mean }) => (Number.isFinite(mean) ? mean : null)) };
  // Each stretch that has a deviation is an outline of its own, so that none spans a gap.
  let gaps = 0;
  const points = means.map((mean, i) => ({ ...mean, x: x[i], stretch: Number.isFinite(mean.std) ? gaps : -(gaps += 1) }));
  const outlines = grouped(points.filter((point) => point.stretch >= 0), (point) => point.stretch).map((up) => {
    const down = [...up].reverse();
    const y = [...up.map(({ mean, std }) => mean + std), ...down.map(({ mean, std }) => mean - std)];
    return { label, x: [...up, ...down].map((point) => point.x), y };
  });
  const band = { name: "band", fill: "toself", fillcolor: `${color}30`, line: { width: 0 }, hoverinfo: "skip" };
  // Where an XP has ended or not yet begun, the mean is of the others, and jumps.
  const ofAll = { ...line, y: line.y.map((mean, i) => (means[i].count === drawn.length ? mean : null)) };
  const isPartial = line.y.some((mean, i) => mean !== ofAll.y[i]);
  const lines = [{ ...colored(line, color, isPartial ? "dot" : "solid"), name: "mean" }];
  if (isPartial) lines.push({ ...colored(ofAll, color), name: "mean of all" });
  return [joined(outlines, band), ...lines, ...crosses([line])];
}

function overBox(column) {
  const others = () => view.over.filter((label) => label !== column.label);
  const onchange = ({ target }) => change({ over: target.checked ? [...others(), column.label] : others() });
  const box = make("input", { type: "checkbox", value: column.label, autocomplete: "off", onchange });
  return make("label", {}, box, ` ${cut(column.shown, LONGEST_CELL)}`);
}

function notesOnSeeds(groups) {
  const unfinished = groups.flatMap(({ xps }) => xps).filter((xp) => xp.unfinished).length;
  const diverged = groups.flatMap(({ xps }) => xps).filter((xp) => xp.diverged).length;
  const shorter = sum(groups.map(({ xps }) => {
    const lengths = completed(xps).filter((xp) => !xp.diverged).map((xp) => xp.length), longest = Math.max(...lengths);
    return lengths.filter((length) => length && length < longest).length;
  }));
  return [
    unfinished && `they leave out ${plural(unfinished, "unfinished XP")}`,
    diverged && `they leave out ${plural(diverged, "diverged XP")}`,
    shorter && `they include ${plural(shorter, "shorter XP")}, with fewer steps`,
  ];
}

function drawMeans(xps) {
  const isAsked = Boolean(data.grouping) && view.over.length > 0;
  $("#averaging").hidden = !argumentColumns.length || !data.metrics.length;
  $("#over").hidden = !data.grouping;
  $("#averaged").hidden = !isAsked;
  for (const box of $("#over").querySelectorAll("input")) box.checked = view.over.includes(box.value);
  $("#means-note").textContent = data.grouping ? "choose what to average over" : "need every XP: make the page without --top";
  if (!isAsked || $("#averaging").hidden) return;

  const over = view.over.map((label) => byLabel.get(label).name);
  const keys = withVersion(withParents(splitting(over), over, xps), xps);
  const others = metricColumns(data.metrics).slice(1);
  const lines = themed("lines").split(" ");
  const groups = groupedBy(keys, xps).map((some) => ({
    xps: some, label: keys.map((key) => `${key.shown}=${whole(key.of(some[0]))}`).join(" ") + (hasStale(some) ? " (stale)" : ""),
    ...meanOfColumn(metricColumn(), some),
  }));
  const best = ranked(groups, ({ mean }) => (mean === null ? null : { number: mean }), isHighestFirst(), (one) => one.diverged);
  const head = [metricColumn(), ...keys, { shown: "count" }, ...others].map((column) => column.shown);
  const rows = best.slice(0, MOST_MEANS).map(({ xps: some, ...mean }, row) => make("tr",
    { style: `--color: ${lines[row] ?? "transparent"}` }, meanCell(mean, some.length),
    ...keys.map((key) => cell(key, some[0])), make("td", {}, some.length),
    ...others.map((column) => meanCell(meanOfColumn(column, some), some.length))));
  fillTable($("#means"), head.map((text) => make("th", { scope: "col", title: text }, cut(text, LONGEST_CELL))), rows);
  const traces = best.slice(0, lines.length).map((group, i) => bandTraces(group, lines[i])).reverse().flat();
  draw($("#bands"), traces, curveAxes());
  $("#means-note").textContent = remarks(
    "± the sample's deviation",
    traces.some((trace) => trace.line?.dash === "dot") && "dotted where only some XPs have a value",
    best.length > lines.length && `of ${counted(best.length)}, the first ${lines.length} are drawn`,
    best.length > rows.length && `the first ${rows.length} are listed`,
    ...notesOnSeeds(groups),
    hasStale(xps) && "† with a stale XP",
  );
}
