"""The grid table on a real terminal."""

import os
import pty
import shutil
import subprocess

import pytest
from harness import XP, wait_until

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
