"""What the tests of `xp run` share."""

from harness import TESTS, wait_until

from dora_like.registry.attempts import Attempt

DDP = (TESTS / "fixtures/ddp.py").read_text()
# Forked workers share the agent's import of torch. A busy machine must not look like a lost host.
QUICK = ["--start_method=fork", "--rdzv_conf=keep_alive_max_attempt=24"]
NOTICES_LOSS = ["--start_method=fork", "--rdzv_conf=keep_alive_interval=4,last_call_timeout=20"]


def attempts(project):
    """Each attempt's start and outcome in one dict, oldest first."""
    read = (Attempt.read(str(path)) for path in project.outputs.glob("xps/*/.xp/attempts/[0-9]*"))
    found = [vars(a.start) | (vars(a.outcome) if a.outcome else {"end": None}) for a in read]
    return sorted(found, key=lambda attempt: attempt["started"])


def ends(project):
    return [(attempt["world_size"], attempt["end"]) for attempt in attempts(project)]


def by_rank(events):
    return sorted(events, key=lambda event: event["rank"])


def await_events(project, kind, count, *processes):
    """The first `count` events of this kind. Fails at once if one of the processes ends."""

    def came():
        for process in processes:
            assert process.poll() is None, process.communicate()
        return len(project.events(kind)) >= count

    wait_until(came, what=lambda: [(e["kind"], e["host"]) for e in project.events()])
    return project.events(kind)[:count]


def await_death(project, pids):
    command = ["ps", "-o", "stat=", "-p", ",".join(map(str, pids))]
    wait_until(lambda: all(s[0] == "Z" for s in project.run(*command, code=None).stdout.split()))


def finished(process):
    """The exit status and stderr."""
    errors = process.communicate(timeout=240)[1]
    return process.returncode, errors
