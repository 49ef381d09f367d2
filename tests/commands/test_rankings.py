"""No table or plot passes off a worse, unfinished or diverged XP as the best."""

import csv
import json
from types import SimpleNamespace

import pytest
import treetable as tt
from bench.results import add_history, add_job, add_xp, new_registry
from harness import Project
from sweeps import INF, NAN, misleading_sweep

import dora_like
from dora_like.early_stop import rungs
from dora_like.errors import UsageError
from dora_like.grid.view import View
from dora_like.history.summary import Summary
from dora_like.registry.attempts import Outcome
from dora_like.report import entries, formats, means
from dora_like.report.latex import as_latex
from dora_like.report.listing import list_means, list_xps
from dora_like.report.marks import loss_has_diverged
from dora_like.report.panels import Panels
from dora_like.report.query import Query
from dora_like.search import records as searches

slow = pytest.mark.slow
# By `lr` and seed. The two XPs that diverged have the lowest losses of all.
BEST_FIRST = [(0.3, 0), (0.1, 1), (1.0, 0), (2.0, 0), (0.1, 0)]
AT_THE_END = [(2.0, 1), (1.0, 1), (0.2, 2)]


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    """The tests that share it only read."""
    project = Project(tmp_path_factory.mktemp("rankings") / "project")
    registry, sigs = misleading_sweep(project)
    names = {sig: name for name, sig in sigs.items()}
    loaded = entries.load(registry, ["g"])
    return SimpleNamespace(project=project, sigs=sigs, names=names, entries=loaded)


def in_ls(sweep, **query):
    return [sweep.names[entry.sig] for entry in Query(**query).run(sweep.entries).shown]


def in_grid(sweep, **query):
    rows = View(dora_like.Explorer(print), **query).json([entry.sheep for entry in sweep.entries])
    return [sweep.names[row["sig"]] for row in rows]


@pytest.mark.parametrize("order", [in_ls, in_grid])
@pytest.mark.parametrize(
    "query",
    [
        {"sort": "loss", "best": True},
        {"sort": "acc", "best": True},
        {"sort": "acc", "best": True, "reverse": True},
        {"sort": "foo", "best": True, "reverse": True},
        {"sort": "loss:min"},
        {"sort": "foo:max", "reverse": True},
    ],
)
def test_the_best_xp_comes_first_and_those_that_diverged_last(sweep, order, query):
    ranked = order(sweep, **query)
    assert (ranked[:5], ranked[-3:]) == (BEST_FIRST, AT_THE_END)


@pytest.mark.parametrize("order", [in_ls, in_grid])
def test_best_is_refused_if_it_could_mean_the_worst(sweep, order):
    with pytest.raises(UsageError, match=r"foo:min if lower is, or --sort foo:max --reverse"):
        order(sweep, sort="foo", best=True)
    with pytest.raises(UsageError, match=r"(?s)lower is better for loss.*loss:max --reverse"):
        order(sweep, sort="loss", best=True, reverse=True)


def test_a_declared_mode_comes_before_the_name_and_two_that_disagree_give_none(project):
    registry, sigs = misleading_sweep(project)
    loaded = entries.load(registry)

    def best(metric):
        found = Query(sort=metric, best=True).run(loaded)
        return found.order.label, found.matching[0].sig

    rule = rungs.StopRule("loss", "max")
    rungs.write_brackets(registry, "g", [rungs.Bracket(rule, list(sigs.values()))])
    assert best("loss") == ("loss:max", sigs[0.1, 2])
    view = View(dora_like.Explorer(print), {sigs[0.1, 0]: rule}, sort="loss", best=True)
    assert view.json([entry.sheep for entry in loaded])[0]["sig"] == sigs[0.1, 2]
    for metric, mode in (("foo", "max"), ("loss", "min")):
        search = searches.Search(
            f"g/{metric}", "", {}, metric, mode, 1, 1, "tpe", 0, [], {}, "", []
        )
        search.trials.append(searches.Trial(sigs[0.1, 0], {}))
        searches.write(registry, search)
    assert best("foo") == ("foo:max", sigs[0.3, 0])
    with pytest.raises(UsageError, match="cannot tell whether lower or higher"):
        best("loss")


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ({"sort": "loss"}, [0.1, 0.2, 1.0, 2.0, 0.3]),
        ({"sort": "loss", "reverse": True}, [0.2, 0.1, 2.0, 1.0, 0.3]),
        ({"sort": "acc", "best": True}, [0.1, 0.2, 1.0, 2.0, 0.3]),
        ({"sort": "loss:min", "top": 2}, [0.1, 0.2]),
        ({"sort": "lr", "reverse": True}, [2.0, 1.0, 0.3, 0.2, 0.1]),
    ],
)
def test_a_row_with_a_diverged_seed_ranks_after_every_sound_mean(sweep, query, expected):
    rows = list_means(Query(**query).run(sweep.entries), ["seed"]).json()
    assert [row["arguments"]["lr"] for row in rows] == expected


