"""Which edits of Python and of config text change what they mean."""

import ast
import json
from pathlib import Path

import pytest
import yaml
from harness import REPOSITORY, examples
from hypothesis import given, settings
from hypothesis import strategies as st

from dora_like.versions.comparing import syntax

MODEL = '''"""A model."""
import math
from os import path, sep

SCALE = 2


class Attention(Base):
    """It attends."""

    heads = 4

    def forward(self, x):
        # Scaled, as usual.
        return x * SCALE / math.sqrt(self.heads)


@argparse_main(parser, exclude=["workers"])
def main():
    print(f"loss {Attention().forward(1)}")


main.dora.git_save = True
'''


def changes(old, new):
    return [
        one.name + "?" * one.must_be_named
        for one in syntax.changes(syntax.parse(old.encode()), syntax.parse(new.encode()))
    ]


def digest(text, name="a.py"):
    return syntax.normal_digest(name, text if isinstance(text, bytes) else text.encode())


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("# Scaled, as usual.", "# TODO\n\n"),
        ('"""It attends."""', ""),
        ('"""A model."""', '#!/usr/bin/env python\n"""Another\ntext."""'),
        ("x * SCALE / math", "(\n x*SCALE\n)/math"),
        ("SCALE = 2", "SCALE = 0x2;"),
        ('f"loss {', 'u"loss " f"{'),
        ("from os import path, sep", "from os import (\n sep,\n path,\n)"),
        ('exclude=["workers"]', 'dir="out", exclude=["workers", "log*"], **MORE'),
        ("(parser, ", "(parser=parser, "),
        ("main.dora.git_save = True", "main.dora.exclude += ['x']\nmain.dora.inputs.append('d')"),
        ("main.dora.git_save = True", "if on_a_cluster():\n    main.dora.dir = '/scratch'"),
        ("main.dora.git_save = True", "main._base_cfg.slurm.gpus = 8"),
        ("import math", "import math\nfrom dora_like import SlurmConfig"),
        ("\n", "\r\n"),
        ('"""A model', '\ufeff"""A model'),
        ("    ", "\t"),
    ],
)
def test_these_edits_change_nothing(old, new):
    edited = MODEL.replace(old, new)
    assert edited != MODEL
    assert changes(MODEL, edited) == [] and digest(edited) == digest(MODEL)


@pytest.mark.parametrize(
    ("old", "new", "names"),
    [
        ("SCALE = 2", "SCALE = 2.0", ["SCALE"]),
        ("SCALE = 2", "SCALE = '2'", ["SCALE"]),
        ("x * SCALE", "x + SCALE", ["Attention.forward"]),
        ("heads = 4", "heads = 8", ["Attention.heads"]),
        ("(Base)", "(Other)", ["Attention"]),
        ("heads = 4", "heads = 4\n    def train(self): pass", ["Attention.train"]),
        ("import math", "import cmath as math", ["imports"]),
        ("SCALE = 2", "SCALE = 2\ntorch.manual_seed(0)", ["torch.manual_seed()"]),
        ("SCALE = 2", "SCALE = 2\nfor _ in 'ab': SCALE += 1", ["line 6"]),
        ("(parser, ", "(other_parser, ", ["main"]),
        ("main.dora.git_save = True", "model.dora.shared = 8", ["model.dora.shared"]),
        ("SCALE = 2", "SCALE = 2\ndef main(): pass", ["main"]),
        ("SCALE = 2", "SCALE = 2\ndef __getattr__(name): pass", ["__getattr__"]),
        ("SCALE = 2", "SCALE = 2\n@register\ndef new(): pass", ["new"]),
        ("SCALE = 2", "SCALE = 2\ndef new(noise=randn(3)): pass", ["new"]),
        ("SCALE = 2", "SCALE = 2\nclass New:\n    noise = randn(3)", ["New"]),
        ("SCALE = 2", "SCALE = 2\nclass New:\n    TABLE['a'] = 1", ["New"]),
        ("SCALE = 2", "SCALE = 2\nclass New(metaclass=Registry): pass", ["New"]),
        ("SCALE = 2", "SCALE = 2\nclass New:\n    @hook\n    def f(self): pass", ["New"]),
        ("SCALE = 2", "SCALE = 2\ndef new(x: int = 1): return randn(x)", ["new?"]),
        ("SCALE = 2", "SCALE = 2\nclass N(Base):\n    @property\n    def f(self): g()", ["N?"]),
    ],
)
def test_an_edit_is_named_by_its_definition(old, new, names):
    edited = MODEL.replace(old, new)
    assert changes(MODEL, edited) == changes(edited, MODEL) == names
    assert digest(edited) != digest(MODEL)


