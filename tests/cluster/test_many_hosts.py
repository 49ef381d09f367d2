"""`xp run` across the cluster's nodes: under each launcher, by hand, and through faults."""

import pytest
from distributed import (
    DDP,
    NOTICES_LOSS,
    QUICK,
    attempts,
    await_death,
    await_events,
    by_rank,
    ends,
    finished,
)
from harness import XP, Project, in_full

LAUNCHERS = {
    "torch": [],
    "openmpi": ["--launcher=openmpi", "--launcher_args=--allow-run-as-root"],
    "slurm": ["--launcher=slurm"],
}
AWKWARD = ["a b", "", 'it\'s "$HOME" `id` \\ %j *', ":", "two\nlines", "${local_rank}", "é☃"]


def places(project):
    return [(e["host"], e["rank"], e["local_rank"]) for e in by_rank(project.events("end"))]


@pytest.fixture
def own_cluster_project(tmp_path, new_cluster):
    return Project(tmp_path / "project", new_cluster()).train(DDP)


@pytest.mark.parametrize("launcher", ["torch", in_full("openmpi"), in_full("slurm")])
def test_ddp_trains_across_two_hosts(slurm_project, launcher):
    project = slurm_project.train(DDP)
    project.write("hosts", "node2 slots=2\r\nnode1:4\r\n")
    flags = ["--hostfile", "hosts", "--exclude", "node1:0,1,2", *LAUNCHERS[launcher], *QUICK]
    env = {"PRIVATE": "no", "MINE": AWKWARD[2], "XP_FORWARD_ENV": "MINE", "NCCL_DEBUG": "WARN"}
    project.xp("run", *flags, "--", "--wrapped", "--text", *AWKWARD, env=env)
    assert places(project) == [("node2", 0, 0), ("node2", 1, 1), ("node1", 2, 0)]
    assert [event["weight"] for event in project.events("end")] == [pytest.approx(8)] * 3
    last = by_rank(project.events("start"))[-1]
    assert last["text"] == AWKWARD
    seen = [
        last["env"].get(name) for name in ("PRIVATE", "MINE", "NCCL_DEBUG", "CUDA_VISIBLE_DEVICES")
    ]
    assert seen == [None, AWKWARD[2], "WARN", "3"]
    assert ends(project) == [(3, "completed")]


def signal_the_launcher(project, launcher, signal, *toy):
    """Returns its exit status, once every worker has ended."""
    command = [XP, "run", "-H", "node1,node2", *LAUNCHERS[launcher], *QUICK, "--", "--gate=never"]
    script = 'echo $$ >"$SCRATCH/launcher"; exec "$@"'
    env = {"XP_FORWARD_ENV": "SCRATCH"}
    process = project.train().start("sh", "-c", script, "sh", *command, *toy, env=env)
    workers = [event["pid"] for event in await_events(project, "looping", 2, process)]
    project.run("sh", "-c", f'kill -{signal} "$(cat "$SCRATCH/launcher")"')
    status = finished(process)[0]
    await_death(project, workers)
    return status


@pytest.mark.parametrize("launcher", ["torch", in_full("openmpi"), in_full("slurm")])
def test_every_rank_ends_when_the_launcher_is_lost(slurm_project, launcher):
    signal_the_launcher(slurm_project, launcher, "KILL")
    assert [(a["end"], a["reason"]) for a in attempts(slurm_project)] == [
        ("failed", "the launcher was lost")
    ]


def test_ctrl_c_ends_every_rank(slurm_project):
    assert signal_the_launcher(slurm_project, "torch", "INT") == 130
    assert ends(slurm_project) == [(2, "cancelled")]


@pytest.mark.full
def test_warning_to_the_launcher_lets_every_rank_save(slurm_project):
    assert signal_the_launcher(slurm_project, "slurm", "USR2", "--polite") == 140
    assert len(slurm_project.events("stop")) == 2
    assert ends(slurm_project) == [(2, "cancelled")]


@pytest.mark.full
def test_plain_script_gets_torchs_variables_and_its_failure_ends_the_other_host(slurm_project):
    slurm_project.write(
        "plain.py",
        """
        import sys, time, torch.distributed as dist
        dist.init_process_group("gloo")
        dist.barrier()
        print("rank", dist.get_rank(), "of", dist.get_world_size(), sys.argv[1:])
        sys.exit(3) if dist.get_rank() else time.sleep(3600)
        """,
    )
    flags = ["-H", "node[1-2]:2", "--ddp_workers=2", "--placement=spread", "--master_addr=node1"]
    done = slurm_project.xp("run", "--script", "plain.py", *flags, *QUICK, "--", "-x", code=3)
    assert "rank 1 of 2 ['-x']" in done.stdout
    assert attempts(slurm_project)[0]["reason"] == "rank 1 on node2: exit status 3"


def test_host_that_cannot_be_reached_is_named_with_its_line(slurm_project):
    slurm_project.train().write("hosts", "node1\nnode9\n")
    errors = slurm_project.xp("run", "--hostfile", "hosts", code=1).stderr
    assert "could not reach node9 (hosts, line 2)" in errors
    assert not slurm_project.events()


