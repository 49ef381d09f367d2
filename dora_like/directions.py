"""Whether a lower or a higher value of a metric is better. Nothing here assumes either."""

import re

from dora_like.errors import XPError

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_USUAL = {
    "min": "loss|err|error|mae|mse|rmse|nll|ppl|perplexity|bpb|bpc|wer|cer|fid|lpips|regret",
    "max": (
        "acc|accuracy|precision|recall|auc|auroc|iou|miou|dice|bleu|rouge|psnr|ssim|sdr|snr"
        "|reward|return|success|throughput"
    ),
}
_HIGHER_WITH_DIGITS = re.compile(r"(?<![a-z])(f1|r2|m?ap)(?![a-z])", re.IGNORECASE)
# With one of these words, a name is of something that was derived from the usual metric, and that
# may be better at either end. A word too many costs a `mode`, and one too few a best checkpoint.
_DERIVED = {
    "an opposite": (
        "neg|negative|negated|minus|inv|inverse|inverted|reciprocal|complement|opposite|reverse"
        "|reversed|not|no|non|anti|without|free|miss|missed|missing|fail|failed|failure|lost"
    ),
    "a change": (
        "delta|diff|difference|change|shift|drift|slope|trend|derivative|drop|dropped|decrease"
        "|decline|decay|fall|reduction|reduced|degradation|deterioration|regress|forgetting"
        "|forget|gain|increase|rise|growth|boost|lift|uplift|improvement|improved|improv|impr"
        "|progress|saving|saved|correction|corrected|recovery|recovered|removed|avoided"
    ),
    "a comparison": (
        "gap|margin|ratio|vs|versus|over|under|above|below|deficit|shortfall|excess|disparity"
        "|discrepancy|mismatch|imbalance|distance|dist|rank|corr|correlation|agreement"
    ),
    "a spread": (
        "std|stdev|stddev|stderr|sd|se|sem|sigma|var|variance|variation|variability|deviation|ci"
        "|iqr|range|spread|entropy|uncertainty|volatility|fluctuation|instability|stability"
        "|sensitivity|skew|kurtosis"
    ),
    "what it took": (
        "to|until|till|before|since|time|duration|latency|delay|second|sec|ms|minute|hour|cost"
        "|budget|needed|required|argmin|argmax|idx|index|count|num|len|length"
    ),
    "a setting": (
        "scale|scaler|scaling|weight|coef|coeff|coefficient|factor|multiplier|lambda|threshold"
        "|thresh|tolerance|tol|patience|penalty|bit|grad|gradient|lr"
    ),
}
_DERIVING_WORD = re.compile(f"({'|'.join(_DERIVED.values())})s?")
_DERIVING_SIGN = re.compile(
    r"""(^|[\s/.:_(])[-\u2212]          # -loss
    | (^|[\s/.:_(]) (?<!top.) (1|100) [-\u2212] (?!shot|nn|step)  # 1-acc, but not top_1-acc
    | (^|[\s(]) 1\s*/                   # 1/loss
    | [\u0394\u03b4\u2206\u03c3]        # A delta or a sigma.
    """,
    re.IGNORECASE | re.VERBOSE,
)
# These are the metrics' own names, although they hold such a word.
_FULL_NAMES = re.compile(
    r"(?<=dice).?coef[a-z]*|(?<=cross).?entropy|(?<=success).?ratio|scale.?invariant"
    r"|(image|text|audio|video|speech).?to(?=.?(image|text|audio|video|speech))",
    re.IGNORECASE,
)


def words_in(name: str) -> set[str]:
    return {word.lower() for word in _WORD.findall(name)}


def direction_in_name(name: str) -> str:
    """Return "min" or "max", or "" if the name does not say. That includes a name that says both,
    as `reward_loss` does, and that of a derived quantity, such as `accuracy_drop`."""
    words = words_in(_FULL_NAMES.sub(" ", name))
    if _DERIVING_SIGN.search(name) or any(map(_DERIVING_WORD.fullmatch, words)):
        return ""
    if "best" in words and words & {"epoch", "step", "iter"}:  # It may say when the best was.
        return ""
    modes = {mode for mode, usual in _USUAL.items() if words.intersection(usual.split("|"))}
    if _HIGHER_WITH_DIGITS.search(name):
        modes.add("max")
    return modes.pop() if len(modes) == 1 else ""


def direction_of(metric: str, mode: str | None) -> str:
    """Return `mode`, or else what the name says, or else ""."""
    if not isinstance(metric, str):
        raise XPError(f"metric={metric!r} must be a metric's dotted name.")
    if mode not in (None, "min", "max"):
        raise XPError(f"mode={mode!r} must be 'min' or 'max'.")
    return mode or direction_in_name(metric)


def required_direction(metric: str, mode: str | None) -> str:
    """Return the direction for a choice that cannot be made without one."""
    if found := direction_of(metric, mode):
        return found
    raise XPError(
        f"the name {metric!r} does not say whether lower or higher is better. "
        "Give mode='min' or mode='max'."
    )
