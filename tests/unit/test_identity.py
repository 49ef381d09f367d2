"""A signature always means one config. Each edit writes a real module and imports it."""

import argparse
import importlib.util
import json
import pickle
import shutil
import sys
import tempfile
from pathlib import Path

import pytest
from harness import examples
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, rule

from dora_like import XPError, argparse_main
from dora_like.identity.lookup import Drift
from dora_like.identity.signature import signature
from dora_like.registry import records
from dora_like.runtime.xp import read_xp

EMPTY = "97d170e1"
PROGRAM = """
import argparse, os
from dora_like import argparse_main, get_xp

parser = argparse.ArgumentParser()
for key, default in {defaults}.items():
    parser.add_argument("--" + key, type=int, default=default)
parser.add_argument("--device", default=os.environ.get("DEVICE", "cpu"))
parser.add_argument("--log", default="")

@argparse_main(parser, dir={dir!r}, exclude=["log"])
def main():
    (get_xp().folder / "work").touch()
    return vars(get_xp().cfg)
"""


def load(path):
    module = importlib.util.module_from_spec(importlib.util.spec_from_file_location("edited", path))
    sys.modules["edited"] = module
    exec(path.read_text(), vars(module))
    return module.main


def program(folder, **defaults):
    path = Path(folder) / "edited.py"
    path.write_text(PROGRAM.format(defaults=defaults, dir=f"{folder}/out"))
    return load(path)


def grid(main, *argvs, **options):
    lookup = main.lookup(**options)
    xps = [lookup.find(argv.split()) for argv in argvs]
    lookup.commit()
    return xps, lookup


def one(main, argv="", **options):
    return grid(main, argv, **options)[0][0]


def on_disk(folder):
    return {p: p.read_bytes() for p in (Path(folder) / "out").rglob("*") if p.is_file()}


def test_drift_shows_both_values_and_changes_nothing(tmp_path):
    one(program(tmp_path, a=1))
    before = on_disk(tmp_path)
    with pytest.raises(Drift, match=rf"a: 1 -> 2  \({EMPTY}\)"):
        grid(program(tmp_path, a=2), "--a=7", "--log=x")
    assert on_disk(tmp_path) == before


@pytest.mark.parametrize(
    ("choice", "a", "digits"), [("keep", 1, 8), ("accept", 2, 8), ("fork", 2, 12)]
)
def test_a_choice_is_remembered_for_those_values_only(tmp_path, choice, a, digits):
    one(program(tmp_path, a=1))
    main = program(tmp_path, a=2)
    sig = one(main, on_drift=choice).sig
    xp = one(main)
    assert (xp.sig, sig[:8], len(sig), main.run_xp(xp)["a"]) == (sig, EMPTY, digits, a)
    assert main.run_job(main.dora, sig, [])["a"] == a
    with pytest.raises(Drift, match=f"a: {a} -> 3"):
        one(program(tmp_path, a=3))


@pytest.mark.parametrize("index", [None, "", "[]", '{"format": 1, "twins": {"a": 3}}'])
def test_a_twin_is_found_whatever_became_of_the_index(tmp_path, index):
    sig = one(program(tmp_path, a=1), "--a=2").sig
    path = tmp_path / "out/cache/twins.json"
    path.unlink() if index is None else path.write_text(index)
    main = program(tmp_path, a=2)
    assert one(main, "--a=2").sig == one(main).sig == sig != EMPTY


def test_a_named_value_forks_and_is_never_drift(tmp_path, capsys):
    one(program(tmp_path, a=1))
    xp = one(program(tmp_path, a=2), "--a=2")
    assert (xp.sig[:8], len(xp.sig), xp.cfg.a) == (EMPTY, 12, 2)
    assert "longer signature" in capsys.readouterr().err


def test_a_hash_collision_forks(tmp_path):
    seen, n = {}, 1
    while seen.setdefault(signature([("a", n)]), n) == n:
        n += 1
    first = seen[signature([("a", n)])]
    main = program(tmp_path, a=0)
    xps, _ = grid(main, f"--a={first}", f"--a={n}")
    assert xps[1].sig[:8] == xps[0].sig != xps[1].sig
    assert main.get_xp([f"--a={n}"]).sig == xps[1].sig


