"""The setting `wandb`: an XP is one Weights & Biases run, over all its attempts."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from dora_like import console
from dora_like.history import link
from dora_like.history.rows import Row
from dora_like.identity.names import name_of
from dora_like.identity.secrets import Secrets, long_texts_in, named_words
from dora_like.identity.signature import digest
from dora_like.registry import records
from dora_like.registry.attempts import read_attempts
from dora_like.registry.records import flatten
from dora_like.registry.store import Registry
from dora_like.runtime.xp import COMMAND, XP


@contextmanager
def joined(xp: XP) -> Iterator[None]:
    """The program's own `wandb.init()` resumes the run. If it has none, its pushes go there."""
    attempts = read_attempts(Registry(xp.dora), xp.sig) if xp.dora.wandb else []
    if not attempts:
        yield
        return
    # W&B never frees an id, so the first attempt's time makes a new one after a clear.
    run_id = f"{xp.sig}-{digest(str(attempts[0].start.started))[:8]}"
    secrets = Secrets.of_the_environment()
    secrets = secrets.with_those_in([*xp.excluded.items(), *named_words(xp.argv)])
    secrets = secrets.including(long_texts_in(xp.excluded))  # Another key may interpolate one.
    shown = secrets.values(dict(xp.delta))
    name = name_of(pair for pair in shown.items() if pair[0] != COMMAND) or xp.sig
    defaults = {"WANDB_DIR": str(xp.folder), "WANDB_NAME": name}
    variables = {key: os.environ.get(key, value) for key, value in defaults.items()}
    variables |= {"WANDB_RUN_ID": run_id, "WANDB_RESUME": "allow"}
    before = {key: os.environ[key] for key in variables if key in os.environ}
    ours: list[Any] = []

    def log(row: Row, step: float | None, _others_changed: bool) -> None:
        try:
            import wandb

            if not (ours or wandb.run):
                config = records.read_config(Registry(xp.dora), xp.sig).all_resolved()
                # W&B also uploads the command line, which has the excluded arguments.
                argv, sys.argv = sys.argv, sys.argv[:1]
                try:
                    ours.append(wandb.init(config=secrets.values(config)))
                finally:
                    sys.argv = argv
            # W&B drops a step that goes back, as after a resume, so ours is a plain value.
            values: dict[str, Any] = {**flatten(row), **({} if step is None else {"step": step})}
            if ours:
                ours[0].log(values)
        except Exception as error:
            link.after_push.remove(log)
            console.warn(f"metrics do not reach W&B: {error}")

    os.environ.update(variables)
    link.after_push.append(log)
    try:
        yield
    finally:
        link.after_push[:] = [hook for hook in link.after_push if hook is not log]
        for run in ours:
            run.finish(exit_code=int(isinstance(sys.exc_info()[1], Exception)))
        for key in variables:
            os.environ.pop(key, None)
        os.environ.update(before)
