"""Staleness, conflicts and acceptance, over records of files that the tests name."""

import itertools
import json
import os
import tempfile
from pathlib import Path

import pytest
from harness import examples
from hypothesis import given, settings
from hypothesis import strategies as st

from dora_like.conf import DoraConfig
from dora_like.registry import records, used
from dora_like.registry.attempts import Attempt, Outcome, Start
from dora_like.registry.store import Registry
from dora_like.runtime.xp import XP, Origin
from dora_like.versions import contents
from dora_like.versions.comparing import harmless, kept_work
from dora_like.versions.comparing.accepting import EntryPoints, accept
from dora_like.versions.comparing.staleness import Versions


class Lab:
    """A project whose runs say which files they used."""

    def __init__(self, root):
        self.root, self.runs = Path(root), {}
        self.registry = Registry(DoraConfig(dir=self.root / "outputs"))
        os.makedirs(self.registry.xps)

    def write(self, name, text):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).write_text(text)

    def edit(self, name, old, new):
        text = (self.root / name).read_text()
        assert old in text
        self.write(name, text.replace(old, new))

    def run(self, *names, argv=(), hydra=(), sig=None, **fields):
        """Record an attempt, of a new run unless `sig` is given."""
        names = [*names, *dict(hydra)]
        record = used.Used(hydra=list(hydra), **fields)
        for name in names:
            record.files[name] = contents.fingerprint(self.registry, self.root, name)
            contents.keep_text(self.registry, str(self.root / name), record.files[name])
        record.inputs = [name for name in names if name.endswith((".txt", ".json"))]
        sig = sig or f"{len(self.runs):08x}"
        xp = XP(self.registry.dora, sig, list(argv), [])
        xp.origin = Origin("", "train:main")
        self.runs.setdefault(sig, (["1.0"], xp))[0].append(used.store(self.registry.dir, record))
        return sig

    def look(self, *sigs, root=...):
        versions = Versions(self.registry, self.root if root is ... else root)
        return versions, [versions.of(sig, *self.runs[sig]) for sig in sigs]

    def changed(self, sig, **options):
        edits = self.look(sig, **options)[1][0].changed
        return [f"{edit.name} {edit.detail}".strip() for edit in edits]

    def name(self, sig):
        return self.look(sig)[1][0].name

    def labels(self, *sigs):
        versions, runs = self.look(*sigs)
        return versions.labels(runs)

    def accept(self, *sigs):
        accept(self.look(*sigs)[1], self.root, lambda xp: EntryPoints(["train"]))


@pytest.fixture
def lab(tmp_path):
    lab = Lab(tmp_path / "project")
    lab.write("train.py", "import model\n@argparse_main(parser)\ndef main(): model.loss()\n")
    lab.write("model.py", "def loss(): return 1\n")
    return lab


NEW = "def cosine(): pass\n"
SUBCLASS = "class Big(Net): pass\n"


@pytest.mark.parametrize(
    ("train", "model", "added", "argv", "is_stale"),
    [
        ("", "", NEW, [], False),
        ("# cosine\n'cosine'\nf(cosine=1)", "", NEW, [], False),
        ("", "", NEW + "def other(): cosine()\n", [], False),
        ("args = vars(parse()); getattr(model, name)", "globals()[name]", NEW, [], False),
        ("", "", NEW, ["schedule=cosine"], True),
        ("", "", NEW, ["s._target_=model.cosine"], True),
        ("getattr(model, 'cosine', None)", "", NEW, [], True),
        ("getattr(model, f'cos{kind}', None)", "", NEW, [], True),
        ("from math import *\nfrom model import *\ncosine()", "", NEW, [], True),
        ("", "from scipy import cosine", NEW, [], True),
        ("", "x = sum([])", "def sum(x): pass\n", [], True),
        ("import model as m\nALL = inspect.getmembers(m)", "", NEW, [], True),
        ("", "def every(): return globals().values()", NEW, [], True),
        ("", "class Net(nn.Module): pass", SUBCLASS, [], False),
        ("", "class Net:\n def __init_subclass__(cls): ALL.append(cls)", SUBCLASS, [], True),
        ("", "class Other:\n def __init_subclass__(cls): pass", SUBCLASS, [], False),
        ("model.Net.__subclasses__()", "from torch import Net", SUBCLASS, [], True),
    ],
)
def test_a_new_definition_counts_only_if_something_may_find_it(
    lab, train, model, added, argv, is_stale
):
    lab.write("train.py", train)
    lab.write("model.py", model)
    before = lab.run("train.py", "model.py", argv=argv)
    lab.write("model.py", f"{model}\n{added}")
    assert bool(lab.changed(before)) == is_stale
    after = lab.run("train.py", "model.py", argv=argv)
    assert len(set(lab.labels(before, after))) == 1 + is_stale


