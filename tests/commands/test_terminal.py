"""The grid table on a real terminal."""

import os
import pty
import re
import shutil
import subprocess
from itertools import pairwise
from pathlib import Path

import pytest
from harness import XP, wait_until
from sweeps import small_sweep

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("tmux"), reason="needs tmux")]


@pytest.fixture
def terminal(project):
    def tmux(*args):
        command = ["tmux", "-u", "-S", project.scratch / "tmux", *args]
        options = {"env": project.env, "cwd": project.root, "capture_output": True, "text": True}
        return subprocess.run(command, **options).stdout

    def start(command, columns=72):
        tmux("new-session", "-d", "-x", str(columns), "-y", "16", f"{command}; echo left $?; cat")
        return lambda *flags: tmux("capture-pane", "-p", "-S", "-", *flags)

    yield start
    tmux("kill-server")


def test_the_table_fits_and_redraws_in_place(project, terminal):
    project.train().grid("for s in range(20): launcher(seed=s, text=str(s) * 60, gate='gate')")
    screen = terminal(f"{XP} grid g")
    wait_until(lambda: "RUNNING" in screen(), what=screen)
    first = screen()
    wait_until(lambda: screen() != first)
    assert "more rows" in screen() and "PENDING (Resources)" in screen()
    assert "\x1b[36m" in screen("-e")
    wait_until(lambda: "next look in 2 s" in screen(), what=screen)  # It began at 1 s.
    project.open_gate()
    wait_until(lambda: "left 0" in screen(), what=screen)
    assert screen().count("index") == 1 and screen().count("COMPLETED") == 20
    assert max(len(line.rstrip()) for line in screen("-J").split("\n")) <= 72


def test_a_narrow_window_keeps_one_table_and_the_explorers_traceback(project, terminal):
    project.train().write(
        "grids/g.py",
        """
        from dora_like import Explorer

        class Broken(Explorer):
            def process_history(self, history):
                return history[0]["typo"]

            def get_colors(self):
                return ["35"]

        @Broken
        def explorer(launcher):
            launcher(gate="gate", text="模型" * 30)
        """,
    )
    screen = terminal(f"{XP} grid g --sort later", columns=40)
    wait_until(lambda: "the Explorer failed" in screen(), what=screen)
    for _ in range(2):
        wait_until(lambda before=screen(): screen() != before)  # noqa: B008
    wait_until(lambda: screen().count("index") == 1, timeout=10, what=screen)
    assert "\nKeyError: 'typo'" in screen() and "left" not in screen()
    assert "\x1b[35m" in screen("-e")


def test_a_terminal_that_does_not_know_its_size_gets_the_whole_table(project):
    project.train().grid("launcher()")
    ours, theirs = pty.openpty()
    subprocess.run([XP, "grid", "g"], stdout=theirs, cwd=project.root, env=project.env, check=True)
    os.close(theirs)
    assert "97d170e1" in os.read(ours, 1 << 16).decode()


def test_no_color_gives_plain_text(project, terminal):
    project.train().grid("launcher()")
    screen = terminal(f"NO_COLOR=1 {XP} grid g")
    wait_until(lambda: "left 0" in screen(), what=screen)
    assert "COMPLETED" in screen() and "\x1b" not in screen("-e")


def test_ctrl_c_says_one_thing(project):
    project.train().grid("launcher(gate='gate')")
    monitor = project.start(XP, "grid", "g")
    monitor.stdout.readline()
    submitted, left = project.interrupt(monitor)[1].splitlines()
    assert submitted == "Submitted 1 XP." and left.startswith("The jobs go on.")


def test_long_work_shows_a_bar_and_erases_it(project, terminal):
    registry, sigs = small_sweep(project)
    path = Path(registry.folder(sigs["failed"]), ".xp/record.json")
    record = path.read_bytes()
    path.unlink()
    os.mkfifo(path)  # Reading it takes as long as the test likes.
    screen = terminal(f"{XP} ls g")
    wait_until(lambda: re.search(r"\[#+-+\] Reading records: \d of 5", screen()), what=screen)
    with path.open("wb") as pipe:
        path.unlink()
        path.write_bytes(record)
        pipe.write(record)
    wait_until(lambda: "left 0" in screen(), what=screen)
    assert screen().startswith("sig ") and "Reading" not in screen()


def test_a_pipe_gets_the_table_first_and_last_and_only_changes_between(project):
    project.train().grid(
        "launcher(gate='a'), launcher(gate='b', fail='bad\\x1b'), launcher(gate='c')"
    )
    log = project.write("grid.log", "")
    monitor = project.start("sh", "-c", f"exec {XP} grid g -i 0.005 > grid.log")
    wait_until(log.read_text)
    for gate, line in ("a", r"0  \w+  COMPLETED  gate=a"), ("b", r"1  \w+  FAILED \(.*ValueError"):
        project.open_gate(gate)
        wait_until(lambda: re.search(rf":\d\d  {line}", log.read_text()), what=log.read_text)  # noqa: B023
    project.open_gate("c")
    monitor.wait(timeout=300)
    text = log.read_text()
    assert text.count("index") == 2 and "\x1b" not in text
    assert "3 XPs: 2 completed, 1 failed" in text.splitlines()[-1]
    changes = re.findall(r"(?m)^\d\d:\d\d:\d\d  (\d)  \w+  (\w+)", text)
    for index in "012":  # No state is told twice in a row.
        states = [state for one, state in changes if one == index]
        assert all(one != other for one, other in pairwise(states))
