"""Helpers for the tests of working folders."""


def commit(project, ignored=""):
    project.write(".gitignore", f"/outputs/\n{ignored}")
    identity = "-c user.name=a -c user.email=a@example.org"
    project.run("sh", "-c", f"git init -q && git add -A && git {identity} commit -qm change")
    return project.run("git", "rev-parse", "HEAD").stdout.strip()


def work(project, row):
    return project.outputs / "xps" / row["sig"] / "work/project"


def own_files(project, row):
    top = work(project, row)
    return {
        str(path.relative_to(top)): path.read_text() for path in top.rglob("*") if not path.is_dir()
    }
