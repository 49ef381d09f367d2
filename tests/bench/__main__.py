"""`make bench`. It exits 1 if a target is missed. docs/performance.md gives the method."""

import argparse
import compileall
import os
import platform
import re
import sys
import tempfile
import time
import traceback
from importlib import import_module
from pathlib import Path

sys.dont_write_bytecode = False
sys.path.insert(1, str(Path(__file__).resolve().parents[1]))  # For the tests' harness.

from figures import table, write_table  # noqa: E402
from harness import REPOSITORY  # noqa: E402
from stage import Stage  # noqa: E402

SECTIONS = {
    "versus": "Against Dora 0.1.13",
    "packs": "Packs",
    "growth": "Growth",
    "pipelines": "Pipelines",
    "load": "Load on the disk and on Slurm",
    "histories": "Long histories",
    "reading": "Reading metrics",
    "snapshots": "Snapshots",
    "start": "What is added to a program's start",
    "recording": "Recording what an attempt uses",
    "queries": "Queries and reports",
    "staleness": "Staleness",
    "top": "`xp top`",
    "remote": "Working from a laptop",
    "sweep": "Early stopping",
    "adaptive": "Adaptive search",
}


def parse():
    parser = argparse.ArgumentParser(prog="make bench ARGS=...", description=__doc__)
    add = parser.add_argument
    add("sections", nargs="*", metavar="SECTION", help=f"of {', '.join(SECTIONS)}; by default all")
    add("--reuse", action="store_true", help="take Dora's timings from the last run that had them")
    add("--write", action="store_true", help="put the tables in docs/performance.md")
    add("--dora_venv", metavar="FOLDER", help="an environment with Dora, in place of .venv-dora")
    options = parser.parse_args()
    if unknown := set(options.sections) - SECTIONS.keys():
        parser.error(f"there is no section {min(unknown)}. Choose from {', '.join(SECTIONS)}.")
    return options


def conditions():
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cores = (
        f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else platform.fingerprint()}"
    )
    load = f"a load average of {os.getloadavg()[1]:.1f}"
    return f"Measured on {cores}, with Python {platform.python_version()} and {load}."


def run(name, options):
    """Measure one section, and return the work whose target it missed."""
    started = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="bench-") as folder:
        stage = Stage(folder, options.dora_venv)
        try:
            figures = list(import_module(name).measure(stage, options))
        except Exception:  # The other sections are still worth their minutes.
            traceback.print_exc()
            return [f"all of `{name}`, which failed"]
        finally:
            stage.close()
    text = table(SECTIONS[name], figures, conditions())
    print(f"{text} It took {time.monotonic() - started:.0f} s.\n", flush=True)
    if options.write:
        write_table(REPOSITORY / "docs/performance.md", text, SECTIONS.values())
    return [figure.work for figure in figures if figure.holds is False]


def main():
    options = parse()
    compileall.compile_dir(REPOSITORY / "dora_like", quiet=1)  # As pip does when it installs.
    if (load := os.getloadavg()[0]) > 1:
        print(f"The load average is {load:.1f}. Times mean little on a busy machine.\n")
    missed = [work for name in options.sections or SECTIONS for work in run(name, options)]
    print("\n".join(f"Missed: {work}" for work in missed) or "Every target holds.")
    return 1 if missed else 0


sys.exit(main())
