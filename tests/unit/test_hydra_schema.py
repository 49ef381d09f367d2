"""What a Hydra program's arguments mean."""

import json
import os
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path
from typing import Any

import pytest
from harness import examples
from hydra import compose, initialize_config_dir, version
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra_apps import Conf, fixture_schema, schema_in
from hypothesis import example, given, settings
from hypothesis import strategies as st
from omegaconf import MISSING, OmegaConf

from dora_like.errors import XPError
from dora_like.identity.signature import signature

PLAIN, NESTED, LINKED = map(fixture_schema, ["plain", "nested", "linked"])


@pytest.fixture
def conf(tmp_path):
    return Conf(tmp_path)


def delta(schema, *argv):
    return schema.describe(argv).delta


@pytest.mark.parametrize(
    ("schema", "argument", "expected"),
    [
        (PLAIN, "~seed", [("~seed", True)]),
        (PLAIN, "~misc.show", []),
        (PLAIN, "~optim.schedule", [("~optim.schedule", True)]),
        (PLAIN, "optim.schedule=null", [("optim.schedule", None)]),
        (PLAIN, "seed=???", [("seed", "???")]),
        (PLAIN, "~dset", [("dset.rate", 44100)]),
        (PLAIN, "tag=${now:%H%M%S}", [("tag", "${now:%H%M%S}")]),
        (PLAIN, "tag=${hydra:job.name}_${seed}", [("tag", "${hydra:job.name}_42")]),
        (PLAIN, "tag=${nowhere}", [("tag", "${nowhere}")]),
        (
            NESTED,
            "optim@critic.optim=adam",
            [("critic.optim.lr", 3e-4), ("~critic.optim.nesterov", True)],
        ),
    ],
)
def test_forms_that_fail_in_dora_have_the_documented_delta(schema, argument, expected):
    assert delta(schema, argument) == expected


def test_required_values_and_groups_work(conf):
    schema = conf.write(
        config="defaults: [_self_, {db: '???'}, {db@copy: '???'}]\nlr: ???\nlabel: x${lr}",
        db__mysql="port: 1",
    )
    assert schema.slurm().gpus == 1
    assert delta(schema, "lr=2", "db=mysql", "db@copy=mysql") == [
        ("db", "mysql"),
        ("label", "x2"),
        ("lr", 2),
        ("copy", {"port": 1}),
    ]
    with pytest.raises(XPError, match="needs db=OPTION, one of: mysql"):
        schema.describe(["db@copy=mysql"])


def test_a_choice_in_a_group_that_an_argument_adds_lists_both(conf):
    schema = conf.write(
        config="a: 1",
        db__mysql="defaults: [{engine: x}, _self_]",
        db__engine__x="v: 1",
        db__engine__y="v: 2",
    )
    assert delta(schema, "+db=mysql", "db/engine=y") == [("+db", "mysql"), ("db/engine", "y")]


def test_the_environment_reaches_the_program_and_no_meaning(conf, monkeypatch):
    monkeypatch.setenv("TOKEN", "12345678")
    schema = conf.write(
        config="""
        name: a
        token: ${oc.env:TOKEN}
        url: ${token}/${name}
        number: ${oc.decode:${oc.env:TOKEN}}
        again: ${oc.decode:${token}}
        many: ["${url}", {k: "${oc.env:TOKEN}"}]
        unset: ${oc.env:NOT_SET_ANYWHERE}
        """
    )
    argv = ["name=b", "unset=1", "+more=${oc.env:TOKEN}"]
    meaning = schema.describe(argv)
    assert "12345678" not in repr(meaning)
    assert meaning.resolved["url"] == "${oc.env:TOKEN}/b"
    assert meaning.config["url"] == "${token}/${name}"
    assert ("unset", 1) in meaning.delta
    cfg = schema.build(argv, meaning.config)
    assert (cfg.url, cfg.number, cfg.more) == ("12345678/b", 12345678, "12345678")


def test_dicts_that_refer_to_each_other_are_read(conf):
    schema = conf.write(config="a: {x: '${b}', n: 1}\nb: {y: '${a}'}")
    assert ("a.n", 2) in delta(schema, "a.n=2")


