"""`xp doctor`: check a project and a new cluster, before the first real job."""

import argparse
import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from dora_like import console
from dora_like.backends import get_backend
from dora_like.backends.protocol import Order, QueueFull
from dora_like.backends.slurm import checkup, probe
from dora_like.cli import options
from dora_like.conf import Default, DoraConfig, SlurmConfig
from dora_like.console import plural
from dora_like.entry.project import Project
from dora_like.errors import XPError
from dora_like.grid.finding import list_grids
from dora_like.registry import files
from dora_like.registry.store import Registry
from dora_like.registry.xp import XP
from dora_like.report.rows import print_json
from dora_like.shepherd.plan import Action, Verb, Wanted
from dora_like.shepherd.send import Program, Sender
from dora_like.shepherd.sheep import Sheep
from dora_like.worker.tracebacks import one_line, show_error


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--job", action="store_true", help="also send a tiny job to two nodes")
    add("-p", "--partition", help="in place of the project's")
    add("--wait", type=options.positive, default=15, metavar="MIN", help="for that job; 15")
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
        self.backend = get_backend(self.args.backend or "", registry)
        if self.backend.name == "slurm":
            if not self.check("slurm", checkup.controller):
                return
            self.check("partitions", checkup.partitions)
            self.check("accounting", checkup.accounting, "warning")
            self.check("limits", checkup.limits, "warning")
        else:
            without = "Slurm is not in use, so jobs run on this machine."
            self.note("slurm", "failed" if self.args.job else "warning", without)
        fits = loads and self.check("default job", self.fit)
        if self.args.job and writes and fits and self.backend.name == "slurm":
            self.send_job(registry)

    def load(self) -> str:
        main = self.project.main
        asked = {"partition": self.args.partition} if self.args.partition else {}
        self.slurm = main.get_slurm_config().updated(asked)
        grids = list_grids(self.project, main.dora.grid_package)
        return f"{main.target} loads from {self.project.root}, with {plural(len(grids), 'grid')}"

    def write(self) -> str:
        registry = self.project.registry
        with registry.lock():  # It writes, and needs hard links.
            free = shutil.disk_usage(registry.dir).free
        return f"{registry.dir} can be written and locked, and has {free / 1e9:,.0f} GB free"

    def order(self, registry: Registry, slurm: SlurmConfig) -> Order:
        main, root = self.project.main, str(self.project.root)
        sender = Sender(registry, self.backend, Program(main.target, main.package, root, root))
        xp = XP(registry.dora, "doctor", [], [])
        return sender.order([Action(Verb.SUBMIT, Sheep(xp), "", Wanted(xp, slurm))])

    def fit(self) -> str:
        order = self.order(self.project.registry, self.slurm)
        with suppress(QueueFull):
            self.backend.check(order)
        shape, memory = order.shape, order.shape.megabytes_per_node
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
            order = self.order(Registry(replace(registry.dora, dir=Path(scratch))), tiny)
            on_two = replace(order, shape=replace(order.shape, nodes=2))
            if self.check("two nodes", lambda: self.takes(on_two), "warning"):
                order = on_two
            for step, passed, detail in probe.run(order, self.args.wait * 60):
                self.note(step, "ok" if passed else "failed", detail)
        except XPError as error:
            self.note("job", "failed", str(error))
        finally:
            shutil.rmtree(scratch, ignore_errors=True)

    def takes(self, order: Order) -> str:
        try:
            self.backend.check(order)
        except XPError as error:
            raise XPError(f"{error}\nTrying one node.") from None
        return "Slurm takes such a job"


def run(args: argparse.Namespace, project: Project) -> int:
    doctor = Doctor(args, project)
    doctor.examine()
    if args.json:
        print_json(doctor.found)
    return int(any(one["status"] == "failed" for one in doctor.found))
