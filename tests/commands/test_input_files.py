"""Which files are a run's inputs, and which are its own."""

import pytest

pytestmark = pytest.mark.slow


def test_a_file_that_hydra_looked_for_in_vain_is_part_of_what_an_xp_used(project):
    project.train(
        """
        from dora_like import hydra_main

        @hydra_main(config_path="conf", config_name="config", version_base="1.3")
        def main(cfg):
            pass
        """
    )
    project.write(
        "proj/conf/config.yaml",
        """
        defaults: [_self_, {optim: adam}, {optional local: default}]
        hydra: {searchpath: [pkg://proj.shared]}
        dora: {exclude: [workers]}
        hidden: 8
        workers: 1
        """,
    )
    project.write("proj/shared/__init__.py", ""), project.write("proj/shared/optim/adam.yaml", "")
    project.grid("launcher(); launcher(hidden=2)")
    project.finish()

    def changed():
        return [row["changed"] for row in project.json("ls", "g")]

    local, adam = "proj/conf/local/default.yaml", "proj/conf/optim/adam.yaml"
    project.write("proj/conf/local/other.yaml", "# @package _global_\nhidden: 99\n")
    project.write(local, "# @package _global_\nworkers: 4\n")
    assert changed() == [[], []]
    project.write(local, "# @package _global_\nhidden: 99\n")
    assert changed() == [[local], []]
    assert "+hidden: 99" in project.xp("diff", project.json("ls", "g")[0]["sig"]).stdout
    project.xp("accept", "g")
    project.write(adam, "lr: 1\n")
    assert changed() == [[adam], [adam]]
