"""Running a program as `hydra.main` does, in the XP's folder.

Hydra's own `run_job` lets every rank write the same files in place, saves the values of
`hydra.job.env_copy`, and stands between the program's exception and us.
"""

import copy
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import hydra
from hydra import version
from hydra._internal.callbacks import Callbacks
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.hydra import Hydra
from hydra._internal.utils import create_config_search_path
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import (
    JobReturn,
    JobRuntime,
    JobStatus,
    _flush_loggers,
    configure_log,
    env_override,
)
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from dora_like import env
from dora_like.history.roles import is_evaluating
from dora_like.identity.secrets import Secrets
from dora_like.process.ranks import rank
from dora_like.programs.hydra.compose import App
from dora_like.programs.hydra.overrides import escape
from dora_like.programs.hydra.tree import content
from dora_like.registry.files import write_whole

_OWN_COMMANDS = {
    "-h", "--help", "--hydra-help", "--version", "-c", "--cfg", "-m", "--multirun", "-i", "--info",
    "-sc", "--shell-completion", "--experimental-rerun",
}  # fmt: skip


def is_hydra_command(argv: Sequence[str]) -> bool:
    return any(
        line.partition("=")[0] in _OWN_COMMANDS or line == "hydra.mode=MULTIRUN" for line in argv
    )


def run_hydra_command(app: App, function: Callable[..., Any], argv: Sequence[str]) -> Any:
    with _assigned(sys, "argv", [sys.argv[0], *argv]), _assigned(GlobalHydra(), "hydra", None):
        return hydra.main(app.config_path, app.config_name, app.version_base)(function)()


@contextmanager
def running(app: App) -> Iterator[None]:
    """Hydra's globals, as a program finds them under `hydra.main`."""
    with ExitStack() as stack:
        stack.enter_context(app.versioned())
        stack.enter_context(_assigned(JobRuntime(), "conf", OmegaConf.create()))
        stack.enter_context(_assigned(HydraConfig(), "cfg", None))
        instance = Hydra(app.name, ConfigLoaderImpl(create_config_search_path(app.config_path)))
        stack.enter_context(_assigned(GlobalHydra(), "hydra", instance))
        yield


def run(function: Callable[..., Any], cfg: DictConfig, folder: Path) -> Any:
    """`cfg` has its `hydra` node. Call this under `running`."""
    started_in = os.getcwd()
    typed_in = env.ORIGINAL_DIR.get() or started_in
    own = cfg.hydra
    own.mode = RunMode.RUN
    own.run.dir = own.runtime.output_dir = escape(str(folder))
    original = typed_in if os.path.samefile(started_in, folder) else env.in_the_checkout(started_in)
    own.runtime.cwd = escape(original)
    HydraConfig().set_config(cfg)
    configure_log(own.hydra_logging, own.verbose)
    callbacks = Callbacks(cfg)
    callbacks.on_run_start(config=cfg, config_name=own.job.config_name)

    job = JobReturn([content(line) for line in content(own.overrides.task)])
    job.cfg, job.hydra_cfg = _without_hydra(cfg), HydraConfig().cfg  # type: ignore[assignment]
    job.task_name = own.job.name
    chdir = own.job.chdir if own.job.chdir is not None else not version.base_at_least("1.2")
    with ExitStack() as stack:
        if chdir:
            os.chdir(folder)
            stack.callback(os.chdir, started_in)
        job.working_dir = os.getcwd()
        configure_log(own.job_logging, own.verbose)
        if own.output_subdir is not None and rank() == 0 and not is_evaluating(folder):
            _save(folder / own.output_subdir, job.cfg, own)
        stack.enter_context(env_override({env.ORIGINAL_DIR.name: typed_in, **own.job.env_set}))
        callbacks.on_job_start(config=cfg, task_function=function)
        try:
            job.return_value = result = function(job.cfg)
            job.status = JobStatus.COMPLETED
        except BaseException as error:
            job.return_value, job.status = error, JobStatus.FAILED
            raise
        finally:
            _flush_loggers()
            callbacks.on_job_end(config=cfg, job_return=job)
            callbacks.on_run_end(config=cfg, config_name=own.job.config_name, job_return=job)
    return result


def _without_hydra(cfg: DictConfig) -> DictConfig:
    own = content(cfg).pop("hydra")
    try:
        return copy.deepcopy(cfg)
    finally:
        content(cfg)["hydra"] = own


def _save(folder: Path, cfg: DictConfig, own: DictConfig) -> None:
    settings: Any = OmegaConf.to_container(own, enum_to_str=True)
    for name in own.job.env_copy:
        settings["job"]["env_set"].pop(name, None)
    files = {
        "config": _without_secrets(cfg),
        "hydra": {"hydra": settings},
        "overrides": own.overrides.task,
    }
    for name, values in files.items():
        write_whole(folder / f"{name}.yaml", OmegaConf.to_yaml(values).encode())


def _without_secrets(cfg: DictConfig) -> Any:
    """A default may hold one. What was typed is in `overrides.yaml`."""
    values = OmegaConf.to_container(cfg, enum_to_str=True)
    secrets = Secrets.of_the_environment().with_those_in([("", values)])
    hidden = secrets.value("", values)
    return cfg if hidden == values else hidden


@contextmanager
def _assigned(holder: object, name: str, value: object) -> Iterator[None]:
    before = getattr(holder, name)
    setattr(holder, name, value)
    try:
        yield
    finally:
        setattr(holder, name, before)
