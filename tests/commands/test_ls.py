import csv
import io
import json
import shutil
import sys
import time

import pytest
from bench.results import add_history, add_job
from sweeps import HOSTILE, add, add_dora_folder, small_sweep

import dora_like
from dora_like.registry import ended_cache, records
from dora_like.registry.attempts import Outcome
from dora_like.report import entries
from dora_like.report.query import Query


@pytest.fixture
def sweep(project):
    project.registry, sigs = small_sweep(project)
    return sigs


def listed(project, sweep, *args):
    names = {sig: name for name, sig in sweep.items()}
    return [names[row["sig"]] for row in project.json("ls", "g", *args)]


def test_table_shows_only_arguments_that_vary_with_defaults_filled_in(project, sweep):
    lines = project.xp("ls", "g").stdout.splitlines()
    assert lines[0].split() == ["sig", "state", "seed", "lr", "valid.loss", "rows", "gpu_hours"]
    assert lines[1].split() == [sweep["base"], "COMPLETED", "0", "0.1", "0.4", "3", "4"]
    assert lines[-2] == f"FAILED {sweep['failed']}: ValueError: bad shape"
    assert lines[-1].endswith("14 GPU-hours, 29% of them in failed attempts.")


def test_sort_takes_the_last_or_the_best_value_and_puts_gaps_last(project, sweep):
    def order(*flags):
        return " ".join(listed(project, sweep, "--sort", "valid.loss", *flags))

    assert order() == "base base1 overfit diverged failed"
    assert order("--reverse") == "overfit base1 base diverged failed"
    assert order("--best", "--top", "2") == "overfit base"
    assert listed(project, sweep, "-s", "valid.loss:max", "--reverse")[-2:] == [
        "diverged",
        "failed",
    ]


@pytest.mark.parametrize(
    ("filters", "expected"),
    [
        (["lr<1e-1"], "overfit diverged"),
        (["lr = 0.1", "seed!=0"], "base1"),
        (["state=failed,timeout"], "failed"),
        (["valid.loss<=0.6"], "base base1"),
        (["valid.loss:min<0.2"], "overfit"),
        (["valid.loss=nan"], "diverged"),
        (["reason~BAD", "optim.name=adam"], "failed"),
        (["attempts>1"], "base failed"),
        (["text=__import__('os').abort()"], ""),
    ],
)
def test_where_filters_on_config_metrics_and_state(project, sweep, filters, expected):
    found = Query(filters).run(entries.load(project.registry, ["g"]))
    assert [entry.sig for entry in found.shown] == [sweep[name] for name in expected.split()]


@pytest.mark.parametrize(
    ("args", "code", "said"),
    [
        (["--sort", "valid.los"], 1, "Did you mean valid.loss?"),
        (["--where", "optim.nme=sgd"], 1, "Did you mean optim.name?"),
        (["--columns", "loss"], 1, "Did you mean valid.loss?"),
        (["--where", "state=faild"], 2, "Did you mean FAILED?"),
        (["--where", "lr<1 or 1"], 2, "needs a number"),
        (["--sort", "loss", "--best"], 1, "Did you mean valid.loss?"),
        (["--where", "lr=>0.1"], 2, "write >= and not =>"),
        (["--where", "lr"], 2, "cannot read the filter"),
        (["--mean_over", "valid.loss"], 2, "takes arguments"),
        (["gg"], 1, "Did you mean g?"),
    ],
)
def test_a_bad_query_gets_one_line(project, sweep, args, code, said):
    done = project.xp("ls", *args, code=code)
    assert said in done.stderr and done.stderr.count("\n") == 1 and not done.stdout


