"""Twenty edits, each of which must make exactly its own XP stale. `make pythons` runs this file on
the oldest and the newest Python that we support."""

import shutil
from importlib.util import find_spec

import pytest
from harness import states, wait_until
from sites import bare_environment, install

TRAIN = """
    import argparse, os, signal, subprocess, sys, time
    from pathlib import Path
    from dora_like import argparse_main, get_xp

    parser = argparse.ArgumentParser()
    parser.add_argument("--case")
    parser.add_argument("--corpus")

    def control():
        import proj.untouched

    def lazy_import():
        from proj.lazy import value

    def executed_config():
        exec(Path("settings/executed.py").read_text(), {})

    def regenerated_data():
        Path("data/table.csv").read_text()

    def one_of_many_images():
        for path in Path("data/images").glob("*/*.jpg"):
            path.read_bytes()

    def named_folder_outside():
        os.system(f"cat {get_xp().cfg.corpus}/* > /dev/null")

    def upgraded_package():
        import bleu

    def namespace_package():
        import corp.metrics

    def editable_library():
        import library

    def subprocess_import():
        subprocess.run([sys.executable, "-c", "import proj.child"], check=True)

    def killed():
        import proj.doomed
        get_xp().link.push_metrics({"loss": 1})
        os.kill(os.getpid(), signal.SIGKILL)

    def cached_bytecode():
        import proj.compiled

    def changed_while_running():
        scratch = Path(os.environ["SCRATCH"])
        Path("data/live.txt").read_text()
        (scratch / "has_read").touch()
        while not (scratch / "gate").exists():
            time.sleep(0.05)

    class Samples:
        def __init__(self, module):
            self.module = module

        def __len__(self):
            return 1

        def __getitem__(self, index):
            return __import__(self.module, fromlist=["value"]).value()

    def load(module, method):
        from torch.utils.data import DataLoader
        assert list(DataLoader(Samples(module), num_workers=1, multiprocessing_context=method))
        assert module not in sys.modules

    def forked_worker():
        load("proj.forked", "fork")

    def spawned_worker():
        load("proj.spawned", "spawn")

    def torch_compile():
        import torch

        @torch.compile(backend="eager")
        def step(x):
            from proj.traced import value
            return x * value()

        assert step(torch.ones(1)) == 1

    @argparse_main(parser)
    def main():
        globals()[get_xp().cfg.case]()
"""
HYDRA = """
    import hydra
    from dora_like import hydra_main

    @hydra_main(config_name="config", config_path="conf", version_base="1.3")
    def main(cfg):
        assert hydra.utils.instantiate(cfg.model) == 1
"""
FUNCTION = "def value():\n    return 1\n"
EDITED_FUNCTION = FUNCTION.replace("1", "2")


def set_up(project):
    site = project.scratch / "site-packages"
    project.env["PYTHONPATH"] += f":{site}:{project.scratch}/library"
    project.train(TRAIN).write("pyproject.toml", '[tool.xp]\nmain = "proj.train"\n')
    project.write(".gitignore", "/data/\n/outputs/\n__pycache__/\n")
    project.run("git", "init", "-q")
    project.write("proj/untouched.py", FUNCTION)
    return site


def edit_function(project, name):
    project.write(f"proj/{name}.py", FUNCTION)
    return f"proj/{name}.py", lambda: project.write(f"proj/{name}.py", EDITED_FUNCTION)


def edit_file(project, name, before, after):
    project.write(name, before)
    return str(name), lambda: project.write(name, after)


def case_of(row):
    return row["name"].partition("case=")[2].split()[0]


def check(project, edits, already=()):
    """No XP is stale before the edits. After them, each names the one thing that was its own."""

    def marks():
        return {case_of(row): (row["stale"], row["changed"]) for row in project.json("ls")}

    fresh = dict.fromkeys([*edits, "control"], (False, []))
    stale = {case: (True, [name]) for case, (name, _) in edits.items()}
    assert marks() == fresh | {case: stale[case] for case in already}, project.logs()
    for _, edit in edits.values():
        edit()
    assert marks() == fresh | stale


