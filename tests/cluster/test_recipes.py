"""The programs that docs/distributed.md shows, as a grid across two nodes."""

from importlib.util import find_spec

import pytest
from harness import TESTS


@pytest.mark.parametrize("library", ["lightning", "accelerate", "jax"])
@pytest.mark.full
def test_recipe_trains_across_two_nodes_and_its_metrics_reach_the_table(slurm_project, library):
    if not find_spec(library):
        pytest.skip("run `pip install -r tests/requirements-recipes.txt`")
    slurm_project.train((TESTS / f"fixtures/recipes/with_{library}.py").read_text())
    slurm_project.grid("launcher.slurm(gpus=2, gpus_per_node=1)()")
    (row,) = slurm_project.finish()
    assert row["state"] == "COMPLETED", slurm_project.logs()
    assert row["metrics"]["ranks"] == 2 and row["metrics"]["loss"] < 0.01
    assert f"{row['job_id']} 2" in slurm_project.cluster.queue("%i %D", states="all")
