"""Registries that are copied, moved, purged or full, and hosts that change their name."""

import os
import shutil
import sys

import pytest
from faults import SMALL, sweep, wait_for_starts
from harness import XP, Project, states, wait_until

pytestmark = pytest.mark.slow
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="it needs namespaces, and so root")
PUSHES = "while True: xp.link.push_metrics({'t': time.time()}); xp.checkpoints.save(1); note('on')"


def copy_of(project, move=False):
    root = project.root.with_name("copy")
    os.rename(project.root, root) if move else shutil.copytree(project.root, root, symlinks=True)
    return Project(root, project.cluster, project.scratch)


def test_a_copy_neither_cancels_nor_waits_for_the_jobs_of_the_original(either_project):
    project = either_project
    sweep(project, [1, 2], arguments="gate='gate'")
    rows = project.submit()
    wait_for_starts(project, 2)
    copy = copy_of(project)
    assert all(str(project.outputs) in row["reason"] for row in copy.submit())
    copy.xp("cancel", "g")
    sweep(copy, [1], arguments="gate='gate'")
    copy.submit("--retry")
    wait_for_starts(project, 3)
    copy.submit("--clear", "--cancel", "--yes")
    project.open_gate()
    ended = project.finish("--check")
    assert [(r["job_id"], r["attempts"]) for r in ended] == [(r["job_id"], 1) for r in rows]


def test_a_copy_leaves_the_originals_xp_run_alone(project):
    run = project.train().start(XP, "run", "--", "--gate=gate")
    wait_for_starts(project, 1)
    copy_of(project).xp("cancel", project.events("start")[0]["sig"])
    project.open_gate()
    assert run.wait() == 0


def test_a_copy_leaves_alone_an_xp_whose_folder_it_shares_by_a_link(project):
    sweep(project.train(), [1], arguments="gate='gate'")
    [row] = project.json("grid", "g", "--dry_run")
    folder = project.outputs / "xps" / row["sig"]
    folder.symlink_to(folder.rename(project.scratch / "large-disk"))
    project.submit()
    wait_for_starts(project, 1)
    copy = copy_of(project)
    assert states(copy.submit("--retry")) == ["UNKNOWN"]
    for _ in ("running", "completed"):
        assert "shares the XP's folder" in copy.xp("grid", "g", "--clear", "-y", code=1).stderr
        project.open_gate()
        assert project.finish("--check")[0]["attempts"] == 1


def test_a_child_agrees_with_the_table_about_a_parent_whose_attempts_were_purged(project):
    project.train().grid("launcher(seed=1)")
    project.finish("--check")
    project.run("find", "outputs", "-path", "*/attempts/*", "-type", "f", "-delete")
    project.grid("launcher.after(launcher(seed=1))(seed=2)")
    project.finish("--check")


def test_a_registry_under_a_second_path_is_no_copy(either_project):
    project = either_project
    sweep(project, [1], arguments="gate='gate'")
    project.submit()
    wait_for_starts(project, 1)
    other = copy_of(project)
    shutil.rmtree(other.outputs)
    other.outputs.symlink_to(project.outputs)
    assert states(other.submit("--retry")) == ["RUNNING"]


def test_a_job_whose_project_is_renamed_writes_nothing_under_the_old_name(either_project):
    project = either_project
    sweep(project, [1], arguments=f"before={'if attempt == 1:' + chr(10) + ' ' + PUSHES!r}")
    project.submit()
    wait_until(lambda: project.events("on"), what=project.logs)
    moved, pid = copy_of(project, move=True), project.events("start")[0]["pid"]
    wait_until(lambda: moved.run("kill", "-0", pid, code=None).returncode)
    [row] = moved.finish()
    assert "was moved" in row["reason"] and not project.root.exists()
    assert states(moved.finish("--retry")) == ["COMPLETED"]


