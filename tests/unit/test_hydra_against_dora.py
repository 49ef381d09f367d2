"""Dora's own answers, as tests/differential/record_hydra.py recorded them."""

import gzip
import json

import pytest
from harness import sample
from hydra_apps import PROJECTS, fixture_schema

from dora_like.identity.names import name_of
from dora_like.identity.signature import signature

LINES = gzip.decompress((PROJECTS.parent / "dora_hydra.jsonl.gz").read_bytes()).splitlines()
ANSWERED = [case for case in map(json.loads, LINES) if "sig" in case]


def test_the_recording_is_large_and_varied():
    assert len({(case["project"], case["sig"]) for case in ANSWERED}) >= 1000
    assert len(ANSWERED) >= 1200


@pytest.mark.slow
@pytest.mark.parametrize("project", ["plain", "nested", "linked"])
def test_signatures_and_names_are_doras(project):
    schema = fixture_schema(project)
    for case in sample(case for case in ANSWERED if case["project"] == project):
        argv = case["argv"] if "argv" in case else schema.to_argv(case["values"])
        delta = schema.describe(argv).delta
        assert (name_of(delta), signature(delta)) == (case["name"], case["sig"]), argv
