"""`make chaos`: XPs go through random faults on a real cluster, then their evidence is checked.

The seed fixes which faults come, and in what order. Where each one lands depends on timing too.
"""

import argparse
import itertools
import json
import random
import shutil
import sys
import tempfile
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from faults import KILLED_AT
from harness import TESTS, XP, Cluster, Project, cluster_needs, states, wait_until

SECONDS_AN_XP = 2  # How long the faults go on.
NODES = ("node1", "node2", "node3")
RETRYABLE = ("FAILED", "CANCELLED", "TIMEOUT", "OUT_OF_MEMORY", "LOST")
KILLED = (-9, 137, 255)  # The last is ssh's word for it.
LAST_WORDS = 10  # Seconds from a program's last line to its outcome, on a busy machine.

# The grids grow while the faults go on, so that there is always something to submit. Half of
# the XPs are packed.
GRID = """
import os, pathlib
launcher.slurm_(partition="scavenge", gpus=0, cpus_per_task=6, mem_per_gpu=1, hang_minutes=0.25)
for seed in range(pathlib.Path(os.environ["SCRATCH"], "released").stat().st_size):
    if seed % 3 != {skipped}:
        packed = launcher.pack(slots=3, jobs=2) if seed % 2 == 0 else launcher
        packed.slurm(gpus=4 if seed % 20 == 7 else 0, time=60 + seed % 2)(seed=seed)
"""
MOST_SETBACKS = 0.02  # The share of XPs that may need --retry.


