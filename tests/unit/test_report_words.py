"""What the report reads from reasons and from metrics' names."""

import pytest

from dora_like.directions import direction_in_name
from dora_like.registry.states import State
from dora_like.report.table import cause_of
from dora_like.shepherd.sheep import Sheep


@pytest.mark.parametrize(
    ("one", "other", "are_alike"),
    [
        ("exit status 3", "exit status 137", False),
        ("exit status 1", "exit status 13", False),
        ("OSError: [Errno 5] failed", "OSError: [Errno 28] failed", False),
        ("rank 0 on node1: exit status 3", "rank 12 on node2: exit status 3", True),
        ("Tried to allocate 2.5 GiB on GPU 0", "Tried to allocate 10 GiB on GPU 3", True),
        ("KeyError: 3", "KeyError: 17", True),
    ],
)
def test_a_code_tells_causes_apart_and_an_amount_does_not(one, other, are_alike):
    causes = {cause_of(Sheep(None, None, State.FAILED, reason)) for reason in (one, other)}
    assert (len(causes) == 1) == are_alike


def test_failures_with_different_hints_are_not_listed_under_one():
    assert len({cause_of(Sheep(None, None, State.FAILED, "died", hint)) for hint in "ab"}) == 2


@pytest.mark.parametrize(
    ("direction", "names"),
    [
        ("min", "valid.loss eval/WER val_top1_error valLoss"),
        ("max", "valid.acc1 test/F1 mAP50 episode_reward"),
        ("min", "loss_d ppl_wikitext train_loss_step word_error_rate loss_per_token fold_1/loss"),
        ("min", "cross_entropy_loss CrossEntropyLoss mean_squared_error speech_to_text/wer"),
        ("max", "val_acc_top1 eval/mean_reward test_acc_epoch cifar10/top5_accuracy acc_norm"),
        ("max", "top-1-acc top_1-acc 1-shot_acc rouge-1-f dice_coef weighted_f1 success_rate"),
        ("", "one_minus_acc 1-acc valid.1-acc 100-accuracy -loss val/-reward 1/loss inv_loss"),
        ("", "accuracy_drop error_reduction mse_improvement delta_loss Δacc lossDecrease"),
        ("", "auc_gap acc_vs_baseline loss_ratio acc_std valid.acc.stderr reward_variance"),
        ("", "time_to_accuracy steps_to_success epochs_until_90_acc best_acc_epoch"),
        ("", "loss_scale loss_weights f1_threshold loss_grad_norm"),
        ("", "reward_loss neg_mse grad_accum lossless heatmap foo"),
    ],
)
def test_a_name_gives_a_direction_only_if_it_is_clear(direction, names):
    assert {direction_in_name(name) for name in names.split()} == {direction}
