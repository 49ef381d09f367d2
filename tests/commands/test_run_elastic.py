"""Several processes on one machine. Each test pays for at least one import of torch."""

import os
import shutil
import signal
import socket
import subprocess
import sys

import pytest
from distributed import DDP, QUICK, attempts, await_death, await_events, by_rank, ends, finished
from harness import XP, wait_until

pytestmark = pytest.mark.slow


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def test_ddp_starts_one_process_a_gpu_and_every_option_reaches_the_workers(project):
    port = free_port()
    flags = ["-d", "--role", "trainer", "--rdzv_id", "mine", "--master_port", port]
    flags += ["--socket_ifname", "lo", "--max_restarts", "3"]
    project.train(DDP).xp("run", *flags, env={"CUDA_VISIBLE_DEVICES": "4,6"})
    assert [event["weight"] for event in project.events("end")] == [6, 6]
    expected = {
        "ROLE_NAME": "trainer", "TORCHELASTIC_RUN_ID": "mine", "MASTER_PORT": port,
        "GLOO_SOCKET_IFNAME": "lo", "TORCHELASTIC_MAX_RESTARTS": "3", "CUDA_VISIBLE_DEVICES": "4,6",
    }  # fmt: skip
    assert [expected.items() <= e["env"].items() for e in project.events("start")] == [True] * 2
    assert [(a["world_size"], a["gpus"], a["end"]) for a in attempts(project)] == [
        (2, 2, "completed")
    ]


def test_project_can_ask_for_workers_that_see_only_their_own_device(project):
    settings = "devices='own', elastic={'nproc_per_node': -1, 'start_method': 'fork'}"
    train = project.train().root / "proj/train.py"
    train.write_text(train.read_text().replace('exclude=["show"]', settings))
    project.xp("run", env={"CUDA_VISIBLE_DEVICES": "4,6"})
    assert [event["devices"] for event in by_rank(project.events("start"))] == ["4", "6"]
    assert "--ddp_workers" in project.xp("run", code=1, env={"CUDA_VISIBLE_DEVICES": "-1"}).stderr


def test_restarts_run_out_and_the_rank_that_was_killed_is_blamed(project):
    toy = ["--ddp", "--fail", "KILL", "--fail_rank", "1"]
    done = project.train().xp(
        "run", "--ddp_workers=2", "--max_restarts=1", *QUICK, "--", *toy, code=137
    )
    assert ends(project) == [(2, "failed")] * 2
    assert done.stderr.endswith(f"error: rank 1 on {socket.gethostname()}: killed by SIGKILL\n")


@pytest.mark.parametrize(
    ("number", "end"),
    [(signal.SIGINT, "cancelled"), (signal.SIGUSR2, "cancelled"), (signal.SIGKILL, None)],
)
def test_no_worker_outlives_its_agent(project, number, end):
    agent = project.train().start(XP, "run", "--ddp_workers=2", *QUICK, "--", "--gate", "never")
    workers = [event["pid"] for event in await_events(project, "start", 2, agent)]
    os.killpg(agent.pid, number)
    assert finished(agent)[0] == (128 + number if end else -number)
    await_death(project, workers)
    assert ends(project) == [(2, end)]


@pytest.mark.parametrize("backend", ["c10d", "static"])
@pytest.mark.full
def test_agents_can_meet_at_an_endpoint_and_restart_together(project, backend):
    command = [XP, "run", "--min_nodes=2", "--max_restarts=1", "--start_method=fork"]
    command += ["--rdzv_backend", backend, "--rdzv_endpoint", f"127.0.0.1:{free_port()}"]
    toy = ["--", "--ddp", "--fail", "boom", "--fail_rank", "1", "--fail_times", "1"]
    agents = [project.train().start(*command, f"--rdzv_conf=rank={n}", *toy) for n in range(2)]
    results = [finished(agent) for agent in agents]
    assert [code for code, _ in results] == [0, 0], results
    assert ends(project) == [(2, "failed"), (2, "completed")]


@pytest.mark.skipif(not shutil.which("etcd"), reason="run `apt-get install etcd-server`")
@pytest.mark.full
def test_etcd_serves_as_the_backend_and_its_absence_or_loss_is_one_message(project):
    endpoint = f"127.0.0.1:{free_port()}"
    run = ["run", "--ddp_workers=1", *QUICK, "--rdzv_endpoint", endpoint]
    refused = project.train().xp(*run, "--rdzv_backend=etcd", code=1).stderr
    assert refused.startswith("error: cannot start torch's rendezvous: EtcdException")

    server = project.start(
        "etcd", "--enable-v2", "--data-dir", project.scratch / "etcd",
        f"--listen-client-urls=http://{endpoint}", f"--advertise-client-urls=http://{endpoint}",
        f"--listen-peer-urls=http://127.0.0.1:{free_port()}",
    )  # fmt: skip
    assert any("serving insecure client requests" in str(line) for line in server.stderr)
    agent = project.start(XP, *run, "--rdzv_backend=etcd-v2", "--", "--gate=never")
    [worker] = await_events(project, "start", 1, agent)
    server.kill()
    code, errors = finished(agent)
    assert code == 1 and f"error: etcd at {endpoint} failed" in errors and "Traceback" not in errors
    await_death(project, [worker["pid"]])


