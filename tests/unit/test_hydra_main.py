"""A decorated Hydra program, run in this process."""

import importlib
import logging
import os
import pickle
import sys

import pytest
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra_apps import Conf

from dora_like import XPError, hydra_main
from dora_like.identity.signature import signature

CONFIG = """
defaults: [_self_, {db: a}]
lr: 1
name: run
url: ${oc.env:TOKEN}/${name}
out: ${hydra:run.dir}
dora: {dir: "100% $out"}
hydra:
  job:
    env_copy: [TOKEN]
"""
PROGRAM = """
from dora_like import hydra_main

@hydra_main(config_path="conf", config_name="config", version_base=%r)
def main(cfg):
    return body(cfg)
"""


@pytest.fixture
def conf(tmp_path):
    conf = Conf(tmp_path)
    conf.write(config=CONFIG, db__a="port: 1\nonly_a: 1", db__b="port: 2")
    return conf


@pytest.fixture
def load(conf, tmp_path, monkeypatch):
    """Gives a `main` that runs `body(cfg)`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("TOKEN", "hunter2")
    monkeypatch.setattr(logging.root, "handlers", [])
    monkeypatch.setattr(logging.root, "level", logging.root.level)

    def load(body=lambda cfg: cfg, version_base="1.3"):
        (tmp_path / "hydra_program.py").write_text(PROGRAM % version_base)
        module = importlib.import_module("hydra_program")
        module.body = body
        return module.main

    yield load
    sys.modules.pop("hydra_program", None)


def registered(main, *argv):
    return main.init_xp(main.get_xp(argv))


@pytest.mark.parametrize("version_base", ["1.1", "1.3"])
def test_the_run_directory_is_the_xps_folder(load, tmp_path, version_base):
    from hydra.utils import get_original_cwd

    from dora_like import get_xp, to_absolute_path

    def body(cfg):
        cfg.lr = 9
        logging.getLogger("mine").info("hello")
        return cfg.out, os.getcwd(), get_original_cwd(), to_absolute_path("x"), get_xp().cfg.lr

    main = load(body, version_base)
    xp = registered(main, "lr=2")
    worked_in = xp.folder if version_base == "1.1" else tmp_path
    assert main.run_xp(xp) == (str(xp.folder), str(worked_in), str(tmp_path), f"{tmp_path}/x", 2)
    assert xp.folder == tmp_path / "100% $out/xps" / signature([("lr", 2)])
    assert "lr: 2" in (xp.folder / ".hydra/config.yaml").read_text()
    assert "hello" in (xp.folder / "hydra_program.log").read_text()
    assert os.getcwd() == str(tmp_path)


def test_only_rank_0_saves_the_config(load, monkeypatch):
    main = load()
    xp = registered(main)
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert main.run_xp(xp).lr == 1
    assert not (xp.folder / ".hydra").exists()


def test_a_variable_is_hashed_as_in_dora_but_never_written_and_is_no_drift(load, monkeypatch):
    main = load(lambda cfg: cfg.url)
    xp = registered(main, "name=b")
    assert xp.sig == signature([("name", "b"), ("url", "hunter2/b")])
    assert main.run_xp(xp) == "hunter2/b"
    written = [path for path in main.dora.dir.rglob("*") if path.is_file()]
    assert {"config.yaml", "hydra.yaml", "overrides.yaml"} < {path.name for path in written}
    assert not [path for path in written if b"hunter2" in path.read_bytes()]
    monkeypatch.setenv("TOKEN", "other")
    again = main.get_xp(["name=b"])
    assert (again.sig, again.cfg.url) == (xp.sig, "other/b")


def test_the_programs_exception_comes_out_as_it_is_and_leaves_no_state(load, capsys):
    main = load(lambda cfg: 1 / 0)
    with pytest.raises(ZeroDivisionError) as raised:
        main.run_xp(registered(main))
    assert raised.value.__context__ is None
    assert capsys.readouterr().err == ""
    assert not GlobalHydra.instance().is_initialized()
    assert not HydraConfig.initialized()


def test_a_running_program_can_look_up_other_xps_and_compose(load):
    def body(cfg):
        from hydra import compose

        with pytest.raises(XPError):
            main.get_xp(["nope=1"])
        found = main.get_xp_from_sig(other.sig).cfg.db.port, main.get_xp(["lr=3"]).cfg.lr
        return *found, compose("config").lr, HydraConfig.get().job.name

    main = load(body, "1.1")
    other = registered(main, "db=b")
    assert main.run_xp(registered(main)) == (2, 3, 1, "hydra_program")


def test_hydras_callbacks_are_called(load, conf):
    callback = "{_target_: hydra.experimental.callbacks.LogJobReturnCallback}"
    conf.write(config=f"{CONFIG}  callbacks: {{log: {callback}}}")
    main = load(lambda cfg: "the answer")
    xp = registered(main)
    main.run_xp(xp)
    assert "return value: the answer" in (xp.folder / "hydra_program.log").read_text()


def test_a_long_lived_process_sees_an_edit(load, conf):
    main = load()
    assert main.get_xp(["lr=2"]).delta == [("lr", 2)]
    conf.write(config=CONFIG.replace("lr: 1", "lr: 2"))
    assert main.get_xp(["lr=2"]).delta == []


def test_a_job_runs_with_its_recorded_values_after_its_option_and_key_are_gone(load, conf):
    main = load()
    xp = registered(main, "db=b", "lr=5")
    (conf.folder / "db/b.yaml").unlink()
    conf.write(config=CONFIG.replace("lr: 1\n", "").replace("name: run", "name: new"))
    main.schema.refresh()
    reproduced = main.get_xp(main.get_argv_from_sig(xp.sig))
    assert reproduced.sig == xp.sig
    for cfg in main.run_job(main.dora, xp.sig, xp.argv), reproduced.cfg:
        assert (cfg.db, cfg.lr, cfg.name) == ({"port": 2}, 5, "run")


def test_the_slurm_section_may_be_assigned_after_decorating(load):
    main = load()
    main._base_cfg.slurm = {"gpus": 4}
    main._base_cfg.slurm.partition = "mine"
    slurm = main.get_slurm_config()
    assert (slurm.gpus, slurm.partition) == (4, "mine")
    assert pickle.loads(pickle.dumps(main)) is main


def test_an_unknown_argument_of_the_decorator_is_refused():
    with pytest.raises(XPError, match="Did you mean version_base"):
        hydra_main("config", "conf", versionbase="1.3")(lambda cfg: None)
