"""Typed configs, as dataclasses and as pydantic models."""

import enum
from dataclasses import dataclass, field, make_dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, Literal, NewType

import pydantic
import pytest
from harness import examples
from hypothesis import given, settings
from hypothesis import strategies as st

from dora_like import XPError, typed_main


class Precision(enum.Enum):
    HALF = 16
    FULL = 32


Norm = enum.Enum("Norm", "NONE BATCH")


@dataclass
class Plain:
    kind: Literal["plain"] = "plain"
    batch_size: int = 8


@dataclass
class Torch:
    kind: Literal["torch"] = "torch"
    batch_size: int = 8
    workers: int = 2


@dataclass
class Ema:
    decay: float = 0.9
    lr: float = 1.0


@dataclass
class Data:
    lr: float = field(default=0.1, metadata={"help": "The step size."})
    amp: bool = False
    precision: Precision = Precision.FULL
    sizes: list[int] = field(default_factory=lambda: [1])
    note: str | None = "x"
    root: Path = Path("data")
    loader: Plain | Torch = field(default_factory=Plain)
    ema: Ema | None = None


class Loader(pydantic.BaseModel):
    kind: str = "plain"
    batch_size: int = pydantic.Field(8, gt=0)


class TorchLoader(Loader):
    kind: str = "torch"
    workers: int = 2


class Model(pydantic.BaseModel):
    lr: float = pydantic.Field(0.1, description="The step size.")
    amp: bool = False
    precision: Precision = Precision.FULL
    sizes: list[int] = [1]
    note: str | None = "x"
    root: Path = Path("data")
    loader: Loader = Loader()
    ema: Ema | None = None


both = pytest.mark.parametrize("config", [Data, Model])


def main_of(config, folder="unused", **options):
    return typed_main(config, dir=folder, **options)(lambda cfg: cfg)


@both
def test_flags_reach_main_as_the_declared_types(config, tmp_path):
    main = main_of(config, tmp_path)
    argv = "--amp TRUE --precision half --sizes -1 2 --note None --root /a --batch-size 64 --lr 1"
    cfg = main.run_xp(main.get_xp(argv.split()))
    assert type(cfg) is config
    assert (cfg.amp, cfg.precision, cfg.sizes, cfg.note) == (True, Precision.HALF, [-1, 2], None)
    assert (cfg.root, cfg.loader.batch_size, repr(cfg.lr)) == (Path("/a"), 64, "1.0")


@both
def test_a_variants_own_fields_count_in_the_signature(config):
    main = main_of(config)
    xp = main.get_xp(["--loader.kind", "torch", "--workers=4"])
    assert xp.delta == [("loader.kind", "torch"), ("loader.workers", 4)]
    assert xp.cfg.loader.workers == 4
    assert xp.sig != main.get_xp(["--loader.kind=torch"]).sig
    assert main.get_xp(["--loader.kind=plain", "--lr=0.1"]).sig == "97d170e1"


@both
def test_an_optional_section_counts_even_with_its_defaults(config):
    xp = main_of(config).get_xp(["--ema.decay=0.9"])
    assert (xp.delta, xp.cfg.ema) == ([("ema", True)], Ema())


@both
def test_excluded_fields_do_not_count(config):
    xp = main_of(config, exclude=["loader.*"]).get_xp(["--batch_size=3"])
    assert (xp.sig, xp.excluded) == ("97d170e1", {"loader.batch_size": 3})


@both
@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ("--batch_sise=3", "Did you mean --batch_size"),
        ("--workers=3", "not a field of the selected --loader.kind=plain"),
        ("--loader.kind=jax", "Choose from plain, torch"),
        ("--amp=maybe", r"takes true\|false"),
        ("--batch_size=1.5", "takes int"),
        ("--precision=8", r"HALF\|FULL"),
        ("--lr", "not nothing"),
        ("--loader=3", "is a section"),
        ("lr=3", "follows no flag"),
    ],
)
def test_a_bad_flag_gets_one_message(config, argv, message):
    with pytest.raises(XPError, match=message):
        main_of(config).get_xp([argv])


