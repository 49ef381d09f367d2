"""The settings of a project, of a job and of a submission."""

import math
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from copy import copy
from dataclasses import MISSING, asdict, dataclass, field, fields, is_dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from dora_like.env import in_the_checkout
from dora_like.errors import XPError, did_you_mean
from dora_like.hooks import lasting_path

_PUBLIC_MODULE = "dora_like"  # An XP's pickle names its settings by this, so they can move.
DRIFT_CHOICES = ("keep", "accept", "fork")


class Default(int):
    """A number that the user did not set, and that may therefore shrink to fit a partition."""


class _Settings:
    def __setstate__(self, state: dict[str, Any]) -> None:
        """A pickle in an old checkpoint, Dora's included, lacks the fields added since."""
        vars(self).update(vars(type(self)()), **state)


@dataclass
class SlurmConfig(_Settings):
    """What a job asks for. docs/slurm.md describes each field."""

    gpus: int = 1
    mem_per_gpu: float | None = Default(40)
    time: int | None = Default(1200)
    cpus_per_gpu: int | None = Default(10)
    cpus_per_task: int | None = None
    partition: str | None = None
    comment: str | None = None
    setup: list[str] = field(default_factory=list)
    max_num_timeout: int = 20
    constraint: str | None = ""
    one_task_per_node: bool = False
    array_parallelism: int = 256
    exclude: str | None = None
    qos: str | None = None
    account: str | None = None
    dependents: int = 0
    srun_args: list[str] = field(default_factory=list)
    python: str | None = None
    nodelist: list[str] | None = None
    container_chdir: bool = False
    force_chdir: bool = False
    gpus_per_node: int | None = None
    gpu_type: str | None = None
    placement: str = "pack"
    additional_parameters: dict[str, Any] = field(default_factory=dict)
    signal_delay_s: int = 90
    max_failures: int = 0
    count_preemption_as_failure: bool = False
    max_pending: float | None = None
    hang_minutes: float | None = None
    max_mem_per_gpu: float | None = None

    def updated(self, values: Mapping[str, Any]) -> "SlurmConfig":
        """A checked copy with these values."""
        _refuse_unknown(self, values, "Slurm setting")
        return replace(self, **values).checked()

    def checked(self) -> "SlurmConfig":
        """A copy that holds only plain data. Refuses a value that cannot go in a batch script."""
        return SlurmConfig(**{key: _slurm_value(key, getattr(self, key)) for key in _SLURM})

    def consistent(self) -> "SlurmConfig":
        """Refuse settings that defeat each other. Call it once no further one can be given."""
        most, first = self.max_mem_per_gpu, self.mem_per_gpu
        if most and first and not isinstance(first, Default) and most < first:
            raise XPError(f"max_mem_per_gpu={most:g} must be at least mem_per_gpu={first:g}.")
        if most and self.dependents:
            raise XPError("max_mem_per_gpu needs a requeue, so it does not go with `dependents`.")
        return self

    def asked(self) -> dict[str, Any]:
        """What the user set, as JSON. `SlurmConfig(**asked)` gives this config back."""
        return {
            key: value
            for key, default in _SLURM.items()
            if not isinstance(value := getattr(self, key), Default)
            and (value != default or isinstance(default, Default))
        }


_SLURM = vars(SlurmConfig())
_LEAST = {
    "gpus": 0, "mem_per_gpu": 0, "time": 1, "cpus_per_gpu": 1, "cpus_per_task": 1,
    "max_num_timeout": 0, "array_parallelism": 1, "dependents": 0, "gpus_per_node": 1,
    "signal_delay_s": 1, "max_failures": -1, "max_pending": 0,
    "hang_minutes": 0, "max_mem_per_gpu": 0,
}  # fmt: skip
_FRACTIONAL = ("mem_per_gpu", "max_pending", "hang_minutes", "max_mem_per_gpu")


def _slurm_value(key: str, value: Any) -> Any:
    default = _SLURM[key]

    def refuse(wanted: str) -> XPError:
        return XPError(f"the Slurm setting {key}={value!r} must be {wanted}.")

    def one_line(item: Any) -> str:
        if isinstance(item, bool) or not isinstance(item, str | int | float | os.PathLike):
            raise refuse("text")
        if key != "setup" and not str(item).isprintable():
            raise refuse("one line of text, with no control characters")
        return str(item)

    if value is None or value == "":
        return None if default is None or isinstance(default, Default) else copy(default)
    if key in _LEAST:
        is_number = isinstance(value, int | float) and not isinstance(value, bool)
        if not is_number or not math.isfinite(value) or value < _LEAST[key]:
            unit = " of minutes" if key in ("time", "max_pending", "hang_minutes") else ""
            raise refuse(f"a number{unit}, at least {_LEAST[key]}")
        if key not in _FRACTIONAL and value != int(value):
            raise refuse("a whole number")
        return value if key in _FRACTIONAL or isinstance(value, int) else int(value)
    if isinstance(default, bool):
        if not isinstance(value, bool):
            raise refuse("true or false")
        return value
    if key == "additional_parameters":
        if not isinstance(value, Mapping):
            raise refuse("a dict of sbatch flags")
        if not all(str(flag).replace("-", "").replace("_", "").isalnum() for flag in value):
            raise refuse("keyed by the long names of sbatch flags")
        return {
            str(flag).lstrip("-").replace("_", "-"): (
                item if item is None or isinstance(item, bool) else one_line(item)
            )
            for flag, item in value.items()
        }
    several = not isinstance(value, str | Mapping) and hasattr(value, "__iter__")
    items = [one_line(item) for item in (value if several else [value])]
    if key in ("setup", "srun_args", "nodelist"):
        return items
    if several and key not in ("partition", "exclude"):
        raise refuse("text")
    if key == "placement" and value not in ("pack", "spread"):
        raise refuse("'pack' or 'spread'")
    return ",".join(items)


