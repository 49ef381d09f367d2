"""A grid's XP runs on the resources that were asked for it."""

import pytest

pytestmark = pytest.mark.slow
HYDRA = """
from dora_like import distrib, get_xp, hydra_main

@hydra_main(config_path="conf", config_name="config", version_base="1.3")
def main(cfg):
    get_xp().link.push_metrics({"ranks": distrib.world_size()})
"""


def test_a_groups_slurm_holds_unless_the_launcher_or_a_flag_sets_that_key(project):
    config = "defaults: [_self_, {model: small}]\nseed: 0\nn: 1\nslurm: {gpus: '${n}', time: 9}"
    project.train(HYDRA).write("proj/conf/config.yaml", config)
    project.write("proj/conf/model/small.yaml", "width: 1")
    project.write("proj/conf/model/big.yaml", "# @package _global_\nslurm: {gpus: 2, time: 60}")
    project.grid("""
        launcher(model="big")
        launcher.slurm(gpus=1)(model="big", seed=1)
        launcher.slurm(gpus=2)({"slurm.gpus": 1}, seed=2)
        launcher(n=2)
    """)
    assert [row["metrics"]["ranks"] for row in project.finish("--check")] == [2, 1, 1, 2]
    project.grid('launcher(model="big", seed=3)')
    assert "use 3 GPU-hours" in project.xp("grid", "g", "--dry_run", "-g", 3).stdout
    project.grid('launcher.search({"model": ["small", "big"]}, metric="loss", trials=2)')
    assert "Slurm settings (gpus, time)" in project.xp("grid", "g", code=1).stderr


def test_one_xp_with_two_gpu_counts_is_an_error_that_names_both_lines(project):
    project.train().grid("launcher(lr=1)\nlauncher.slurm(gpus=2)(lr=1)")
    error = project.xp("grid", "g", code=1).stderr
    assert "grids/g.py:7: XP" in error and "gpus=2, and with gpus=1 at grids/g.py:6" in error
    project.grid("launcher(lr=1)\nlauncher.slurm(gpus=2, time=5).pack(2)(lr=1)")
    assert len(project.submit("--dry_run")) == 1