def test_a_meaning_tells_named_and_excluded_keys_apart():
    meaning = PLAIN.describe(["misc.show=true", "seed=42", "optim={loss:l2}", "weights.0=3"])
    assert meaning.named == {"seed", "optim.loss"}  # Not the list that is set in part.
    assert meaning.excluded == {"misc.show": True}
    assert not {"misc.show", "slurm.time", "dora.exclude", "note"} & set(meaning.config)
    assert list(meaning.config) == list(meaning.resolved)
    respelt = PLAIN.describe(["weights.0=3", "optim.loss='l2'", "++seed=4_2", "hydra.verbose=true"])
    assert respelt.arguments == meaning.arguments
    assert PLAIN.describe(["weights.0=3", "optim.loss=l2"]).arguments != meaning.arguments


def test_the_config_excludes_a_new_subtree_as_the_delta_does():
    assert "new.path" in PLAIN.describe(["+new.path=p"]).config
    assert NESTED.describe(["+callbacks=early"]).config == NESTED.describe([]).config


class Loss(Enum):
    L1 = 1
    L2 = 2


@dataclass
class Optim:
    lr: float = 0.1
    loss: Loss = Loss.L1


@dataclass
class Structured:
    defaults: list[Any] = field(default_factory=lambda: ["_self_", {"stored_optim": "sgd"}])
    stored_optim: Optim = MISSING
    data: Path = Path("/data")
    device: str = "cpu"
    epochs: int = 1


def test_structured_configs_convert_and_check_values(conf):
    schema = conf.write(config="defaults: [structured, _self_]\nepochs: 2")
    ConfigStore.instance().store("structured", Structured)  # After decorating.
    ConfigStore.instance().store("sgd", Optim, group="stored_optim")
    meaning = schema.describe(["stored_optim.lr=1", "stored_optim.loss=L2", "data=/x"])
    assert json.dumps(meaning.delta) == (
        '[["data", "/x"], ["stored_optim.loss", "L2"], ["stored_optim.lr", 1.0]]'
    )
    assert meaning.computed == {"device"}
    assert schema.build([], meaning.config).stored_optim.loss is Loss.L2
    with pytest.raises(XPError, match="'many' of type 'str' could not be converted to Integer"):
        schema.describe(["epochs=many"])
    ConfigStore.instance().store("sgd", Optim(lr=5), group="stored_optim")
    schema.refresh()
    assert schema.describe([]).config["stored_optim.lr"] == 5


def test_groups_are_found_on_the_searchpath(conf, tmp_path):
    far = Conf(tmp_path / "far")
    far.write(db__a="port: 1", db__b="port: 2")
    path = f"[file://{far.folder}]"
    schema = conf.write(config=f"defaults: [{{db: a}}, _self_]\nhydra:\n  searchpath: {path}")
    assert delta(schema, *schema.to_argv({"db": "b"})) == [("db.port", 2)]  # As in Dora.
    assert str(far.folder / "db/b.yaml") in schema.files()
    schema = conf.write(config="defaults: [{optional db: a}, _self_]")
    assert delta(schema, f"hydra.searchpath={path}", "db=b") == [("db.port", 2)]


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("optim.los=l2", r"no key 'optim.los'\. Did you mean optim.loss\?"),
        ("varian=finetune", r"Did you mean variant\?"),
        ("dset=bigg", r"group dset has no option 'bigg'\. Did you mean big\?"),
        ("dset=zzz", "It has: big, small"),
        ("seed", "cannot parse the argument seed"),
        ("tag=(a", "cannot parse"),
        ("seed=1,2", "is a sweep"),
        ("--seed=1", "is a flag"),
        ("+seed=1", "already at 'seed'"),
        ("dset=3", "must be a string or a list"),
        ("weights.9=1", "weights.9=1"),
        ("tag='${a b'", "tag="),
    ],
)
def test_a_bad_argument_gets_one_message_and_spoils_no_later_lookup(argument, message):
    with pytest.raises(XPError, match=message):
        PLAIN.describe(["lr=5", argument])
    assert delta(PLAIN, "seed=1") == [("seed", 1)]
    assert not GlobalHydra.instance().is_initialized()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: [", "config.yaml"),
        ("dora: {exlude: []}", "Did you mean exclude"),
        ("dora: 3", "must hold keys and values"),
        ("dora: {dir: '${oc.env:NOT_SET_ANYWHERE}'}", "dora.dir.*NOT_SET_ANYWHERE"),
        ("slurm: {gpu: 1}", "Did you mean gpus"),
    ],
)
def test_a_bad_config_is_named_and_can_be_mended(conf, text, message):
    with pytest.raises(XPError, match=message):
        conf.write(config=text).slurm()
    assert conf.write(config="slurm: {gpus: 3}").slurm().gpus == 3


