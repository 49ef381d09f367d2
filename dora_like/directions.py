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


def direction_in_name(name: str) -> str:
    """Return "min" or "max", or "" if the name says neither or both, as `reward_loss` does."""
    words = {word.lower() for word in _WORD.findall(name)}
    modes = {mode for mode, usual in _USUAL.items() if words.intersection(usual.split("|"))}
    if _HIGHER_WITH_DIGITS.search(name):
        modes.add("max")
    return modes.pop() if len(modes) == 1 and not words & {"neg", "negative"} else ""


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