def test_a_constant_of_our_settings_counts_only_if_the_code_uses_it_too(lab):
    lab.write(
        "train.py", "GPUS = 1\n@argparse_main(p, slurm=SlurmConfig(gpus=GPUS))\ndef main(): 0"
    )
    alone = lab.run("train.py", "model.py")
    lab.write("data.py", "from train import GPUS")
    shared = lab.run("train.py", "data.py")
    lab.edit("train.py", "GPUS = 1", "GPUS = 8")
    assert (lab.changed(alone), lab.changed(shared)) == ([], ["train.py GPUS"])


def test_each_kind_of_change_is_said_and_a_revert_clears_it(lab):
    lab.write("exp.json", '{"optim": {"lr": 1}, "n": 2}')
    lab.write("data.txt", "1\n")
    sig = lab.run("train.py", "model.py", "exp.json", "data.txt")
    name = lab.name(sig)
    for path, text, said in [
        ("model.py", "def loss(): return 2", ["model.py loss"]),
        ("model.py", "def loss(:", ["model.py does not parse"]),
        ("model.py", "def loss():  # One.\n\treturn 1", []),
        ("exp.json", json.dumps({"optim": {"lr": 1}, "n": 2}, indent=2), []),
        ("exp.json", '{"optim": {"lr": 1.5}, "n": 2}', ["exp.json optim.lr"]),
        ("exp.json", '{"n": 2, "optim": {"lr": 1}}', ["exp.json"]),
        ("data.txt", "2\n", ["data.txt"]),
        ("data.txt", None, ["data.txt deleted"]),
    ]:
        original = (lab.root / path).read_text()
        lab.write(path, text) if text else (lab.root / path).unlink()
        assert lab.changed(sig) == said
        other = lab.run("train.py", "model.py", "exp.json", "data.txt")
        assert (lab.name(other) == name) == (not said)
        lab.write(path, original)
        assert lab.changed(sig) == [] and lab.name(sig) == name


CONFIG = """\
defaults: [base, _self_, {optim: adam}, {slurm: small}]
lr: 1e-3
seed: 0
workers: 2
gpus: 1
devices: ${gpus}
batch: ${mul:${.devices},32}
log: {every: 10}
steps: {crop: {size: 1}, flip: {p: 1}}
slurm: {time: 60}
dora: {exclude: [workers, gpus, devices, log.*, optim.verbose]}
hydra: {job: {name: a, env_set: {A: 1}}}
"""
LAYERS = [("conf/base.yaml", ""), ("conf/config.yaml", ""), ("conf/optim/adam.yaml", "optim")]


