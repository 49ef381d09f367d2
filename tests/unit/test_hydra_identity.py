"""A signature always means one config, in the ways that only a Hydra program can test."""

import pytest
from hydra_apps import Conf

from dora_like.identity.lookup import Drift
from dora_like.programs.main import DecoratedMain
from dora_like.report import entries
from dora_like.report.for_others import for_others
from dora_like.report.listing import list_means
from dora_like.report.query import Query

LINKED = "lr: ${misc.base}\nmisc: {base: 1, log: 1}\ndora: {exclude: ['misc.*']}"


def program(folder, config):
    main = DecoratedMain(lambda cfg: cfg, Conf(folder).write(config=config))
    main.dora.dir = folder / "out"
    return main


def grid(main, *argvs, **options):
    lookup = main.lookup(**options)
    xps = [lookup.find(argv.split()) for argv in argvs]
    lookup.commit()
    return [xp.sig for xp in xps], lookup.found


def test_excluded_argument_that_reaches_the_config_keeps_its_own_xp(tmp_path):
    main, argvs = program(tmp_path, LINKED), ("", "misc.base=2", "misc.base=3 misc.log=0")
    sigs, found = grid(main, *argvs)
    assert len(set(sigs)) == 3 and grid(main, *argvs, previous=found)[0] == sigs
    assert main.get_xp([*main.get_argv_from_sig(sigs[0]), "misc.base=2"]).sig == sigs[1]
    assert grid(main, "misc.base=3", previous=found)[0] == sigs[2:]


def test_edit_to_the_rest_of_a_list_that_an_argument_sets_in_part_is_drift(tmp_path):
    sigs, found = grid(program(tmp_path, "weights: [1, 2]"), "weights.0=5")
    main = program(tmp_path, "weights: [1, 3]")
    assert main.get_xp_from_sig(sigs[0]).cfg.weights == [5, 2]
    main = program(tmp_path, "weights: [1, 3]")
    with pytest.raises(Drift, match=r"weights: \[5, 2\] -> \[5, 3\]"):
        grid(main, "weights.0=5", previous=found)
    assert grid(main, "weights.0=5", previous=found, on_drift="keep")[0] == sigs


def test_shared_signature_that_hashes_a_variable_opens(tmp_path, monkeypatch):
    monkeypatch.setenv("HOST", "here")
    main = program(tmp_path, "name: a\nurl: ${oc.env:HOST}/${name}")
    main.dora.shared = tmp_path / "shared"
    [sig], _ = grid(main, "name=b")
    main.dora.dir = tmp_path / "colleague"
    assert main.get_xp_from_sig(sig).cfg.url == "here/b"


def test_excluded_arguments_that_reach_a_list_share_a_hash_and_no_folder(tmp_path):
    main = program(tmp_path, LINKED.replace("${misc.base}", "['${misc.base}']"))
    [first, second], _ = grid(main, "misc.base=2", "misc.base=3")
    assert second.startswith(first) and second != first


@pytest.mark.parametrize("link", ["${misc.base}", "['${misc.base}']"])
def test_a_mean_never_joins_xps_that_an_excluded_argument_made_different(tmp_path, link):
    main = program(tmp_path, LINKED.replace("${misc.base}", link) + "\nseed: 0")
    argvs = [f"misc.base={b} seed={s} misc.log={s}" for b in (2, 3) for s in (1, 2)]
    sigs, _ = grid(main, *argvs)
    found = Query().run(entries.load(main.registry))
    shown = for_others(found, main.dora.is_excluded)
    for one in (found, shown):
        rows = list_means(one, ["seed"], []).json()
        assert {frozenset(r["sigs"]) for r in rows} == {frozenset(sigs[:2]), frozenset(sigs[2:])}
    assert {row["arguments"]["misc.base"] for row in rows} == {"<hidden>", "<hidden 2>"}