def test_the_order_of_statements_counts():
    assert changes("a = f()\nb = f()", "b = f()\na = f()")


def test_a_digest_is_the_same_in_every_python():
    assert digest(MODEL) == "a59e8de59ba03a4db2cc624c60a2df86"


def test_the_declared_encoding_is_obeyed():
    assert digest("# coding: latin-1\nx = 'é'".encode("latin-1")) == digest("x = 'é'")
    assert digest("x = 'é'") != digest("x = 'e'")


@pytest.mark.parametrize(
    "text", [b"def f(:", b"x = 1\0", b"x = '\xff'", b"x = " + b"-" * 9000 + b"1"]
)
def test_source_that_does_not_parse_is_taken_as_it_is(text):
    assert syntax.parse(text) is None and digest(text) != digest(text + b" ")


SOURCES = sorted(Path(REPOSITORY, "dora_like/history").glob("*.py"))


@settings(max_examples=examples(100))
@given(st.sampled_from(SOURCES), st.data())
def test_layout_never_changes_real_source_and_any_constant_does(path, data):
    text = path.read_text()
    tree = ast.parse(text)
    lines = ast.unparse(tree).splitlines()
    relaid = data.draw(st.sampled_from(["\n", "\r\n"])).join(["# A comment.", *lines, "", "#"])
    assert changes(text, relaid) == [] and digest(text) == digest(relaid)
    prose = {id(node.value) for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    constants = [n for n in ast.walk(tree) if isinstance(n, ast.Constant) and id(n) not in prose]
    if constants:
        data.draw(st.sampled_from(constants)).value = "another"
        found = changes(text, ast.unparse(tree))
        assert found and not any(name.endswith("?") for name in found)


TREES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(0, 1)
    | st.sampled_from([0.0, 1.0, "1", "", "é", "a: b"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("abc"), inner),
    max_leaves=6,
)


@settings(max_examples=examples(500))
@given(TREES, TREES)
def test_configs_mean_the_same_only_if_they_hold_the_same(one, other):
    is_same = json.dumps(one) == json.dumps(other)
    spread = json.dumps(other, indent=3, ensure_ascii=False).replace("\n", "\r\n")
    assert (digest(json.dumps(one), "a.json") == digest("\ufeff" + spread, "a.json")) == is_same
    block = "# Note.\n" + yaml.safe_dump(other, sort_keys=False)
    assert (digest(json.dumps(one), "a.yaml") == digest(block, "a.yaml")) == is_same


def test_our_own_settings_are_no_part_of_a_config():
    toml = "[project]\nname = 'p'\n"
    ours = '[project]  # Mine.\nname="p"\n[tool.xp]\ndir = "out"'
    assert digest(toml, "pyproject.toml") == digest(ours, "pyproject.toml")
    assert digest(toml, "a.toml") != digest(ours, "a.toml")
    assert digest("lr: 1", "a.yaml") == digest("lr: 1\nslurm: {gpus: 2}\ndora: {dir: x}", "a.yaml")
    assert digest("lr: 1", "a.yaml") != digest("# @package optim\nlr: 1", "a.yaml")


def test_yaml_with_tags_or_endless_aliases_is_never_run_or_expanded():
    call = "a: !!python/object/apply:os.getcwd []\nb: !ref <a>"
    assert (
        digest(call, "a.yml") == digest(f"{call}  # Note.", "a.yml") != digest(f"{call}x", "a.yml")
    )
    bomb = "k0: &k0 [1]\n" + "".join(f"k{n + 1}: &k{n + 1} [*k{n}, *k{n}]\n" for n in range(60))
    for text in (bomb, "a: &a [*a]", "[" * 600, "a: 2020-13-45"):
        assert digest(text, "a.yml") != digest(f"{text} ", "a.yml")