@pytest.mark.full
def test_killed_worker_restarts_the_group_from_its_checkpoint(slurm_project):
    project = slurm_project.train(DDP)
    command = [XP, "run", "--min_nodes=2", "--max_restarts=1", *QUICK, "--", "--gate=gate"]
    command.append("--wrapped")
    agents = [project.start(*command, host=host) for host in ("node1", "node2")]
    project.run(
        "sh", "-c", f"kill -9 {by_rank(await_events(project, 'halfway', 2, *agents))[1]['pid']}"
    )
    await_events(project, "halfway", 4, *agents)
    project.open_gate()
    assert [finished(agent)[0] for agent in agents] == [0, 0]
    assert [event["first"] for event in project.events("start")] == [0, 0, 2, 2]
    assert [event["weight"] for event in project.events("end")] == [6, 6]
    assert ends(project) == [(2, "failed"), (2, "completed")]


@pytest.mark.full
def test_run_goes_on_without_a_lost_host_and_takes_in_a_new_one(own_cluster_project):
    project = own_cluster_project
    size = ["--min_nodes=2", "--max_nodes=3", "--rdzv_id=mine", *NOTICES_LOSS]
    launcher = project.start(XP, "run", "-H", "node[1-3]", *size, "--", "--gate=gate")
    await_events(project, "halfway", 3, launcher)
    project.cluster.minislurm("crash", "node2")
    await_events(project, "halfway", 5, launcher)
    newcomer = project.start(XP, "run", *size, "--", "--gate=gate", host="node4")
    await_events(project, "halfway", 8, launcher, newcomer)
    project.open_gate()
    assert [finished(process)[0] for process in (launcher, newcomer)] == [0, 0]
    assert ends(project) == [(3, "node_failure"), (2, "preempted"), (3, "completed")]
    assert attempts(project)[0]["reason"] == "lost node2"
    assert {event["host"]: event["weight"] for event in project.events("end")} == dict.fromkeys(
        ("node1", "node3", "node4"), pytest.approx(8)
    )


def test_losing_the_first_host_ends_the_others(own_cluster_project):
    project = own_cluster_project.train()
    command = [XP, "run", "--min_nodes=2", *NOTICES_LOSS, "--", "--gate=never"]
    agents = {host: project.start(*command, host=host) for host in ("node1", "node2")}
    first, other = by_rank(await_events(project, "start", 2, *agents.values()))
    project.cluster.minislurm("crash", first["host"])
    code, errors = finished(agents[other["host"]])
    assert code == 1 and "the first host has" in errors and "Traceback" not in errors
    await_death(project, [other["pid"]])


@pytest.mark.parametrize(
    "starter",
    [
        "srun -N2 -n2 -w node1,node2",
        in_full("mpirun --allow-run-as-root -x SCRATCH -x XP_CACHE_DIR -H node1,node2"),
    ],
)
def test_hand_written_launcher_forms_one_xp(slurm_project, starter):
    slurm_project.train(DDP).run(*starter.split(), XP, "run")
    assert places(slurm_project) == [("node1", 0, 0), ("node2", 1, 0)]
    assert [(e["num_nodes"], e["weight"]) for e in slurm_project.events("end")] == [(2, 6)] * 2
    assert ends(slurm_project) == [(2, "completed")]


@pytest.mark.full
def test_each_task_of_an_srun_can_be_an_agent(slurm_project):
    slurm_project.train().run(
        "srun", "-N2", "-n2", "--gpus-per-node=2", XP, "run", "-d", *QUICK, "--", "--ddp"
    )
    assert [event["rank"] for event in by_rank(slurm_project.events("end"))] == [0, 1, 2, 3]
    assert [(a["gpus"], a["end"]) for a in attempts(slurm_project)] == [(4, "completed")]


@pytest.mark.parametrize("shell", [["salloc", "-n4"], ["sbatch", "--wait", "-n4", "--wrap"]])
def test_process_in_an_allocation_without_srun_is_alone(slurm_project, shell):
    slurm_project.train().run(*shell, *([f"{XP} run"] if "--wrap" in shell else [XP, "run"]))
    (attempt,) = attempts(slurm_project)
    assert (attempt["world_size"], attempt["end"]) == (1, "completed") and attempt["job_id"]


@pytest.mark.full
def test_ranks_meet_when_hostnames_resolve_to_loopback(slurm_project):
    hosts = slurm_project.write("hosts", "127.0.0.1 localhost\n127.0.1.1 node1 node2\n")
    as_on_debian = [
        "unshare",
        "--mount",
        "sh",
        "-c",
        f"mount --bind {hosts} /etc/hosts && exec {XP} run",
    ]
    slurm_project.train(DDP).run("srun", "-N2", "-n2", "-w", "node1,node2", *as_on_debian)
    assert [event["weight"] for event in slurm_project.events("end")] == [6, 6]


@pytest.mark.full
def test_torchrun_on_two_nodes_forms_one_xp(slurm_project):
    torchrun = "torchrun --nnodes=2 --node_rank=$SLURM_NODEID --master_addr=node1 -m dora_like run"
    slurm_project.train(DDP).run("srun", "-N2", "-n2", "-w", "node1,node2", "sh", "-c", torchrun)
    assert places(slurm_project) == [("node1", 0, 0), ("node2", 1, 0)]
    assert ends(slurm_project) == [(2, "completed")]
