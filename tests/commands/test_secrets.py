"""Secrets and excluded arguments stay where they were typed."""

import json
import shutil
import stat

import pytest
from checkouts import commit_all
from harness import wait_until

from dora_like.cli.import_ import decode

pytestmark = pytest.mark.slow

TRAIN = """
import argparse, os, sys
from dora_like import argparse_main, get_xp

parser = argparse.ArgumentParser()
for name in "lr split api_key".split():
    parser.add_argument("--" + name)
parser.add_argument("-l", "--login", default="madeUP-usual-login")
parser.add_argument("--data")
parser.add_argument("--header", default="Key " + os.environ.get("HF_TOKEN", ""))


@argparse_main(parser, exclude=["login", "data"])
def main():
    cfg = get_xp().cfg
    get_xp().link.push_metrics({"loss": 1})
    if cfg.lr == "fail":
        get_xp().link.push_metrics({"said": f"{cfg.login} has {cfg.header}"})
        earlier = get_xp().folder / "earlier"
        print(earlier.read_text() if earlier.exists() else "", repr(cfg.login), cfg.header)
        earlier.write_text(cfg.login)
        raise ValueError(f"cannot log in as {cfg.login} for {cfg.data}")
"""
# Its key is printed so often that the end of its log starts, and its reason ends, within one.
SCRIPT = "import sys; sys.exit(sys.argv[1].partition('=')[2] * 300 + 'x' * 5)"
GRID = """
launcher.on_done_("cat > told")
launcher(lr="fail", login=LOGIN, data="/data/of/mine", split="/data/of/mine/train")
launcher(lr="ok", login="madeUP-usual-login")
launcher(lr="ok", api_key="madeUPone")
launcher(lr="ok", api_key="madeUPtwo")
launcher.program("python fail.py", exclude=["who", "pin"])(who="madeUP-" + "madeUP" * 3, pin=4711)
"""


def page_data(project, *args):
    project.xp("report", *args)
    page = (project.root / "report.html").read_text()
    assert "madeUP" not in page
    start = page.index('{"title":')
    return json.JSONDecoder().raw_decode(page[start:])[0]


def test_what_is_made_for_others_has_no_secret_and_no_excluded_argument(project):
    project.train(TRAIN).write("fail.py", SCRIPT)
    project.write("pyproject.toml", '[tool.xp]\nmain = "proj.train"\ndir = "outputs"')
    project.env["HF_TOKEN"] = "hf_madeUP0123456789xQ"
    project.grid(GRID.replace("LOGIN", repr("madeUP-first-login")))
    project.finish(code=None)
    project.grid(GRID.replace("LOGIN", repr('madeUP\'s "second" é madeUP')))
    failed, usual, keyed, _, command = (row["sig"] for row in project.finish("--retry", code=None))
    told = wait_until(lambda: (path := project.root / "told").exists() and path.read_text())
    assert "cannot log in as <hidden> for <hidden>" in told and "madeUP" not in told

    [log, *_] = (
        p for p in project.outputs.glob("arrays/*/*_log.out") if "fail.py" in p.read_text()
    )
    assert "xp: running python fail.py\n" in log.read_text()
    project.xp("run", "--script", "fail.py", "--", "--password=madeUP12", code=None)
    pulled = project.outputs / "remotes/big"
    shutil.copytree(project.outputs / "xps" / failed, pulled / "xps" / failed, symlinks=True)
    (pulled / "remote.json").write_text('{"format": 1, "xps": "xps", "history": "history.json"}')
    seen = {"status": "FAILED", "reason": "there: madeUP-first-login"}
    record = {"format": 1, "time": 1, "seen": seen, "note": "as madeUP-first-login"}
    (pulled / "xps" / failed / ".xp/pulled.json").write_text(json.dumps(record))

    del project.env["HF_TOKEN"]
    project.xp(
        "run",
        "--",
        "--lr=ok",
        "--split=of hf_madeUP9876543210zW",
        env={"HF_TOKEN": "hf_madeUP9876543210zW"},
    )
    table = project.xp("ls", "--csv", "-c", "said,reason,split").stdout
    assert "<hidden> has Key <hidden>" in table and "of <hidden>" in table
    assert "hf_" not in table and "first-login" not in table
    data = page_data(project, "--sort", "login", "--where", "login!=madeUP")
    xps = {xp["sig"]: xp for xp in data["xps"]}
    columns = {column["name"]: column["values"] for column in data["columns"]}
    assert "login" not in columns and "s/data/of/mine/train" in columns["split"]
    assert {"s<hidden>", "s<hidden 2>"} <= set(columns["api_key"])
    assert "<hidden> '<hidden>' Key <hidden>" in xps[failed]["log"]
    assert xps[f"{failed}@big"]["reason"] == "there: <hidden>"
    assert xps[command]["log"].startswith("<hidden>xxxxx")
    assert [xps[sig]["command"] for sig in (usual, keyed)] == [
        f"xp run -f {sig}" for sig in (usual, keyed)
    ]

    exported = decode(project.xp("export", failed, usual).stdout.encode())
    assert exported == [["--lr=fail", "--split=/data/of/mine/train"], ["--lr=ok"]]
    assert "`exclude`" in project.xp("export", keyed, code=1).stderr


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_private_files_stay_in_the_checkout_and_copies_are_no_more_readable(project):
    project.train(TRAIN.replace("    cfg = ", "    print(open('.env').read())\n    cfg = "))
    project.write("pyproject.toml", '[tool.xp]\nmain = "proj.train"\ndir = "outputs"')
    project.write(".gitignore", "outputs\n.env.local")
    project.write("tracked.env", "A=1")
    project.write("closed/notes.txt", "").parent.chmod(0o700)
    project.write("mine.txt", "").chmod(0o600)
    commit_all(project.root)
    key = "-----BEGIN RSA PRIVATE KEY-----\nmadeUP\n"
    for name in ".env", ".env.local", "keys/prod.env", "deploy.pem":
        project.write(name, key if name == "deploy.pem" else "KEY=madeUP")
    project.write(".env.example", "KEY=")

    def run(lr):
        line = f"umask 027; xp run --git_save -- --lr={lr}"
        return project.run("sh", "-c", line)

    first = run(1)
    assert "KEY=madeUP" in first.stdout and ".env, deploy.pem, keys/prod.env may" in first.stderr
    project.write(".env", "KEY=madeUP2")
    second = run(2)
    assert "KEY=madeUP2" in second.stdout and "may hold" not in second.stderr
    [code] = project.outputs.glob("codes/*")
    links = {str(path.relative_to(code)) for path in code.rglob("*") if path.is_symlink()}
    assert links == {".env", ".env.local", "keys/prod.env", "deploy.pem"}
    names = ".", "closed", "mine.txt", "tracked.env", ".env.example"
    assert [mode(code / name) for name in names] == [0o750, 0o700, 0o400, 0o440, 0o440]

    (code / ".env").unlink()
    (code / ".env").write_text("KEY=madeUP, as an earlier release copied it")
    project.write("tracked.env", "A=madeUP")
    run(3)
    sigs = [row["sig"] for row in project.json("ls", "--sort", "lr")]
    shown = project.xp("diff", sigs[0], sigs[2]).stdout
    assert "tracked.env differs" in shown and "madeUP" not in shown
