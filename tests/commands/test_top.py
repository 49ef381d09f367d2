"""`xp top` on the local backend. Each `async` function is a scenario for tests/pilot.py."""

import json
import os
import re
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from bench import results
from checkouts import commit_all
from harness import XP, states, wait_until
from pilot import QUICK, drive

from dora_like.programs.project import Project

pytestmark = pytest.mark.slow
SMALL = "launcher.slurm_(gpus=0, cpus_per_task=1, mem_per_gpu=1)"
ODD = rf"""
{SMALL}
noise = r"print('\x1b]0;title\x07\x1b[31m[red]\t模\n9%\r[/]99%')"
launcher(lr=0.3, text="[bold]x[/] [/]", before=noise)
launcher(lr=0.2, text="模型" * 30, steps=9)
launcher(lr=float("nan"), text="\x1b[2J\n")
launcher(fail="[/] bad \x1b[2J 形状", before="xp.link.push_metrics({{'[/]': float('inf')}})")
"""


def xp(*args):
    return subprocess.run([XP, *args], check=True, capture_output=True, text=True).stdout


def listed(*args):
    return [row["sig"] for row in json.loads(xp("ls", "--json", *args))]


def replace_text(path, text):
    """A round may read the file at any moment."""
    draft = Path(os.environ["SCRATCH"], "draft")
    draft.write_text(text)
    draft.replace(path)


async def moving_on_a_slow_disk(top, to, text_before):
    from dora_like.dashboard import panes

    disk_answers, log_lines = threading.Event(), panes.log_lines
    panes.log_lines = lambda *args: disk_answers.wait() and log_lines(*args)
    await top.press("j")
    await top.sees(f"(?m)^{to} COMPLETED")
    await top.until(lambda: text_before not in top.screen(), "the log to go")
    disk_answers.set()
    await top.sees("toy starts")
    await top.press("k")
    await top.sees(text_before)


async def looking_around(top, markup, wide, nan, failed):
    await top.sees(r"g +━+ +4/4 +1 ", f"{failed} FAILED: .*ValueError: ", "c cancel.*q quit")
    await top.lists([failed, markup, wide, nan])  # Failures come before successes.
    await top.sees(re.escape(r"[/] bad \x1b[2J 形状"), f"{nan}  COMPLETED +nan")
    await top.press("m")
    await top.sees(re.escape("curves of [/]"), f"{failed}  FAILED +inf", f"{failed}: inf")
    await top.press("M", "j", "2")
    await top.sees(r"(?m)^\[/\]99%$", r"\\x1b\]0;title\\x07\[red\] +模")
    log = Path(json.loads(xp("info", "--sig", markup, "--json"))["log"])
    log.write_text("".join(f"line {number}\n" for number in range(50)))
    await top.sees("line 49")
    await moving_on_a_slow_disk(top, wide, "line 49")
    await top.press("tab", "home")
    await top.sees("line 0")
    await top.press("end", "shift+tab", "3")
    await top.sees(f"XP +{markup}", re.escape("text=[bold]x[/] [/]"))
    await top.press("z")
    await top.sees(r"Attempts +1\. .*completed", r"Job +\S+ \(local\)")
    await top.press("z", "1", "p", "j", "p", "j")
    await top.sees(f"{nan}: nan  ━━ {markup}: 0.8  ━━ {wide}: 0.3111", "[⠁-⣿]")
    await top.press("P")
    await top.sees("No value can be drawn")
    await top.press("right", "right")
    await top.sees("模型模 ?…", re.escape(r"\x1b[2J\n"))

    await top.answer("s", "-train.loss")
    await top.lists(listed("--sort", "train.loss", "--reverse"))
    await top.answer("s", "lr")
    await top.answer("/", "train.loss:min<0.9 state=completed")
    await top.lists([wide, markup])
    await top.answer("/", "'text~x[/] [' lr=0.3,0.2")
    await top.lists([markup])
    await top.answer("/", "trian.loss<1")
    await top.sees("Did you mean train.loss")
    await top.lists([])
    await top.answer("/", "lr!=0.3 state=fialed")  # As one filter, it would match every XP.
    await top.sees("there is no state FIALED")
    await top.answer("/", "lr!=0.3 seed = 1")
    await top.sees("cannot tell these filters apart")
    await top.answer("/", "state = completed")
    await top.lists([wide, markup, nan])
    await top.press("T")
    await top.sees(re.escape(rf"{nan} COMPLETED lr=nan text=\x1b[2J\n"))
    await top.press("escape")
    await top.answer("T", "[b]est, old")
    await top.sees("Changed the tags of 3 XPs", re.escape("[b]est,old"))
    await top.answer("t", "-old")
    await top.sees("Changed the tags of 1 XP")
    assert set(listed("--where", "tags=old")) == {markup, nan}
    await top.answer("t", "=x")
    await top.sees("cannot be a tag")
    await top.press("c")
    await top.sees("Nothing to cancel")
    await top.press("r")
    await top.sees("Nothing to retry")

    await top.select(wide)
    [history] = Path(f"outputs/xps/{wide}").glob(".xp/history.*")
    history.write_text(history.read_text() + "garbage\n")
    Path("outputs/grid_records/g.json").write_text("{")
    await top.pilot.resize_terminal(200, 50)
    await top.sees("COMPLETED!", "1 damaged row", "g.json is damaged", "toy starts", "[⠁-⣿]")
    Path(f"outputs/xps/{wide}/.xp/job.json").write_text('{"format": 99}')
    await top.sees(f"{wide} UNKNOWN: .*has format 99")
    await top.pilot.resize_terminal(20, 6)
    await top.press("escape", "3", "end", "1", "?", "escape")
    await top.pilot.resize_terminal(80, 24)
    os.rename("outputs", "moved")
    await top.sees("No XP is here")
    await top.press("j", "p", "m", "c", "R", "t")
    os.rename("moved", "outputs")
    await top.sees(f"{failed}  FAILED")


