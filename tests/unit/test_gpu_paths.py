"""What can be shown of the GPU paths on CPUs."""

import os
import sys

import pytest

from dora_like import XPError, distrib

ONE_NODE = "RANK=1 WORLD_SIZE=2 LOCAL_RANK=1 LOCAL_WORLD_SIZE=2"
TWO_NODES = "RANK=1 WORLD_SIZE=4 LOCAL_RANK=1 LOCAL_WORLD_SIZE=2"


def backend(monkeypatch, variables, gpus, asked=None):
    monkeypatch.setattr(os, "environ", dict(one.split("=") for one in variables.split()))
    return distrib._backend(asked, distrib.get_distrib_spec(), gpus)


@pytest.mark.parametrize(
    "variables, gpus, expected",
    [
        (ONE_NODE, 2, "nccl"),
        (ONE_NODE, 1, "gloo"),
        (f"{ONE_NODE} CUDA_VISIBLE_DEVICES=1", 1, "nccl"),  # Each rank is shown its own.
        (f"{ONE_NODE} CUDA_VISIBLE_DEVICES=0 XP_SHARED_GPUS=1", 1, "gloo"),
        (f"{TWO_NODES} XP_SHARED_GPUS=1", 2, "gloo"),
    ],
)
@pytest.mark.parametrize("asked", [None, "nccl"])
def test_ranks_that_share_a_gpu_never_get_nccl(monkeypatch, variables, gpus, expected, asked):
    assert backend(monkeypatch, variables, gpus, asked) == expected


def test_a_crowded_node_among_others_refuses_since_it_cannot_speak_for_them(monkeypatch):
    with pytest.raises(XPError, match="a GPU for each rank"):
        backend(monkeypatch, TWO_NODES, 1)
    assert backend(monkeypatch, TWO_NODES, 1, "gloo") == "gloo"


@pytest.mark.slow
def test_an_agent_tells_its_workers_that_they_share_gpus(project):
    check = "--before=note('shared', value=os.environ['XP_SHARED_GPUS'])"
    for gpus in ("0", "0,1"):
        flags = ("--ddp_workers=2", "--start_method=fork")
        project.train().xp("run", *flags, "--", check, env={"CUDA_VISIBLE_DEVICES": gpus})
    assert [event["value"] for event in project.events("shared")] == ["True"] * 2 + ["False"] * 2


@pytest.mark.slow
def test_should_stop_votes_on_a_device_that_the_group_has(project):
    """As on a GPU, where a group made with no backend named has nothing for the CPU."""
    program = """
import torch, torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore
from dora_like.runtime import stop

dist.init_process_group("meta:fake", store=FakeStore(), rank=0, world_size=2)
try:
    stop.should_stop()
except RuntimeError as error:
    print(error)
"""
    assert "meta tensors" in project.run(sys.executable, "-c", program).stdout


@pytest.mark.slow
def test_the_store_waits_as_long_as_the_group_and_torch_2_4_gets_its_variable(project):
    look = (
        "import torch.distributed as dist; from datetime import timedelta\n"
        "for timeout in (None, 77, timedelta(hours=2)):\n"
        "    distrib.init(timeout=timeout)\n"
        "    store = dist.distributed_c10d._get_default_store()\n"
        "    note('waits', seconds=store.timeout.total_seconds())\n"
        "    dist.barrier(); dist.destroy_process_group()\n"
        "assert os.environ['TORCHELASTIC_RESTART_COUNT'] == '0'"
    )
    project.train().grid(f"launcher.slurm(gpus=2)(before={look!r})")
    project.finish("--check")
    waits = [event["seconds"] for event in project.events("waits") if event["rank"]]
    assert waits == [1800, 77, 7200]


def test_the_grid_of_xp_init_fits_a_machine_with_one_gpu(project):
    project.xp("init", ".")
    done = project.xp("grid", "mygrid", "--dry_run", env={"CUDA_VISIBLE_DEVICES": "0"})
    assert "submit 4" in done.stdout and "not fit" not in done.stderr
