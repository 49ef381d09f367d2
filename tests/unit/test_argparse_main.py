"""Signatures and launcher values for argparse programs."""

import argparse
import enum
import gzip
import json
import re
from hashlib import sha1
from pathlib import Path

import pytest
from differential import argparse_cases
from harness import TESTS
from hypothesis import given
from hypothesis import strategies as st

from dora_like import XPError, argparse_main
from dora_like.identity.signature import jsonable, signature


class Mode(enum.Enum):
    FAST = "f"
    SLOW = "s"


def main_of(parser):
    return argparse_main(parser, dir="unused")(lambda: None)


def make_main():
    parser = argparse.ArgumentParser()
    add = parser.add_argument
    add("data", nargs="?", default="mnist")
    add("--lr", type=float, default=0.1)
    add("--batch-size", "-b", type=int, default=8)
    add("--note", default="x")
    add("--amp", action="store_true")
    add("--no_cache", dest="cache", action="store_false")
    add("--norm", action=argparse.BooleanOptionalAction, default=True)
    add("--truthy", type=bool, default=True)
    add("--sizes", type=float, nargs="+", default=[1.0])
    add("--words", nargs="*")
    add("--tag", action="append", default=["base"])
    add("--extra", action="append")
    add("-v", dest="verbose", action="count", default=0)
    add("--mode", type=Mode, default=Mode.FAST)
    add("--root", type=Path, default=Path("r"))
    return main_of(parser)


MAIN = make_main()
TEXT = st.text(max_size=5) | st.sampled_from(["--", "-x", "--lr", "'\"", "$A %s", "a\nb", "a=b"])
FLOATS = st.floats(allow_nan=False)
VALUES = st.fixed_dictionaries(
    {},
    optional={
        "data": TEXT,
        "lr": st.none() | FLOATS,
        "batch_size": st.none() | st.integers(),
        "note": st.none() | st.booleans() | TEXT | st.lists(st.integers(), max_size=2),
        **dict.fromkeys(["amp", "cache", "norm", "truthy"], st.booleans()),
        "sizes": st.lists(FLOATS, max_size=3),
        **dict.fromkeys(["words", "tag", "extra"], st.none() | st.lists(TEXT, max_size=3)),
        "verbose": st.integers(0, 3),
        "mode": st.sampled_from(Mode),
        "root": st.sampled_from([Path("r"), Path("/a b"), None]),
    },
)


def bound(main, *binds):
    argv = []
    for values in binds:
        argv = main.schema.merge(argv, main.value_to_argv(values))
    return main.get_xp(argv)


@given(st.lists(VALUES, max_size=3))
def test_values_reach_the_program_as_given_and_the_later_bind_wins(binds):
    wanted = {key: value for values in binds for key, value in values.items()}
    xp = bound(MAIN, *binds)
    assert vars(xp.cfg) == vars(MAIN.parser.parse_args([])) | wanted
    assert xp.sig == bound(MAIN, wanted).sig


def test_plain_values_need_only_the_parsers_own_flags():
    values = {"amp": False, "no_cache": True, "norm": False, "sizes": [1, 2], "data": "cifar"}
    argv = bound(MAIN, {"amp": True, "batch_size": 3}, values).argv
    assert argv == ["cifar", "--batch-size=3", "--no_cache", "--no-norm", "--sizes", "1", "2"]


def test_raw_strings_override_and_may_be_bound_one_at_a_time():
    cfg = bound(MAIN, ["a", "--amp", "-b4"], "--lr", "3", {"amp": False}, "b").cfg
    assert (cfg.data, cfg.amp, cfg.batch_size, cfg.lr) == ("b", False, 4, 3.0)


def test_words_after_two_dashes_stay_positional():
    parser = argparse.ArgumentParser()
    parser.add_argument("files", nargs="+")
    parser.add_argument("--seed", type=int)
    cfg = bound(main_of(parser), ["a", "--", "-b"], {"seed": 1}).cfg
    assert (cfg.files, cfg.seed) == (["a", "-b"], 1)


