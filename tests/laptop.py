"""A project on the test cluster's laptop, with the cluster as its remote `big`."""

import json
import re
import sys
from pathlib import Path

from harness import TESTS, Project, wait_until


class Laptop(Project):
    """`there` is the remote's `dir`, which the laptop cannot see."""

    def __init__(self, root, cluster, folder=None):
        super().__init__(root, cluster)
        self.home = cluster.folder / "share/home"
        self.folder = folder or f"{self.root.parent.name}/proj"
        self.there = self.home / self.folder
        self.env |= {"MINISLURM_DIR": str(cluster.folder), "XP_BACKEND": "local"}
        self.env["XDG_CONFIG_HOME"] = str(self.scratch / "config")
        self.setup = [
            f"export PATH={self.scratch}/bin:{Path(sys.executable).parent}:$PATH",
            f"export SCRATCH={self.scratch}",
        ]
        self.write(".gitignore", "__pycache__/\n/outputs/\n/data/\n*.secret\n")
        self.configure()
        self.git("init", "-q")

    def configure(self, more="", setup=None):
        values = {"host": "login", "dir": f"~/{self.folder}", "setup": setup or self.setup}
        lines = [f"{key} = {json.dumps(value)}" for key, value in values.items()]
        self.write("pyproject.toml", "\n".join(["[tool.xp.remotes.big]", *lines, more, ""]))

    def personal(self, text):
        path = self.scratch / "config/dora_like/config.toml"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)

    def git(self, *args):
        return self.run("git", "-c", "user.name=a", "-c", "user.email=a@b", *args).stdout.strip()

    def commit(self):
        self.git("add", "-A")
        self.git("commit", "-q", "-m", "work")
        return self.git("rev-parse", "HEAD")

    def _arguments(self, command, cwd, env, host):
        arguments = super()._arguments(command, cwd, env, host)
        return {**arguments, "args": [TESTS / "minislurm", "laptop", *map(str, command)]}

    def on(self, *args, **options):
        return self.xp("--on", "big", *args, **options)

    def on_json(self, *args, **options):
        return self.json("--on", "big", *args, **options)

    def trees(self):
        return sorted(self.there.glob(".xp-sent/[0-9a-f]*/[!.]*"))

    def connections(self):
        """The pids of the shared ssh connections."""
        sockets = (s for s in self.cluster.folder.glob("run/*/*") if s.is_socket())
        checks = (self.run("ssh", "-S", s, "-O", "check", "login", code=None) for s in sockets)
        return [pid for check in checks for pid in re.findall(r"pid=(\d+)", check.stderr)]

    def drop_connection(self):
        self.cluster.run("kill", "-9", *wait_until(self.connections))
        wait_until(lambda: not self.connections())
