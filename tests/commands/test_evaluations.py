"""A finished result is replaced only on request, and an evaluation leaves it as it is."""

import os
import sys

import pytest
from harness import XP, states

pytestmark = pytest.mark.slow

TRAIN = """
    import argparse, os
    from dora_like import argparse_main, get_xp

    BUG = os.environ.get("BUG")
    parser = argparse.ArgumentParser()
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--do", default="")

    @argparse_main(parser, exclude=["epochs", "do"])
    def main():
        xp = get_xp()
        if xp.cfg.do:
            return exec(xp.cfg.do)
        for epoch in range((xp.checkpoints.load_latest() or 0) + 1, xp.cfg.epochs + 1):
            xp.link.push_metrics({"acc": epoch / 10})
            xp.checkpoints.save(epoch)
            (xp.folder / "model.txt").write_text(f"epoch {epoch}")
            assert str(epoch) != os.environ.get("FAIL_AFTER"), "the data server is down"

    if __name__ == "__main__":
        main()
"""
EVALUATE = """
    from dora_like import argparse_main, get_xp
    from .train import parser

    @argparse_main(parser, exclude=["epochs", "do"], share_xps_with="proj.train")
    def main():
        get_xp().link.push_metrics({"test": get_xp().checkpoints.load_latest()})
"""
EVALUATOR = ("-P", "proj", "--main_module", "evaluate")
LOOKING = (
    "--do=xp.checkpoints.load_latest(); xp.link.push_metrics({'acc': 9, 'test': 1}); "
    "(xp.folder / 'predictions.bin').write_bytes(os.urandom(9)); assert not BUG"
)
LOOKED = {"evaluation": {"acc": 9}, "test": 1}


def trained(project, **options):
    project.train(TRAIN).grid("launcher()")
    project.write("proj/evaluate.py", EVALUATE)
    [row] = project.finish(**options)
    return row["sig"]


def result(project, sig):
    info = project.json("info", "--sig", sig, "--metrics")
    return info["state"], info["history"], (project.outputs / f"xps/{sig}/model.txt").read_text()


def after(epochs, *more, state="COMPLETED"):
    rows = [{"acc": epoch / 10} for epoch in range(1, epochs + 1)]
    return state, [*rows, *more], f"epoch {epochs}"


def test_a_jobs_result_is_replaced_only_with_a_flag(either_project):
    project = either_project
    sig = trained(project)
    for done in project.xp("run", code=1), project.run(sys.executable, "-m", "proj.train", code=1):
        assert "--rerun" in done.stderr and "--replace_done" in done.stderr
        assert "Traceback" not in done.stderr
    refused = project.xp("run", "--", "--epochs=5", code=1).stderr
    assert "cannot save a checkpoint" in refused and "--replace_done" in refused
    assert result(project, sig) == after(3)

    project.xp("run", "--replace_done", "--", "--epochs=5", code=1, env={"FAIL_AFTER": "4"})
    assert result(project, sig) == after(4, state="FAILED")
    assert states(project.submit()) == ["FAILED"]
    project.xp("run", "--", "--epochs=5")
    assert result(project, sig) == after(5)

    project.xp("run", "--rerun")
    assert result(project, sig) == after(3) and len(project.info(sig)["earlier"]) == 1
    project.xp("run")
    project.xp("tag", sig, "paper")
    assert "is tagged paper" in project.xp("run", code=1).stderr


def test_an_evaluation_adds_rows_and_files_and_replaces_none(project):
    sig = trained(project)
    (large := project.outputs / f"xps/{sig}/large.bin").write_bytes(bytes(2 << 20))
    scoring = "(xp.folder / 'score.txt').write_text('1'); xp.link.push_metrics({'test': 1}, step=0)"
    for _ in range(2):
        project.xp("run", "--", f"--do={scoring}")
    for deed in (
        "(xp.folder / 'model.txt').write_text('junk')",
        "os.replace(xp.folder / 'score.txt', xp.folder / 'model.txt')",
        "import shutil; shutil.rmtree(xp.folder / 'checkpoints')",
    ):
        assert (
            "cannot overwrite or delete" in project.xp("run", "--", f"--do={deed}", code=1).stderr
        )
    project.xp("run", "--", "--do=xp.link.update_history([{'acc': 0.1}, {'extra': 2}])")
    assert result(project, sig) == after(3, {"test": 1}, {"test": 1}, {"extra": 2})

    junk = "--do=os.system(f'echo junk > {xp.folder}/model.txt')"
    assert "cannot overwrite or delete" in project.xp("run", "--", junk, code=1).stderr
    project.xp("run", "--", "--do=xp.link.push_metrics({'acc': 0.9, 'test': 2})")
    added = {"test": 1}, {"test": 1}, {"extra": 2}, {"evaluation": {"acc": 0.9}, "test": 2}
    assert result(project, sig) == after(3, *added)

    project.xp("run", "--", f"--do=os.system('chmod u+w {large}; echo junk > {large}')")
    assert project.info(sig)["reason"] == "an evaluation has replaced large.bin"
    assert states(project.submit()) == ["FAILED"]


AS_A_USER = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
COMMAND = """
    import json, os, pathlib, sys

    folder, words = pathlib.Path(sys.argv[1]), " ".join(sys.argv[2:])
    (folder / "args.json").write_text(json.dumps(words))
    with open(folder / "notes.txt", "a") as notes:
        notes.write("started\\n")
    if "test_only" in words:
        print("step 0 loss 9.5")
        sys.exit()
    print("step 0 loss 2", "step 1 loss 1", sep="\\n")
    (folder / "weights.bin").write_text(words * (1 << 20))
    assert not os.environ.get("FAIL")
    if "die" in words:
        os.killpg(0, 9)
"""


