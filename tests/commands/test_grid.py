"""The submit rules and the grid's flags. `either_project` runs a test on both backends."""

import json
import signal

import pytest
from harness import XP, states, wait_until


def files_of(project):
    return sorted(project.outputs.rglob("*"))


def test_a_grid_runs_once_and_leaves_metrics_logs_and_links(either_project):
    project = either_project
    project.grid("for lr in (1, 2, 1):\n    launcher(lr=lr)")
    rows = project.finish("--check")
    assert [(row["name"], row["metrics"]) for row in rows] == [
        ("lr=1.0", {"train.loss": 1.5}),
        ("lr=2.0", {"train.loss": 2.5}),
    ]
    assert project.finish() == rows and len(project.events("start")) == 2
    sig = rows[1]["sig"]
    folder = project.outputs / "xps" / sig
    assert len(json.loads((folder / "history.json").read_text())) == 2
    assert (project.outputs / "grids/g" / sig).resolve() == folder
    assert "toy starts" in next((folder / "latest").iterdir()).read_text()
    assert "toy starts" in project.xp("grid", "g", "-l", "1").stdout
    assert "toy starts" in project.xp("grid", "g", "-t", "1").stdout
    assert project.xp("grid", "g", "-f", "1").stdout == f"{folder}\n"
    assert project.json("info", "-j", rows[1]["job_id"])["sig"] == sig
    assert len(project.json("info", "--sig", sig[:4], "-m")["history"]) == 2
    shown = project.xp("info", "--", "--lr=2").stdout
    assert all(part in shown for part in (sig, "COMPLETED", "train.loss: 2.5", str(folder)))


def test_text_reaches_the_program_as_given(either_project):
    text = 'it\'s "$HOME" `x` 5% \\n\n-second line'
    either_project.grid(f"launcher.bind(seed=1, text='first')(seed=-3, text={text!r})")
    either_project.finish("--check")
    [start] = either_project.events("start")
    assert (start["args"]["text"], start["args"]["seed"]) == (text, -3)


def test_a_failed_xp_waits_for_retry_and_a_completed_one_for_replace_done(either_project):
    project = either_project
    project.grid("launcher(fail='once', fail_times=1)\nlauncher()")
    assert states(project.finish("--check", code=1)) == ["FAILED", "COMPLETED"]
    assert states(project.finish("-R", "-U")) == ["FAILED", "COMPLETED"]
    assert [row["attempts"] for row in project.finish("--retry", "--check")] == [2, 1]
    assert [row["attempts"] for row in project.finish("--replace-done", "!fail")] == [2]


def test_update_pending_spares_what_runs_and_update_does_not(either_project):
    project = either_project
    body = "launcher.slurm_(time={}, array_parallelism=1).bind_(gate='gate')\n"
    body += "for s in (1, 2): launcher(seed=s)"
    project.grid(body.format(20))
    first = project.submit()
    wait_until(lambda: project.events("start"))
    project.grid(body.format(30))
    done = project.xp("grid", "g", "--no_monitoring")
    assert "Kept 2 jobs" in done.stderr and "time: 20 -> 30" in done.stderr
    second = project.submit("--update_pending")
    assert [a["job_id"] == b["job_id"] for a, b in zip(first, second, strict=True)] == [True, False]
    third = project.submit("-U")
    assert [a["job_id"] == b["job_id"] for a, b in zip(second, third, strict=True)] == [False, True]
    project.open_gate()
    rows = project.finish("--check")
    old, new = project.info(rows[0]["sig"])["attempt_list"]
    assert (old["end"], new["end"]) == ("cancelled", "completed") and old["ended"] <= new["started"]


def test_a_dropped_xp_is_cancelled_unless_hidden_or_in_another_grid(either_project):
    project = either_project
    body = "for s in {}: launcher(seed=s, gate='gate')"
    project.grid(body.format([1, 2, 3]))
    project.grid(body.format([2]), name="other")
    sigs = [row["sig"] for row in project.submit()]
    project.submit(name="other")
    project.grid(body.format([3]) + "\nraise KeyError('oops')")
    failed = project.xp("grid", "g", code=1).stderr
    assert "grids/g.py" in failed and "KeyError: 'oops'" in failed and "dora_like/" not in failed
    project.grid(body.format([3]))
    agreeing = ("--no_monitoring", "--yes")
    assert "Cancelled" not in project.xp("grid", "g", "seed=3", *agreeing).stderr
    assert "Cancelled 1 XP: dropped" in project.xp("grid", "g", *agreeing).stderr
    assert project.wait_for(sigs[0], "CANCELLED")["reason"] == "dropped from the grid"
    project.open_gate()
    project.wait_for(sigs[1], "COMPLETED")


