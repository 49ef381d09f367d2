"""The grid table on a real terminal."""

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

    def start(command):
        tmux("new-session", "-d", "-x", "72", "-y", "16", f"{command}; echo left $?; cat")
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
    project.open_gate()
    wait_until(lambda: "left 0" in screen(), what=screen)
    assert screen().count("index") == 1 and screen().count("COMPLETED") == 20
    assert max(len(line.rstrip()) for line in screen("-J").split("\n")) <= 72


def test_no_color_gives_plain_text(project, terminal):
    project.train().grid("launcher()")
    screen = terminal(f"NO_COLOR=1 {XP} grid g")
    wait_until(lambda: "left 0" in screen(), what=screen)
    assert "COMPLETED" in screen() and "\x1b" not in screen("-e")