def test_mean_over_gives_mean_deviation_and_count(project, sweep):
    args = ("ls", "--mean_over", "seed", "--sort", "valid.loss")
    rows = project.json(*args)
    assert [(row["arguments"]["lr"], row["count"]) for row in rows] == [(0.1, 2), (0.01, 2), (5, 1)]
    assert [row["metrics"]["valid.loss"] for row in rows] == [
        {"mean": 0.5, "std": pytest.approx(0.02**0.5), "count": 2},
        {"mean": 0.7, "std": None, "count": 1},
        {"mean": None, "std": None, "count": 0},
    ]
    table = project.xp(*args).stdout
    assert "0.5 ± 0.1414" in table and "0.7 (1 of 2, 1 diverged)" in table
    header = project.xp(*args, "--csv").stdout.splitlines()[0]
    assert header == "lr,count,valid.loss.mean,valid.loss.std,valid.loss.count,valid.loss.remark"


def test_grids_are_listed_with_their_gpu_hours(project, sweep):
    add(project.registry, lr=7)
    grid, rest = project.json("ls", "--grids")
    assert (grid["grid"], grid["states"]) == ("g", {"COMPLETED": 4, "FAILED": 1})
    assert (grid["gpu_hours"], grid["failed_share"]) == pytest.approx((14, 4 / 14))
    assert (rest["grid"], rest["xps"]) == (None, 1)


def test_hostile_text_stays_text(project, sweep):
    sig = add(project.registry, [-1.5], text=HOSTILE)
    args = ("ls", sig, "--columns", "text,valid.loss")
    assert "\x1b" not in project.xp(*args).stdout
    _, row = csv.reader(io.StringIO(project.xp(*args, "--csv").stdout))
    assert row[1].startswith("'=1+1|") and row[2] == "-1.5"
    _, _, line = project.xp(*args, "--markdown").stdout.splitlines()
    assert r"=1+1\|\</script\>\<img" in line and r"\*a\*" in line
    assert project.json(*args)[0]["columns"]["text"] == HOSTILE


def test_damaged_and_dora_folders_leave_gaps(project, sweep):
    xps = project.outputs / "xps"
    (xps / sweep["overfit"] / ".xp/record.json").write_text("{")
    (xps / sweep["base"] / ".xp/config.json").write_text("")
    [log] = (xps / sweep["base1"]).glob(".xp/history.*")
    log.write_text('oops\n{"valid": {"loss": 0.6}}\n')
    add_dora_folder(project.registry, "abcd1234", ["--lr", "0.3", "--seed=4"], [0.2])
    done = project.xp("ls", "--json", "--sort", "valid.loss")
    rows = {row["sig"]: row for row in json.loads(done.stdout)}
    assert next(iter(rows)) == "abcd1234" and len(rows) == 6
    assert rows["abcd1234"]["arguments"] == {"lr": 0.3, "seed": 4}
    assert rows[sweep["overfit"]]["arguments"]["lr"] == 0.01
    assert rows[sweep["base"]]["arguments"] == {"lr": None, "seed": None}
    assert done.stderr.count("warning: ") == 3


def test_forks_show_the_default_that_tells_them_apart(project, sweep):
    values = records.read_config(project.registry, sweep["base"]).values | {"optim.name": "sgd"}
    fork, config = sweep["base"] + "ab", records.Config([], [], values, {})
    records.create_folder(
        project.registry, fork, records.Record([], [], {}, "", ""), config.encode()
    )
    rows = project.json("ls", sweep["base"], fork)
    assert [row["arguments"] for row in rows] == [{"optim.name": "adam"}, {"optim.name": "sgd"}]


def test_the_cache_is_used_and_never_stale(project, sweep, monkeypatch):
    registry, later = project.registry, time.time() + 60
    monkeypatch.setattr(entries, "_WORTH_A_CACHE", 1)
    monkeypatch.setattr(ended_cache.time, "time", lambda: later)

    def rows():
        found = entries.load(registry, ["g"])
        return [
            (e.sheep.status, e.sheep.gpu_hours, e.delta, repr(e.last), e.problem) for e in found
        ]

    def uncached():
        return [entry.sig for entry in entries.load(registry, ["g"]) if entry.sheep.job]

    before = rows()
    assert rows() == before and uncached() == []
    add_history(registry, sweep["base"], ['{"valid": {"loss": 0.123}}'])
    (project.outputs / "xps" / sweep["base1"] / ".xp/record.json").write_text("{")
    shutil.rmtree(registry.own_file(sweep["failed"], "attempts"))
    add_job(registry, {sweep["failed"]: [Outcome("completed")]})
    after = rows()
    assert [old == new for old, new in zip(before, after, strict=True)] == [0, 0, 1, 1, 0]
    for damage in ("{", '{"format": 1, "rows": 3}'):
        (project.outputs / "cache" / ended_cache.NAME).write_text(damage)
        assert rows() == after