def test_patterns_narrow_what_is_submitted_cancelled_and_cleared(either_project):
    project = either_project
    project.grid("for s in (1, 2, 3): launcher(seed=s, gate='gate')")
    assert [row["name"] for row in project.submit("!seed=3")] == [
        "seed=1 gate=gate",
        "seed=2 gate=gate",
    ]
    wait_until(lambda: len(project.events("start")) == 2)
    [cancelled] = project.json("grid", "g", "1", "--cancel")
    project.wait_for(cancelled["sig"], "CANCELLED")
    assert states(project.json("grid", "g", "--dry_run")) == ["RUNNING", "CANCELLED", "NEW"]
    marker = project.outputs / "xps" / cancelled["sig"] / "weights"
    marker.touch()
    project.xp("grid", "g", "seed=2", "--clear", input="n\n", code=1)
    assert marker.exists()
    project.open_gate()
    [row] = project.finish("seed=2", "--clear", input="y\n")
    assert (row["state"], row["attempts"], marker.exists()) == ("COMPLETED", 1, False)


def test_launch_follows_the_log_and_attach_cancels_on_ctrl_c(either_project):
    project = either_project
    done = project.xp("launch", "-g", "2", "--check", "--", "--lr=3")
    assert "toy starts on rank 0" in done.stdout and "is COMPLETED" in done.stderr
    sig = project.events("start")[0]["sig"]
    assert "on rank 1" in project.xp("info", "-f", sig, "-l", "--rank", "1").stdout
    attached = project.start(XP, "launch", "-a", "-f", sig, "--", "--gate=never")
    start = wait_until(lambda: project.events("start")[2:])[0]
    assert start["args"]["lr"] == 3
    assert "toy starts" in attached.stdout.readline()
    project.interrupt(attached)
    project.wait_for(start["sig"], "CANCELLED")


@pytest.mark.slow
def test_ctrl_c_leaves_the_jobs_running_and_says_so(project):
    project.train().grid("launcher(gate='gate')")
    monitor = project.start(XP, "grid", "g")
    assert "Base name" in monitor.stdout.readline()
    monitor.send_signal(signal.SIGINT)
    assert "The jobs go on" in monitor.communicate()[1] and monitor.returncode == 130
    project.open_gate()
    assert project.finish("--check")[0]["attempts"] == 1


@pytest.mark.parametrize("lazy", ["yield launcher()", "return map(launcher, [{}])"])
def test_an_explorer_that_would_list_its_xps_later_is_refused(project, lazy):
    project.train().grid(lazy)
    assert "plain function" in project.xp("grid", "g", code=1).stderr
    assert not project.outputs.exists()


@pytest.mark.slow
def test_local_jobs_get_amd_gpus_and_nothing_hides_those_that_we_cannot_list(project):
    project.train().grid("for seed in (1, 2): launcher(seed=seed, gate='gate')")
    project.submit(env={"ROCR_VISIBLE_DEVICES": "4,6"})
    project.grid("launcher(seed=3)\nlauncher.slurm(gpus=0)(seed=4)", "other")
    rows = project.submit() + project.finish(name="other")
    wait_until(lambda: len(project.events("start")) == 4)
    devices = [project.events("start", row["sig"])[0]["devices"] for row in rows]
    assert devices == ["0", "1", None, ""]


@pytest.mark.slow
def test_local_jobs_get_distinct_gpus_and_queue_for_them(project):
    project.env["CUDA_VISIBLE_DEVICES"] = "3,5,7"
    project.train().grid(
        "launcher.slurm(gpus=2)(gate='gate')\nfor s in (1, 2): launcher(seed=s, gate='gate')"
    )
    project.submit()
    wait_until(lambda: len(project.events("start")) == 3)
    assert sorted({event["devices"] for event in project.events("start")}) == ["3,5", "7"]
    waiting = project.submit()[2]
    assert (waiting["state"], waiting["reason"]) == ("PENDING", "Resources")
    project.open_gate()
    project.finish("--check")
    refused = project.xp("launch", "-g", "4", "--", "--seed=9", code=1).stderr
    assert "4 GPUs do not fit this machine" in refused


@pytest.mark.slow
def test_a_foreground_run_counts_for_a_grid_only_if_it_did_the_work(project):
    project.train().grid(
        "launcher(seed=1)\nlauncher(seed=2)\nlauncher(fail='x')\nlauncher(gate='gate')"
    )
    project.xp("run", "--", "--seed=1")
    project.xp("run", "--", "--seed=2", "--show")
    project.xp("run", "--", "--fail=x", code=1)
    running = project.start(XP, "run", "--", "--gate=gate")
    wait_until(lambda: len(project.events("start")) == 3)
    rows = project.json("grid", "g", "--dry_run", "-R")
    assert states(rows) == ["COMPLETED", "NEW", "NEW", "RUNNING"]
    assert [row["action"] for row in rows] == ["keep", "submit", "submit", "keep"]
    assert project.info(rows[2]["sig"])["state"] == "FAILED"
    project.xp("grid", "g", "--cancel")
    project.open_gate()
    assert running.wait() == 0