@pytest.mark.parametrize(
    ("name", "old", "new", "argv", "keys"),
    [
        ("config", "lr: 1e-3", "# Tuned.\nlr: 0.001", [], []),
        ("config", "lr: 1e-3\nseed: 0", "seed: 0\nlr: 1e-3", [], []),
        ("config", "lr: 1e-3", "lr: 1e-2", [], ["lr"]),
        ("config", "lr: 1e-3", "lr: 1e-2", ["lr=1e-3"], []),
        ("config", "seed: 0", "seed: 0\ndropout: 0", [], ["dropout"]),
        ("config", "workers: 2", "workers: 8", [], []),
        ("config", "every: 10", "every: 1, new: 2", [], []),
        ("config", "time: 60", "time: 90", [], []),
        ("config", "name: a", "name: b", [], []),
        ("config", "A: 1", "A: 2", [], ["hydra.job.env_set.A"]),
        ("config", "dora: {exclude: [", "tag: a\ndora: {exclude: [tag, ", [], []),
        ("config", "gpus: 1", "gpus: 2", [], ["gpus"]),
        ("config", "gpus: 1", "gpus: 2", ["gpus=4"], []),
        ("config", "size: 1", "size: 2", ["steps={flip:{p:0}}"], ["steps.crop.size"]),
        ("config", "crop: {size: 1}, flip: {p: 1}", "flip: {p: 1}, crop: {size: 1}", [], ["steps"]),
        ("config", "optim: adam", "optim: sgd", [], ["optim"]),
        ("config", "optim: adam", "optim: sgd", ["optim=adam"], []),
        ("config", "slurm: small", "slurm: large", [], []),
        ("config", "base, _self_", "_self_, base", [], ["defaults"]),
        ("config", "seed: 0", "seed: [", [], ["does not parse"]),
        ("base", "seed: 5", "seed: 6", [], []),
        ("base", "depth: 2", "depth: 3", [], ["depth"]),
        ("optim/adam", "verbose: 0", "verbose: 1", [], []),
        ("optim/adam", "beta: 0.9", "beta: 0.8", ["optim=adam"], ["optim.beta"]),
        ("optim/adam", "beta: 0.9", "beta: 0.8", ["optim.beta=0.5"], []),
        ("exp/big", "exp: 1", "exp: 2", ["+exp=big"], ["exp"]),
        ("optim/adam", "beta:", "# @package _global_\nbeta:", [], ["@package"]),
    ],
)
def test_an_edit_of_hydras_files_counts_if_it_reaches_the_config(lab, name, old, new, argv, keys):
    lab.write("conf/config.yaml", CONFIG)
    lab.write("conf/base.yaml", "seed: 5\ndepth: 2\n")
    lab.write("conf/optim/adam.yaml", "beta: 0.9\nverbose: 0\n")
    lab.write("conf/exp/big.yaml", "# @package _global_\nexp: 1\n")
    sig = lab.run("train.py", argv=argv, hydra=[*LAYERS, ("conf/exp/big.yaml", "")])
    config = records.Config(argv, [], {"batch": "${mul:${.devices},32}"}, {}, {"optim": "adam"})
    Path(lab.registry.own_file(sig, "")).mkdir(parents=True)
    Path(lab.registry.own_file(sig, "config.json")).write_bytes(config.encode())
    lab.edit(f"conf/{name}.yaml", old, new)
    assert lab.changed(sig) == [f"conf/{name}.yaml {key}" for key in keys]


def test_what_cannot_be_seen_has_not_changed_and_still_keeps_runs_apart(lab, tmp_path):
    site, on_a_node = tmp_path / "site-packages", tmp_path / "node"
    (site / "bleu-1.5.dist-info").mkdir(parents=True)
    on_a_node.mkdir()
    (on_a_node / "a.txt").write_text("1")
    (lab.root / "data").symlink_to(on_a_node)
    old, new = (
        lab.run(
            "train.py", "data/a.txt", str(on_a_node / "a.txt"),
            packages={"bleu": version}, places={"bleu": str(site)},
        )
        for version in ("1.0", "1.5")
    )  # fmt: skip
    assert (lab.changed(old), lab.changed(new)) == (["bleu 1.0 -> 1.5"], [])
    (site / "bleu-1.5.dist-info").rmdir()
    assert lab.changed(new) == ["bleu 1.5 -> removed"]
    site.rmdir()
    on_a_node.rename(tmp_path / "elsewhere")
    assert lab.changed(old) == lab.changed(new) == []
    assert len(set(lab.labels(old, new))) == 2


