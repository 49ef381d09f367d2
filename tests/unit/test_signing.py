"""Different values never share a signature, and one value never has two."""

import argparse
import re
from dataclasses import dataclass, field

import numpy
import pytest
from omegaconf import OmegaConf

from dora_like import XPError, argparse_main, get_xp, hydra_main, typed_main


@dataclass
class Flip:
    p: float = 0.5


@dataclass
class Crop:
    p: float = 0.5


class Slotted:
    __slots__ = ("size",)

    def __init__(self, text):
        self.size = text


class Terse:
    def __init__(self, text):
        self.size = text

    def __str__(self):
        return "a terse object"


def scaler(text):
    return lambda x: x * len(text)


MAKERS = {
    "closure": scaler,
    "slots": Slotted,
    "native": lambda text: numpy.random.default_rng(ord(text)),
    "method": lambda text: Terse(text).__str__,
    "terse": Terse,
    "class": lambda text: {"a": Flip, "b": Crop}[text](),
    "flags": lambda text: re.compile("x", re.IGNORECASE * (text == "a")),
}


@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
def test_objects_with_no_text_of_their_own_are_told_apart(tmp_path, make):
    parser = argparse.ArgumentParser()
    parser.add_argument("--thing", type=make)
    main = argparse_main(parser, dir=tmp_path)(lambda: None)

    def register(text):
        lookup = main.lookup()
        xp = lookup.find([f"--thing={text}"])
        lookup.commit()
        return xp.sig

    a, b = register("a"), register("b")
    assert a != b and (register("b"), register("a")) == (b, a)


def test_a_launcher_refuses_by_name_what_it_cannot_write(tmp_path):
    parser = argparse.ArgumentParser()
    parser.add_argument("--act")
    with pytest.raises(XPError, match="act cannot be given a function"):
        argparse_main(parser, dir=tmp_path)(lambda: None).value_to_argv({"act": scaler("a")})


def test_classes_with_the_same_fields_stay_apart_in_a_list(tmp_path):
    @dataclass
    class Config:
        augs: list[Flip | Crop] = field(default_factory=lambda: [Flip(0.3)])

    main = typed_main(Config, dir=tmp_path)(lambda cfg: cfg)
    flip, crop = (main.get_xp(main.value_to_argv({"augs": [kind(0.3)]})) for kind in (Flip, Crop))
    assert (flip.sig, flip.cfg.augs, crop.cfg.augs) == ("97d170e1", [Flip(0.3)], [Crop(0.3)])
    assert crop.sig != flip.sig


def test_a_function_from_a_resolver_is_signed_by_its_name_or_by_what_was_typed(tmp_path):
    OmegaConf.register_new_resolver("scaler", scaler, replace=True)
    OmegaConf.register_new_resolver("named", lambda name: globals()[name], replace=True)
    (tmp_path / "config.yaml").write_text(f"act: ${{scaler:a}}\ndora: {{dir: {tmp_path}}}")
    main = hydra_main("config", tmp_path, version_base="1.3")(lambda cfg: None)
    assert main.get_xp([]).delta == []
    assert main.get_xp(["act=${scaler:b}"]).delta == [("act", "${scaler:b}")]
    assert main.get_xp(["act=${named:scaler}"]).delta == [("act", f"{__name__}.scaler")]


def test_outside_an_xp_the_error_has_doras_text():
    with pytest.raises(RuntimeError, match=r"^Not in a xp!$"):
        get_xp()
