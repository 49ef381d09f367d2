"""A Hydra project, through the real commands."""

import json
import sys

import pytest
from harness import states

from dora_like.identity.signature import signature

pytestmark = pytest.mark.slow

PROGRAM = """
import json, os, time
from omegaconf import OmegaConf
from dora_like import get_xp, hydra_main

@hydra_main(config_path="conf", config_name="config", version_base="1.1")
def main(cfg):
    while cfg.gate and not os.path.exists(os.path.join(os.environ["SCRATCH"], cfg.gate)):
        time.sleep(0.1)
    if cfg.lr < 0:
        raise ValueError("a negative rate")
    with open("seen.json", "w") as file:
        json.dump(OmegaConf.to_container(cfg, resolve=True), file)
    get_xp().link.push_metrics({"loss": cfg.lr})

if __name__ == "__main__":
    main()
"""
CONFIG = "defaults: [_self_, {db: a}]\nlr: 1\ndepth: 3\ntext:\ngate:\nslurm: {gpus: 1}\n"


@pytest.fixture
def project(project):
    project.train(PROGRAM)
    project.write("proj/conf/config.yaml", CONFIG)
    project.write("proj/conf/db/a.yaml", "port: 1\nonly_a: 1")
    project.write("proj/conf/db/b.yaml", "port: 2")
    return project


def seen(project, sig):
    return json.loads((project.outputs / "xps" / sig / "seen.json").read_text())


def test_xp_run_and_python_run_the_same_xp_in_its_folder(project):
    sig = signature([("db", "b"), ("lr", 2)])
    project.xp("run", "lr=2", "db=b")
    assert seen(project, sig)["db"] == {"port": 2}
    project.run(sys.executable, "-m", "proj.train", "db=b", "lr=2")
    assert [path.name for path in (project.outputs / "xps").iterdir()] == [sig]
    project.xp("run", "-f", sig, "depth=4")
    assert seen(project, signature([("db", "b"), ("depth", 4), ("lr", 2)]))["lr"] == 2


def test_a_wrong_key_gets_one_message_and_the_programs_error_its_traceback(project):
    refusal = project.xp("run", "dept=2", code=1).stderr
    assert "Did you mean depth?" in refusal
    assert "Traceback" not in refusal
    assert not (project.outputs / "xps").exists()
    failure = project.xp("run", "lr=-1", code=1).stderr
    assert 'raise ValueError("a negative rate")' in failure


def test_hydras_own_commands_make_no_xp(project):
    assert "lr: 5" in project.xp("run", "--", "lr=5", "--cfg", "job").stdout
    project.run(sys.executable, "-m", "proj.train", "--cfg", "job")
    project.train(PROGRAM.replace("get_xp().link.push_metrics", "print"))
    project.run(sys.executable, "-m", "proj.train", "--multirun", "lr=1,2")
    assert len(list(project.root.glob("multirun/**/seen.json"))) == 2
    assert not (project.outputs / "xps").exists()


def test_a_grids_values_reach_the_program(project):
    text = 'é "it\'s" 100% $HOME ${lr\\\n'
    project.grid(f"launcher.bind(db='b', lr=5)(lr=1e-8, text={text!r}, depth=[None, False])")
    rows = project.finish()
    assert states(rows) == ["COMPLETED"], project.logs()
    cfg = seen(project, rows[0]["sig"])
    assert (cfg["text"], cfg["lr"], cfg["depth"]) == (text, 1e-8, [None, False])


def test_a_queued_job_keeps_its_values_when_the_yaml_is_edited(project):
    project.env["XP_LOCAL_CORES"] = "1"
    project.grid("launcher(gate='gate')\nlauncher(db='b', lr=2)")
    first, queued = (row["sig"] for row in project.submit())
    project.wait_for(first, "RUNNING")
    assert project.info(queued)["state"] == "PENDING"
    project.write("proj/conf/config.yaml", CONFIG.replace("depth: 3", "depth: 9"))
    (project.root / "proj/conf/db/b.yaml").unlink()
    project.open_gate()
    project.wait_for(queued, "COMPLETED", timeout=90)
    cfg = seen(project, queued)
    assert (cfg["depth"], cfg["db"], cfg["lr"]) == (3, {"port": 2}, 2)


def test_results_know_a_groups_default_choice(project):
    default, other = signature([]), signature([("db", "b")])
    project.xp("run")
    assert [row["sig"] for row in project.json("ls", "--where", "db=a")] == [default]
    project.xp("run", "db=b")
    rows = project.json("ls", default, other)
    assert [row["arguments"] for row in rows] == [{"db": "a"}, {"db": "b"}]
    assert project.json("diff", default, other)["config"]["db"] == {"a": "a", "b": "b"}
