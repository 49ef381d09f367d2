"""An agent's start: it finds the other hosts' agents, or takes the claim and becomes the first.

`python -m dora_like.worker.elastic ORDER` is what a launcher runs on each host.
"""

import json
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack
from hashlib import sha1
from pathlib import Path
from typing import Any

from dora_like import console
from dora_like.distrib import devices, launchers, network, rendezvous
from dora_like.distrib.spec import get_distrib_spec
from dora_like.errors import XPError
from dora_like.registry.attempts import Attempt, Outcome, read_attempts
from dora_like.registry.store import Registry
from dora_like.worker import claim, foreground
from dora_like.worker.order import ENDING_SIGNALS, Order
from dora_like.worker.rounds import Member, Rounds
from dora_like.worker.tracebacks import one_line, show_error

_EXIT_SLACK = 5  # Seconds beyond the workers' own time to leave.


class Ended(BaseException):
    """A signal, or the launcher, ended this agent."""

    def __init__(self, outcome: Outcome, status: int) -> None:
        self.outcome, self.status = outcome, status


def serve(order: Order) -> int:
    """Returns the exit status."""
    rounds = Rounds(order)
    told: list[Outcome] = []
    try:
        with ExitStack() as stack:
            stack.callback(_mute_signals)
            _obey_signals_and_launcher(order, told)
            me = _meet(order, rounds, stack)
            from dora_like.worker.agent import run_agent

            return run_agent(order, me, rounds)
    except Ended as ended:
        rounds.close(ended.outcome)
        if not order.launcher or (ended.outcome.end == "failed" and rounds.attempt):
            console.say(f"xp: {ended.outcome.reason}.")
        return ended.status
    except Exception as error:
        rounds.close(told[0] if told else Outcome("failed", one_line(error)))
        raise


def _mute_signals() -> None:
    """Leaving must not be cut short. `insist` bounds it, and would not hear of ignored signals."""
    for number in ENDING_SIGNALS:
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


def _obey_signals_and_launcher(order: Order, told: list[Outcome]) -> None:
    """Either raises `Ended` in the main thread. `told` gets the launcher's reason."""

    def on_signal(number: int, _frame: object) -> None:
        _mute_signals()
        if told:
            raise Ended(told[0], 1)
        name = signal.Signals(number).name
        reason = "interrupted with Ctrl-C" if name == "SIGINT" else f"ended by {name}"
        raise Ended(Outcome("cancelled", reason), 128 + number)

    def listen(messages: Iterator[dict[str, Any]]) -> None:
        lost = {"end": "failed", "reason": "the launcher was lost"}
        told.append(Outcome(**next(filter(None, messages), lost)))
        os.kill(os.getpid(), signal.SIGTERM)

    def insist(signalled: int) -> None:
        """Python runs no handler while torch waits on a socket. The workers die with us."""
        while os.read(signalled, 1)[0] not in ENDING_SIGNALS:
            pass
        time.sleep(order.xp.dora.shutdown_timeout + _EXIT_SLACK)
        os._exit(1)

    readable, writable = os.pipe()
    os.set_blocking(writable, False)
    signal.set_wakeup_fd(writable)
    threading.Thread(target=insist, args=(readable,), daemon=True).start()
    for number in ENDING_SIGNALS:
        if number != signal.SIGHUP or signal.getsignal(number) is not signal.SIG_IGN:  # nohup
            signal.signal(number, on_signal)
    # mpirun gives stdin to the first host only, and ends the others with it.
    if order.launcher and (order.launcher != "openmpi" or _place(order)[0] == 0):
        messages = launchers.lifeline()
        variables = next(messages, {}).get("env", {})
        os.environ.update(variables)
        threading.Thread(target=listen, args=(messages,), daemon=True).start()


def _place(order: Order) -> list[Any]:
    """This agent's position, or None if it has none yet; its workers; and its devices."""
    if order.hosts:
        name = os.environ["SLURMD_NODENAME"] if len(order.hosts) > 1 else next(iter(order.hosts))
        return order.hosts[name]
    spec = get_distrib_spec()
    return [spec.rank if spec.world_size > 1 else None, None, None]


def _meet(order: Order, rounds: Rounds, stack: ExitStack) -> Member:
    config = order.xp.dora.elastic
    position, workers, chosen = _place(order)
    if chosen:
        devices.select(chosen)
    workers = workers or config.nproc_per_node
    gpus = devices.count()
    if workers == -1 and not gpus:
        raise XPError(
            f"{os.uname().nodename} has no GPU to start a process on. "
            "Give a number, with --ddp_workers or --nproc_per_node."
        )
    workers = workers if workers and workers > 0 else gpus or 1
    me = Member(os.uname().nodename, position, workers, min(gpus, workers))
    if order.launcher and not order.xp.folder.is_dir():
        raise XPError(f"{me.host} cannot see {order.xp.folder}. The hosts must share that disk.")
    tag = sha1(str(config.rdzv_id).encode()).hexdigest()[:8]
    path = rendezvous.file_for(order.xp.rendezvous_file, f"agents-{tag}")
    _elect(order, me, rounds, path)
    if rounds.attempt:
        me.position = -1
        config.local_addr = order.master_addr or config.local_addr
        if not config.rdzv_endpoint:
            host = rendezvous.Host(path, config.max_nodes or 1, config, config.max_nodes == 1)
            stack.enter_context(host)
            threading.Thread(target=host.answer_knocks, daemon=True).start()
            me.endpoint = f"{network.LOOPBACK}:{host.port}"
    return me


def _elect(order: Order, me: Member, rounds: Rounds, path: Path) -> None:
    """Join a first agent that answers. Otherwise whoever wins the claim is the first."""
    config, registry = order.xp.dora.elastic, Registry(order.xp.dora)
    alone, launch = config.max_nodes == 1, f"agents:{config.rdzv_id}"
    deadline = time.monotonic() + config.rdzv_timeout
    while time.monotonic() < deadline:
        if me.position != 0 and not alone and (answer := rendezvous.knock(path, 0)):
            with answer[0] as connection:
                me.first_at = connection.getpeername()[0]
            if answer[1]["world_size"] != config.max_nodes:
                raise XPError(
                    f"the first host has max_nodes={answer[1]['world_size']}, and this one "
                    f"{config.max_nodes}. Run the same command on each."
                )
            me.endpoint = f"{me.first_at}:{answer[1]['port']}"
            return
        if not me.position:
            try:
                return rounds.claim(launch, me)
            except claim.Busy:
                holders: list[Attempt] = claim.unfinished(read_attempts(registry, order.sig))
                if alone or me.position == 0 or any(a.start.launch != launch for a in holders):
                    raise
        elif not order.force:
            foreground.refuse_if_held(registry, order.sig, launch)
        if config.rdzv_endpoint:
            return
        time.sleep(0.3)
    raise XPError(
        f"the first host of XP {order.sig} did not answer {me.host} in {config.rdzv_timeout:g} s, "
        f"at the addresses in {path}.\nCheck the firewall, --master_addr and --socket_ifname. "
        "If it is gone, add --force on one host."
    )


def main() -> int:
    order = Order(**json.loads(sys.argv[1]))
    console.verbose = order.verbose
    registry = Registry(order.xp.dora)
    try:
        if order.elastic:
            return serve(order)
        return foreground.exit_status(
            lambda: foreground.run(
                registry, order.xp, order.run_program, force=order.force, commit=order.git
            ),
            registry.dora.shutdown_timeout,
        )
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except Exception as error:
        show_error(error)
        return 1


if __name__ == "__main__":
    sys.exit(main())
