"""`xp doctor`: check a project and a new cluster, before the first real job."""

import argparse
import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from dora_like import console, env
from dora_like.backends import get_backend
from dora_like.backends.protocol import JobRequest, QueueFull, Unreachable
from dora_like.cli import options
from dora_like.conf import Default, DoraConfig, SlurmConfig
from dora_like.console import plural
from dora_like.errors import XPError
from dora_like.grid.explorer import list_grids
from dora_like.process.tracebacks import one_line, show_error
from dora_like.programs.project import Project
from dora_like.recovery import nodes
from dora_like.registry import files
from dora_like.registry.store import Registry
from dora_like.report.rows import print_json
from dora_like.runtime.xp import XP
from dora_like.shepherd.plan import Wanted
from dora_like.shepherd.send import Codebase, Sender
from dora_like.worker import probe


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--job", action="store_true", help="also send a tiny job to two nodes")
    add("-p", "--partition", help="in place of the project's")
    add("--wait", type=options.positive, default=15, metavar="MIN", help="for that job; 15")
    add("--forget_nodes", action="store_true", help="let jobs use the avoided nodes again")
    add("--backend", choices=("local", "slurm"), help="by default, Slurm if set up")
    options.add_json(parser)


class Doctor:
    def __init__(self, args: argparse.Namespace, project: Project) -> None:
        self.args, self.project = args, project
        self.found: list[dict[str, Any]] = []

    def note(self, check: str, status: str, detail: str) -> None:
        self.found.append({"check": check, "status": status, "detail": detail})
        if not self.args.json:
            lines = ("\n" + " " * 24).join(map(console.printable, detail.split("\n")))
            print(f"{status:<9}{check:<15}{lines}", flush=True)

    def check(self, name: str, look: Callable[[], str], if_not: str = "failed") -> bool:
        try:
            self.note(name, "ok", look())
            return True
        except XPError as error:
            self.note(name, if_not, str(error))
        except Exception as error:  # From the user's code, as a rule.
            show_error(error)
            self.note(name, if_not, one_line(error))
        return False

    def examine(self) -> None:
        loads = self.check("project", self.load)
        writes = loads and self.check("output folder", self.write)
        registry = self.project.registry if loads else Registry(DoraConfig())
        if loads and self.args.forget_nodes:
            nodes.forget(registry)
        for node, why in nodes.avoided(registry).items() if loads else ():
            advice = "Jobs avoid it for a day, or until `xp doctor --forget_nodes`."
            self.note("broken node", "warning", f"{node}: {why}\n{advice}")
        self.backend = get_backend(self.args.backend or "", registry)
        for name, look, is_vital in self.backend.checks():
            if not self.check(name, look, "failed" if is_vital else "warning") and is_vital:
                return
        if not self.backend.has_nodes:
            without = "Slurm is not in use, so jobs run on this machine."
            if env.CODE.get():
                without += "\nIf a module provides it, load that in the remote's `setup`."
            self.note("slurm", "failed" if self.args.job else "warning", without)
        fits = loads and self.check("default job", self.fit)
        if self.args.job and writes and fits and self.backend.has_nodes:
            self.send_job(registry)

    def load(self) -> str:
        main = self.project.host
        asked = {"partition": self.args.partition} if self.args.partition else {}
        self.slurm = main.get_slurm_config().updated({**env.SITE.get(), **asked})
        grids = list_grids(self.project, main.dora.grid_package)
        if not self.project.has_main:
            return f"{self.project.root} runs commands, with {plural(len(grids), 'grid')}"
        return f"{main.target} loads from {self.project.root}, with {plural(len(grids), 'grid')}"

    def write(self) -> str:
        registry = self.project.registry
        with registry.lock():  # It writes, and needs hard links.
            free = shutil.disk_usage(registry.dir).free
        return f"{registry.dir} can be written and locked, and has {free / 1e9:,.0f} GB free"

    def request(self, registry: Registry, slurm: SlurmConfig) -> JobRequest:
        main, root = self.project.host, str(self.project.root)
        sender = Sender(registry, self.backend, Codebase(main.target, main.package, root, root))
        xp = XP(registry.dora, "doctor", [], [])
        return sender.request([Wanted(xp, slurm)])

    def accepted(self, slurm: SlurmConfig) -> JobRequest:
        request = self.request(self.project.registry, slurm)
        with suppress(QueueFull):  # Only while some of the user's jobs are queued.
            self.backend.check(request)
        return request

    def refusal_of(self, slurm: SlurmConfig) -> str:
        try:
            self.accepted(slurm)
        except Unreachable:
            raise
        except XPError as error:
            return str(error)
        return ""

    def fit(self) -> str:
        try:
            request = self.accepted(self.slurm)
        except Unreachable:
            raise
        except XPError as error:
            with console.Progress("Trying other settings"):
                remedy = self.backend.remedy(self.slurm, self.refusal_of)
            raise XPError(f"{error}\n{remedy}".strip()) from None
        shape, memory = request.shape, request.shape.megabytes_per_node
        parts = [
            f"{plural(shape.nodes, 'node')} with {plural(shape.gpus_per_node, 'GPU')}",
            shape.cpus_per_task and f"{plural(shape.cpus_per_task, 'CPU')} a task",
            memory and f"{memory / 1024:.3g} GB",
            shape.minutes and f"{shape.minutes:,} min",
        ]
        return "fits: " + ", ".join(str(part) for part in parts if part)

    def send_job(self, registry: Registry) -> None:
        scratch = files.temporary_name(registry.dir / "doctor")
        tiny = replace(
            self.slurm, gpus=min(self.slurm.gpus, 1), gpus_per_node=None, dependents=0,
            time=Default(10), cpus_per_gpu=Default(1), cpus_per_task=None,
        )  # fmt: skip
        try:
            request = self.request(Registry(replace(registry.dora, dir=Path(scratch))), tiny)
            on_two = replace(request, shape=replace(request.shape, nodes=2))
            if self.check("two nodes", lambda: self.takes(on_two), "warning"):
                request = on_two
            for step, passed, detail in probe.run(self.backend, request, self.args.wait * 60):
                self.note(step, "ok" if passed else "failed", detail)
        except XPError as error:
            self.note("job", "failed", str(error))
        finally:
            shutil.rmtree(scratch, ignore_errors=True)

    def takes(self, request: JobRequest) -> str:
        try:
            self.backend.check(request)
        except XPError as error:
            raise XPError(f"{error}\nTrying one node.") from None
        return "Slurm takes such a job"


def run(args: argparse.Namespace, project: Project) -> int:
    doctor = Doctor(args, project)
    doctor.examine()
    if args.json:
        print_json(doctor.found)
    return int(any(one["status"] == "failed" for one in doctor.found))