@pytest.mark.parametrize(
    ("curves", "has_diverged"),
    [
        ({"loss": [1, NAN], "acc": [0.8, 0.1]}, True),
        ({"train/loss": [NAN], "val_loss": [1]}, True),
        ({"train.loss": [2, 1], "valid.loss": [2, NAN]}, True),
        ({"valid.loss": [NAN]}, True),
        ({"loss_g": [1, INF], "loss_d": [1, 1]}, True),
        ({"loss": [NAN, 1]}, False),
        ({"loss": [2, 1], "evaluation.loss": [1, NAN]}, False),
        ({"loss": [1], "precision": [NAN], "grad_norm": [INF], "loss_scale": [INF]}, False),
        ({"loss": [2, 1], "loss_mask": [1, NAN]}, False),
        ({"loss": [3, 2, 1], "val_loss": [NAN, 2, NAN]}, False),
        ({"loss": [2, 1], "val_loss": [NAN, NAN]}, False),
    ],
)
def test_only_its_loss_condemns_a_whole_run(curves, has_diverged):
    rows = [dict(zip(curves, row, strict=True)) for row in zip(*curves.values(), strict=True)]
    summary = Summary.of(rows)
    assert loss_has_diverged(summary, summary.last, lambda: rows) == has_diverged


def test_a_seed_whose_loss_diverged_is_last_and_in_no_mean_whatever_is_ranked(project):
    registry, sigs = new_registry(project.root), {}
    for lr, seed in ((0.9, 0), (0.9, 1), (0.1, 0), (0.1, 1)):
        rows = [{"loss": 1 - lr, "acc": 0.75 if lr == 0.9 else 0.5, "grad": NAN}] * 2
        if (lr, seed) == (0.9, 1):
            rows = [{"loss": 0.1, "acc": 0.875}, {"loss": NAN, "acc": 0.125}]
        sigs[lr, seed] = add_xp(registry, {"lr": lr, "seed": seed})
        add_history(registry, sigs[lr, seed], list(map(json.dumps, rows)))
    add_job(registry, {sig: [Outcome("completed")] for sig in sigs.values()})
    found, bad = Query(sort="acc", best=True).run(entries.load(registry)), sigs[0.9, 1]
    last = list_xps(found).json()[-1]
    assert (last["sig"], last["diverged"]) == (bad, ["loss", "acc"])
    assert "0.875 (diverged)" in formats.as_table(list_xps(found))[-1]
    view = View(dora_like.Explorer(print), sort="acc", best=True)
    assert view.json([entry.sheep for entry in found.matching])[-1]["sig"] == bad

    listing = list_means(found, ["seed"], ["acc:max", "grad"])
    assert [line.split(",") for line in formats.as_csv(listing).splitlines()][2][:5] == [
        "0.9", "2", "0.75", "", "1",
    ]  # fmt: skip
    assert "Over 1 of 2 runs: 1 diverged." in "".join(as_latex(listing))
    everywhere, in_grad = listing.notes
    assert everywhere == f"The means leave out 1 diverged XP ({bad})."
    assert in_grad.startswith("The means of grad leave out 3") and bad not in in_grad

    arguments, _, groups = means.grouped(found.matching, found.keys, ["seed"])
    panels = Panels(["acc"])
    panels.add_means(groups, arguments)
    assert {one.label: one.json[0]["values"] for one in panels.series} == {
        "lr=0.1 (n=2)": [0.5, 0.5], "lr=0.9 (1 of 2, 1 diverged)": [0.75, 0.75],
    }  # fmt: skip
    assert panels.notes() == [everywhere]


@slow
def test_a_mean_covers_completed_seeds_and_every_format_says_how_many(sweep):
    def printed(*flags):
        return sweep.project.xp("ls", "--mean_over", "seed", "-s", "loss", "-c", "loss", *flags)

    cells = ["0.25 ± 0 (2 of 3)", "0.5 ± 0 (2 of 3)", "0.1875 (1 of 2, 1 diverged)"]
    cells += ["0.2188 (1 of 2, 1 diverged)", "(0 of 1)"]
    assert [line.split(None, 2)[2] for line in printed().stdout.splitlines()[1:6]] == cells
    markdown = printed("--markdown").stdout.splitlines()[2:]
    assert [line.split("|")[3].strip() for line in markdown] == cells
    assert printed("--csv").stdout.splitlines() == [
        "lr,count,loss.mean,loss.std,loss.count,loss.remark",
        "0.1,3,0.25,0.0,2,2 of 3",
        "0.2,3,0.5,0.0,2,2 of 3",
        '1.0,2,0.1875,,1,"1 of 2, 1 diverged"',
        '2.0,2,0.21875,,1,"1 of 2, 1 diverged"',
        "0.3,1,,,0,0 of 1",
    ]
    latex = printed("--latex").stdout
    for text in ("2 of 3 runs: 1 unfinished.", "2 of 3 runs: 1 without this value.", "0 of 1 run:"):
        assert f"Over {text}" in latex
    done = printed("--json")
    first, *_, crashed, stopped = json.loads(done.stdout)
    assert (first["count"], first["metrics"]["loss"]) == (3, {"mean": 0.25, "std": 0, "count": 2})
    assert first["unfinished"] == [sweep.sigs[0.1, 2]] and sweep.sigs[0.1, 2] in done.stderr
    assert crashed["diverged"] == {"loss": [sweep.sigs[2.0, 1]]}
    assert stopped["metrics"]["loss"] == {"mean": None, "std": None, "count": 0}