def test_pydantic_validates():
    with pytest.raises(XPError, match=r"--loader\.batch_size: .*greater than 0"):
        main_of(Model).get_xp(["--batch_size=0"])


def test_pydantics_aliases_unions_and_own_types():
    class Config(pydantic.BaseModel):
        wait: timedelta = timedelta(0)
        seed: NewType("Seed", int) = pydantic.Field(0, alias="randomSeed")
        loader: Plain | Torch = pydantic.Field(Plain(), discriminator="kind")
        stages: list[Ema] = []

    main = main_of(Config)
    values = {"wait": "PT1M", "seed": 3, "loader": Torch(workers=7), "stages": [Ema(lr=2)]}
    cfg = main.get_xp(main.value_to_argv(values)).cfg
    assert dict(cfg) == values | {"wait": timedelta(minutes=1)}


@both
@pytest.mark.parametrize("off", ["--ema none", "--ema=None", "--ema false"])
def test_switching_a_section_off_drops_its_earlier_fields(config, off):
    assert main_of(config).get_xp(["--ema.decay=0.5", *off.split()]).cfg.ema is None


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        (Literal["none", "mean"] | None, "none"),
        (Norm | None, Norm.NONE),
        (Path | None, Path("none")),
        (bool | int, 1),
        (bool | int, True),
        (int | str, "3"),
        (Any, "3"),
        (Ema | None, {}),
    ],
)
def test_a_launchers_value_is_not_read_as_another_member_of_its_union(kind, value):
    main = main_of(make_dataclass("Config", [("x", kind, None)]))
    arrived = main.get_xp(main.value_to_argv({"x": value})).cfg.x
    assert repr(arrived) == repr(Ema() if value == {} else value)


def test_a_flag_cannot_name_a_class():
    with pytest.raises(XPError, match="--x takes type"):
        main_of(make_dataclass("Config", [("x", type, int)])).get_xp(["--x=float"])


def test_required_and_ambiguous_fields_are_named():
    @dataclass
    class Config:
        first: Ema
        second: Ema
        seed: int

    with pytest.raises(XPError, match="--seed is required"):
        main_of(Config).get_xp([])
    with pytest.raises(XPError, match=r"--first\.decay or --second\.decay"):
        main_of(Config).get_xp(["--decay=1"])


@pytest.mark.slow
@both
@settings(max_examples=examples(100))
@given(
    note=st.none() | st.text() | st.sampled_from(["none", '"a"', "--lr", "3"]),
    sizes=st.lists(st.integers()),
    lr=st.floats(allow_nan=False),
    amp=st.booleans(),
    precision=st.sampled_from(Precision),
)
def test_a_launchers_values_arrive_and_the_later_wins(config, **values):
    main = main_of(config)
    argv = main.schema.merge(["--amp", "--sizes", "7", "8"], main.value_to_argv(values))
    cfg = main.get_xp(argv).cfg
    assert {key: getattr(cfg, key) for key in values} == values


@both
def test_help_lists_every_field_and_variant(config, capsys, monkeypatch):
    monkeypatch.setattr("sys.argv", ["train", "--help"])
    main_of(config)()
    text = capsys.readouterr().out
    for part in ("--lr float  (default: 0.1)", "The step size.", "with --loader.kind torch:"):
        assert part in text
    assert "--loader.workers int" in text


def test_keeping_a_default_variant_restores_its_fields(tmp_path):
    @dataclass
    class Before:
        loader: Plain | Torch = field(default_factory=lambda: Torch(workers=5))

    @dataclass
    class After:
        loader: Plain | Torch = field(default_factory=Plain)

    old = main_of(Before, tmp_path)
    old._sources._digest = "before"  # Both classes are in this one file.
    sig = old.init_xp(old.get_xp([])).sig
    new = main_of(After, tmp_path)
    with pytest.raises(XPError, match=r'loader\.kind: "torch" -> "plain"'):
        new.get_xp([])
    kept = new.lookup("keep").find([])
    assert (kept.sig, new.run_xp(kept).loader) == (sig, Torch(workers=5))
