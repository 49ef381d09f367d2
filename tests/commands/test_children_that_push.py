"""Metrics that several processes of one rank push."""

import json

import pytest

pytestmark = pytest.mark.slow

PROGRAM = """
    import argparse, multiprocessing, os
    from dora_like import argparse_main, get_xp
    parser = argparse.ArgumentParser()
    parser.add_argument("--method", default="fork")
    parser.add_argument("--first", default="")

    def push(name, values, has_steps=False):
        for value in values:
            get_xp().link.push_metrics({name: value}, step=value if has_steps else None)

    def in_children(*calls):
        context = multiprocessing.get_context(get_xp().cfg.method)
        children = [context.Process(target=push, args=call) for call in calls]
        [child.start() for child in children], [child.join() for child in children]

    @argparse_main(parser)
    def main():
        xp = get_xp()
"""


def histories(project, rows):
    folders = [project.outputs / "xps" / row["sig"] for row in rows]
    assert not [path for folder in folders for path in folder.glob("history.*[0-9].jsonl")]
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


def test_replacing_the_history_keeps_a_childs_rows_aside(project):
    project.train(f"""{PROGRAM}
        push("parent", [1])
        in_children(("child", [1]))
        xp.link.update_history([dict(parent=2)])
    """)
    assert "the history starts again" in project.xp("run").stderr
    [old] = project.outputs.glob("xps/*/history.old1.jsonl")
    assert list(map(json.loads, old.read_text().splitlines())) == [{"parent": 1}, {"child": 1}]