@dataclass
class SubmitRules:
    """Which XPs that already have a job get a new one. See docs/grids.md."""

    retry: bool = False
    update: bool = False
    update_pending: bool = False
    replace: bool = False
    replace_done: bool = False


@dataclass
class ShepConfig:
    """Names of folders and files in the registry. See docs/format.md."""

    __module__ = _PUBLIC_MODULE

    job_file: str = "job.pkl"
    json_job_file: str = "job.json"
    by_id: str = "by_id"
    orphans: str = "orphans"
    submitit_folder: str = "submitit"
    latest_submitit: str = "latest"
    arrays: str = "arrays"


@dataclass
class ElasticConfig:
    """How `xp run` starts and supervises several processes. See docs/distributed.md."""

    __module__ = _PUBLIC_MODULE

    nproc_per_node: int | None = None
    min_nodes: int | None = None
    max_nodes: int | None = None
    max_restarts: int = 0
    monitor_interval: float = 0.1
    role: str = "default"
    start_method: str = "spawn"
    rdzv_id: str | None = None
    rdzv_backend: str | None = None
    rdzv_endpoint: str | None = None
    rdzv_conf: dict[str, Any] = field(default_factory=dict)
    rdzv_timeout: float = 900
    local_addr: str | None = None
    socket_ifname: str | None = None


@dataclass
class DoraConfig(_Settings):
    """A project's settings. docs/api.md describes each field."""

    __module__ = _PUBLIC_MODULE

    dir: Path = Path("./outputs")
    exclude: list[str] = field(default_factory=list)
    git_save: bool = True
    shared: Path | None = None
    grid_package: str | None = None
    post_git_save_commands: list[str] = field(default_factory=list)
    local_code: bool = False
    use_rendezvous: bool = False
    rendezvous_file: str = "rendezvous.txt"
    history: str = "history.json"
    xps: str = "xps"
    shep: ShepConfig = field(default_factory=ShepConfig)
    elastic: ElasticConfig = field(default_factory=ElasticConfig)
    max_grid_size: int = 100_000
    max_gpu_hours: float | None = None
    max_untracked_mb: float = 50
    silent_minutes: float = 60
    shutdown_timeout: float = 30
    devices: str = "all"
    work_in_folder: bool = False
    annotate_metrics: bool = False
    forward_env: list[str] = field(default_factory=list)
    added: dict[str, Any] = field(default_factory=dict)
    renamed: dict[str, Any] = field(default_factory=dict)
    share_xps_with: str | None = None
    metrics: str | None = None
    wandb: bool = False
    inputs: list[str] = field(default_factory=list)
    outputs: list[str] = field(default_factory=list)
    caches: list[str] = field(default_factory=list)
    harmless: list[str] = field(default_factory=list)

    def __setattr__(self, name: str, value: Any) -> None:
        value = _checked_setting(self, name, value)
        if name in ("dir", "shared") and value is not None:
            value = Path(in_the_checkout(lasting_path(os.path.expanduser(value))))
        if name in ("outputs", "caches"):
            refuse_contradiction(
                value, vars(self).get("caches" if name == "outputs" else "outputs", ())
            )
        super().__setattr__(name, value)

    def is_excluded(self, key: str) -> bool:
        return is_excluded(key, self.exclude)

    def update(self, values: Mapping[str, Any]) -> "DoraConfig":
        """Set these values in place. `shep` and `elastic` may be given as dicts."""
        _update(self, values, "dora setting")
        return self

    def to_json(self) -> dict[str, Any]:
        """`DoraConfig().update(...)` of this gives the config back."""
        shared = str(self.shared) if self.shared else None
        lists = {key: list(getattr(self, key)) for key in _DORA_LISTS}
        return {**asdict(self), **lists, "dir": str(self.dir), "shared": shared}


def is_excluded(key: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(key, pattern) for pattern in patterns)


def check_metrics(metrics: Any) -> re.Pattern[str] | None:
    """The pattern, if the setting `metrics` is one and not a file's name."""
    if isinstance(metrics, str) and "(?P<" in metrics:
        try:
            return re.compile(metrics)
        except re.error as error:
            raise XPError(f"metrics={metrics!r} is not a regular expression: {error}.") from None
    path = Path(metrics if isinstance(metrics, str) else "")
    is_inside = not path.is_absolute() and ".." not in path.parts
    if not (is_inside and path.suffix in (".csv", ".tsv", ".jsonl", ".ndjson", ".json")):
        raise XPError(
            f"metrics={metrics!r} must name a .csv, .tsv or .jsonl file in the XP's folder, or be "
            "a regular expression with named groups, such as r'loss (?P<loss>\\S+)'."
        )
    return None


