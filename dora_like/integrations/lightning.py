"""`Trainer(callbacks=[XPCallback()])`, for `lightning` or `pytorch_lightning`."""

import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dora_like import distrib
from dora_like.history.roles import refuse_if_evaluating
from dora_like.history.rows import nested
from dora_like.integrations import _check_world_size, _claim
from dora_like.registry import disk, files
from dora_like.runtime.xp import get_xp, is_xp

if "pytorch_lightning" in sys.modules and "lightning" not in sys.modules:
    import pytorch_lightning as pl
else:
    import lightning.pytorch as pl

__all__ = ["XPCallback"]


class _Logger(pl.loggers.Logger):
    name = version = "xp"

    def __init__(self, prefix: str) -> None:
        super().__init__()
        self._prefix = prefix

    def log_hyperparams(self, *_args: Any, **_kwargs: Any) -> None:
        """The XP has recorded its config."""

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        get_xp().link.push_metrics(
            nested({self._prefix + key.replace("/", "."): value for key, value in metrics.items()}),
            step,
        )


class XPCallback(pl.Callback):
    """Records what is logged, saves after each epoch and before an interruption, and resumes.
    A program with several trainings, such as one for each fold, gives each a `name`."""

    def __init__(self, name: str = "") -> None:
        self._name, self._fits = str(name), 0
        if is_xp() and distrib.get_distrib_spec().world_size > 1:
            distrib.set_distrib_env()  # The Trainer, which is built next, reads it.

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if not is_xp():
            return
        _check_world_size(trainer.world_size, "Give it `devices` and `num_nodes`.")
        folder = get_xp().folder / "lightning" / self._name
        if not any(isinstance(logger, _Logger) for logger in trainer.loggers):
            trainer.loggers = [*trainer.loggers, _Logger(f"{self._name}." if self._name else "")]
        for saver in trainer.checkpoint_callbacks:
            if getattr(saver, "dirpath", "") is None:
                saver.dirpath = str(folder)
        if stage == "fit":
            self._fits += 1
            saver = _Saver(folder / f"resume-{self._fits}")
            _claim(saver.folder, "Give each its own `XPCallback(name=...)`.")
            others = [one for one in trainer.callbacks if not isinstance(one, _Saver)]
            trainer.callbacks = [*others, saver]
            for newest in trainer.strategy.broadcast(saver.saved()[-1:]):
                _resume_from(trainer, saver.folder / f"{newest}.ckpt")


class _Saver(pl.callbacks.Checkpoint):
    """It comes last, so that it saves what a ModelCheckpoint has just found to be best."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._has_saved_epoch, self._is_leaving = folder, False, False

    def on_train_batch_end(self, trainer: Any, *_args: Any) -> None:
        # Between two steps of the optimizer, or the gradients so far would be lost.
        is_between = not (trainer.is_last_batch or trainer.fit_loop._should_accumulate())
        if is_between and get_xp().should_stop():
            self._save(trainer)
            self._is_leaving = True  # Not yet: Lightning logs the step after this hook.

    def on_train_batch_start(self, *_args: Any) -> None:
        refuse_if_evaluating(get_xp().folder, "train")
        if self._is_leaving:
            raise SystemExit  # What follows `fit` must not take the model for a trained one.

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        if self._has_saved_epoch and get_xp().should_stop():  # The last one is logged by now.
            raise SystemExit

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._save(trainer)
        self._has_saved_epoch = True

    def saved(self) -> list[int]:
        stems = (name.removesuffix(".ckpt") for name in files.list_folder(self.folder))
        return sorted(int(stem) for stem in stems if stem.isdecimal())

    def _save(self, trainer: Any) -> None:
        trainer.save_checkpoint(partial := self.folder / "partial.ckpt")
        if trainer.is_global_zero:
            older = self.saved()
            os.rename(partial, self.folder / f"{max(older, default=0) + 1}.ckpt")
            for path in (self.folder / f"{number}.ckpt" for number in older):
                disk.remove_tree(path) if path.is_dir() else path.unlink()
        trainer.strategy.barrier()


def _resume_from(trainer: Any, path: Path) -> None:
    """`fit` has chosen its checkpoint before any callback runs, and offers no hook for it."""
    connector = trainer._checkpoint_connector
    disk.refresh(path)

    def resume_start(_path: Any = None, **options: Any) -> None:
        del connector.resume_start
        connector.resume_start(path, **{**options, **({"weights_only": False} if options else {})})

    connector.resume_start = resume_start