def test_a_grids_last_run_shows_drift_under_another_signature(tmp_path):
    one(program(tmp_path, a=1, b=1), "--a=2")
    _, lookup = grid(program(tmp_path, a=2, b=1), "--a=2")
    with pytest.raises(Drift, match="b: 1 -> 5"):
        one(program(tmp_path, a=2, b=5), "--a=2", previous=lookup.found)


def test_an_excluded_flag_whose_action_sets_another_key_keeps_its_own_xp(tmp_path):
    class Quick(argparse.Action):
        def __call__(self, parser, namespace, *_):
            namespace.epochs = 1

    parser = argparse.ArgumentParser()
    parser.add_argument("--debug", nargs=0, action=Quick)
    parser.add_argument("--epochs", type=int, default=9)
    main = argparse_main(parser, dir=tmp_path, exclude=["debug"])(lambda: None)
    first, lookup = grid(main, "", "--debug")
    again, _ = grid(main, "", "--debug", previous=lookup.found)
    assert [xp.sig for xp in again] == [xp.sig for xp in first] == [EMPTY, "b02fe36b"]


@pytest.mark.parametrize(("keys", "news"), [({"a": 1, "b": 1}, "gained b"), ({}, "lost a")])
def test_added_and_removed_keys_are_reported_once(tmp_path, capsys, keys, news):
    one(program(tmp_path, a=1))
    main = program(tmp_path, **keys)
    assert one(main).sig == EMPTY
    assert news in capsys.readouterr().err
    one(main)
    assert capsys.readouterr().err == ""
    with pytest.raises(Drift, match="a: 1 -> 2"):
        one(program(tmp_path, a=2, b=1))


def test_a_default_may_differ_between_machines(tmp_path, monkeypatch):
    one(program(tmp_path, a=1))
    monkeypatch.setenv("DEVICE", "cuda")
    edited = program(tmp_path, a=1, b=1)
    with pytest.raises(XPError, match=r"(?s)device.*exclude"):
        edited.run_job(edited.dora, EMPTY, [])
    for main in (program(tmp_path, a=1), edited):  # The first notes the key.
        assert main.run_job(main.dora, EMPTY, [])["device"] == "cuda"


def test_a_default_that_is_a_secret_variable_is_never_recorded_and_no_drift(tmp_path, monkeypatch):
    for edit, token in enumerate(["hunter2-first", "hunter2-second"]):
        monkeypatch.setenv("HF_TOKEN", token)
        monkeypatch.setenv("DEVICE", token)
        main = program(tmp_path, **{f"key{n}": 1 for n in range(edit)})
        assert main.run_job(main.dora, one(main).sig, [])["device"] == token
        assert main.get_xp_from_sig(EMPTY).cfg.device == token
    assert b"hunter2" not in b"".join(on_disk(tmp_path).values())


@pytest.mark.parametrize("argv", [[], ["fit"]])  # A subcommand's defaults are in the delta.
def test_a_secret_that_an_earlier_release_recorded_is_removed(tmp_path, monkeypatch, argv):
    def registered(secret):
        parser = argparse.ArgumentParser()
        owner = parser.add_subparsers().add_parser("fit") if argv else parser
        owner.add_argument("--api_key", default=secret)
        return one(argparse_main(parser, dir=tmp_path / "out")(lambda: None), *argv).sig

    with monkeypatch.context() as earlier:
        earlier.setattr("dora_like.identity.secrets.Secrets.value", lambda _, key, value: value)
        earlier.setenv("RELEASE", "earlier")
        sig = registered("hunter2-first")
    assert b"hunter2" in b"".join(on_disk(tmp_path).values())
    assert registered("hunter2-first") == registered("hunter2-second") == sig
    assert b"hunter2" not in b"".join(on_disk(tmp_path).values())


def test_a_job_in_its_snapshot_survives_an_accepted_edit(tmp_path):
    saved = program(tmp_path, a=1)
    one(saved)
    one(program(tmp_path, a=2), on_drift="accept")
    assert saved.run_job(saved.dora, EMPTY, [], saved.defaults_digest())["a"] == 2
    with pytest.raises(Drift, match="a: 2 -> 3"):
        one(program(tmp_path, a=3))


def test_naming_the_old_default_does_not_make_an_edit_look_machine_dependent(tmp_path):
    one(program(tmp_path, a=1))
    main = program(tmp_path, a=2)
    assert one(main, "--a=1").sig == EMPTY
    with pytest.raises(Drift, match="a: 1 -> 2"):
        one(main)


