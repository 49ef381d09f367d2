import json
import math
from dataclasses import replace
from pathlib import Path

import pytest

from dora_like import DoraConfig, SlurmConfig, XPError
from dora_like.conf import Default
from dora_like.registry import files
from dora_like.registry.jobs import Ticket


@pytest.mark.parametrize(
    "values, message",
    [
        ({"gpu": 1}, "Did you mean gpus?"),
        ({"gpus": -1}, "at least 0"),
        ({"gpus": 1.5}, "whole number"),
        ({"gpus": True}, "a number"),
        ({"time": "2:00:00"}, "number of minutes"),
        ({"mem_per_gpu": float("nan")}, "a number"),
        ({"one_task_per_node": "yes"}, "true or false"),
        ({"placement": "wide"}, "'pack' or 'spread'"),
        ({"comment": "a\nb"}, "one line"),
        ({"srun_args": ["a\rb"]}, "one line"),
        ({"additional_parameters": {"a": "x\ny"}}, "one line"),
        ({"additional_parameters": {"a\nb": 1}}, "long names"),
    ],
)
def test_a_wrong_slurm_value_is_refused(values, message):
    with pytest.raises(XPError) as caught:
        SlurmConfig().updated(values)
    assert message in str(caught.value)


def test_a_value_that_was_set_stays_set_through_copies_and_json():
    slurm = replace(SlurmConfig(time=1200), gpus=2).updated({"cpus_per_gpu": None})
    again = SlurmConfig(**json.loads(json.dumps(slurm.asked())))
    assert again == slurm
    assert again.asked() == {"gpus": 2, "time": 1200, "cpus_per_gpu": None}
    assert isinstance(again.mem_per_gpu, Default)


def test_folders_become_absolute_when_they_are_set(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    dora = DoraConfig().update({"shep": {"arrays": "logs"}})
    dora.shared = "team"
    monkeypatch.chdir("/")
    assert (dora.dir, dora.shared) == (tmp_path / "outputs", tmp_path / "team")
    assert DoraConfig().update(json.loads(json.dumps(dora.to_json()))) == dora


@pytest.mark.parametrize(
    "key, value",
    [
        ("git_safe", True),
        ("git_save", "no"),
        ("wandb", "no"),
        ("shep", {"x": 1}),
        ("elastic", {"rdzv_timeout": 0}),
        ("silent_minutes", -1),
        ("silent_minutes", math.inf),
        ("silent_minutes", True),
        ("shutdown_timeout", math.nan),
        ("max_gpu_hours", math.nan),
        ("max_untracked_mb", -1),
        ("max_grid_size", 0),
        ("xps", "../elsewhere"),
        ("devices", "mine"),
    ],
)
def test_a_wrong_project_setting_is_refused_however_it_is_given(key, value):
    with pytest.raises(XPError, match="setting"):
        DoraConfig().update({key: value})
    with pytest.raises(XPError, match="setting"):
        setattr(DoraConfig(), key, value)


def test_a_queued_job_runs_with_the_default_of_a_setting_that_is_now_refused(tmp_path):
    dora = {**DoraConfig(dir=tmp_path).to_json(), "silent_minutes": -1, "shutdown_timeout": 5}
    ticket = Ticket("t", "slurm", "u", "h", "c", "m:main", "/", "/", dora, {}, [], "name")
    old = {key: value for key, value in vars(ticket).items() if key != "writer"}
    Path(ticket.folder).mkdir(parents=True)
    Path(ticket.path).write_text(json.dumps({"format": 1, **old}))
    ticket = files.read_as(Ticket, ticket.path)
    assert ticket.dora_config() == DoraConfig(dir=tmp_path, shutdown_timeout=5)
