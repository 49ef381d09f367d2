"""A listing as a booktabs table. It is ASCII, and needs no other package."""

import math
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any

from dora_like.console import cut, plural, printable
from dora_like.report.formats import cell
from dora_like.report.listing import Listing
from dora_like.report.marks import Marked, bare
from dora_like.report.means import Mean

_LONGEST_TEXT = 120  # TeX refuses a line that is some metres long.
_WIDEST_PADDING = 60
_FOOTNOTE_SIGNS = (r"\dagger", r"\ddagger", r"\ast", r"\diamond")
_STALE = "Stale: code, data or a parent run has changed since."
_MOST_DIGITS = 6  # Unless a deviation needs more to show.
_MOST_DECIMALS, _LARGE = 6, 1e6  # Beyond these, a number gets a power of ten.
_GREEK = (
    "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi - pi rho varsigma "
    "sigma tau upsilon phi chi psi omega"
)
_SIGNS = {
    **{sign: f"\\{sign}" for sign in "#$%&_{}"},
    **{chr(0x3B1 + n): f"$\\{name}$" for n, name in enumerate(_GREEK.split()) if name != "-"},
    "\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}",
    "<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", '"': r"\texttt{\char34}",
    "`": r"\`{}", "[": "{[}", "*": "{*}",  # At the start of a row, `\\` would take these two.
    "\xb1": r"$\pm$", "\xd7": r"$\times$", "\xb5": r"$\mu$", "\xdf": r"\ss{}", "\xf8": r"\o{}",
    "\u2026": r"\ldots{}", "\u2013": "{--}", "\u2014": "{---}", "\u2019": "{'}",
    "\u2192": r"$\to$", "\u2264": r"$\le$", "\u2265": r"$\ge$", "\u0394": r"$\Delta$",
}  # fmt: skip
_ACCENTS = {
    "\u0300": "`", "\u0301": "'", "\u0302": "^", "\u0303": "~", "\u0304": "=", "\u0308": '"',
    "\u030a": "r", "\u030c": "v", "\u0327": "c",
}  # fmt: skip


def as_latex(listing: Listing) -> list[str]:
    values = list(zip(*listing.rows, strict=True))
    columns, alignment, footnotes = [], "", dict[str, int]()
    for number, (label, marked) in enumerate(zip(listing.labels, values, strict=False)):
        column = list(map(bare, marked))
        if type(column[0]) is Mean:
            cells = _means(column)
        else:
            decimals = None if number < listing.exact else _decimals_of_metric(column)
            cells = [_value(value, decimals) for value in column]
        cells = [text + _mark(one, footnotes) for text, one in zip(cells, marked, strict=True)]
        is_text = any(isinstance(value, str | list | dict) for value in column)
        alignment += "l" if is_text else "r"
        cells = [escaped(label), *cells]
        width = min(max(map(len, cells)), _WIDEST_PADDING)
        columns.append([text.ljust(width) for text in cells])
    head, *body = (f"{' & '.join(row)} \\\\" for row in zip(*columns, strict=True))
    foot = [
        f"\\multicolumn{{{len(columns)}}}{{l}}{{\\footnotesize {_sign(number)} {text}}} \\\\"
        for text, number in footnotes.items()
    ]
    return [
        r"% Needs \usepackage{booktabs}.", f"\\begin{{tabular}}{{{alignment}}}", r"\toprule", head,
        r"\midrule", *body, r"\bottomrule", *foot, r"\end{tabular}",
    ]  # fmt: skip


def _mark(value: Any, footnotes: dict[str, int]) -> str:
    """Return the signs of the value's footnotes. One alone takes no room in the column."""
    is_stale = type(value) in (Marked, Mean) and value.stale
    texts = filter(None, [_footnote(value), _STALE if is_stale else ""])
    signs = [_sign(footnotes.setdefault(text, len(footnotes))) for text in texts]
    return "".join(signs[:-1]) + f"\\rlap{{{signs[-1]}}}" if signs else ""


def _footnote(value: Any) -> str:
    if type(value) is Marked and (value.unfinished or value.diverged):
        run = "an unfinished run" if value.unfinished else "a run"
        return f"From {run}{' that diverged' * value.diverged}."
    if type(value) is not Mean or value.n == value.size:
        return ""
    counts = {"diverged": len(value.diverged), "unfinished": value.unfinished}
    counts["without this value"] = value.size - value.n - sum(counts.values())
    reasons = ", ".join(f"{count} {why}" for why, count in counts.items() if count)
    return f"Over {value.n} of {plural(value.size, 'run')}: {reasons}."