class Chaos:
    def __init__(self, project, xps):
        self.project, self.cluster, self.xps = project, project.cluster, xps
        self.counts, self.problems, self.crashes = Counter(), [], []
        self.setbacks = set()  # Ends that needed --retry.
        self.calm, self.began = threading.Event(), time.monotonic()

    def say(self, text):
        print(f"{time.monotonic() - self.began:4.0f} s  {text}", flush=True)

    def release(self, count):
        with open(self.project.scratch / "released", "ab") as file:
            file.truncate(count)

    def grid(self, name, *flags, command=(XP,), host=None):
        """Returns the rows, or None if the command did not get that far."""
        arguments = (*command, "grid", name, *flags, "--no_monitoring", "--json")
        done = self.project.run(*arguments, code=None, host=host)
        self.counts["grid commands"] += 1
        self.counts["submitters killed"] += done.returncode in KILLED
        if "Traceback" in done.stderr or done.returncode not in (0, 1, *KILLED):
            self.problems.append(f"xp grid {name} broke: {done.stderr}")
        if done.returncode == 1:
            self.say(done.stderr.strip().splitlines()[-1][:150])
        rows = json.loads(done.stdout) if done.returncode == 0 else None
        for row in rows or []:
            if row["state"] in RETRYABLE:
                self.setbacks.add((row["sig"], row["job_id"], row["state"], row["reason"]))
        return rows

    def submit(self, dice):
        flags = dice.choice([[], [], ["--retry"], ["--retry", "--replace"]])
        if "--replace" in flags:
            flags.append(f"seed=*{dice.randrange(10)}")
        command = (*KILLED_AT, dice.randint(1, 14)) if dice.random() < 0.7 else (XP,)
        host = "node4" if dice.random() < 0.1 else None
        self.grid(f"g{dice.randrange(3)}", *flags, command=command, host=host)

    def busy_node(self, dice):
        """By the programs' notes, since the controller may be down."""
        recent = sorted({event["host"] for event in self.project.events()[-30:]}) or NODES
        return recent[int(dice.random() * len(recent))]

    def preempt(self, dice):
        node = self.busy_node(dice)
        self.say(f"a job of higher priority asks for {node}")
        flags = ("--job-name=urgent", "--exclusive", f"--nodelist={node}", "--output=/dev/null")
        sent = self.cluster.run("sbatch", *flags, "--wrap=sleep 1", check=False)
        self.counts["preempting jobs"] += bool(sent)

    def crash(self, dice):
        node, seconds = self.busy_node(dice), dice.uniform(5, 45)
        self.say(f"{node} crashes, for {seconds:.0f} s")
        began = time.time()
        self.cluster.minislurm("crash", node)
        self.crashes.append((node, began, time.time()))
        self.counts["node crashes"] += 1
        self.calm.wait(seconds)
        self.cluster.minislurm("revive", node)

    def kill_pack(self, dice):
        """Every process of one pack's job at once, but for its batch script."""
        recent = [event for event in self.project.events()[-30:] if event["leader"]]
        if recent and not self.cluster.on_nfs:
            event = dice.choice(recent)
            began, command = (
                time.time(),
                self.cluster.run("ps", "-o", "args=", "-p", event["leader"], check=False),
            )
            if "dora_like.worker rank" in command:
                self.say(f"job {event['run']}, a pack's, is killed")
                self.cluster.run("kill", "-KILL", event["leader"], check=False)
                self.crashes.append((event["host"], began, time.time()))
                self.counts["pack jobs killed"] += 1

    def outage(self, dice):
        seconds, hangs = dice.uniform(5, 20), dice.random() < 0.5
        self.say(f"the controller {'hangs' if hangs else 'is down'}, for {seconds:.0f} s")
        self.counts["controller outages"] += 1
        if hangs:  # Its clients time out, and it acts on their requests late.
            controller = self.cluster.run("cat", "/run/slurmctld.pid").strip()
            self.cluster.run("kill", "-STOP", controller)
            self.calm.wait(seconds)
            self.cluster.run("kill", "-CONT", controller)
        else:
            with self.cluster.outage():
                self.calm.wait(seconds)

    def repeat(self, fault, mean_pause, seed):
        dice = random.Random(seed)
        try:
            while not self.calm.wait(dice.uniform(0, 2 * mean_pause)):
                fault(dice)
        finally:
            self.calm.set()  # A fault that could not be made ends the run.

    def storm(self, seed):
        faults = [(self.submit, 4)] * 3 + [(self.preempt, 20), (self.crash, 30), (self.outage, 45)]
        faults.append((self.kill_pack, 25))
        if self.cluster.on_nfs:  # Those nodes cannot be crashed.
            faults.remove((self.crash, 30))
        self.release(1)
        with ThreadPoolExecutor(len(faults)) as pool:
            running = [pool.submit(self.repeat, *f, f"{seed}/{n}") for n, f in enumerate(faults)]
            try:
                for count in range(self.xps):
                    self.release(count + 1)
                    self.calm.wait(SECONDS_AN_XP)
                    if count == self.xps * 3 // 4:
                        self.say("node3's GPU breaks, for good")
                        (self.project.scratch / "broken-node3").touch()
            finally:
                self.calm.set()
        for thread in running:
            thread.result()

    def is_a_pack(self, job, live):
        """Such a job is no one XP's. It must leave by itself, which `settle` waits for."""
        token = next(name for one, _, name in live if one == job).rpartition("_")[2]
        return json.loads((self.project.outputs / "tickets" / token / "ticket.json").read_text())[
            "pack"
        ]

    def settle(self):
        """With no more faults, one command must end every orphan, and the rest must finish."""
        self.say("the faults stop")
        rows = wait_until(lambda: self.grid("all", "--retry"))
        live = [line.split() for line in self.cluster.queue("%i %T %j")]
        ours = {job for job, state, name in live if state != "COMPLETING" and name != "urgent"}
        orphans = [
            job for job in ours - {r["job_id"] for r in rows} if not self.is_a_pack(job, live)
        ]
        self.problems += [f"job {job} is an orphan" for job in orphans]

        def finished():
            rows = self.grid("all", "--retry")
            return rows if rows and set(states(rows)) == {"COMPLETED"} else None

        rows = wait_until(finished, 1200, lambda: Counter(states(self.grid("all"))))
        wait_until(lambda: not self.cluster.queue(), what=lambda: self.cluster.queue("%i %T %j"))
        for host in NODES if self.cluster.on_nfs else ["login"]:
            found = self.project.run("pgrep", "-af", "dora_like[.]worker", host=host, code=None)
            self.problems += [f"processes remain:\n{found.stdout}"] if found.stdout else []
        return rows