def test_a_missing_config_folder_is_named(tmp_path):
    with pytest.raises(XPError, match="nowhere"):
        schema_in(tmp_path / "nowhere").describe([])


def test_a_lookup_leaves_a_running_hydra_as_it_was(conf):
    conf.write(config="a: 1")
    with initialize_config_dir(str(conf.folder), version_base="1.2"):
        assert delta(fixture_schema("plain"), "seed=1") == [("seed", 1)]
        assert (compose("config").a, str(version.getbase())) == (1, "1.2")


def test_refresh_sees_every_kind_of_edit(conf, monkeypatch):
    monkeypatch.setenv("DB", "a")
    defaults = "defaults: [_self_, {db: '${oc.env:DB}'}, {optional local: mine}]\n"
    schema = conf.write(config=defaults + "lr: 1", db__a="port: 1", db__b="port: 2")
    assert schema.describe([]).config == {"lr": 1, "db.port": 1}
    before = os.stat(conf.folder / "config.yaml")
    (conf.folder / "config.yaml").write_text(defaults + "lr: 2")
    os.utime(conf.folder / "config.yaml", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert conf.write().describe([]).config["lr"] == 2
    assert conf.write(local__mine="x: 1").describe([]).config["local.x"] == 1
    monkeypatch.setenv("DB", "b")
    assert conf.write().describe([]).config["db.port"] == 2
    assert schema.to_argv({"size": "big"}) == ['size="big"']
    assert conf.write(size__big="n: 1").to_argv({"size": "big"}) == ["size=big"]


def test_settings_assigned_after_decorating_are_read_late_and_survive_an_edit(conf):
    schema = conf.write(config="a: 1\ndora: {dir: here}\nslurm: {time: 5, qos: '', gpus: 2}")
    assert schema.dora.dir == Path.cwd() / "here"
    schema.dora.dir = "/elsewhere"
    schema.dora.exclude = ["a"]
    schema.settings.cfg.slurm.partition = "mine"
    assert delta(schema, "a=2", "slurm.time=9") == []
    conf.write(config="a: 1\ndora: {dir: here, git_save: true}\nslurm: {time: null, qos: ''}")
    slurm = schema.slurm()
    assert (slurm.partition, slurm.time, slurm.qos, slurm.gpus) == ("mine", None, None, 1)
    assert (schema.dora.dir, schema.dora.git_save) == (Path("/elsewhere"), True)


def test_arguments_and_groups_change_the_slurm_config(conf, monkeypatch):
    monkeypatch.setenv("QOS", "high")
    schema = conf.write(
        config="defaults: [_self_, {size: s}]\nslurm: {gpus: 1, time: 5}",
        size__s="",
        size__l="# @package _global_\nslurm: {gpus: 8, qos: '${oc.env:QOS}'}",
    )
    schema.settings.cfg.slurm.time = 7
    slurm = schema.slurm(["size=l"])
    assert (slurm.gpus, slurm.qos, slurm.time) == (8, "high", 7)
    assert schema.slurm(["slurm.time=5"]).time == 5


TEXT = st.text("\\\"'$}%\n\t ,=:é中a1?", max_size=8).filter(lambda text: text != "???")
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | TEXT | st.text(max_size=5),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["a", "b c", "x.y", "k:v", 3]), inner, max_size=3)
    ),
    max_leaves=5,
)