def test_todays_project_is_where_the_command_is_typed(lab, tmp_path, monkeypatch):
    sig = lab.run("train.py", "model.py")
    worktree = lab.root / "trees/fix"
    lab.write("trees/fix/.git", "")
    lab.write("trees/fix/train.py", (lab.root / "train.py").read_text())
    lab.write("scripts/train.py", "")
    for folder, said in [
        (lab.root / "scripts", []), (worktree, ["model.py deleted"]), (tmp_path, []),
    ]:  # fmt: skip
        monkeypatch.chdir(folder)
        assert lab.changed(sig, root=None) == said
    lab.edit("model.py", "1", "2")
    assert lab.changed(sig, root=None) == ["model.py loss"]
    (tmp_path / "bare").mkdir()
    lab.registry = Registry(DoraConfig(dir=lab.registry.dir.rename(tmp_path / "bare/outputs")))
    assert lab.changed(sig, root=None) == []
    monkeypatch.chdir(lab.root / "scripts")
    assert lab.changed(sig, root=None) == ["model.py loss"]


@pytest.mark.parametrize(
    ("pattern", "name", "is_match"),
    [
        ("plots.py", "proj/plots.py", True), ("proj/viz/", "proj/viz/a/b.py", True),
        ("./proj/*.py", "proj/a.py", True), ("**/log*.py", "log.py", True),
        ("proj/viz", "proj/vizier.py", False), ("viz/a.py", "proj/viz/a.py", False),
    ],
)  # fmt: skip
def test_harmless_takes_patterns(pattern, name, is_match):
    assert harmless.matches(frozenset([pattern]), name, False) == is_match
    assert harmless.matches(frozenset(["Tensor_Board*"]), "tensor-boardx", True)


def test_harmless_is_read_from_todays_text_and_else_from_the_last_import(lab):
    old = lab.run("train.py", "model.py")
    lab.edit("model.py", "1", "2")
    new, original = lab.run("train.py", "model.py"), (lab.root / "train.py").read_text()

    def is_harmless(text):
        lab.write("train.py", text)
        assert (not lab.changed(old)) == (len(set(lab.labels(old, new))) == 1)
        return not lab.changed(old)

    computed = original.replace("(parser)", "(parser, harmless=mine())")
    assert is_harmless(original.replace("(parser)", "(parser, harmless=['model.py'])"))
    assert is_harmless(f"{original}QUIET = ['mod*']\nmain.dora.harmless = QUIET")
    assert not is_harmless(computed)
    records.store_declarations(lab.registry, "train:main", records.Declarations(harmless=["mod*"]))
    assert is_harmless(computed) and is_harmless(original.replace("(parser)", "(parser, **MINE)"))
    assert not is_harmless(original)


def test_an_acceptance_covers_the_edits_so_far_and_what_they_bring_in(lab):
    sig, other = (lab.run("train.py", "model.py") for _ in "12")
    lab.write("ops.py", "ONE = 1\n")
    lab.write("model.py", refactored := "from ops import ONE\ndef loss(): return ONE\n")
    fresh = lab.run("train.py", "model.py", "ops.py")
    lab.accept(sig)
    assert not lab.changed(sig) and lab.changed(other) and lab.name(sig) == lab.name(fresh)
    assert lab.labels(other, sig, fresh) == [lab.name(other), *[lab.name(fresh)] * 2]
    lab.edit("ops.py", "1", "2")
    assert lab.changed(sig) == ["ops.py ONE"]
    (lab.root / "ops.py").unlink()
    lab.write("model.py", "def loss(): return 1  # As it ran.\n")
    assert not lab.changed(sig) and len(set(lab.labels(other, sig))) == 1
    lab.write("model.py", refactored + "def loss(): return 3")
    lab.run("train.py", "model.py", sig=sig)
    assert lab.changed(sig) == ["model.py loss"] and lab.name(sig).count(" -> ") == 1
    lab.accept(sig)
    assert not lab.changed(sig) and " -> " not in lab.name(sig)
    lab.runs[other][0][0] = "2.0"
    lab.runs[sig] = lab.runs[other]  # It was run again, with the first code.
    assert lab.changed(sig)


def test_a_run_that_was_accepted_while_it_ran_has_one_version(lab):
    sig = lab.run("model.py")
    lab.run("model.py", "train.py", sig=sig)
    ended = lab.runs[sig][0].pop()
    lab.edit("model.py", "1", "2")
    lab.accept(sig)
    lab.runs[sig][0][-1] = ended
    assert not lab.changed(sig) and lab.name(sig) == lab.name(lab.run("model.py", "train.py"))


