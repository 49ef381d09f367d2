"""What `xp --on` adds to a command, with the connection open, in a project of 5,000 files."""

from statistics import median

from figures import Figure, duration
from harness import XP, Project
from laptop import Laptop
from stage import GRID, PLAIN_ARGUMENTS, PLAIN_PROGRAM, timed

FILES, TIMES = 5000, 11
COMMANDS = (["ls"], ["grid", "bench", "--no_monitoring"])


def measure(stage, options):
    laptop = Laptop(stage.folder / "laptop", stage.cluster).train(PLAIN_PROGRAM)
    laptop.write("grids/bench.py", GRID.format(size=20, arguments=PLAIN_ARGUMENTS))
    for number in range(FILES):
        laptop.write(f"lib/part{number // 25}/file{number}.py", f"VALUE = {number}\n" * 200)
    laptop.commit()
    login = Project(laptop.there.with_name("clone"), stage.cluster, laptop.scratch)
    login.run("git", "clone", "-q", laptop.root, ".")
    login.xp(*COMMANDS[1])

    def from_laptop(words):
        return timed(laptop, XP, "--on", "big", *words).seconds

    yield Figure("the first `xp --on big grid`, which logs in", duration(from_laptop(COMMANDS[1])))
    for words in COMMANDS:
        pairs = [(timed(login, XP, *words).seconds, from_laptop(words)) for _ in range(TIMES)]
        there, added = median(one for one, _ in pairs), median(far - one for one, far in pairs)
        measured = f"{duration(added)} more than the {duration(there)} on the login node"
        work = f"`xp --on big {words[0]}`, with nothing changed"
        yield Figure(work, measured, "at most 500 ms", added <= 0.5)
    laptop.write("lib/part0/file0.py", "VALUE = 'edited'\n")
    yield Figure("`xp --on big grid`, after one edit", duration(from_laptop(COMMANDS[1])))

    laptop.cluster.run("ip", "route", "add", "blackhole", "10.77.1.2/32")
    refused = ["sh", "-c", f"{XP} --on big ls; [ $? = 255 ]"]
    for work in ("a host that stops answering", "one that never answers"):
        seconds = timed(laptop, *refused).seconds
        yield Figure(f"the message for {work}", duration(seconds), "within 15 s", seconds <= 15)
        laptop.cluster.run("kill", "-9", *laptop.connections(), check=False)
