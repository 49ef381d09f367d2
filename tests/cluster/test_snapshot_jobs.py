import os
import sys

from checkouts import commit_all, git, saving_project
from harness import states, wait_until

LIBRARIES = {"on_path": "libs/a/src/on_path", "hooked": "libs/b/hooked", "renamed": "libs/b/lib"}
SETUP = {
    "libs/a": "name='a', packages=['on_path'], package_dir={'': 'src'}",
    "libs/b": "name='b', packages=['hooked', 'renamed'], package_dir={'renamed': 'lib'}",
}


def install_editable(project):
    """Two real editable installs, one by a .pth path and one by an import hook."""
    for folder, arguments in SETUP.items():
        project.write(f"{folder}/setup.py", f"import setuptools; setuptools.setup({arguments})")
    prefix = project.scratch / "prefix"
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation"]
    project.run(*pip, "--use-pep517", "--prefix", prefix, "-e", "libs/a", "-e", "libs/b")
    [site] = prefix.glob("**/site-packages")
    assert list(site.glob("__editable__*finder.py"))
    (project.scratch / "sitecustomize.py").write_text(f"import site; site.addsitedir('{site}')")
    project.env["PYTHONPATH"] = str(project.scratch)


def test_job_and_its_requeue_run_the_code_as_it_was_submitted(slurm_project, cluster, tmp_path):
    project = saving_project(slurm_project)
    (library := tmp_path / "library").mkdir()
    (library / "part.py").write_text("VALUE = 'committed'")
    commit_all(library)
    git(project.root, "submodule", "add", "-q", library, "vendor")
    files = ["proj/model.py", "proj/untracked.py", "vendor/part.py"]
    files += [f"{folder}/__init__.py" for folder in LIBRARIES.values()]
    imports = ["proj.model", "proj.untracked", "vendor.part", *LIBRARIES]

    def edit(value):
        for name in files:
            project.write(name, f"VALUE = {value!r}")

    edit("submitted")
    install_editable(project)
    grid = (
        f"launcher.slurm_(partition='parked')\nlauncher(imports='{' '.join(imports)}', gate='gate')"
    )
    project.grid(grid)
    [row] = project.submit()
    project.grid(grid + "\nlauncher(seed=1)")
    other = project.submit()[1]
    assert len(os.listdir(project.outputs / "codes")) == 1

    edit("edited while it waited")
    cluster.run("scontrol", "update", f"job={row['job_id']}", "partition=main")
    cluster.run("scancel", other["job_id"])
    wait_until(project.events, what=project.logs)
    project.write("proj/model.py", "raise SystemExit('edited before the requeue')")
    cluster.run("scontrol", "requeue", row["job_id"])
    wait_until(lambda: len(project.events()) == 2, what=project.logs)
    project.open_gate()
    assert states([project.wait_for(row["sig"], "COMPLETED", "FAILED")]) == ["COMPLETED"]
    for ran in project.events():
        assert ran["values"] == ran["child"] == ["submitted"] * len(imports)
