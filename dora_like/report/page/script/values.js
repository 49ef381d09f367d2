// The data, and its values as columns.py wrote them. They are shown and ranked as in `xp ls`.
// A value is null for a gap, or else has `text` (Python's `str`) and, if it is one, a `number`.
const data = JSON.parse($("#data").textContent);
const NOT_FINITE = new Map([["inf", Infinity], ["-inf", -Infinity], ["nan", NaN]]);

function decode(written) {
  if (!written) return null;
  const text = written.slice(1);
  if (written[0] === "j") return JSON.parse(text);
  if (written[0] === "i") return { text, number: BigInt(text) };
  if (written[0] === "f") return { text, number: NOT_FINITE.get(text) ?? Number(text) };
  return { text };
}

const columns = data.columns.map(({ values, rows, ...key }) => {
  let decoded;
  const distinct = () => (decoded ??= values.map(decode));
  const place = (xp) => rows[xp.row] ?? rows;
  return { ...key, distinct, place, of: (xp) => distinct()[place(xp)] };
});
const byKey = new Map(columns.map((column) => [`${column.kind} ${column.name}`, column]));
const columnOf = (kind, name) => byKey.get(`${kind} ${name}`);
const argumentColumns = data.arguments.map((name) => columnOf("config", name));
data.xps.forEach((xp, row) => (xp.row = row));

const isNaNValue = (value) => Number.isNaN(value?.number);
const isNumber = (value) => value?.number !== undefined && !isNaNValue(value);
const isFiniteValue = (value) => isNumber(value) && Number.isFinite(Number(value.number));
const isNotFinite = (value) => value?.number !== undefined && !isFiniteValue(value);

// Python's "%g". It rounds a tie to the even digit, where JavaScript rounds it up.
function significant(number, digits) {
  const [exact, exactPower] = number.toExponential(60).split("e");
  const kept = exact.slice(0, digits + 1 + (number < 0));
  const roundsDown = /^50*$/.test(exact.slice(kept.length)) && /[02468]\.?$/.test(kept);
  const [mantissa, power] = (roundsDown ? `${kept}e${exactPower}` : number.toExponential(digits - 1)).split("e");
  if (power >= -4 && power < digits) return String(Number(`${mantissa}e${power}`));
  return `${Number(mantissa)}e${power[0]}${power.slice(1).padStart(2, "0")}`;
}

function rounded(number) {
  if (!Number.isFinite(number)) return Number.isNaN(number) ? "nan" : number > 0 ? "inf" : "-inf";
  if (number >= 1e4 && number < 1e9) return String(number % 2 === 0.5 ? Math.floor(number) : Math.round(number));
  return Object.is(number, -0) ? "-0" : significant(number, 4);
}

const whole = (value) => value?.shown ?? value?.text ?? "";
const isFloat = (value) => typeof value?.number === "number" && !value.shown;
// An argument is never rounded.
const shown = (column, value) => (isFloat(value) && column.kind !== "config" ? rounded(value.number) : whole(value));

// `ranking` of rows.py: numbers, text, then in either direction what has diverged, and gaps.
function ranked(items, valueOf, reverse, isDiverged = () => false) {
  const numbers = [], texts = [], gaps = [], sign = reverse ? -1 : 1;
  for (const item of items) {
    const value = valueOf(item);
    if (value === null || isNaNValue(value)) gaps.push([null, item]);
    else if (isNumber(value)) numbers.push([value.number, item]);
    else texts.push([value.text, item]);
  }
  const order = ([a], [b]) => sign * (a < b ? -1 : a > b ? 1 : 0);
  const valued = [...numbers.sort(order), ...texts.sort(order)], isSound = ([, item]) => !isDiverged(item);
  const diverged = [...valued, ...gaps].filter((pair) => !isSound(pair));
  return [...valued.filter(isSound), ...diverged, ...gaps.filter(isSound)].map(([, item]) => item);
}