def _sign(number: int) -> str:
    """Not a digit or a letter, which would read as part of a power."""
    sign = _FOOTNOTE_SIGNS[number % len(_FOOTNOTE_SIGNS)]
    return f"$^{{{sign * (1 + number // len(_FOOTNOTE_SIGNS))}}}$"


def escaped(text: str) -> str:
    """A character that plain LaTeX has no glyph for is spelt by its number."""
    text = cut(unicodedata.normalize("NFC", printable(text)), _LONGEST_TEXT)
    return "".join(map(_character, text, f"{text[1:]} "))


def _character(sign: str, following: str) -> str:
    if sign in _SIGNS:
        return _SIGNS[sign]
    if sign.isascii():
        return f"{sign}{{}}" if sign == following and sign in "-'," else sign  # No ligature.
    parts = unicodedata.normalize("NFD", sign)
    if parts[0].isascii() and parts[0].isalpha() and parts[1:] in _ACCENTS:
        return f"\\{_ACCENTS[parts[1:]]}{{{parts[0]}}}"
    return f"{{[U+{ord(sign):04X}]}}"


def _magnitude(number: float) -> int:
    return math.floor(math.log10(abs(number)))


def _decimals(values: Iterable[Any], digits: int) -> int:
    """Those that give a column's middle value so many digits, so that its points line up."""
    sizes = sorted(abs(v) for v in values if type(v) in (int, float) and 0 < abs(v) < math.inf)
    return max(digits - 1 - _magnitude(sizes[(len(sizes) - 1) // 2]), 0) if sizes else 0


def _decimals_of_metric(values: Sequence[Any]) -> int:
    """The usual value gets four digits, or up to six if the values would all look the same."""
    numbers = [value for value in values if type(value) is float and math.isfinite(value)]
    span = max(numbers) - min(numbers) if numbers else 0
    return min(max(_decimals([span], 1), _decimals(values, 4)), _decimals(values, _MOST_DIGITS))


def _means(column: Sequence[Mean]) -> list[str]:
    """The usual deviation gets two digits, and the usual mean three to six."""
    means = [one.mean for one in column]
    if any(one.std for one in column):
        wanted = _decimals((one.std for one in column), 2)
        decimals = min(max(wanted, _decimals(means, 3)), _decimals(means, _MOST_DIGITS))
    elif all(mean is None or (mean % 1 == 0 and abs(mean) < 2**53) for mean in means):
        return list(map(_whole, column))
    else:
        decimals = _decimals_of_metric(means)
    return ["--" if one.mean is None else _number(one.mean, decimals, one.std) for one in column]


def _whole(mean: Mean) -> str:
    """A count that all the seeds share, such as that of the parameters."""
    deviation = "" if mean.std is None else r" \pm 0"
    return "--" if mean.mean is None else f"${mean.mean:.0f}{deviation}$"


def _value(value: Any, decimals: int | None) -> str:
    """With no `decimals`, every digit."""
    if value is None:
        return "--"
    if type(value) is int:
        return f"${value}$"
    if type(value) is not float:
        return escaped(cell(value))
    if decimals is not None or not math.isfinite(value):
        return _number(value, decimals or 0)
    digits, _, power = repr(value).partition("e")
    if not power:
        return f"${digits}$"
    return f"${digits} \\times 10^{{{int(power)}}}$".replace("$1 \\times ", "$")


def _number(value: float, decimals: int, std: float | None = None) -> str:
    if not math.isfinite(value):
        return "NaN" if math.isnan(value) else r"$\infty$" if value > 0 else r"$-\infty$"
    if std is not None and not math.isfinite(std):
        return _number(value, decimals)[:-1] + r" \pm \infty$"
    size, power = max(abs(value), std or 0), 0
    if size:  # One that is far from its column's usual value still gets two to six digits.
        decimals = min(decimals, max(_MOST_DIGITS - 1 - _magnitude(size), 0))
        decimals = max(decimals, 1 - _magnitude(size))
    if size >= _LARGE or (size and decimals > _MOST_DECIMALS and size < 1e-3):
        power, decimals = max(_magnitude(size), -307), 2
        value, std = value / 10.0**power, std and std / 10.0**power
    if std:
        decimals = max(decimals, min(-_magnitude(std), _MOST_DECIMALS))
    text = f"{value:.{decimals}f}" + ("" if std is None else f" \\pm {std:.{decimals}f}")
    if power:
        text = f"{text if std is None else f'({text})'} \\times 10^{{{power}}}"
    return f"${text}$"