def test_odd_text_nan_failures_and_damage_show_in_place(project):
    project.train().grid(ODD)
    markup, wide, nan, failed = (row["sig"] for row in project.finish())
    drive(project, looking_around, markup=markup, wide=wide, nan=nan, failed=failed)


async def retrying(top, parent, child, by_hand):
    await top.select(by_hand)
    await top.press("r")
    await top.sees(f"{by_hand} is not submitted: no job that xp sent")
    await top.select(parent)
    token = json.loads(Path(f"outputs/xps/{parent}/.xp/job.json").read_text())["token"]
    path = Path(f"outputs/tickets/{token}/ticket.json")
    ticket = json.loads(path.read_text())
    for change, why in [
        ({"code": "/gone"}, "its code is gone from /gone"),
        ({"dora": {**ticket["dora"], "dir": "/old"}}, "its job was sent from the registry in /old"),
    ]:
        replace_text(path, json.dumps(ticket | change))
        await top.press("r")
        await top.sees(why)
    replace_text(path, json.dumps(ticket | {"cluster": "far"}))
    await top.press("r")
    await top.sees("Submit 1 XP again")
    await top.press("y")
    await top.sees("Submitted 0 XPs.*its job went to far")
    replace_text(path, json.dumps(ticket))
    await top.select(child)
    await top.press("r")
    await top.sees("Submit 1 XP again", "snapshot of last time")
    await top.press("y")
    await top.sees(f"Submitted 0 XPs. XP {child} is not submitted: parent {parent} is FAILED")
    await top.press("escape")
    await top.sees("3 XPs")
    replace_text(path, json.dumps(ticket | {"code": ""}))
    await top.press("R")
    await top.sees("snapshot of last time for 1 XP, and today's for the rest")
    replace_text(path, json.dumps(ticket))
    await top.press("n", "R")
    await top.sees("Submit 2 XPs again", "snapshot of last time. For today's")
    await top.press("y")
    await top.sees("Submitted 2 XPs")
    await top.sees(f"{parent}  COMPLETED", f"{child}  COMPLETED")


def test_retry_sends_what_was_sent_whatever_the_project_says_today(project):
    train = project.train().root / "proj/train.py"
    text = train.read_text().replace('exclude=["show"]', 'exclude=["show", "text"], git_save=True')
    train.write_text(text)
    project.grid(
        f"""
        {SMALL}
        parent = launcher.slurm(time=7)(fail="once", fail_times=1, text="excluded")
        launcher.after(parent)(seed=1)
        """
    )
    commit_all(project.root)
    parent, child = (row["sig"] for row in project.finish())
    project.xp("run", "--", "--fail=always", code=1)
    by_hand, before = project.events("start")[-1]["sig"], project.info(parent)
    train.write_text("raise SystemExit('today, the program cannot even be imported')")
    drive(project, retrying, parent=parent, child=child, by_hand=by_hand)
    assert [event["sig"] for event in project.events("start")] == [parent, by_hand, parent, child]
    first, second = project.events("start", parent)
    assert first["args"] == second["args"] and second["args"]["text"] == "excluded"
    after = project.info(parent)
    assert (after["slurm"], after["code"]) == (before["slurm"], before["code"])
    assert after["slurm"]["time"] == 7 and project.info(child)["parents"] == [parent]