def test_an_edit_to_the_module_that_holds_a_default_is_drift(project):
    project.train("""
        from dora_like import argparse_main
        from .options import parser
        main = argparse_main(parser)(lambda: None)
    """)
    project.write("proj/options.py", """
        import argparse
        from .constants import LR
        parser = argparse.ArgumentParser()
        parser.add_argument("--lr", default=LR)
    """)  # fmt: skip
    register = "from proj.train import main; main.init_xp(main.get_xp([]))"
    project.write("proj/constants.py", "LR = 1")
    project.run(sys.executable, "-c", register)
    project.write("proj/constants.py", "LR = 20")
    assert "lr: 1 -> 20" in project.run(sys.executable, "-c", register, code=1).stderr


def test_a_signature_gives_the_recorded_config_and_arguments_that_reproduce_it(tmp_path):
    sig = one(program(tmp_path, a=1, b=1), "--b=2").sig
    main = program(tmp_path, a=5, b=1, c=0)
    xp = main.get_xp_from_sig(Path("grids/g") / sig[:5])
    assert (xp.cfg.a, xp.argv) == (1, ["--b=2", "--a=1"])
    assert main.get_xp(xp.argv).sig == sig


def test_an_xp_stays_readable_after_its_arguments_stop_parsing(tmp_path):
    sig = one(program(tmp_path, a=1), "--a=2").sig
    main = program(tmp_path, b=1)
    xp = main.get_xp_from_sig(sig)
    assert (xp.cfg.a, main.get_name(xp)) == (2, "a=2")


@pytest.mark.parametrize("by_sig", [True, False])
def test_a_dora_folder_gets_its_record_on_first_use(tmp_path, capsys, by_sig):
    main, sig = program(tmp_path, a=1, b=1), signature([("a", 2)])
    folder = tmp_path / "out/xps" / sig
    (folder / ".hydra").mkdir(parents=True)
    (folder / ".argv.json").write_text('["--a", "2"]')
    (folder / ".hydra/config.yaml").write_text("a: 2\nb: 7\n")
    with pytest.raises(records.NoRecord):
        read_xp(main.registry, sig)
    if not by_sig:
        with pytest.raises(Drift, match="b: 7 -> 1"):
            one(main, "--a=2")
    xp = main.get_xp_from_sig(sig) if by_sig else one(main, "--a=2", on_drift="keep")
    assert (xp.sig, xp.cfg.b) == (sig, 7)
    assert read_xp(main.registry, sig).cfg == {"a": 2, "b": 7}


@pytest.mark.parametrize("damage", ["", "{", '{"format": 1}', "[1]"])
def test_a_damaged_record_is_rebuilt_from_its_config_and_still_shows_drift(tmp_path, damage):
    one(program(tmp_path, a=1))
    (tmp_path / "out/xps" / EMPTY / ".xp/record.json").write_text(damage)
    with pytest.raises(Drift):
        one(program(tmp_path, a=2))
    main = program(tmp_path, a=1)
    assert read_xp(main.registry, one(main).sig).cfg["a"] == 1


@pytest.mark.parametrize(("text", "advice"), [("", "delete"), ('{"format": 99}', "Upgrade")])
def test_what_cannot_be_healed_spoils_only_its_own_xp(tmp_path, text, advice):
    main = program(tmp_path, a=1)
    one(main)
    paths = [tmp_path / "out/xps" / EMPTY / ".xp" / name for name in records.IDENTITY_FILES]
    for path in paths:
        path.write_text(text)
    xps, lookup = grid(main, "", "--a=2")
    assert list(lookup.damaged) == [xps[0].sig] == [EMPTY]
    assert advice in lookup.damaged[EMPTY]
    assert [path.read_text() for path in paths] == [text, text]
    with pytest.raises(XPError, match=advice):
        main.run_xp(xps[0])
    assert read_xp(main.registry, xps[1].sig).argv == ["--a=2"]


def test_commit_checks_again_what_another_command_registered(tmp_path):
    main = program(tmp_path, a=1)
    agreeing, rival = main.lookup(), program(tmp_path, a=2).lookup()
    agreeing.find([])
    rival.find([])
    one(main)
    agreeing.commit()
    with pytest.raises(Drift):
        rival.commit()
    assert records.read_config(main.registry, EMPTY).values["a"] == 1