def test_a_dry_run_for_another_site_warns_and_its_signatures_work(project):
    project.train().grid("launcher.slurm_(gpus=16, partition='far', time=30)\nlauncher(lr=1)")
    done = project.xp(
        "grid", "g", "--dry-run", "--backend", "slurm", "-v", env={"PATH": "/nowhere"}
    )
    assert "warning:" in done.stderr and "#SBATCH --nodes=2" in done.stdout
    assert "could use 8 GPU-hours" in done.stdout and "168 with every timeout" in done.stdout
    [row] = project.json("grid", "g", "--dry_run")
    assert row["sig"] in done.stdout and project.info(row["sig"])["state"] == "NEW"
    assert not (project.outputs / "tickets").exists() and not (project.outputs / "grids").exists()
    project.xp("grid", "g", "--dry_run", "--init")
    flags = ("--dry_run", "-v", "--backend", "slurm", "--dev", "-c", "hi", "--constraint", "ib")
    script = project.xp("launch", *flags, env={"PATH": "/nowhere"}).stdout
    assert all(part in script for part in ("partition=devlab", "comment=hi", "constraint=ib"))
    assert (project.outputs / "grids/g" / row["sig"]).is_dir()


@pytest.mark.parametrize(
    "body, command, code, message",
    [
        ("launcher()", ["grid", "g", "--retri"], 2, "Did you mean --retry?"),
        ("launcher()", ["grod"], 2, "Did you mean grid?"),
        ("launcher()", ["grid", "gg"], 1, "Did you mean g?"),
        ("launcher()", ["grid", "../g"], 1, "not a grid's name"),
        ("launcher()", ["grid", "g", "-l", "4"], 1, "no row 4"),
        ("launcher()", ["grid", "g", "-g", "-1"], 1, "gpus=-1"),
        ("launcher()", ["grid", "g", "--max_gpu_hours", "nan"], 2, "--max_gpu_hours"),
        ("launcher()", ["info", "--sig", "abc"], 1, "no XP in"),
        ("launcher()", ["info", "-j", "7"], 1, "has had the job 7"),
        ("launcher()\nb = launcher.bind(sed=1)\nb(lr=1)", ["grid", "g"], 1, "grids/g.py:7: "),
        ("launcher(sed=1)", ["grid", "g"], 1, "seed?"),
        ("launcher.slurm_(gpu=1)", ["grid", "g"], 1, "g.py:6: there is no Slurm setting 'gpu'"),
        ("while True: launcher()", ["grid", "g"], 1, "over 100,000 XPs"),
    ],
)
def test_a_mistake_gets_one_message_and_writes_nothing(project, body, command, code, message):
    project.train().grid(body)
    done = project.xp(*command, code=code)
    assert done.stderr.startswith("error: ") and message in done.stderr
    assert done.stderr.count("error:") == 1 and not done.stdout and not files_of(project)


def test_grids_are_listed_with_dotted_names_and_found_from_a_subfolder(project):
    project.train().grid("print('noise')\nlauncher()", name="sub/deep")
    project.grid("pass", name="_helper")
    project.write("proj/grids/inner.py", "def explorer(launcher):\n    launcher(lr=1)")
    assert project.json("grid") == ["inner", "sub.deep"]
    [row] = project.json("grid", "sub.deep", "--dry_run", cwd="proj")
    assert (project.outputs / "xps" / row["sig"]).is_dir()
    assert project.json("grid", "inner", "--dry_run")[0]["name"] == "lr=1.0"


@pytest.mark.slow
def test_trim_compares_xps_at_one_step_however_often_they_log(project):
    project.train("""
        import argparse
        from dora_like import argparse_main, get_xp
        parser = argparse.ArgumentParser()
        parser.add_argument("--every", type=int, default=0)
        parser.add_argument("--rows", type=int, default=0)

        @argparse_main(parser)
        def main():
            xp = get_xp()
            for row in range(1, xp.cfg.rows + 1):
                xp.link.push_metrics({"at": row * xp.cfg.every}, step=row * xp.cfg.every)
                before = (row - 1) * xp.cfg.every
                xp.link.push_metrics({"late": before}, step=before)
                xp.link.push_metrics({"epoch": row}, step=row)
    """)
    project.grid(
        "launcher(every=10, rows=9)\nlauncher(every=20, rows=3)\nlauncher(every=50, rows=4)"
    )
    project.finish()
    assert [row["metrics"]["at"] for row in project.submit("--trim_last")] == [60, 60, 50]
    assert [row["metrics"]["at"] for row in project.submit("--trim", "0")] == [90, 60, 50]
    assert project.submit("--trim_last")[0]["metrics"] == {"at": 60, "late": 60, "epoch": 6}