def test_required_arguments_exclusive_groups_and_subcommands():
    parser = argparse.ArgumentParser()
    parser.add_argument("source")
    parser.add_argument("--seed", type=int, required=True)
    group = parser.add_mutually_exclusive_group()
    group.add_argument("--cpu", action="store_true")
    group.add_argument("--gpu", action="store_true")
    fit = parser.add_subparsers(dest="command").add_parser("fit")
    fit.add_argument("--epochs", type=int)
    main = main_of(parser)
    first = {"command": "fit", "cpu": True, "source": "s"}
    xp = bound(main, first, {"epochs": 2, "seed": -1}, {"gpu": True})
    assert xp.argv == ["s", "--seed=-1", "--gpu", "fit", "--epochs=2"]
    with pytest.raises(XPError, match=r"required.*--seed"):
        bound(main, first)


@pytest.mark.parametrize(
    ("bind", "message"),
    [
        ({"batch_sise": 1}, "Did you mean batch.size"),
        ("--nite=1", "Did you mean --note"),
        ({"lr": "fast"}, "invalid float"),
        ({"lr": [1, 2]}, "takes one value"),
        ({"amp": "yes"}, "True or False"),
        ("--help", "not for an XP"),
        (3, "is not an argument"),
    ],
)
def test_a_bad_argument_is_an_error_that_leaves_the_parser_as_it_was(bind, message, capsys):
    before = dict(vars(MAIN.parser))
    with pytest.raises(XPError, match=message):
        bound(MAIN, bind)
    assert vars(MAIN.parser) == before
    assert capsys.readouterr() == ("", "")


def test_a_lookup_opens_no_file(tmp_path):
    parser = argparse.ArgumentParser()
    parser.add_argument("--out", type=argparse.FileType("w"))
    path = tmp_path / "out.txt"
    assert main_of(parser).get_xp([f"--out={path}"]).delta == [("out", str(path))]
    assert not path.exists()


def test_values_that_are_not_json_have_fixed_forms():
    class Thing:
        def __init__(self):
            self.size = 3

    values = [Mode.SLOW, {"b", "a"}, json.loads, range(3), 1j, (Path("a"),), {1: None}]
    forms = ["SLOW", ["a", "b"], "json.loads", "range(0, 3)", "1j", ["a"], {"1": None}]
    assert jsonable(values) == forms
    assert jsonable(Thing()) == jsonable(Thing()) == jsonable(Thing()) | {"size": 3}


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=5,
)


@given(st.dictionaries(st.text(), JSON, max_size=4), st.randoms())
def test_a_signature_is_the_hash_of_the_sorted_delta(values, random):
    delta = [[key, value] for key, value in values.items()]
    expected = sha1(json.dumps(sorted(delta)).encode()).hexdigest()[:8]
    random.shuffle(delta)
    assert signature(delta) == signature(json.loads(json.dumps(delta))) == expected


def test_signatures_and_names_are_doras(tmp_path):
    doras = json.loads(gzip.decompress((TESTS / "fixtures/dora_argparse.json.gz").read_bytes()))
    assert sum(len(project["xps"]) for project in doras) >= 1000
    for ours, theirs in zip(argparse_cases.answers(argparse_main, tmp_path), doras, strict=True):
        # Two deliberate differences: our names show a text enum's value, and never drop a NaN.
        theirs = json.loads(re.sub(r"Colour\.(\w+)", lambda m: m[1].lower(), json.dumps(theirs)))
        assert ours["tables"] == theirs["tables"]
        for (sig, name), expected in zip(ours["xps"], theirs["xps"], strict=True):
            assert [sig, re.sub(r"\S+=nan ?", "", name).strip()] == [
                expected[0],
                expected[1].strip(),
            ]
