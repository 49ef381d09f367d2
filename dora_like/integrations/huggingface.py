"""`trainer.add_callback(XPCallback(trainer))`, for Hugging Face's Trainer."""

import functools
import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from dora_like import env
from dora_like.history.roles import refuse_if_evaluating
from dora_like.integrations import _check_world_size, _claim
from dora_like.registry import files
from dora_like.runtime.xp import get_xp, is_xp

__all__ = ["XPCallback"]


class XPCallback(TrainerCallback):
    """Records what is logged, keeps the checkpoints in the XP's folder, resumes from the last, and
    saves before an interruption. It needs the trainer, since no callback can make one resume."""

    def __init__(self, trainer: Any) -> None:
        self._is_leaving = self._is_before_resuming = False
        if not is_xp():
            return
        _check_world_size(
            trainer.args.world_size, "Call `distrib.init()` before TrainingArguments."
        )
        # A job and `xp run` work in different folders, and must find the same checkpoints.
        paths = map(os.path.abspath, (trainer.args.output_dir or ".", "."))
        output, here = (Path(env.in_the_checkout(path)) for path in paths)
        if not output.is_relative_to(get_xp().folder):
            top = here if output.is_relative_to(here) else output.anchor
            output = get_xp().folder / output.relative_to(top)
        self._is_before_resuming = bool(_last_whole(output))
        trainer.args.output_dir, train = str(output), trainer.train

        @functools.wraps(train)
        def resuming(resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
            _claim(output, "Give each training a Trainer and an `output_dir` of its own.")
            self._is_before_resuming = False
            asked = None if resume_from_checkpoint is True else resume_from_checkpoint
            return train(_last_whole(output) or asked, *args, **kwargs)

        trainer.train = resuming

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        # A baseline at step 0 has been recorded, and would replace all that came after it.
        if is_xp() and logs and not self._is_before_resuming:
            get_xp().link.push_metrics(logs, state.global_step)

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if is_xp():
            refuse_if_evaluating(get_xp().folder, "train")

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if is_xp() and state.global_step < state.max_steps and get_xp().should_stop():
            self._is_leaving = control.should_save = True

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._is_leaving:
            get_xp().should_stop()  # It waits for every rank to have saved.
            raise SystemExit  # What follows `train` must not take the model for a trained one.


def _last_whole(output: Path) -> str | None:
    """The Trainer writes its state last."""
    steps = (name.removeprefix("checkpoint-") for name in files.list_folder(output))
    for step in sorted(filter(str.isdecimal, steps), key=int, reverse=True):
        folder = output / f"checkpoint-{step}"
        with suppress(ValueError):
            json.loads(files.read_bytes(folder / "trainer_state.json") or b"")
            return str(folder)
    return None
