"""Whether a lower or a higher value of each metric is better."""

import re
from collections.abc import Iterable, Mapping, Sequence

from dora_like.registry import grids, rungs
from dora_like.registry.store import Registry
from dora_like.report.entries import Entry
from dora_like.report.query import Found

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_USUAL = {
    "min": "loss|err|error|mae|mse|rmse|nll|ppl|perplexity|bpb|bpc|wer|cer|fid|lpips|regret",
    "max": (
        "acc|accuracy|precision|recall|auc|auroc|iou|miou|dice|bleu|rouge|psnr|ssim|sdr|snr"
        "|reward|return|success|throughput"
    ),
}
_HIGHER_WITH_DIGITS = re.compile(r"(?<![a-z])(f1|r2|m?ap)(?![a-z])", re.IGNORECASE)


def directions(found: Found, metrics: Sequence[str], declared: Mapping[str, str]) -> list[str]:
    """ "min", "max", or "" if nothing says. What users declared comes before a metric's name, and
    that before `--sort`, which may as well ask for the worst XPs first."""
    query, order = found.query, found.order
    asked = {order.name: "max" if query.reverse else "min"} if order and order.is_metric else {}
    return [
        declared.get(name) or direction_in_name(name) or asked.get(name, "") for name in metrics
    ]


def of_stop_rules(registries: Iterable[Registry], entries: Sequence[Entry]) -> dict[str, str]:
    sigs = {entry.sig for entry in entries}
    return {
        bracket.rule.metric: bracket.rule.mode
        for registry in registries
        for grid in grids.names(registry)
        for bracket in rungs.read_brackets(registry, grid)
        if not sigs.isdisjoint(bracket.sigs)
    }


def direction_in_name(name: str) -> str:
    """A name that says both, as `reward_loss` does, says nothing."""
    words = {word.lower() for word in _WORD.findall(name)}
    modes = {mode for mode, usual in _USUAL.items() if words.intersection(usual.split("|"))}
    if _HIGHER_WITH_DIGITS.search(name):
        modes.add("max")
    return modes.pop() if len(modes) == 1 and not words & {"neg", "negative"} else ""
