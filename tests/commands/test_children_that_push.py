"""Metrics that several processes of one rank push."""

import json

import pytest
from harness import states

pytestmark = pytest.mark.slow

PROGRAM = """
    import argparse, multiprocessing, os, signal, threading, time
    from dora_like import argparse_main, get_xp
    parser = argparse.ArgumentParser()
    parser.add_argument("--method", default="fork")
    parser.add_argument("--first", default="")

    def push(name, values, has_steps=False):
        for value in values:
            get_xp().link.push_metrics({name: value}, step=value if has_steps else None)

    def evaluate():
        get_xp().link.push_metrics({"valid": get_xp().checkpoints.load_latest()})

    def in_children(*calls, target=push):
        context = multiprocessing.get_context(get_xp().cfg.method)
        children = [context.Process(target=target, args=call) for call in calls]
        [child.start() for child in children], [child.join() for child in children]

    @argparse_main(parser)
    def main():
        xp = get_xp()
"""


def histories(project, rows):
    folders = [project.outputs / "xps" / row["sig"] for row in rows]
    return [json.loads((folder / "history.json").read_text()) for folder in folders]


@pytest.mark.parametrize("has_steps", [False, True])
def test_children_that_push_at_once_lose_no_row(project, has_steps):
    project.train(f"""{PROGRAM}
        exec(xp.cfg.first)
        in_children(*((name, range(200), {has_steps}) for name in "abc"))
        push("last", [0])
    """)
    project.grid("""
        for first in ("", "xp.link.load()", "push('first', [0])"):
            launcher(first=first), launcher(first=first, method="spawn")
    """)
    for history in histories(project, project.finish("--check")):
        assert history[-1] == {"last": 0}
        for name in "abc":
            assert [row[name] for row in history if name in row] == list(range(200))


def test_a_checkpoint_covers_the_rows_that_a_child_pushed(project):
    project.train(f"""{PROGRAM}
        for epoch in range((xp.checkpoints.load_latest() or 0) + 1, 5):
            push("train", [epoch])
            in_children(("valid", [epoch]))
            xp.checkpoints.save(epoch)
            assert epoch != 2
    """)
    project.grid("launcher.slurm_(max_failures=1)\nlauncher(), launcher(method='spawn')")
    expected = [{name: epoch} for epoch in range(1, 5) for name in ("train", "valid")]
    assert histories(project, project.finish("--check")) == [expected] * 2


def test_replacing_the_history_warns_of_a_childs_rows_and_keeps_them(project):
    project.train(f"""{PROGRAM}
        push("parent", [1])
        in_children(("child", [1]))
        xp.link.update_history([dict(parent=2)])
    """)
    assert "has replaced 2 rows" in project.xp("run").stderr
    assert histories(project, project.json("ls")) == [[{"parent": 2}]]
    [log] = project.outputs.glob("xps/*/.xp/history.*")
    assert '{"parent": 1}\n{"child": 1}\n' in log.read_text()


def test_a_child_that_pushes_first_goes_on_from_the_parents_checkpoint(project):
    project.train(f"""{PROGRAM}
        start = xp.checkpoints.load_latest() or 0
        for epoch in range(start + 1, 5):
            in_children(("valid", [epoch]))
            assert start or epoch != 3
            xp.checkpoints.save(epoch)
    """)
    project.grid("launcher.slurm_(max_failures=1)\nlauncher(), launcher(method='spawn')")
    for row in project.finish("--check"):
        history = json.loads((project.outputs / "xps" / row["sig"] / "history.json").read_text())
        assert history == [{"valid": epoch} for epoch in range(1, 5)]


def test_no_child_takes_anothers_steps_or_an_evaluation_for_a_resume(project):
    project.train(f"""{PROGRAM}
        if xp.cfg.first == "steps":
            return [in_children(("score", [step], True)) for step in (20, 30, 10)]
        push("train", [1]), xp.checkpoints.save(1), push("train", [2])
        in_children((), target=evaluate)
    """)
    project.grid("[launcher(first=a, method=b) for a in ('steps', '') for b in ('fork', 'spawn')]")
    scores = [{"score": step} for step in (20, 30, 10)]
    evaluated = [{"train": 1}, {"train": 2}, {"valid": 1}]
    assert histories(project, project.finish("--check")) == [scores] * 2 + [evaluated] * 2


def test_early_stopping_judges_what_a_child_pushes(project):
    project.train(f"""{PROGRAM}
        for epoch in range(8):
            push("train", [epoch])
            in_children(("loss", [len(xp.cfg.first)]))
    """)
    project.grid("""
        launcher.early_stop_("loss", grace=2, factor=4)
        after_the_best = launcher.after(launcher())
        after_the_best(first="worse"), after_the_best(first="worse", method="spawn")
    """)
    rows = project.finish()
    assert states(rows) == ["COMPLETED", "STOPPED", "STOPPED"]
    assert [row["steps"] for row in rows] == [16, 4, 6]
    assert all("at rung 2" in row["reason"] for row in rows[1:])


def test_early_stopping_judges_and_ends_a_program_whose_children_alone_push(project):
    project.train(f"""{PROGRAM}
        for epoch in range(600 if xp.cfg.first else 3):
            in_children(("loss", [len(xp.cfg.first)]))
            time.sleep(0.1)
    """)
    project.grid("""
        launcher.early_stop_("loss", grace=2, factor=1000)
        after_the_best = launcher.after(launcher())
        after_the_best(first="worse"), after_the_best(first="worse", method="spawn")
    """)
    rows = project.finish()
    assert states(rows) == ["COMPLETED", "STOPPED", "STOPPED"]
    assert all(2 <= row["steps"] < 100 for row in rows)


def test_neither_a_fork_nor_a_signal_handler_waits_for_an_interrupted_push(project):
    project.train(f"""{PROGRAM}
        from dora_like.history import link
        pushing, forked = threading.Event(), threading.Event()
        link.before_push.append(lambda: pushing.is_set() or (pushing.set(), forked.wait()))
        thread = threading.Thread(target=push, args=["thread", [1]])
        thread.start(), pushing.wait()
        child = multiprocessing.get_context("fork").Process(target=push, args=["child", [1]])
        child.start(), child.join(60), child.kill(), forked.set(), thread.join()

        def save_in_mid_push(*arguments, real=os.fstat):
            os.fstat = real
            xp.checkpoints.save(1)  # As a handler may, between any two lines.
            return real(*arguments)

        os.fstat = save_in_mid_push
        push("parent", [1])
    """)
    project.xp("run", timeout=120)
    assert histories(project, project.json("ls")) == [[{"child": 1}, {"thread": 1}, {"parent": 1}]]
