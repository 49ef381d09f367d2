"""Nodes that crash, or that cannot see the output folder."""

import pytest
from harness import TESTS, Project, in_full, wait_until
from trouble import ONCE, TWO_NODES, Flock

PAIR = "PartitionName=pair Nodes=node[1,4] PreemptMode=OFF"
# The surviving rank fails of the crash before Slurm has seen it.
NOTICES = "if attempt == 1: wait_for('crashed'); raise RuntimeError('NCCL: unhandled system error')"


@pytest.mark.parametrize("node", ["node1", in_full("node4")], ids=["rank_0", "rank_1"])
def test_an_xp_resumes_after_a_node_crash_at_any_stage(tmp_path, new_cluster, node):
    cluster = new_cluster(NO_ACCOUNTING="1", EXTRA_CONF=PAIR)
    project = Project(tmp_path / "project", cluster).train()
    held = 'touch "$SCRATCH/setup"; until [ -e "$SCRATCH/crashed" ]; do sleep 0.1; done'
    # Rank 0 is at the rendezvous, and rank 1 goes there once the node has crashed.
    late = "if rank: wait_for('crashed')"
    flock = Flock(
        project,
        {
            "partition": "pair",
            "max_num_timeout": 0,
            "additional_parameters": {"gres": "gpu:0"},  # So that they all share the nodes.
            **TWO_NODES,
        },
        before={"setup": [held]},
        during={"ddp": True, "before": late},
        after={"ddp": True, **ONCE},
        noticed={"before": NOTICES},
    )
    flock.reach("looping", "after")
    flock.reach("waiting", "noticed")
    wait_until(lambda: list(flock.folder("during").glob("rendezvous*")), what=project.logs)
    wait_until((project.scratch / "setup").exists)
    cluster.minislurm("crash", node)
    project.open_gate("crashed")
    wait_until(lambda: "down" in cluster.run("sinfo", "-h", "-n", node, "-o", "%T"))
    cluster.minislurm("revive", node)
    ends = flock.finish()
    assert ends.pop("before") in ("COMPLETED completed", "COMPLETED node_failure completed")
    assert ends == dict.fromkeys(["during", "after", "noticed"], "COMPLETED node_failure completed")
    assert {name: info["job_id"] for name, info in flock.infos.items()} == flock.jobs
    assert {info["steps"] for info in flock.infos.values()} == {2}


def test_a_node_that_cannot_see_the_output_folder_is_blamed(tmp_path, new_cluster):
    cluster = new_cluster(NO_ACCOUNTING="1")
    project = Project(tmp_path / "project", cluster).train()
    project.outputs.mkdir()
    cluster.minislurm("crash", "node2")
    start = 'mount -t tmpfs tmpfs "$0" && exec "$1" start-node node2'
    cluster.run("unshare", "--mount", "sh", "-c", start, project.outputs, TESTS / "minislurm")
    container = 'mount -t tmpfs tmpfs "$0" && exec python "$@"'
    flock = Flock(
        project,
        alone={"nodelist": ["node2"]},
        second={"nodelist": ["node1", "node2"], "gate": "never", **TWO_NODES},
        container={
            "nodelist": ["node3"],
            "python": f"unshare --mount sh -c '{container}' {project.outputs}",
        },
    )
    assert {end.split()[0] for end in flock.finish().values()} == {"FAILED"}
    assert all("a disk that the nodes share" in info["hint"] for info in flock.infos.values())


def test_a_job_that_slurm_kills_for_its_memory_is_out_of_memory(tmp_path, new_cluster):
    conf = "JobAcctGatherParams=OverMemoryKill\nJobAcctGatherFrequency=task=1"
    project = Project(tmp_path / "project", new_cluster(EXTRA_CONF=conf)).train()
    before = "kept = b'x' * 400_000_000; time.sleep(600)"
    flock = Flock(project, xp={"gpus": 1, "mem_per_gpu": 0.2, "before": before})
    assert flock.finish()["xp"].startswith("OUT_OF_MEMORY")
    assert "Raise mem_per_gpu" in flock.infos["xp"]["hint"]
