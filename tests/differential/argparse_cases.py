"""Seeded parsers and argument lists. Standard library only, since Dora's Python runs it too."""

import argparse
import enum
import json
import random
from pathlib import Path

PROJECTS, LISTS = 40, 30
TEXTS = ["a", "b c", "", "é漢", "q\"uo'te", "$HOME 5%", "x=y", "two\nlines", "a/b.c", "None"]
NUMBERS = ["0", "1", "2", "-3", "10"]
FLOATS = [*NUMBERS, "0.1", "1e-3", "1e-07", "1e22", "inf", "nan", "-0.0"]


class Colour(str, enum.Enum):
    RED = "red"
    BLUE = "blue"


def pair(text):
    return tuple(text.split(","))


# The keywords of add_argument, the possible defaults, and the words that a value may be.
KINDS = [
    ({"type": int}, [0, 1, None, "2"], NUMBERS),
    ({"type": float}, [0.1, 1, None, "1e-3"], FLOATS),
    ({}, ["a", "", None, argparse.SUPPRESS], TEXTS),
    ({"type": Path}, [Path("a"), "a", None], ["a", "./a", "/x/y/", "b c"]),
    ({"type": pair}, [("a", "b"), None], ["a,b", "c", ""]),
    ({"type": json.loads}, [None, {"k": 1}], ['{"k": 1}', '{"z": [1.5], "a": null}', "true", "1"]),
    ({"type": Colour}, [Colour.RED, None], ["red", "blue"]),
    ({"action": "store_true"}, [False], None),
    ({"action": "store_false"}, [True], None),
    ({"action": "store_const", "const": 7}, [None, 7], None),
    ({"action": "count"}, [0, None], None),
    ({"action": argparse.BooleanOptionalAction}, [True, False, None], None),
    ({"action": "append", "type": int}, [None, [1]], NUMBERS),
    ({"nargs": "+", "type": int}, [[1], (1,), None], NUMBERS),
    ({"nargs": "*", "type": Path}, [[], None], ["a", "b/c"]),
    ({"nargs": "?", "const": "c"}, ["a", None], TEXTS),
]
NAMES = ["lr", "batch_size", "weight-decay", "optim.loss", "model.encoder.depth", "log_dir"]
NAMES += ["log_every", "Seed", "x", "num_workers", "a.b", "zeta"]
PATTERNS = ["log_*", "optim.*", "num_workers", "?", "*.depth", "[a-l]r", "seed", "weight_decay"]


def project(seed):
    """A parser, its `exclude` patterns, and argument lists for it."""
    rng = random.Random(seed)
    parser, options = argparse.ArgumentParser(), []
    for name in rng.sample(NAMES, rng.randint(4, 10)):
        keywords, defaults, words = rng.choice(KINDS)
        action = parser.add_argument(f"--{name}", default=rng.choice(defaults), **keywords)
        options.append((action, words))
    if rng.random() < 0.3:
        parser.set_defaults(fixed=3)
    bare = [[]]
    if seed % 5 == 0:
        parser.add_argument("data", nargs="?", default="mnist")
        bare = [[], ["mnist"], ["cifar"]]
    last = [[]]
    if seed % 5 == 1:
        commands = parser.add_subparsers(dest="command")
        commands.add_parser("fit").add_argument("--epochs", type=int, default=3)
        commands.add_parser("test")
        options = [(action, words) for action, words in options if action.nargs in (None, 0)]
        last = [[], ["fit"], ["fit", "--epochs=4"], ["test"]]
    lists = []
    for _ in range(LISTS):
        uses = [_use(rng, *rng.choice(options)) for _ in range(rng.randint(0, 6))]
        lists.append(rng.choice(bare) + [word for use in uses for word in use] + rng.choice(last))
    return parser, rng.sample(PATTERNS, rng.randint(0, 3)), lists


def _use(rng, action, words):
    flag = rng.choice(action.option_strings)
    if words is None:
        return [flag]
    if action.nargs in ("+", "*"):
        return [flag, *rng.choices(words, k=rng.randint(action.nargs == "+", 3))]
    word = rng.choice(words)
    return [f"{flag}={word}"] if rng.random() < 0.5 else [flag, word]


def answers(argparse_main, folder):
    """For each project: each list's signature and name, then a table's names and base name."""
    for seed in range(PROJECTS):
        parser, exclude, lists = project(seed)
        main = argparse_main(parser, dir=f"{folder}/{seed}", exclude=exclude)(lambda: None)
        xps = [main.get_xp(argv) for argv in lists]
        tables = [list(main.get_names(xps[start : start + 3])) for start in range(0, LISTS, 3)]
        yield {"xps": [[xp.sig, main.get_name(xp)] for xp in xps], "tables": tables}
