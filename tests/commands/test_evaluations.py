"""A finished result is replaced only on request, and an evaluation leaves it as it is."""

import sys

import pytest
from harness import states

pytestmark = pytest.mark.slow

TRAIN = """
    import argparse, os
    from dora_like import argparse_main, get_xp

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

    project.xp("run", "--", "--do=os.system(f'echo junk > {xp.folder}/model.txt')")
    assert project.info(sig)["reason"] == "an evaluation has replaced model.txt"
    assert states(project.submit()) == ["FAILED"]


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
    project.xp("run", "--", "--do=print(xp.checkpoints.load_latest())")
    assert states(project.json("ls")) == ["FAILED"]
    project.xp("run", "--", "--epochs=4")
    assert states(project.json("ls")) == ["COMPLETED"]


def test_a_killed_run_that_changed_a_completed_xp_leaves_it_failed(project):
    sig = trained(project)
    project.xp("run", "--replace_done", "--", "--do=1 / 0", code=1)
    assert result(project, sig) == after(3)
    killing = "--do=os.remove(xp.folder / 'model.txt'); os.kill(os.getppid(), 9); input()"
    project.xp("run", "--replace_done", "--", killing, code=-9)
    assert "changed model.txt, and did not finish" in project.wait_for(sig, "FAILED")["reason"]
    project.grid(f"launcher.after({sig!r}).program('true')()", "child")
    assert states(project.submit(name="child")) == ["WAITING"]