@pytest.mark.full
def test_host_that_joins_spends_no_restart_though_workers_lose_their_peers(project):
    def start(*flags):
        size = ["--min_nodes=2", "--max_nodes=3"]
        return project.start(XP, "run", *size, *flags, *QUICK, "--", "--ddp", "--gate=gate")

    project.train()
    agents = [start()]
    wait_until(lambda: attempts(project))
    agents.append(start("--monitor_interval=6"))  # Its worker fails before it hears of the join.
    await_events(project, "looping", 2, *agents)
    agents.append(start())
    await_events(project, "looping", 5, *agents)
    project.open_gate()
    assert [finished(agent)[0] for agent in agents] == [0] * 3
    assert ends(project) == [(2, "preempted"), (3, "completed")]


def test_agent_that_is_signalled_lets_its_workers_save(project):
    toy = ["--polite", "--gate=never"]
    agent = project.train().start(XP, "run", "--ddp_workers=2", *QUICK, "--", *toy)
    await_events(project, "looping", 2, agent)
    agent.send_signal(signal.SIGUSR2)
    assert finished(agent)[0] == 128 + signal.SIGUSR2
    assert len(project.events("stop")) == len(project.events("callback")) == 2
    assert ends(project) == [(2, "cancelled")]


def test_script_under_an_agent_gets_the_projects_settings_and_no_input(project):
    train = project.train().root / "proj/train.py"
    train.write_text(train.read_text().replace('exclude=["show"]', "work_in_folder=True"))
    project.write("go.py", "open('here', 'w').write(open(0).read())")
    project.xp("run", "--script=go.py", "--ddp_workers=1", input="for the agent alone")
    assert [path.read_text() for path in project.outputs.glob("xps/*/here")] == [""]


def test_agent_sees_a_dead_worker_only_at_its_next_look(project):
    agent = project.train().start(XP, "run", "--monitor_interval=3600", *QUICK, "--", "--fail=KILL")
    await_death(project, [await_events(project, "start", 1, agent)[0]["pid"]])
    with pytest.raises(subprocess.TimeoutExpired):
        agent.wait(2)  # Twenty looks, by default.
    assert ends(project) == [(1, None)]


def test_agent_gives_up_when_too_few_hosts_come(project):
    errors = project.train().xp("run", "--min_nodes=2", "--rdzv_timeout=1", code=1).stderr
    assert "no group of 2 to 2 hosts" in errors and "Traceback" not in errors
    assert ends(project) == [(1, "failed")]


def test_torchrun_forms_one_xp(project):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc_per_node=2"]
    project.train(DDP).run(*torchrun, "--master_port", free_port(), "-m", "dora_like", "run")
    assert [(e["rank"], e["weight"]) for e in by_rank(project.events("end"))] == [(0, 6), (1, 6)]
    assert ends(project) == [(2, "completed")]


def test_rendezvous_timeout_names_the_ranks_that_never_came(project):
    command = [XP, "run", "--rdzv_timeout=2", "--", "--ddp"]
    errors = project.train().run(*command, env={"RANK": "0", "WORLD_SIZE": "4"}, code=1).stderr
    assert "ranks 1-3 never came" in errors and "Traceback" not in errors
    assert "ranks 1-3 never came" in attempts(project)[0]["reason"]


def test_group_can_be_shut_down_and_started_again(project):
    project.train("""
        import argparse, time, torch
        from dora_like import argparse_main, distrib
        @argparse_main(argparse.ArgumentParser())
        def main():
            for _ in range(2):
                distrib.init()
                total = torch.ones(1)
                torch.distributed.all_reduce(total)
                print(total.item(), distrib.shutdown(60))
            distrib.init()
            torch.distributed.barrier()
            destroy = torch.distributed.destroy_process_group
            torch.distributed.destroy_process_group = lambda: time.sleep(600)
            print(distrib.shutdown(0.1))
            torch.distributed.destroy_process_group = destroy
    """)
    env = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    other = project.start(XP, "run", env={**env, "RANK": "1", "LOCAL_RANK": "1"})
    assert project.xp("run", env={**env, "RANK": "0"}).stdout.endswith(
        "2.0 True\n2.0 True\nFalse\n"
    )
    assert finished(other)[0] == 0
    assert not list(project.outputs.glob("xps/*/rendezvous*"))


@pytest.mark.parametrize("name", ["LocalElasticAgent", "LocalElasticAgent.__base__._rendezvous"])
def test_a_torch_without_the_private_agent_api_is_named_as_the_cause(project, name):
    module = "torch.distributed.elastic.agent.server.local_elastic_agent"
    removal = f"import {module} as m\ndel m.{name}"
    project.train().write("proj/__init__.py", removal)
    said = project.xp("run", "--nproc_per_node", "2", code=1).stderr
    assert "private elastic agent" in said and name.split(".")[-1] in said
