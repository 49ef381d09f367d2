import os

from harness import wait_until


def checks(project, *args, **options):
    return {one["check"]: one for one in project.json("doctor", *args, **options)}


def failures(found):
    return {name: one["detail"] for name, one in found.items() if one["status"] == "failed"}


def test_doctor_describes_the_cluster_and_runs_an_all_reduce_on_two_nodes(slurm_project):
    found = checks(slurm_project.train(), "--job")
    assert {one["status"] for one in found.values()} == {"ok"}
    assert "main (default): 3 nodes of 2 a100" in found["partitions"]["detail"]
    assert "MaxArraySize=1001" in found["limits"]["detail"]
    assert len(found["shared folder"]["detail"].splitlines()) == 2
    assert found["all-reduce"]["detail"] == "2 ranks agreed, over gloo"
    assert os.listdir(slurm_project.outputs) == []


def test_doctor_names_a_project_that_the_nodes_cannot_import(slurm_project):
    toy = (slurm_project.train().root / "proj/train.py").read_text()
    slurm_project.train(toy + "\nif 'SLURM_JOB_ID' in os.environ: import only_on_login\n")
    found = checks(slurm_project, "--job", "-p", "big", code=1)
    assert found["two nodes"]["status"] == "warning"
    assert failures(found) == {
        "environment": "on node4: ModuleNotFoundError: No module named 'only_on_login'"
    }


def test_doctor_names_a_folder_that_the_nodes_do_not_see(slurm_project):
    # The folder goes before the job can start, which is how a login node's own disk looks.
    slurm_project.train().wrap_command(
        "sbatch", '[[ $1 == --test-only ]] || rm -r outputs/.doctor.*; exec "$REAL" "$@"'
    )
    found = failures(checks(slurm_project, "--job", code=1))
    assert list(found) == ["shared folder"] and "a disk that the nodes" in found["shared folder"]


def test_doctor_cancels_a_job_that_does_not_start(slurm_project, cluster):
    found = checks(slurm_project.train(), "--job", "-p", "parked", "--wait", "0.01", code=1)
    assert "still PENDING" in failures(found)["job"]
    wait_until(lambda: not cluster.queue())


def test_doctor_reports_each_problem_and_goes_on(slurm_project):
    project = slurm_project.train()
    project.wrap_command("sacct", "echo Slurm accounting storage is disabled >&2; exit 1")
    found = checks(project, "-p", "cpu", code=1)
    assert found["accounting"]["status"] == "warning" and list(failures(found)) == ["default job"]
    found = checks(project.train("import dora_like; raise ValueError('oops')"), code=1)
    assert failures(found) == {"project": "ValueError: oops"} and "partitions" in found


def test_force_gives_up_nothing_while_slurm_does_not_answer(slurm_project):
    project = slurm_project.train()
    project.grid("launcher(gate='gate')")
    [row] = project.submit()
    wait_until(lambda: project.events("start"))
    squeue = project.wrap_command("squeue", "echo Unable to contact slurm controller >&2; exit 1")
    assert "when Slurm answers" in project.xp("cancel", "g", "--force", code=1).stderr
    assert list(failures(checks(project, code=1))) == ["slurm"]
    squeue.unlink()
    assert project.info(row["sig"])["attempt_list"][0]["end"] is None