def check_folders(setting: str, paths: Iterable[str]) -> None:
    """Refuse a value of `outputs` or `caches` that names no one place by a relative path."""
    for path in paths:
        name = os.path.normpath(path).removeprefix("../")
        if os.path.isabs(path) or path.startswith("~"):
            problem = "is absolute, and what lies at an absolute path is always shared"
        elif re.search(r"[*?{\0]", path):
            problem = "is a pattern, and each folder must be named"
        elif name == "." or name.split("/")[0] == "..":
            problem = "is not a folder in the project, or beside it"
        else:
            continue
        raise XPError(
            f"{path!r} in `{setting}` {problem}. Give a path from the project's root, "
            f'as in {setting}=["{"runs" if setting == "outputs" else "data"}"].'
        )


def refuse_contradiction(outputs: Iterable[str], caches: Iterable[str]) -> None:
    for path in sorted(set(map(os.path.normpath, outputs)) & set(map(os.path.normpath, caches))):
        raise XPError(
            f"{path!r} is in both `outputs`, which makes it each XP's own, and `caches`, which "
            "makes it shared. Take it out of one."
        )


PATH_LISTS = ("inputs", "outputs", "caches")  # A command has these as options too.
OF_A_WORKING_FOLDER = ("outputs", "caches", "work_in_folder")
_DORA_LISTS = ("exclude", "post_git_save_commands", "forward_env", "harmless", *PATH_LISTS)


def _is_a_name(value: str) -> bool:
    return not os.path.isabs(value) and ".." not in value.split("/")


_DURATION = "a finite number, at least 0", lambda value: 0 <= value < math.inf
_NAME = "a name inside the registry", _is_a_name
_RANGES: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "max_grid_size": ("at least 1", lambda value: value >= 1),
    "max_gpu_hours": ("a number, at least 0", lambda value: value >= 0),
    "max_untracked_mb": ("a number, at least 0", lambda value: value >= 0),
    "silent_minutes": _DURATION,
    "shutdown_timeout": _DURATION,
    "rdzv_timeout": ("a finite number over 0", lambda value: 0 < value < math.inf),
    "devices": ("'all' or 'own'", lambda value: value in ("all", "own")),
    **dict.fromkeys(("xps", "history", "rendezvous_file", "arrays", "submitit_folder"), _NAME),
}


def _update(config: Any, values: Mapping[str, Any], what: str) -> None:
    _refuse_unknown(config, values, what)
    for key, value in values.items():
        if is_dataclass(getattr(config, key)) and isinstance(value, Mapping):
            _update(getattr(config, key), value, f"{key} setting")
        else:
            setattr(config, key, _checked_setting(config, key, value, what))


def _checked_setting(config: Any, key: str, value: Any, what: str = "dora setting") -> Any:
    """Return the value to store. None and "" stand for the default."""
    entry = config.__dataclass_fields__.get(key)
    if entry is None:
        _refuse_unknown(config, {key: value}, what)

    def refuse(wanted: str) -> XPError:
        return XPError(f"the {what} {key}={value!r} must be {wanted}.")

    if value is None or value == "":
        return entry.default_factory() if entry.default is MISSING else entry.default
    if key in _DORA_LISTS:
        items = [value] if isinstance(value, str) else value
        if not isinstance(items, Sequence | Set) or not all(isinstance(v, str) for v in items):
            raise refuse("a list of strings")
        if key in ("outputs", "caches"):
            check_folders(key, items)
        return list(items)
    is_a_stray_bool = isinstance(value, bool) and entry.type is not bool
    if is_a_stray_bool or not isinstance(value, _ACCEPTED.get(entry.type, entry.type)):
        raise refuse(f"of type {getattr(entry.type, '__name__', entry.type)}")
    if key in _RANGES and not _RANGES[key][1](value):
        raise refuse(_RANGES[key][0])
    if key == "metrics":
        check_metrics(value)
    return value


_ACCEPTED: dict[Any, Any] = {
    float: int | float,
    float | None: int | float,
    Path: str | os.PathLike,
    Path | None: str | os.PathLike,
    dict[str, Any]: dict,
}


def known_settings(config: Any, values: Mapping[str, Any]) -> dict[str, Any]:
    """Without those that `config` has no field for, as a later release may write."""
    known = {key: value for key, value in values.items() if key in vars(config)}
    for key, value in known.items():
        if is_dataclass(getattr(config, key)) and isinstance(value, Mapping):
            known[key] = known_settings(getattr(config, key), value)
    return known


def _refuse_unknown(config: Any, values: Mapping[str, Any], what: str) -> None:
    known = [entry.name for entry in fields(config)]
    for key in values:
        if key not in known:
            raise XPError(f"there is no {what} {key!r}.{did_you_mean(str(key), known)}")