def check_evidence(sigs, events, crashes):
    """Returns what is wrong, and some counts."""
    runs, problems, counts = defaultdict(lambda: defaultdict(list)), [], Counter()
    for event in sorted(events, key=lambda event: event["time"]):
        runs[event["sig"]][event["run"], event.get("leader") and event["supervisor"]].append(event)
    for sig in sigs:
        attempts = list(runs[sig].values())
        everything = [event for attempt in attempts for event in attempt]
        counts["attempts"] += len(attempts)
        counts["XPs that resumed"] += len(attempts) > 1
        in_turn = all(a[-1]["time"] < b[0]["time"] for a, b in itertools.pairwise(attempts))
        if not in_turn or any(event["kind"] == "overlap" for event in everything):
            problems.append(f"{sig}: attempts overlap")
        counts["hangs"] += sum(event["kind"] == "hang" for event in everything)
        counts["starts on the broken node"] += sum(e["kind"] == "broken" for e in everything)
        ends = [[event for event in attempt if event["kind"] == "end"] for attempt in attempts]
        whole = [end for end in ends if end and len(end) == end[0]["ranks"]]
        steps = {(event["rank"], event["step"]) for event in everything if event["kind"] == "step"}
        if not whole or len(steps) != whole[0][0]["ranks"] * whole[0][0]["steps"]:
            problems.append(f"{sig}: lost, since its work was not all done")
        for end in ends[:-1]:
            if end in whole and _crashed_just_after(end, crashes):
                counts["ends that a crash kept from being recorded"] += 1
            elif end in whole:
                problems.append(f"{sig}: ran again after job {end[0]['run']} had completed it")
    return problems, counts


def _crashed_just_after(end, crashes):
    hosts = {event["host"] for event in end}
    return any(
        node in hosts and end[0]["time"] < until and since < end[-1]["time"] + LAST_WORDS
        for node, since, until in crashes
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--xps", type=int, default=200)
    parser.add_argument("--nfs", choices=("3", "4.2"), default="", help="with no node crashes")
    args = parser.parse_args()
    if needs := cluster_needs():
        sys.exit(needs)
    folder = Path(tempfile.mkdtemp(prefix="chaos-"))
    print(f"Seed {args.seed}, {args.xps} XPs, in {folder}, which is kept if anything is wrong.")
    cluster = Cluster(folder / "slurm", EXTRA_CONF="MessageTimeout=5\nMinJobAge=30", NFS=args.nfs)
    try:
        project = Project(cluster.folder / "share/project", cluster.up(), folder / "scratch")
        project.train((TESTS / "fixtures/witness.py").read_text())
        project.env["XP_SLURM_PATIENCE"] = "10"
        for name, skipped in {"g0": 0, "g1": 1, "g2": 2, "all": None}.items():
            project.grid(GRID.format(skipped=skipped), name)
        chaos = Chaos(project, args.xps)
        chaos.storm(args.seed)
        sigs = {row["sig"] for row in chaos.settle()}
    finally:
        shutil.copytree(cluster.folder / "log", folder / "slurm-logs")
        shutil.copytree(cluster.folder / "share", folder / "share", symlinks=True)
        cluster.down()
    problems, counts = check_evidence(sigs, project.events(), chaos.crashes)
    problems += chaos.problems + [f"{len(sigs)} XPs are listed"] * (len(sigs) != args.xps)
    if len({sig for sig, *_ in chaos.setbacks}) > max(args.xps * MOST_SETBACKS, 1):
        problems.append("too many XPs needed --retry, where they should have resumed by themselves")
    if not (counts["XPs that resumed"] and chaos.counts["submitters killed"]):
        problems.append("no fault landed, so the run shows nothing: use more XPs")
    for setback in sorted(chaos.setbacks, key=str):
        print("needed --retry:", *setback)
    for name, count in {"XPs": len(sigs), **chaos.counts, **counts}.items():
        print(f"{count:6}  {name}")
    if problems:
        sys.exit("\n".join(["FAILED", *problems]))
    chaos.say("Passed: no attempts overlapped, no XP was lost or run again, and no orphan remains.")
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
