"""The `xp run` line of `xp info`, pasted into a shell."""

import shutil

import pytest
from sweeps import add_dora_folder

from dora_like import DoraConfig
from dora_like.registry.store import Registry
from dora_like.remote.copies import Copy, Source
from dora_like.report import entries
from dora_like.report.command import NoCommand, command_of, reproducing_line

pytestmark = pytest.mark.slow

ODD = 'it\'s "$HOME" `id` *; é \\ !x #'
ARGPARSE = """
import argparse
from dora_like import argparse_main, get_xp

parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float, default=0.1)
parser.add_argument("--width", type=int, default=8)
parser.add_argument("--text", default="")

@argparse_main(parser)
def main():
    (get_xp().folder / "weights").touch()
    print("ran", get_xp().sig, get_xp().cfg.width)
"""
TYPED = """
from dataclasses import dataclass
from dora_like import get_xp, typed_main

@dataclass
class Config:
    lr: float = 0.1

@typed_main(Config)
def evaluate(cfg):
    print("ran", get_xp().sig)
"""
HYDRA = """
from dora_like import get_xp, hydra_main

@hydra_main(config_path="../conf", config_name="config", version_base="1.3")
def main(cfg):
    print("ran", get_xp().sig, cfg.db.port)
"""


def ran(done):
    """The signature, and what else the program printed."""
    return done.stdout.rpartition("ran ")[2].split()


def pasted(project, sig, cwd=".", flag=""):
    """Checks that the line runs that XP. Returns it, and the rest of what the program printed."""
    line = project.json("info", "-f", sig, cwd=cwd)["command"]
    found, *rest = ran(project.run("sh", "-c", line.replace(" run", f" run {flag}", 1), cwd=cwd))
    assert found == sig, line
    return line, *rest


def test_argparse_with_odd_text_and_after_its_defaults_changed(project):
    project.train(ARGPARSE)
    odd, _ = ran(project.xp("run", "--", "--text", ODD))
    line, _ = pasted(project, odd)
    assert f"Command    {line}\n" in project.xp("info", "-f", odd).stdout
    shutil.rmtree(project.outputs)  # As for a colleague.
    assert ran(project.run("bash", "-c", line))[0] == odd

    broken, _ = ran(project.xp("run", "--", "--text", "two\nlines\x1b"))
    assert pasted(project, broken)[0].isprintable()
    sig, _ = ran(project.xp("run", "--", "--lr", "0.5"))
    assert pasted(project, sig, cwd="proj") == ("xp run -- --lr 0.5", "8")

    project.train(ARGPARSE.replace("default=8", "default=16"))
    assert pasted(project, sig) == (f"xp run -f {sig}", "8")
    fork, _ = ran(project.xp("run", "--on_drift", "fork", "--", "--lr", "0.5"))
    assert fork != sig and (pasted(project, fork)[1], pasted(project, sig)[1]) == ("16", "8")


def test_a_report_gives_a_line_that_shows_no_excluded_argument(project):
    project.train(ARGPARSE.replace("(parser)", "(parser, exclude=['text'])"))
    sig, _ = ran(project.xp("run", "--", "--lr=0.5", "--text=my-token"))
    project.xp("run", "--", "--lr=0.25")
    assert "my-token" in pasted(project, sig)[0]
    project.xp("report", "-o", "report.html")
    page = (project.root / "report.html").read_text()
    assert "my-token" not in page and f"xp run -f {sig}" in page and "xp run -- --lr=0.25" in page


def test_hydra_after_an_option_changed(project):
    project.train(HYDRA)
    project.write("conf/config.yaml", "defaults: [_self_, {db: a}]\ntext: ''\n")
    project.write("conf/db/a.yaml", "port: 1")
    project.write("conf/db/b.yaml", "port: 2")
    sig, _ = ran(project.xp("run", "db=b", "text='a b,$x'", "+more=[1,2]"))
    assert pasted(project, sig)[0].startswith("xp run db=b ")
    project.write("conf/db/b.yaml", "port: 30")
    assert pasted(project, sig) == (f"xp run -f {sig}", "2")


def test_every_kind_of_xp_that_a_grid_lists(project):
    project.train(ARGPARSE).write("proj/other.py", TYPED)
    project.write("work.sh", 'echo ran "$XP_SIG"')
    project.grid("""
        from proj.other import evaluate
        launcher.extend(launcher(lr=1.0))(width=2)
        launcher.program(evaluate)(lr=1.0)
        launcher.program(evaluate)(lr=2.0)
        launcher.program("sh work.sh", style="key=value")(lr=1, text="a 'b'")
    """)
    children_first = reversed(project.finish())  # Or their parent's new run would make them stale.
    lines = [pasted(project, row["sig"], flag="--replace_done")[0] for row in children_first]
    assert lines[1] == "xp --main_module proj.other:evaluate run -- --lr=2.0" and len(lines) == 5


def test_commands_and_scripts_in_a_project_with_no_main(project):
    project.write("sub/plain.py", "from dora_like import get_xp; print('ran', get_xp().sig)")
    [sig] = ran(project.xp("run", "--", "sh", "-c", 'echo ran "$XP_SIG"', ODD))
    assert pasted(project, sig)[0].startswith("xp run -- sh -c ")
    assert pasted(project, sig, cwd="sub") == (f"xp run -f {sig}",)  # The folder is in a signature.
    [sig] = ran(project.xp("run", "--script", "sub/plain.py", "--", "-x", "a b"))
    assert pasted(project, sig, cwd="sub") == ("xp run --script=plain.py -- -x 'a b'",)


def test_doras_folder_has_a_line_and_a_damaged_one_says_that_it_has_none(project):
    sig, _ = ran(project.train(ARGPARSE).xp("run", "--", "--lr=3"))
    registry = Registry(DoraConfig(dir=project.outputs))
    shutil.rmtree(registry.folder(sig))
    add_dora_folder(registry, sig, ["--lr=3"], [0.5])
    assert command_of(entries.load(registry)[0]) == pasted(project, sig)[0]
    with pytest.raises(NoCommand, match="pulled from far"):
        reproducing_line(Copy(project.outputs / "remotes/far", Source("xps", "history.json")), sig)
    (project.outputs / "xps" / sig / ".xp/config.json").write_text("{")
    info = project.info(sig)
    assert (info["command"], info["command_problem"]) == (None, "its record is damaged")
    assert command_of(entries.load(registry)[0]).startswith("# No command reproduces this XP")