def test_unknown_runs_are_never_stale_and_stay_apart_until_accepted(lab):
    known = lab.run("train.py", "model.py")
    old, older, queued = (lab.run() for _ in "123")
    lab.runs[old][0][1:] = lab.runs[older][0][1:] = ["unknown"]
    lab.runs[queued][0].clear()
    name = lab.name(known)
    assert lab.labels(old, queued, known, older) == ["unknown", name, name, "unknown"]
    lab.accept(old)
    assert lab.labels(old, known, older) == [name, name, "unknown"]
    lab.edit("model.py", "1", "2")
    assert [lab.changed(sig) for sig in (old, older, queued)] == [["model.py loss"], [], []]


FILES = ("a.py", "b.py", "fold.txt")
PROJECTS = st.fixed_dictionaries({name: st.integers(0, 2) for name in FILES})
ATTEMPTS = st.dictionaries(st.sampled_from(FILES), st.integers(0, 2), min_size=1)


@settings(max_examples=examples(400))
@given(st.lists(st.lists(ATTEMPTS, min_size=1, max_size=2), max_size=6), PROJECTS, st.randoms())
def test_labels_split_exactly_as_far_as_conflicts_demand(runs, today, random):
    with tempfile.TemporaryDirectory() as folder:
        lab, saw = Lab(folder), {}

        def write(values):
            for name, value in values.items():
                lab.write(name, f"X = {value}" + " # Note." * random.randint(0, name != FILES[2]))

        for attempts in runs:
            sig = None
            for values in attempts:
                write(values)
                sig = lab.run(*values, sig=sig)
            saw[sig] = {n: {one[n] for one in attempts if n in one} for n in FILES}
        write(today)
        versions, found = lab.look(*saw)
        labels = dict(zip(saw, versions.labels(found), strict=True))
        shuffled = random.sample(list(saw), len(saw))
        assert lab.labels(*shuffled) == [labels[sig] for sig in shuffled]

        def conflict(one, other):
            return any(
                saw[one][n] and saw[other][n] and saw[one][n] != saw[other][n] for n in FILES
            )

        current = {sig for sig in saw if all(saw[sig][n] <= {today[n]} for n in FILES)}
        assert {run.sig for run in found if not run.is_stale} == current
        assert len({labels[sig] for sig in current}) <= 1
        for one, other in itertools.product(found, repeat=2):
            assert bool(versions.conflicts(one, other)) == conflict(one.sig, other.sig)
        for pair in itertools.combinations_with_replacement(set(labels.values()), 2):
            members = ([sig for sig in saw if labels[sig] == label] for label in pair)
            assert any(conflict(*two) for two in itertools.product(*members)) == (len({*pair}) > 1)


@pytest.mark.parametrize(
    ("attempts", "counted"),
    [
        (["failed"], []),
        (["failed", "completed"], [2]),
        (["failed rows", "completed rows"], [1, 2]),
        (["failed files", "failed", "completed"], [1, 3]),
        (["failed", "completed rows read"], [1, 2]),
        (["killed", "running"], [1, 2]),
        (["completed rows files", "completed"], [1]),
        (["completed", "completed rows"], [2]),
        (["completed files", "completed rows files"], [1, 2]),
        (["completed files", "completed rows files afresh"], [2]),
        (["failed rows files", "completed rows files afresh"], [1, 2]),
        (["completed rows", "completed evaluates files", "completed evaluates rows"], [1, 3]),
    ],
)
def test_a_runs_version_is_that_of_the_attempts_whose_work_is_in_it(attempts, counted):
    made, pushers = [], {n for n, words in enumerate(attempts, 1) if "rows" in words}
    for number, words in enumerate(attempts, 1):
        end = words.split()[0]
        outcome = Outcome(end, left_files="files" in words, started_afresh="afresh" in words)
        outcome.read_earlier_work = "read" in words
        start = Start("host", 1, "", [], {}, evaluates="evaluates" in words)
        made.append(
            Attempt(f"a/{number}", start, None if end in ("killed", "running") else outcome)
        )
    assert [one.number for one in kept_work.counted(made, pushers)] == counted
