"""Patterns, and words on top of a command's keywords, mean what was typed."""

import argparse

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dora_like.grid.patterns import matches
from dora_like.programs.command.line import CommandLine, Options
from dora_like.programs.command.main import main
from dora_like.programs.command.overriding import overridden

COMMAND = [("xp.command", "python t.py --seed=10 --max-lr=1")]


@pytest.mark.parametrize(
    "pattern, matched, passed_over",
    [
        ("seed=1", [("seed", 1)], [("seed", 10)]),
        ("seed=1", [("data.seed", 1), ("lr", 2)], [("max_seed", 1)]),
        ("lr=1", [("lr", 1.0)], [("lr", 1.5)]),
        ("lr=1e-3", [("lr", 0.001)], [("lr", 0.0015)]),
        ("opt.lr=2", [("optim.lr", 2)], [("optim.lr", 20)]),
        ("amp=true", [("amp", True)], [("amp", False)]),
        ("seed=1*", [("seed", 10)], [("seed", 21)]),
        ("seed=[12]", [("seed", 2)], [("seed", 21)]),
        ("seed=", [("seed", 3)], [("max_seed", 3)]),
        ("=big", [("model", "big")], [("model", "bigger")]),
        ("text=a cat", [("text", "a cat")], [("text", "a cat sat")]),
        ("a=1 b=2", [("a", 1), ("b", 2)], [("a", 1), ("b", 22)]),
        ("seed=10", COMMAND, [("xp.command", "python t.py --seed=100")]),
        ("gelu", [("act", "gelu_new")], [("act", "relu")]),
    ],
)
def test_a_key_and_a_value_match_whole(pattern, matched, passed_over):
    assert matches(matched, [pattern]) and not matches(passed_over, [pattern])
    assert matches(passed_over, [f"!{pattern}"]) and not matches(matched, [f"!{pattern}"])


@given(st.integers(-200, 200), st.integers(-200, 200))
def test_a_number_matches_itself_alone(asked, value):
    assert matches([("seed", value), ("lr", asked)], [f"seed={asked}"]) == (asked == value)


def line_of(style="--key=value", **keywords):
    return CommandLine(["t.py"], Options(style, exclude=["workers"]), keywords)


@pytest.mark.parametrize(
    "style, typed, changed",
    [
        ("--key=value", "--learning_rate=0.5", {"learning_rate": 0.5}),
        ("--dashed-key value", "--learning-rate -1", {"learning_rate": -1}),
        ("--key=value", "--no-amp --dims 3 4", {"amp": False, "dims": [3, 4]}),
        ("--key=value", "--workers 0", {"workers": 0}),
        ("key=value", "amp=false dims=[3]", {"amp": False, "dims": [3]}),
    ],
)
def test_a_typed_keyword_gives_the_xp_that_a_grid_would(style, typed, changed):
    keywords = {"learning_rate": 0.1, "amp": True, "dims": [1, 2]}
    assert overridden(line_of(style, **keywords), typed.split()) == line_of(
        style, **keywords | changed
    )


def test_a_raw_word_of_a_grid_beats_a_keyword_that_was_bound_before():
    merged = main.schema.merge(line_of(lr=0.1).argv(), ["--lr=0.5", "data.txt"])
    assert CommandLine.parse(merged).to_run("", "") == ["t.py", "data.txt", "--lr=0.5"]


SPELLINGS = st.sampled_from(["--rate={}", "--rate {}", "-r {}", "--ra={}", "--lr={}"])


@given(st.lists(st.tuples(SPELLINGS, st.integers(0, 9)), min_size=1, max_size=3))
def test_the_value_that_was_typed_last_is_the_one_that_argparse_gets(rounds):
    parser = argparse.ArgumentParser()
    parser.add_argument("-r", "--rate", "--lr", type=int)
    line = line_of(rate=10)
    for spelling, value in rounds:
        line = CommandLine.parse(overridden(line, spelling.format(value).split()).argv())
        assert parser.parse_args(line.to_run("", "")[1:]).rate == value
