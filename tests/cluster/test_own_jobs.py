"""`xp run` inside a batch script that the user wrote."""

from distributed import attempts, await_events, ends
from harness import XP, wait_until


def sbatch(project, script, *flags):
    return project.run("sbatch", "--parsable", *flags, "--wrap", script).stdout.strip()


def test_every_rank_saves_on_a_warning_and_the_script_can_tell(slurm_project):
    project = slurm_project.train("""
        import argparse, time
        from pathlib import Path
        from dora_like import argparse_main, distrib, get_xp
        @argparse_main(argparse.ArgumentParser())
        def main():
            xp, rank = get_xp(), distrib.rank()
            while not xp.should_stop():
                Path(f"listens-{rank}").touch()
                time.sleep(0.1)
            time.sleep(3 * (rank == 0))  # A long save, which rank 1's exit must not cut short.
            Path(f"saved-{rank}").touch()
    """)
    job = sbatch(project, f"srun --kill-on-bad-exit {XP} run; echo $? >status", "-N2", "-n2")
    wait_until(lambda: len(list(project.root.glob("listens-*"))) == 2)
    project.run("scancel", "--signal=USR2", job)
    wait_until(lambda: not project.cluster.queue())
    assert len(list(project.root.glob("saved-*"))) == 2
    assert (project.root / "status").read_text() != "0\n"
    assert [(a["end"], a["reason"]) for a in attempts(project)] == [
        ("cancelled", "ended by SIGUSR2")
    ]


def test_requeued_job_takes_over_the_claim_that_it_left_on_another_node(slurm_project):
    project = slurm_project.train()
    toy = "--gate=never --gate_times=1"
    job = sbatch(project, f"{XP} run -- {toy}; sleep $((SLURM_RESTART_COUNT ? 0 : 3600))")
    (first,) = await_events(project, "looping", 1)
    project.run("sh", "-c", f"kill -9 $(ps -o ppid= {first['pid']})")  # Its supervisor.
    project.run("scontrol", "requeuehold", job)
    wait_until(lambda: project.cluster.queue("%T") == ["PENDING"])
    project.run("scontrol", "update", f"job={job}", f"ExcNodeList={first['host']}", "StartTime=now")
    project.run("scontrol", "release", job)
    wait_until(lambda: not project.cluster.queue(), timeout=300)
    assert ends(project) == [(1, None), (1, "completed")]
    assert project.events("end")[0]["host"] != first["host"]