def test_a_command_that_evaluates_leaves_the_trainings_curve_and_files(project):
    project.write("train.py", COMMAND)
    project.grid(r"""
        pattern, excluded = r"step (?P<step>\d+) loss (?P<loss>\S+)", ["test_only", "how"]
        launcher.program("python train.py {folder}", exclude=excluded, metrics=pattern)(lr=1)
    """)
    [sig] = (row["sig"] for row in project.finish(env={"FAIL": "1"}))
    folder = project.outputs / "xps" / sig
    project.xp("launch", "-f", sig, "--retry", "--check", "--", "--test_only", code=1)
    history = project.json("info", "--sig", sig, "--metrics")["history"]
    assert history == [{"loss": 2}, {"loss": 1}, {"evaluation": {"loss": 9.5}}]
    project.finish("--rerun", "--check")

    def work():
        paths = folder / "args.json", folder / "weights.bin"
        return [(path.read_text(), path.stat().st_mode) for path in paths]

    before = work()
    project.xp("run", "-f", sig, "--", "--test_only")
    info = project.json("info", "--sig", sig, "--metrics")
    assert info["history"] == [{"loss": 2}, {"loss": 1}, {"evaluation": {"loss": 9.5}}]
    assert work() == before and (folder / "notes.txt").read_text() == "started\n" * 2
    assert "test_only" in (folder / ".xp/attempts/2/written/args.json").read_text()

    again = XP, "run", "-f", sig, "--", "--how=again"
    project.run(*again, code=1)
    assert "PermissionError" in project.run(*AS_A_USER, *again, code=1).stderr
    assert work() == before
    project.start(XP, "run", "-f", sig, "--", "--how=die").wait()
    project.xp("run", "-f", sig, "--", "--test_only")
    [row] = project.json("ls")
    assert work() == before and (row["state"], row["metrics"]["loss"]) == ("COMPLETED", 1)


def test_an_evaluation_cannot_overwrite_a_model_with_torch_or_in_an_agent(project):
    sig = trained(project)
    project.train(TRAIN.replace("argparse, os", "argparse, os, torch"))
    saving = "--do=torch.save(1, xp.folder / 'model.txt')"
    refused = project.xp("run", "--nproc_per_node=1", "--", saving, code=1).stderr
    assert "cannot overwrite or delete model.txt" in refused and result(project, sig) == after(3)


def test_only_its_own_program_completes_an_xp(project):
    sig = trained(project, env={"FAIL_AFTER": "2"})
    project.xp(*EVALUATOR, "run")
    assert result(project, sig) == after(2, {"test": 2}, state="FAILED")
    for command in ("launch --retry", "launch --rerun", "run --clear --yes"):
        assert "only its own program" in project.xp(*EVALUATOR, *command.split(), code=1).stderr
    project.finish("--retry", "--check")
    assert result(project, sig) == after(3)


def test_a_run_that_only_looks_does_not_complete_a_failed_run(project):
    project.train(TRAIN).xp("run", code=1, env={"FAIL_AFTER": "2"})
    project.xp("run", "--", LOOKING, code=1, env={"BUG": "1"})
    assert "does not complete" in project.xp("run", "--", LOOKING).stderr
    [sig] = (row["sig"] for row in project.json("ls"))
    assert result(project, sig) == after(2, LOOKED, state="FAILED")
    project.xp("run", "--", "--epochs=4")
    project.xp("run", "--", LOOKING)  # It may replace its own predictions.
    assert result(project, sig) == after(4, LOOKED)


def test_a_run_that_ends_a_failed_jobs_work_gives_one_state_everywhere(project):
    trained(project, env={"FAIL_AFTER": "2"})
    assert "--retry" in project.xp("run", "--", "--epochs=4").stderr
    project.grid("launcher(epochs=4)")
    assert states(project.submit()) == states(project.json("ls")) == ["FAILED"]
    assert states(project.finish("--retry")) == states(project.json("ls")) == ["COMPLETED"]


def test_a_job_that_only_looks_completes_nothing_unless_a_grid_lists_it(either_project):
    project = either_project
    sig = trained(project, env={"FAIL_AFTER": "3"})
    for _ in range(2):
        project.xp("launch", "--retry", "--check", "--", LOOKING, code=1)
    assert "trained nothing" in project.info(sig)["reason"]
    assert result(project, sig) == after(3, LOOKED, LOOKED, state="FAILED")
    project.grid("launcher(epochs=2)")  # Only the end of the program is left to do.
    project.finish("--retry", "--check")

    project.xp("launch", "--replace_done", "--check", "--", LOOKING)
    assert "evaluating" in project.xp("run", "--", LOOKING).stderr
    assert result(project, sig) == after(3, *[LOOKED] * 4)


def test_a_killed_run_that_changed_a_completed_xp_leaves_it_failed(project):
    sig = trained(project)
    project.xp("run", "--replace_done", "--", "--do=1 / 0", code=1)
    assert result(project, sig) == after(3)
    killing = "--do=os.remove(xp.folder / 'model.txt'); os.kill(os.getppid(), 9); input()"
    project.xp("run", "--replace_done", "--", killing, code=-9)
    assert "changed model.txt, and did not finish" in project.wait_for(sig, "FAILED")["reason"]
    project.grid(f"launcher.after({sig!r}).program('true')()", "child")
    assert states(project.submit(name="child")) == ["WAITING"]