def test_diff_shows_config_and_metrics(project, sweep):
    found = project.json("diff", sweep["base"], sweep["overfit"][:6])
    assert found["config"] == {"lr": {"a": 0.1, "b": 0.01}} and found["code"] is None
    assert found["metrics"] == {"valid.loss": {"a": 0.4, "b": 0.7}}
    lines = project.xp("diff", sweep["base"], sweep["overfit"]).stdout.splitlines()
    assert ["valid.loss", "0.4", "0.7", "+0.3"] in [line.split() for line in lines]


def test_frames_hold_results_and_histories(project, sweep, monkeypatch):
    frame = dora_like.results("g", where="lr<1", columns="valid.loss:min", dir=project.outputs)
    assert frame["valid.loss"].idxmin() == sweep["base"] and len(frame) == 4
    assert frame.loc[sweep["overfit"], ["lr", "valid.loss:min"]].tolist() == [0.01, 0.1]
    steps = dora_like.histories("g", metrics="valid.loss", dir=project.outputs)
    assert list(steps.columns) == ["sig", "step", "seed", "lr", "valid.loss"]
    assert steps[steps.sig == sweep["base1"]].to_numpy()[:, 1:].tolist() == [
        [1, 1, 0.1, 0.9],
        [2, 1, 0.1, 0.6],
    ]
    assert dora_like.results(where="lr>9", dir=project.outputs).empty
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(dora_like.XPError, match="dora_like's `pandas` extra"):
        dora_like.results(dir=project.outputs)


def test_results_finds_the_project_from_a_subfolder(project, sweep):
    code = "import dora_like; print(*dora_like.results('g').index)"
    done = project.run(sys.executable, "-c", code, cwd="outputs")
    assert done.stdout.split() == list(sweep.values())


@pytest.mark.slow
def test_grid_sorts_on_the_best_value_too(project):
    project.train().grid("launcher(lr=1); launcher(lr=2)")
    first, second = (row["sig"] for row in project.finish())
    [log] = project.outputs.glob(f"xps/{second}/.xp/history.*")
    log.write_text('{"train": {"loss": 0}}\n{"train": {"loss": 9}}\n')
    assert project.submit("--sort", "train.loss")[0]["sig"] == first
    assert project.submit("--sort", "train.loss", "--best")[0]["sig"] == second


def test_bash_completes_commands_flags_grids_and_signatures(project):
    project.train().grid("launcher()", name="mygrid")
    [row] = project.submit("--dry_run", "--init", name="mygrid")
    project.grid("launcher()", name="mynew")
    project.write("grids/my$(touch owned).py", "")
    script = """
        eval "$(xp completion bash)"
        [[ $(complete -p xp) =~ -F\\ ([^ ]+) ]] && completer=${BASH_REMATCH[1]}
        for line; do
          read -ra COMP_WORDS <<<"$line"; COMP_CWORD=$((${#COMP_WORDS[@]} - 1))
          $completer; echo "${COMPREPLY[*]}"
        done
    """
    start = row["sig"][:3]
    expected = {
        "xp do": "doctor",
        "xp ls --mea": "--mean_over",
        "xp grid my": "mygrid mynew",
        "xp report my": "mygrid",
        f"xp info --sig {start}": row["sig"],
        f"xp rm mygrid {start}": row["sig"],
        "xp grid mygrid --on_drift f": "fork",
    }
    done = project.run("bash", "-c", script, "bash", *expected)
    assert done.stdout.splitlines() == list(expected.values())
    assert not (project.root / "owned").exists()
