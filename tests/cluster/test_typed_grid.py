"""A typed config from a grid file to the table, with what a worker gets."""

from harness import states

PROGRAM = """
    import os
    import pydantic
    from dora_like import get_xp, typed_main

    class Loader(pydantic.BaseModel):
        kind: str = "plain"
        batch_size: int = 8

    class Torch(Loader):
        kind: str = "torch"
        workers: int = 2

    class Config(pydantic.BaseModel):
        loader: Loader = Loader()
        quiet: bool = False

    @typed_main(
        Config, exclude=["quiet"], devices="own", work_in_folder=True, annotate_metrics=True
    )
    def main(cfg):
        with open("devices", "a") as file:
            print(os.environ["CUDA_VISIBLE_DEVICES"], file=file)
        workers = getattr(cfg.loader, "workers", 0)
        get_xp().link.push_metrics({"load": cfg.loader.batch_size + workers})
"""


def test_typed_grid_runs_each_variant_and_stops_at_drift(slurm_project):
    project = slurm_project.train(PROGRAM)
    project.grid("""
        launcher.slurm_(gpus=2)
        launcher()
        launcher(quiet=True)
        launcher({"loader.kind": "torch"}, workers=5, batch_size=100)
    """)
    rows = project.finish()
    assert states(rows) == ["COMPLETED"] * 2, project.logs()
    assert [row["metrics"]["load"] for row in rows] == [8, 105]
    assert "workers=5" in rows[1]["name"]
    sig = rows[0]["sig"]
    assert sorted((project.outputs / f"xps/{sig}/devices").read_text().split()) == ["0", "1"]
    (row,) = project.json("info", "--sig", sig, "--metrics")["history"]
    assert row["xp"]["host"].startswith("node")
    project.train(PROGRAM.replace("int = 8", "int = 16"))
    errors = project.xp("grid", "g", "--no_monitoring", code=1).stderr
    assert "loader.batch_size: 8 -> 16" in errors
