// The filters of `xp ls`: `parse_filter` of report/filters.py. One table of cases tests both.
const FILTER = /^\s*([^<>=!~]*[^<>=!~\s])\s*(<=|>=|!=|==|=|<|>|~)\s*(.*?)\s*$/s;
const FLOAT = /^[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf|infinity|nan)$/;
const COMMIT = /^[0-9a-f]{4,64}$/;
const ORDERS = { "<": (a, b) => a < b, "<=": (a, b) => a <= b, ">": (a, b) => a > b, ">=": (a, b) => a >= b };
const byWord = new Map(columns.flatMap((column) => column.words.map((word) => [word, column])));

class BadFilter extends Error {}

function readNumber(typed) {
  const text = typed.replace(/\p{Nd}/gu, (digit) => digit.normalize("NFKC")); // An Asian keyboard's are wide.
  if (/^\d+$/.test(text)) return BigInt(text);
  const bare = text.trim().toLowerCase().replace(/(?<=\d)_(?=\d)/g, "");
  return FLOAT.test(bare) ? Number(bare.replace(/inf.*/, "Infinity")) : null;
}

function readSize(text) {
  const match = text.toLowerCase().match(/^(\d+\.?\d*|\.\d+) ?([kmgt]?)b?$/);
  return match && match[1] * 1000 ** " kmgt".indexOf(match[2] || " ");
}

// A year, day or any such unit, as the text of a time in it starts. So the reader's zone has no part.
function readPeriod(text) {
  if (!/^\d{4}(-\d\d(-\d\d([ T]\d\d(:\d\d){0,2})?)?)?$/.test(text)) return null;
  const full = text.replace(" ", "T") + "0000-01-01T00:00:00".slice(text.length);
  return new Date(`${full}Z`).toJSON()?.startsWith(full) ? text.replace("T", " ") : null;
}

function equals(value, text) {
  if (value?.names) return value.names.includes(text) || !(text || value.names.length);
  if (value?.isMoment && readPeriod(text)) return value.text.startsWith(readPeriod(text));
  if (isNumber(value)) return value.number == readNumber(text); // Exact between a BigInt and a number.
  if (value && !value.json && !isNaNValue(value)) return value.text === text;
  const json = value?.json ?? value?.text ?? "null", squeezed = (one) => one.toLowerCase().replaceAll(" ", "");
  return [value?.text ?? "None", json, json.replaceAll('"', "")].map(squeezed).includes(squeezed(text));
}

function orderTest(column, sign, wanted) {
  const field = column.kind === "field" ? column.name : "", isTime = ["started", "ended"].includes(field);
  const period = isTime && readPeriod(wanted);
  if (period) return (value) => value !== null && ORDERS[sign](value.text.slice(0, period.length), period);
  const limit = readNumber(wanted) ?? (field === "disk" ? readSize(wanted) : null);
  if (limit !== null) return (value) => isNumber(value) && ORDERS[sign](value.number, limit);
  const needed = isTime ? "a date such as 2026-03-01" : field === "disk" ? "a size such as 2GB" : "a number";
  throw new BadFilter(`${sign} needs ${needed}. Press Enter after each filter.`);
}

function equalityTest(word, wanted) {
  let choices = wanted.split(",").map((choice) => choice.trim().replace(/^['"]+|['"]+$/g, ""));
  if (word === "state") {
    choices = choices.map((choice) => choice.toUpperCase());
    const wrong = choices.find((choice) => !data.states.includes(choice));
    if (wrong !== undefined) throw new BadFilter(`there is no state ${wrong}. There are ${data.states.join(", ")}.`);
  }
  if (["commit", "xp.commit"].includes(word) && choices.every((choice) => COMMIT.test(choice))) {
    return (value) => COMMIT.test(value?.text) && choices.some((start) => value.text.startsWith(start));
  }
  return (value) => [...choices, wanted].some((choice) => equals(value, choice));
}

// A key that has only gaps may get its numbers later.
function isNeverANumber(column) {
  const values = column.distinct().filter(Boolean);
  return values.length > 0 && values.every((value) => value.number === undefined);
}

function columnNamed(word) {
  if (byWord.has(word)) return byWord.get(word);
  const [, stem, extreme] = word.match(/^(.*):(min|max)$/s) ?? [];
  if (byWord.get(stem)?.kind === "last" && isNeverANumber(byWord.get(stem))) {
    throw new BadFilter(`${stem} is not a number in any XP here, so it has no ${extreme}.`);
  }
  const near = columns.filter(({ kind, label }) => !["min", "max"].includes(kind) && label.includes(word)).slice(0, 3);
  const advice = near.length ? `Did you mean ${near.map((column) => column.shown).join(" or ")}?`
    : "For `disk` or an excluded argument, give the filter to `xp report --where`.";
  throw new BadFilter(`this page has no key or metric ${word}. ${advice}`);
}

function valueTest(column, word, sign, wanted) {
  if (sign === "=" && /^[<>]/.test(wanted) && readNumber(wanted.slice(1)) !== null) {
    throw new BadFilter(`write ${wanted[0]}= and not =${wanted[0]}.`);
  }
  if (sign in ORDERS) {
    const test = orderTest(column, sign, wanted);
    if (isNeverANumber(column)) throw new BadFilter(`${word} is not a number in any XP here. Filter it with =, != or ~.`);
    return test;
  }
  if (sign === "~") return (value) => value !== null && value.text.toLowerCase().includes(wanted.toLowerCase());
  const isEqual = equalityTest(word, wanted);
  return (value) => isEqual(value) !== (sign === "!=");
}

const isPlainText = (text) => !/[<>=!~]/.test(text);
const searchedColumns = [...["sig", "state", "reason", "tags", "note"].map((name) => columnOf("field", name)), ...argumentColumns];

// The test of an XP.
function parseFilter(text) {
  if (isPlainText(text)) {
    const wanted = text.trim().toLowerCase();
    return (xp) => searchedColumns.some((column) => column.of(xp)?.text.toLowerCase().includes(wanted));
  }
  const [, word, sign, wanted] = text.match(FILTER) ?? [];
  if (!word) throw new BadFilter("write a key, one of = != < <= > >= ~, and a value, as in lr<1e-3.");
  const column = columnNamed(word), passes = column.distinct().map(valueTest(column, word, sign, wanted));
  return (xp) => passes[column.place(xp)];
}

function remarkOn(texts, count) {
  const words = texts.find(isPlainText);
  if (words) return `"${words}" is not a filter of xp ls, so these are the XPs that mention it.`;
  if (count) return "";
  const areSeveral = texts.some((text) => /[=~].*\S\s+[^\s<>=!~]+\s*[<>=!~]/.test(text));
  return `No XP matches.${areSeveral ? " That is read as one filter: press Enter after each." : ""}`;
}

// A filter that cannot be read is not applied, and gives one of the `errors`.
function filtered(all, written) {
  const texts = written.filter((text) => text.trim()), tests = [], errors = [];
  for (const text of texts) {
    try {
      tests.push(parseFilter(text));
    } catch (error) {
      if (!(error instanceof BadFilter)) throw error;
      errors.push(error.message);
    }
  }
  const xps = all.filter((xp) => tests.every((test) => test(xp)));
  return { xps, errors, isFiltered: tests.length > 0, remark: remarkOn(texts, xps.length) };
}