@pytest.mark.slow
def test_no_edit_is_missed(project):
    site, other = set_up(project), project.scratch / "other"
    other_site, corpus = bare_environment(other), project.scratch / "corpus"
    install(site, "bleu", "1.5", ["bleu.py"], listed_in=None)
    install(site, "corp-metrics", "1.0", ["corp/metrics/__init__.py"])
    install(site, "corp-unused", "1.0", ["corp/unused/__init__.py"])
    install(other_site, "rouge-score", "1.0", ["rouge/__init__.py"], "top_level.txt")
    images = [f"data/images/{n % 3}/{n}.jpg" for n in range(300)]
    for name in images:
        project.write(name, "old")
    project.write(corpus / "part-0", "old")
    project.write("data/shards/0.parquet", "")
    project.write("proj/with_hydra.py", HYDRA)
    project.write("proj/conf/config.yaml", "case: none\nmodel:\n  _target_: proj.target.value\n")
    project.write("constant.py", "from proj.constants import RATE")
    project.write("by_shell.sh", f"source {other}/bin/activate\npython -c 'import rouge'\n")
    project.write("proj/vocabulary.py", "WORDS = open('proj/' + 'words.txt').read()")
    project.write(
        "proj/direct.py",
        """
        import argparse
        from dora_like import argparse_main
        from proj import vocabulary

        parser = argparse.ArgumentParser()
        parser.add_argument("--case")

        @argparse_main(parser, dir="outputs")
        def main():
            pass

        if __name__ == "__main__":
            main()
        """,
    )
    library = project.scratch / "library/library.py"
    edits = {
        "constant": edit_file(project, "proj/constants.py", "RATE = 0.1", "RATE = 0.2"),
        "lazy_import": edit_function(project, "lazy"),
        "hydra_target": edit_function(project, "target"),
        "executed_config": edit_file(project, "settings/executed.py", "depth = 2", "depth = 3"),
        "regenerated_data": edit_file(project, "data/table.csv", "1,2", "2,1"),
        "upgraded_package": ("bleu", lambda: install(site, "bleu", "2.0", ["bleu.py"], None)),
        "namespace_package": (
            "corp-metrics",
            lambda: install(site, "corp-metrics", "1.1", ["corp/metrics/__init__.py"]),
        ),
        "other_environment": (
            "rouge-score",
            lambda: install(other_site, "rouge-score", "2.0", ["rouge/__init__.py"]),
        ),
        "editable_library": edit_file(project, library, FUNCTION, EDITED_FUNCTION),
        "subprocess_import": edit_function(project, "child"),
        "killed": edit_function(project, "doomed"),
        "cached_bytecode": edit_function(project, "compiled"),
        "read_at_import": edit_file(project, "proj/words.txt", "cat", "dog"),
        "named_folder_outside": (str(corpus), lambda: project.write(corpus / "part-0", "new")),
        "declared_pattern": (
            "data/shards/*.parquet",
            lambda: project.write("data/shards/1.parquet", ""),
        ),
        "one_of_many_images": ("data/images/**/*.jpg", lambda: project.write(images[7], "new")),
        "changed_while_running": edit_file(project, "data/live.txt", "old", "new"),
    }
    plain = [case for case in edits if f"def {case}(" in TRAIN and case != "cached_bytecode"]
    project.grid(f"""
        from proj import with_hydra
        launcher.slurm_(gpus=0)
        for case in {["control", *plain]}:
            launcher(case=case, **({{"corpus": "{corpus}"}} if "outside" in case else {{}}))
        launcher.program(with_hydra.main)(case="hydra_target")
        launcher.program("python constant.py")(case="constant")
        launcher.program("bash by_shell.sh")(case="other_environment")
        launcher.program("true", inputs=["data/shards/*.parquet"])(case="declared_pattern")
    """)
    project.submit()
    wait_until((project.scratch / "has_read").exists, what=project.logs)
    edits["changed_while_running"][1]()
    project.open_gate()
    failed = [case_of(row) for row in project.finish(code=None) if row["state"] != "COMPLETED"]
    assert failed == ["killed"], project.logs()
    project.run("python", "-c", "import proj.compiled")
    assert list(project.root.glob("proj/__pycache__/compiled.*.pyc"))
    project.xp("run", "--", "--case=cached_bytecode")
    project.run("python", "-m", "proj.direct", "--case=read_at_import")
    shutil.rmtree(project.outputs / "codes")
    install(site, "corp-unused", "2.0", ["corp/unused/__init__.py"])
    assert len(edits) == 17
    check(project, edits, already=["changed_while_running"])


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("torch"), reason="torch is not installed")
def test_no_edit_is_missed_under_torch(project):
    set_up(project)
    edits = {
        "forked_worker": edit_function(project, "forked"),
        "spawned_worker": edit_function(project, "spawned"),
        "torch_compile": edit_function(project, "traced"),
    }
    project.grid(f"for case in {['control', *edits]}: launcher.slurm(gpus=0)(case=case)")
    assert states(project.finish(code=None)) == ["COMPLETED"] * 4, project.logs()
    check(project, edits)