async def ending_a_search(top):
    await top.sees("all XPs")
    await top.press("C")
    await top.sees("Cancel 1 XP, and the search of g")
    await top.press("n", "c")
    await top.sees(r"Cancel 1 XP\?")
    await top.press("n")
    await top.press("shift+tab", "j")
    await top.sees("Search for min train.loss: 0 of 5 trials done", r"▸g +\S+ +0/5 +1 ")
    await top.until(top.rows)
    await top.press("C")
    await top.sees("Cancel 1 XP, and the search of g")
    await top.press("y")
    await top.sees("It was cancelled", "  CANCELLED", r"▸g +\S+ +1/1 +0\.00")  # None has failed.
    await top.press("r")
    await top.sees("Submit 1 XP again", "slots=1")
    await top.press("y")
    await top.sees("Submitted 1 XP")
    Path(os.environ["SCRATCH"], "gate").touch()
    await top.sees("1 of 5 trials done. Best: 0.6", r"▸g +\S+ +1/1 ")


def test_a_search_shows_its_planned_trials_and_ends_with_its_grid(project):
    project.train().grid(
        f"""
        {SMALL}
        launcher.bind(gate="gate").search({{"seed": list(range(9))}}, metric="train.loss", trials=5)
        """
    )
    project.submit()
    drive(project, ending_a_search)
    assert states(project.json("ls")) == ["COMPLETED"]  # The retry has not resumed the search.


async def watching_many(top):
    await top.sees("250/250")
    await top.answer("s", "valid.loss")
    ranked = listed("--sort", "valid.loss")
    await top.until(lambda: top.rows()[:1] == ranked[:1])
    await top.press("end")
    await top.sees(f"▸  {ranked[-1]}")
    registry = Project().registry
    results.add_history(registry, ranked[0], ['{"valid": {"loss": 99}}'])
    new = results.add_xp(registry, {"seed": 99})
    await top.sees("251 XPs by")
    await top.press("end")
    await top.sees("250/251", f"▸  {new}  NEW")
    assert ranked[0] not in top.rows()  # It has succeeded, so only a whole round reads it again.
    await top.press("u")
    await top.sees(f"{ranked[0]}  COMPLETED +99 ")


def test_between_whole_rounds_a_large_registry_shows_what_is_new(project):
    results.build_sweep(project.root, 250, rows=3)
    as_if_very_many = {**QUICK, "_WHOLE_SHARE": 1e-9, "_PART_SHARE": 1, "_LONGEST_PAUSE": 1e9}
    drive(project, watching_many, pace=as_if_very_many)


@pytest.mark.skipif(not shutil.which("tmux"), reason="needs tmux")
def test_on_a_terminal_it_takes_a_burst_of_keys_and_follows_a_log(project):
    def tmux(*args):
        command = ["tmux", "-u", "-S", project.scratch / "tmux", *args]
        options = {"env": project.env, "cwd": project.root, "capture_output": True, "text": True}
        return subprocess.run(command, **options).stdout

    def sees(text):
        wait_until(lambda: text in tmux("capture-pane", "-p"), what=lambda: tmux("capturep", "-p"))

    project.train().grid("launcher(gate='end', before='wait_for(\"go\"); print(6 * 7, \"lines\")')")
    project.submit()
    tmux("new-session", "-d", "-x", "80", "-y", "24", f"{XP} top g -s lr; echo left $?; cat")
    try:
        sees("1 XP of g by lr")
        tmux("send-keys", "?q2/state=running,pendinx", "BSpace", "g", "Enter", "Enter")
        sees("where state=running,pending by")
        sees("toy starts on rank 0")
        project.open_gate("go")
        sees("42 lines")
        assert not re.search(r"\x1b\[(4[0-8]|10\d)", tmux("capturep", "-pe"))  # No background.
        tmux("send-keys", "C-c")
        sees("left 0")
    finally:
        tmux("kill-server")
    assert states(project.json("ls")) == ["RUNNING"]


def test_it_says_what_it_lacks(project):
    assert "needs a terminal" in project.train().xp("top", code=1).stderr
    assert "cannot read the filter" in project.xp("top", "-w", "lr", code=2).stderr
    without = "import sys; sys.modules['textual'] = None; from dora_like.cli import main"
    said = project.run(sys.executable, "-c", f"{without}; sys.exit(main(['top']))", code=1).stderr
    assert "this needs textual" in said and "`top` extra" in said
