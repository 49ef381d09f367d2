"""A job is asked about, and cancelled, on the cluster that it went to."""

import pytest
from faults import job_ids, sweep
from harness import Project, states, wait_until

FAR = """
ClusterName=far
SlurmctldHost=login(10.77.0.1)
SlurmctldPort=7817
SlurmUser=root
StateSaveLocation={folder}
SlurmctldPidFile={folder}/pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
AccountingStorageType=accounting_storage/slurmdbd
AccountingStorageHost=10.77.0.1
NodeName=far1 NodeAddr=10.77.0.99 CPUs=4 RealMemory=8000 State=CLOUD
PartitionName=parked Nodes=far1 State=DOWN MaxTime=60
"""
PARKED = "gpus=0, partition='parked'"


@pytest.fixture
def project(new_cluster, tmp_path):
    """Beside `mini` is a cluster `far`, with the same accounts and job ids of its own."""
    cluster, conf = new_cluster(), tmp_path / "far/slurm.conf"
    conf.parent.mkdir()
    conf.write_text(FAR.format(folder=conf.parent))
    cluster.run("sacctmgr", "-i", "add", "cluster", "far")
    cluster.run("env", f"SLURM_CONF={conf}", "slurmctld")
    wait_until(lambda: "parked" in cluster.run("sinfo", "--clusters=far", check=False))
    project = Project(tmp_path / "project", cluster).train()
    project.far_conf = str(conf)
    return project


def queue(project, name):
    lines = project.cluster.run("squeue", "-hr", "-M", name, "-o", "%i").split("\n")
    return sorted(line for line in lines if line[:1].isdecimal())


def test_jobs_stay_on_their_cluster_whatever_the_environment_says_later(project):
    shells = {
        "mini": {},
        "redirected": {"SLURM_CLUSTERS": "far"},
        "sbatch": {"SBATCH_CLUSTERS": "far"},
        "switched": {"SLURM_CONF": project.far_conf},
    }
    sent = {}
    for number, (name, env) in enumerate(shells.items()):
        sweep(project, [2 * number, 2 * number + 1], PARKED, name=name)
        sent[name] = job_ids(project.submit(name=name, env=env))
    assert queue(project, "mini") == sent["mini"]
    assert len(queue(project, "far")) == 6
    assert "1:00:00" in project.cluster.run("squeue", "-M", "far", "-o", "%l")
    for name in shells:
        for env in shells.values():
            rows = project.submit("--retry", name=name, env=env)
            assert (states(rows), job_ids(rows)) == (["PENDING"] * 2, sent[name])

    project.submit("--cancel", name="mini", env=shells["redirected"])
    assert queue(project, "mini") == [] and len(queue(project, "far")) == 6
    for name in ("redirected", "sbatch", "switched"):
        assert states(project.submit("--cancel", name=name)) == ["CANCELLED"] * 2
    assert queue(project, "far") == []


def test_a_job_with_no_receipt_is_found_on_the_cluster_that_it_went_to(project):
    dies = 'case "$*" in *--test-only*) exec $REAL "$@";; esac; $REAL "$@"; kill -9 $PPID'
    wrapper = project.wrap_command("sbatch", dies)
    sweep(project, [1], PARKED)
    project.xp("grid", "g", env={"SLURM_CLUSTERS": "far"}, code=None)
    wrapper.unlink()
    assert job_ids(project.submit()) == queue(project, "far") and queue(project, "mini") == []


def test_a_child_does_not_wait_for_a_strangers_job_that_has_its_parents_id(project):
    project.grid(f"""
parent = launcher.slurm({PARKED}, additional_parameters={{"clusters": "far"}})(seed=1)
launcher.slurm({PARKED}).after(parent)(seed=2)
""")
    assert states(project.submit()) == ["PENDING", "WAITING"] and queue(project, "mini") == []