@slow
def test_every_format_marks_an_unfinished_or_diverged_value_whatever_the_columns(sweep):
    def printed(*flags):
        asked = ("--sort", "acc", "--best", "--columns", "lr")
        return sweep.project.xp("ls", *asked, *flags).stdout.splitlines()

    table = printed()
    assert table[1].split() == [sweep.sigs[0.3, 0], "0.3", "0.9375*", "STOPPED"]
    assert table[2].split()[2] == "0.875" and "0.9688 (diverged)" in table[10]
    assert table[1].index("5*") == table[2].index("5 ", 10)  # The numbers still line up.
    assert table[12] == "* from an unfinished XP"
    markdown = printed("--markdown")
    assert "| 0.9375 (unfinished) |" in markdown[2] and "| 0.875 |" in markdown[3]
    rows = [list(row.values())[2:] for row in csv.DictReader(printed("--csv"))]
    assert (rows[0], rows[9]) == (["0.9375", "STOPPED", ""], ["0.96875", "COMPLETED", "diverged"])
    latex = "\n".join(printed("--latex"))
    assert r"$0.9375$\rlap{$^{\dagger}$}" in latex and "$0.8750$ " in latex
    assert r"$^{\dagger}$ From an unfinished run." in latex and "a run that diverged." in latex
    rows = json.loads(printed("--json")[0])
    assert [(row["unfinished"], row["columns"]["acc:max"]) for row in rows[:2]] == [
        (True, 0.9375), (False, 0.875),
    ]  # fmt: skip
    assert (rows[0]["diverged"], rows[9]["diverged"]) == ([], ["loss", "acc", "foo"])


@slow
def test_plots_average_completed_seeds_and_name_unfinished_xps(sweep):
    asked = ("plot", "--mean_over", "seed", "--sort", "acc", "--best", "-m", "loss")
    first, *_, stopped = sweep.project.json(*asked)
    assert first["values"] == [0.9, 0.1875, 0.25] and (first["count"][0], first["size"]) == (2, 3)
    assert (stopped["values"], stopped["unfinished"]) == ([], [sweep.sigs[0.3, 0]])
    assert [line[3:] for line in sweep.project.xp(*asked).stdout.splitlines()[-5:]] == [
        "lr=0.1 (2 of 3)", "lr=0.2 (2 of 3)", "lr=1.0 (1 of 2, 1 diverged)",
        "lr=2.0 (1 of 2, 1 diverged)", "lr=0.3 (0 of 1)",
    ]  # fmt: skip
    curves = sweep.project.json("plot", "--sort", "acc", "--best", "--top", "2", "-o", "two.svg")
    assert [(sweep.names[one["sig"]], one["unfinished"]) for one in curves] == [
        ((0.3, 0), True), ((0.1, 1), False),
    ]  # fmt: skip
    drawing = (sweep.project.root / "two.svg").read_text()
    assert drawing.count("(unfinished") == 1 and "lr=0.3 (unfinished: STOPPED)" in drawing
    assert "stroke-dasharray" in drawing


@slow
def test_diff_marks_the_values_of_an_unfinished_xp(sweep):
    lines = sweep.project.xp("diff", sweep.sigs[0.1, 0], sweep.sigs[0.3, 0]).stdout.splitlines()
    assert ["loss", "0.25", "0.0625*", "-0.1875*"] in [line.split() for line in lines]
    assert "* from an unfinished XP" in lines


def test_frames_give_the_state_of_an_unfinished_xp(sweep):
    steps = dora_like.histories(metrics="loss", dir=sweep.project.outputs)
    assert steps[steps.state == "STOPPED"].loss.tolist() == [0.7, 0.0625]
    assert dora_like.results(dir=sweep.project.outputs).state[sweep.sigs[0.3, 0]] == "STOPPED"


def test_a_grid_shows_the_state_that_its_explorer_left_out_if_an_xp_is_unfinished(sweep):
    class Bare(dora_like.Explorer):
        def get_grid_meta(self):
            return [tt.leaf("sig")]

    flock = {sweep.names[entry.sig]: entry.sheep for entry in sweep.entries}
    assert "COMPLETED" not in View(Bare(print)).text([flock[0.1, 0]])
    text = View(Bare(print)).text([flock[0.1, 0], flock[0.3, 0]])
    assert any("STOPPED" in line and "0.0625" in line for line in text.splitlines())
