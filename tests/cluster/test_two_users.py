"""Two people share a registry. Their accounts exist inside the test's own cluster alone."""

import sys
import tempfile
from pathlib import Path

import pytest
from faults import PARKED, assert_each_ran_once, assert_queue_holds, job_ids, sweep, wait_for_starts
from harness import REPOSITORY, Project, states

GROUP = 7000
USERS = {"alice": 7001, "bob": 7002}


class UsersProject(Project):
    """Its commands run as `user`, with the umask of a shared folder."""

    user = "alice"

    def _arguments(self, command, cwd, env, host):
        become = ["setpriv", f"--reuid={USERS[self.user]}", f"--regid={GROUP}", "--clear-groups"]
        command = [*become, "sh", "-c", 'umask 002; exec "$@"', "sh", *command]
        return super()._arguments(command, cwd, {"HOME": str(self.scratch), **(env or {})}, host)


def add_accounts(cluster, folder):
    users = "".join(f"{name}:x:{uid}:{GROUP}::/:/bin/sh\n" for name, uid in USERS.items())
    for name, lines in (("passwd", users), ("group", f"lab:x:{GROUP}:\n")):
        (folder / name).write_text(Path("/etc", name).read_text() + lines)
        cluster.run("mount", "--bind", folder / name, f"/etc/{name}")


def show_python(cluster, folder):
    """In the cluster, a private folder that holds Python or our code becomes one that holds
    nothing else. The real one keeps its permissions."""
    needed = sorted({Path(path).resolve() for path in (sys.base_prefix, sys.prefix, REPOSITORY)})
    private = {up for path in needed for up in path.parents if not up.stat().st_mode & 0o001}
    for number, path in enumerate(needed):
        cluster.run("mount", "--mkdir", "--rbind", path, folder / f"mount{number}")
    for path in sorted(private, reverse=True):
        cluster.run("mount", "-t", "tmpfs", "-o", "mode=755", "tmpfs", path)
    for number, path in enumerate(needed):
        cluster.run("mount", "--mkdir", "--rbind", folder / f"mount{number}", path)


@pytest.fixture
def shared_project(new_cluster):
    with tempfile.TemporaryDirectory() as name:

        def start(**settings):
            folder, cluster = Path(name), new_cluster(NO_ACCOUNTING="1", **settings)
            for path in (folder, cluster.folder.parent):
                path.chmod(0o755)
            add_accounts(cluster, folder)
            show_python(cluster, folder)
            project = UsersProject(folder / "project", cluster).train()
            for path in (project.root, project.scratch):
                path.chmod(0o777)
            return project

        yield start


def test_two_users_see_each_others_jobs_and_touch_only_their_own(shared_project):
    project = shared_project()
    first = f"launcher(seed=1, gate='gate')\nlauncher.slurm({PARKED})(seed=2)\n"
    project.grid(first)
    alices = project.submit()
    wait_for_starts(project, 1)

    project.user = "bob"
    project.grid(first + f"launcher.slurm({PARKED})(seed=3)")
    rows = project.submit("--retry")
    assert (states(rows), job_ids(rows[:2])) == (["RUNNING", "PENDING", "PENDING"], job_ids(alices))
    assert sorted(project.cluster.queue("%u")) == ["alice", "alice", "bob"]
    assert "only alice can" in project.xp("grid", "g", "--replace", "--no_monitoring").stderr
    assert_queue_holds(project, rows := project.submit())
    assert job_ids(rows[:2]) == job_ids(alices)
    for flag in ("--clear", "--cancel"):
        assert "only alice can" in project.xp("grid", "g", flag, "--yes", code=1).stderr
    assert "only alice can" in project.xp("cancel", "g", code=1).stderr
    assert_queue_holds(project, alices)
    project.grid("launcher(seed=1, gate='gate')")
    project.submit()
    assert_queue_holds(project, alices)

    project.user = "alice"
    assert project.info(rows[2]["sig"])["state"] == "CANCELLED"
    project.open_gate()
    assert_each_ran_once(project, project.finish())
    assert project.cluster.queue() == []


def test_a_colleagues_job_that_the_site_hides_is_unknown(shared_project):
    project = shared_project(EXTRA_CONF="PrivateData=jobs")
    sweep(project, [1], PARKED)
    rows = project.submit()
    project.user = "bob"
    [row] = project.submit("--retry")
    assert (row["state"], row["reason"]) == ("UNKNOWN", "this cluster hides alice's jobs")
    assert_queue_holds(project, rows)


def test_a_job_of_a_user_who_has_no_account_here_spoils_no_row(slurm_project):
    project = slurm_project.train()
    sweep(project, [1, 2], PARKED)
    rows = project.submit()
    record = project.outputs / "xps" / rows[0]["sig"] / ".xp/job.json"
    record.write_text(record.read_text().replace('"user": "root"', '"user": "carol"'))
    assert states(project.submit("--retry")) == ["PENDING"] * 2
    assert project.info(rows[0]["sig"])["state"] == "PENDING"
    assert_queue_holds(project, rows)