@pytest.mark.slow
@settings(max_examples=examples(150))
@given(VALUES)
@example([False, None, -1, 1e-8, float("-inf"), float("nan"), "${a b", "$a\\", "é\n", ""])
def test_a_launchers_value_arrives_as_given(value):
    cfg = PLAIN.build(PLAIN.to_argv({"tag": value}), {})
    assert repr(OmegaConf.to_container(cfg, resolve=True)["tag"]) == repr(value)


def test_a_launchers_interpolation_gives_doras_signature_and_a_backslash_makes_it_text(conf):
    schema = conf.write(config="name: a\ntag: x\nopt: {a: x}")
    values = [{"tag": "${name}"}, {"tag": ["${name}"]}, {"opt": {"a": "${name}"}}]
    sigs = [signature(delta(schema, *schema.to_argv(value))) for value in values]
    assert sigs == ["67574dcb", "29f49b27", "90174274"]  # From dora-search.
    assert schema.build(schema.to_argv({"tag": "\\${name}"}), {}).tag == "${name}"


def test_a_launcher_writes_groups_paths_and_enums(conf):
    values = {"dset": "big", "variant": None, "tag": Path("/a b"), "note": Loss.L2, "lr": (1, 2)}
    assert PLAIN.to_argv(values) == ["dset=big", "~variant", 'tag="/a b"', 'note="L2"', "lr=[1, 2]"]
    schema = conf.write(config="defaults: [{size: '1'}]", size__1="n: 1", size__2="n: 2")
    assert schema.build(schema.to_argv({"size": 2}), {}).size.n == 2


@pytest.mark.parametrize("value", [object(), {"1": 2}, {"é": 2}])
def test_a_value_that_hydra_would_misread_is_refused(value):
    with pytest.raises(XPError, match="tag: Hydra cannot be given"):
        PLAIN.to_argv({"tag": value})


@pytest.mark.parametrize(
    "binds",
    [
        "seed=1 seed=2",
        "~seed seed=2",
        "++seed=1 seed=2",
        "seed=1 ++seed=2",
        "~seed +seed=2",
        "+x=1 x=2",
        "++x=1 +x=2",
        "+x=1 x=3 +x=2",
    ],
)
def test_a_later_bind_wins(binds):
    argv = []
    for line in binds.split():
        argv = PLAIN.merge(argv, [line])
    assert [value for _, value in delta(PLAIN, *argv)] == [2]


THEN = {
    "config": "defaults: [_self_, {db: a}]\nlr: 1\nold: 1\nlink: ${lr}\nopt: {a: 1}\nflat: 1\n"
    "show: false\nby_id: {1: x}\ndora: {exclude: [show]}",
    "db__a": "port: 1\nonly_a: 1",
    "db__b": "port: 2",
}


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("lr: 1", "lr: 1.0"),
        ("old: 1\n", ""),
        ("${lr}", "7"),
        ("opt: {a: 1}", "opt: null"),
        ("flat: 1", "flat: {a: 1}"),
        ("show: false\n", ""),
        (", {db: a}", ""),
        ("{db: a}", "{db: '???'}"),
        ("option", "removed"),
    ],
)
def test_recorded_values_replace_todays(conf, old, new):
    argv = ["db=b", "old=3", "show=true", "db.port=5"]
    schema = conf.write(**THEN)
    recorded = schema.describe(argv).config
    expected = OmegaConf.to_container(schema.build(argv, {}))
    assert schema.reproduce(argv, recorded) == argv
    if old in ("option", "{db: a}"):
        (conf.folder / "db/b.yaml").unlink()
    conf.write(config=THEN["config"].replace(old, new))
    for cfg in schema.build(argv, recorded), schema.build(schema.reproduce(argv, recorded), {}):
        assert OmegaConf.to_container(cfg) == expected
        assert type(cfg.lr) is int


def test_a_key_added_since_keeps_todays_value(conf):
    recorded = conf.write(config="a: 1\nby_id: {1: x}\nbag: {}").describe([]).config
    cfg = conf.write(config="a: 2\nby_id: {1: y}\nbag: {k: 1}\nb: 3").build([], recorded)
    assert cfg == {"a": 1, "by_id": {1: "x"}, "bag": {"k": 1}, "b": 3}
    assert OmegaConf.is_struct(cfg)