def test_commit_registers_only_the_given_xps(tmp_path):
    main = program(tmp_path, a=1)
    lookup = main.lookup()
    xps = [lookup.find([f"--a={a}"]) for a in (2, 3)]
    assert not (tmp_path / "out").exists()
    lookup.commit(xps[:1])
    assert main.registry.sigs() == [xps[0].sig]


def test_a_shared_entry_opens_only_if_it_matches_its_signature(tmp_path):
    main = program(tmp_path, a=1)
    main.dora.shared = tmp_path / "shared"
    sig = one(main, "--a=2").sig
    main.dora.dir = tmp_path / "colleague"
    assert main.get_xp_from_sig(sig[:6]).cfg.a == 2
    (tmp_path / "shared/xps" / sig / ".argv.json").write_text('["--a=3"]')
    with pytest.raises(XPError, match="does not match its signature"):
        main.get_xp_from_sig(sig)


def test_main_and_its_xps_can_be_pickled(tmp_path):
    main = program(tmp_path, a=1)
    assert pickle.loads(pickle.dumps(main)) is main
    assert pickle.loads(pickle.dumps(main.get_xp(["--a=2"]))).cfg.a == 2


KEYS, VALUES = st.sampled_from("ab"), st.integers(0, 2)


class Edits(RuleBasedStateMachine):
    """No folder is ever run with two values of one key, unless the user accepted that."""

    def __init__(self):
        super().__init__()
        self.folder = tempfile.mkdtemp()
        self.defaults, self.previous, self.ran, self.queued = {"a": 0}, {}, {}, []
        self.main = program(self.folder, **self.defaults)

    def teardown(self):
        shutil.rmtree(self.folder)

    def edit_add_or_remove_a_default(self, key, value):
        self.defaults = {k: v for k, v in {**self.defaults, key: value}.items() if v is not None}
        self.main = program(self.folder, **self.defaults)

    @rule(
        edit=st.none() | st.tuples(KEYS, st.sampled_from([0, 1, 2, None])),
        asked=st.lists(st.dictionaries(KEYS, VALUES, max_size=2), min_size=1, max_size=3),
        on_drift=st.sampled_from([None, "keep", "accept", "fork"]),
        in_grid=st.booleans(),
    )
    def run_grid(self, edit, asked, on_drift, in_grid):
        if edit:
            self.edit_add_or_remove_a_default(*edit)
        asked = [{k: v for k, v in each.items() if k in self.defaults} for each in asked]
        argvs = [" ".join(self.main.value_to_argv(each)) for each in asked]
        previous, before = self.previous if in_grid else None, on_disk(self.folder)
        try:
            xps, lookup = grid(self.main, *argvs, on_drift=on_drift, previous=previous)
        except Drift:
            assert on_drift is None and on_disk(self.folder) == before
            return
        self.previous = lookup.found if in_grid else self.previous
        for each, xp in zip(asked, xps, strict=True):
            if on_drift == "accept":
                self.ran.pop(xp.sig, None)
                self.queued.append(xp)
                continue
            config = self.main.run_xp(xp)
            assert each.items() <= config.items()
            self.check(xp.sig, config)
            self.queued.append(xp)
        if on_drift != "accept":
            again, _ = grid(self.main, *argvs, previous=lookup.found)
            assert [xp.sig for xp in again] == [xp.sig for xp in xps]

    @rule(key=KEYS, value=VALUES)
    def start_queued_jobs(self, key, value):
        self.edit_add_or_remove_a_default(key, value)
        while self.queued:
            xp = self.queued.pop()
            try:
                config = self.main.run_job(self.main.dora, xp.sig, xp.argv)
            except XPError as error:
                assert "did not start" in str(error) or "has no argument" in str(error)
            else:
                self.check(xp.sig, config)

    def check(self, sig, config):
        ran = self.ran.setdefault(sig, {})
        assert config == {k: ran.setdefault(k, v) for k, v in config.items()}, json.dumps(ran)


TestEdits = Edits.TestCase
TestEdits.settings = settings(max_examples=examples(100), stateful_step_count=25)
TestEdits.pytestmark = [pytest.mark.slow]