@pytest.mark.slow
def test_an_explorer_chooses_the_columns_and_trim_cuts_the_histories(project):
    project.train().write(
        "grids/g.py",
        """
        import treetable as tt
        from dora_like import Explorer

        class Mine(Explorer):
            def get_grid_metrics(self):
                return [tt.group("fit", [tt.leaf("best", ".2f"), tt.leaf("rows")])]

            def get_grid_meta(self):
                return [tt.leaf("state")]

            def process_sheep(self, sheep, history):
                best = min(row["train"]["loss"] for row in history)
                history[0]["train"]["loss"] = -1  # Later refreshes must not see this.
                return {"fit": {"best": best, "rows": len(history)}}

        @Mine
        def explorer(launcher):
            launcher(steps=4, lr=0, text="\\x1b[2J")
            launcher(steps=2, lr=1, text="\\x1b[2J")
        """,
    )
    assert "-1.00" not in project.xp("grid", "g", "--check").stdout

    def cells(*flags):
        text = project.xp("grid", "g", *flags).stdout
        assert "sig" not in text and "\x1b" not in text and "Base name: text=\\x1b[2J" in text
        return [line.split("|")[1].split() for line in text.splitlines() if "COMPLETED" in line]

    assert cells() == [["0.25", "4"], ["1.50", "2"]]
    assert cells("-L") == cells("-T", "1") == [["0.50", "2"], ["1.50", "2"]]
    assert cells("--sort", "train.loss", "--reverse") == [["1.50", "2"], ["0.25", "4"]]


@pytest.mark.slow
def test_a_plan_over_max_gpu_hours_is_refused_until_confirmed(project):
    project.train()
    train = project.root / "proj/train.py"
    train.write_text(train.read_text().replace('exclude=["show"]', "max_gpu_hours=5"))
    project.grid("launcher.slurm_(time=60, max_num_timeout=2)\nlauncher(seed=1)\nlauncher(seed=2)")
    assert "could use 6 GPU-hours" in project.xp("grid", "g", code=1).stderr
    assert not files_of(project)
    assert states(project.finish("seed=1")) == ["COMPLETED"]
    project.xp("grid", "g", "--max_gpu_hours", "1", input="no\n", code=1)
    assert states(project.finish("-D", input="y\n")) == ["COMPLETED"] * 2


@pytest.mark.slow
def test_a_job_that_is_launched_for_a_dropped_xp_is_not_the_grids_to_cancel(project):
    project.train().grid("launcher(gate='gate')")
    [row] = project.submit()
    project.grid("pass")
    project.submit()
    project.xp("launch", "-f", row["sig"], "--retry", "--no_tail")
    project.submit()
    project.open_gate()
    assert project.wait_for(row["sig"], "COMPLETED", "CANCELLED")["state"] == "COMPLETED"


@pytest.mark.slow
def test_clear_deletes_nothing_for_a_refused_plan_and_with_cancel_submits_nothing(project):
    project.train().grid("launcher()")
    [row] = project.finish()
    project.xp("grid", "g", "--clear", "--max_gpu_hours", "1", input="n\n", code=1)
    project.xp(
        "grid", "g", "--clear", "--yes", "-g", "9", code=1, env={"CUDA_VISIBLE_DEVICES": "0"}
    )
    for command in (["grid", "g"], ["launch"]):
        shown = project.xp(*command, "--clear", "--dry_run").stdout
        assert "submit 1" in shown and "deleted first" in shown
        assert "keep 1" in project.xp(*command, "--cancel", "-D", "--dry_run").stdout
    assert project.info(row["sig"])["steps"] == 2
    [row] = project.json("grid", "g", "--clear", "--cancel", "--yes")
    assert (row["state"], row["steps"]) == ("NEW", 0)


@pytest.mark.slow
def test_a_monitor_does_not_send_an_xp_that_the_grid_has_changed_since(project):
    body = "launcher.after(launcher(gate='gate')).slurm(time={})(seed=1)"
    project.train().grid(body.format(20))
    parent = project.start(XP, "run", "--", "--gate=gate")
    wait_until(lambda: project.events("start"))
    monitor = project.start(XP, "grid", "g")
    assert monitor.stdout.readline()
    project.grid(body.format(30))
    assert states(project.submit()) == ["RUNNING", "WAITING"]
    project.open_gate()
    assert "other settings" in monitor.communicate(timeout=120)[1] and parent.wait() == 0
    assert len(project.events("start")) == 1
    child = project.finish("--check")[1]
    assert project.info(child["sig"])["slurm"] == {"time": 30}