def test_an_xp_of_which_a_purge_left_only_folders_runs_again(either_project):
    project = either_project
    saves = "xp.checkpoints.save(xp.checkpoints.load_latest() or 1)"
    sweep(project, [1], SMALL, f"before={saves!r}")
    project.finish("--check")
    project.run("find", "outputs", "!", "-type", "d", "-delete")
    assert project.finish("--check", timeout=120)[0]["steps"] == 2
    assert len(project.events("end")) == 2


@needs_root
@pytest.mark.parametrize("limit, fill", [
    ("size=1m", "cat /dev/zero >$folder/big"),
    ("nr_inodes=200", "for n in $(seq 200); do touch $folder/$n; done"),
])  # fmt: skip
def test_a_full_disk_can_be_cleaned(project, limit, fill):
    sweep(project.train(), [1, 2])
    script = f"""
        mkdir outputs; mount -t tmpfs -o {limit} none outputs; {XP} grid g --check >&2 || exit
        folder=$(ls -d outputs/xps/* | head -1); {fill}
        {XP} gc --yes >&2 && {{ {fill}; true; }} && {XP} rm $(basename $folder) --yes >&2 || exit
        {XP} ls g --csv | wc -l; {XP} grid g --check >&2
    """
    assert project.run("unshare", "--mount", "sh", "-c", script).stdout == "2\n"


def test_a_file_system_with_no_hard_links_is_named_as_the_cause(project):
    sweep(project.train(), [1])
    refuses = ("strace", "-fqq", "-o", "/dev/null", "-e", "inject=link,linkat:error=EPERM")
    if not shutil.which("strace"):
        pytest.skip("it needs strace")
    assert "has no hard links" in project.run(*refuses, XP, "grid", "g", code=1).stderr


@needs_root
def test_a_new_hostname_strands_nothing(project):
    def renamed(*args):
        script = 'hostname cafe-wifi; exec "$@"'
        return project.run("unshare", "--uts", "sh", "-c", script, "sh", XP, *args).stdout

    sweep(project.train(), [1], arguments="gate='gate'")
    project.submit()
    run = project.start(XP, "run", "--", "--gate=gate")
    wait_for_starts(project, 2)
    assert renamed("ls").count("RUNNING") == 2
    run.kill()
    run.wait()
    renamed("cancel", "g")
    wait_until(lambda: "1 failed, 1 cancelled" in renamed("ls"))
    project.open_gate()
    renamed("grid", "g", "--retry", "--check")
    renamed("run", "--", "--gate=gate")


@needs_root
def test_no_command_asks_dns(project):
    """The only server is a socket of ours that never answers, in a network of the test's own."""
    sweep(project.train(), [1])
    (project.scratch / "resolv.conf").write_text("nameserver 127.0.0.1\noptions timeout:1\n")
    watch = f"""
import socket, subprocess
server = socket.socket(type=socket.SOCK_DGRAM)
server.bind(("127.0.0.1", 53))
for words in ("grid g --check", "run", "ls", "doctor", "gc --yes", "cancel g"):
    subprocess.run([{XP!r}, *words.split()], check=True)
server.sendto(b"ours", ("127.0.0.1", 53))
assert server.recv(512) == b"ours"
"""
    alone = (
        "hostname unlisted; ip link set lo up; mount --bind $SCRATCH/resolv.conf /etc/resolv.conf"
    )
    private = ("unshare", "--net", "--uts", "--mount", "sh", "-c", f'{alone}; exec "$@"', "sh")
    project.run(*private, sys.executable, "-c", watch)


def test_gpu_hours_of_a_killed_run_count_to_its_last_metric_and_stay(project):
    project.env["CUDA_VISIBLE_DEVICES"] = "0"
    arguments = ("run", "--", f"--before=if attempt == 1:\n {PUSHES}")
    run = project.train().start(XP, *arguments)
    wait_until(lambda: (on := project.events("on")) and on[-1]["time"] > on[0]["time"] + 2)
    run.kill()
    run.wait()
    project.xp(*arguments)
    assert project.json("ls")[0]["gpu_hours"] * 3600 > 2
