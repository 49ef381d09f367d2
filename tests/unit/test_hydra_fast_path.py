"""The shortcuts give exactly what Hydra's own `compose` gives."""

import json
from copy import deepcopy
from dataclasses import dataclass, field
from enum import Enum
from functools import cache
from pathlib import Path
from typing import Any

import pytest
from harness import examples
from hydra import compose, initialize_config_dir
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from hydra_apps import PROJECTS, fixture_schema, schema_in
from hypothesis import given, settings
from hypothesis import strategies as st
from omegaconf import II, OmegaConf

from dora_like.errors import XPError
from dora_like.programs.hydra.compose import Composer
from dora_like.programs.hydra.fast import Composed
from dora_like.programs.hydra.overrides import last_wins, parse


class Color(Enum):
    RED = 1
    BLUE = 2


@dataclass(frozen=True)
class Frozen:
    size: int = 1


@dataclass
class Typed:
    count: int = 1
    rate: float = 0.5
    text: str = "a"
    flag: bool = False
    maybe: int | None = None
    either: int | str = 1
    anything: Any = None
    color: Color = Color.RED
    path: Path = Path("/data")
    sizes: list[float] = field(default_factory=lambda: [1.0])
    table: dict[str, float] = field(default_factory=lambda: {"a": 1.0})
    free: dict[str, Any] = field(default_factory=lambda: {"a": 1})
    frozen: Frozen = field(default_factory=Frozen)
    echo: float = II("count")
    label: str = "${text}_${rate}_${color}"


KEYS = {
    "plain": "seed note weights weights.0 dset.rate dset.shards optim optim.loss extras extras.k "
    "optim.schedule.warmup misc.show new new.a new.b.c note.a slurm.time",
    "nested": "epochs optim.lr model.depth model.heads model.kernels model.encoder.width "
    "critic.optim.lr callbacks.early.patience logging.level new.a",
    "linked": "dim name root workers model.hidden model.shape model.layers loader loader.batch "
    "loader.new loader.workers valid valid.batch db.port size.scale chosen new",
    "typed": "count rate text flag maybe either anything color path sizes table.a table.b free.a "
    "free.b frozen.size echo new",
}
CHOICES = {
    "plain": ["dset=big", "variant=finetune", "~dset", "dset={rate:1}"],
    "nested": ["model=transformer", "+callbacks=early", "optim@critic.optim=adam", "~solver"],
    "linked": ["db=sqlite", "size=large"],
    "typed": ["count=2"],
}
VALUES = "1 2 1.0 -3 1e-8 nan true null BLUE a '7' [] [1,2] [[a],null] {a:1} ??? ${dim} ${count}"


def argument_lists(project):
    prefixes = st.sampled_from(["", "", "", "++", "++", "+"])
    keys = st.sampled_from(KEYS[project].split())
    values = st.builds("{}{}={}".format, prefixes, keys, st.sampled_from(VALUES.split()))
    others = st.sampled_from(CHOICES[project]) | keys.map("~{}".format)
    return st.lists(st.one_of(values, values.map(str), values.map(str), others), max_size=4)


def outcome(function):
    """As text, which tells 1 from 1.0 and from True, and shows the order of the keys."""
    try:
        return repr(function())
    except (XPError, HydraException, ValueError, TypeError):
        return "refused"


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:(?s).*version_base")
@pytest.mark.parametrize("project", KEYS)
def test_the_fast_path_gives_what_hydra_composes(project, tmp_path, monkeypatch):
    ConfigStore.instance().store("fast_typed", Typed)
    is_typed = project == "typed"
    folder, name = (tmp_path, "fast_typed") if is_typed else (PROJECTS / project / "conf", "config")
    schema = schema_in(folder, name) if is_typed else fixture_schema(project)
    slow = schema_in(folder, name)
    shortcuts, patched = [], Composed.patched

    def counted(self, overrides):
        tree = patched(self, overrides)
        shortcuts.append(bool(overrides) and tree is not None)
        return tree

    @cache
    def composed(*argv):
        with initialize_config_dir(str(folder), version_base="1.3"):
            return compose(name, list(argv))

    def by_hydra(argv):
        return deepcopy(composed(*last_wins(argv)))

    @settings(max_examples=examples(200))
    @given(argument_lists(project))
    def check(argv):
        with monkeypatch.context() as patch:
            patch.setattr(Composed, "patched", lambda *_: None)
            patch.setattr(Composer, "compose_job", lambda _, argv, partial=False: by_hydra(argv))
            expected = outcome(lambda: described(slow, argv))
        assert outcome(lambda: described(schema, argv)) == expected
        if expected != "refused":
            built = OmegaConf.to_container(schema.build(argv, {}))
            assert repr(built) == repr(OmegaConf.to_container(by_hydra(argv)))

    def described(schema, argv):
        meaning = schema.describe(argv)
        sets = {"named": sorted(meaning.named), "computed": None}
        return json.dumps(vars(meaning) | sets)

    monkeypatch.setattr(Composed, "patched", counted)
    check()
    assert sum(shortcuts) >= examples(15), "too few took the fast path to prove anything"


@given(
    st.sampled_from(["a", "+a.b", "++_x.y1", "null.a"]),
    st.text('0123456789.e-+_"a ', max_size=6) | st.text(max_size=6).map('"{}"'.format),
)
@settings(max_examples=examples(500))
def test_the_quick_parser_agrees_with_hydras(key, text):
    line = f"{key}={text}"
    hydras = outcome(lambda: OverridesParser.create().parse_override(line).value())
    assert outcome(lambda: parse(line).value) == hydras
