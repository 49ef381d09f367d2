import json
from dataclasses import replace

import pytest

from dora_like import DoraConfig, SlurmConfig, XPError
from dora_like.conf import Default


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


@pytest.mark.parametrize("values", [{"git_safe": True}, {"git_save": "no"}, {"shep": {"x": 1}}])
def test_a_wrong_project_setting_is_refused(values):
    with pytest.raises(XPError, match="setting"):
        DoraConfig().update(values)
