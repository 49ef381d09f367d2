"""Importing a program once for many XPs, so that each fork starts as a fresh process would."""

import atexit
import ctypes
import gc
import io
import os
import signal
import sys
import threading
from contextlib import suppress
from importlib import import_module
from typing import Any, NoReturn

from dora_like import hooks
from dora_like.process.import_path import editable_modules
from dora_like.programs.first_import import watched
from dora_like.registry.codes import names_in_the_registry, read_place
from dora_like.registry.jobs import Ticket
from dora_like.runtime import stop
from dora_like.versions.recording import recorder
from dora_like.versions.working.enter import enter_code
from dora_like.worker.pack.hazards import ImportWatch, WritesAtImport

_IOBase = io.IOBase.__base__ or object  # Without the slow checks of an abstract class.
_CLOSING_ORDER: dict[type, int] = {
    io.TextIOWrapper: -1,
    io.BufferedWriter: 1,
    io.BufferedRandom: 1,
    io.FileIO: 2,
}


class Preloaded:
    """`hazard` says why a fork would not do, if it would not."""

    def __init__(self, ticket: Ticket) -> None:
        enter_code(ticket)
        recorder.locate(ticket.dora_config(), ticket.root)
        module, _, name = ticket.main.partition(":")
        argv = ticket.members[0]["argv"]
        handlers = {number: signal.getsignal(number) for number in stop.SIGNALS}
        place = f"/{read_place(ticket.code)}".rstrip("/") if ticket.code else ""
        code = os.getcwd().removesuffix(place) if ticket.has_working_folder else ""
        dora = ticket.dora_config()
        ours = [os.path.realpath(f"{dora.dir}/{one}") for one in names_in_the_registry(dora)]
        watch = ImportWatch(code, ours)
        with suppress(WritesAtImport), watched(module, argv) as given:
            main = getattr(import_module(module), name)
        watch.end()
        if watch.has_written:
            self.hazard = "writes in the project"
            return
        if given.were_read:
            self.hazard = "reads its arguments"
            return
        paths, modules = set(editable_modules()), list(sys.modules.values())
        self._own_modules = [
            m for m in modules if getattr(m, "__dict__", {}).get("__file__") in paths
        ]
        splits_gpus = ticket.slurm_config().gpus > 1 and ticket.pack["slots"] > 1
        self.hazard = watch.hazard(self._own_modules, splits_gpus, is_saved=bool(ticket.code))
        self._handlers = {
            n: new for n, old in handlers.items() if (new := signal.getsignal(n)) != old
        }
        if not self.hazard:
            with suppress(Exception):  # What each XP would otherwise pay for again.
                main.warm_up(argv)
            hooks.load("early_stop", "after a row").may_push()
            self._files = _open_streams()
            gc.freeze()

    def prepare(self) -> None:
        """In the program's process. Python has given `random` a new seed by itself."""
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
        if numpy := sys.modules.get("numpy.random"):
            numpy.seed()
        if torch := sys.modules.get("torch"):
            torch.default_generator.seed()

    def leave(self, status: int) -> NoReturn:
        """As the interpreter would, less its teardown of every library, which takes longer than
        a short XP: threads are joined, exit handlers run, and files are closed."""
        threading._shutdown()  # type: ignore[attr-defined]
        streams = _open_streams()  # Now, since an exit handler may freeze them.
        atexit._run_exitfuncs()
        for module in self._own_modules:
            vars(module).clear()
        gc.collect()
        for stream in (sys.stdout, sys.stderr, *self._files):
            with suppress(Exception):
                stream.flush()
        # A wrapper, such as gzip's, must write its end before the file under it is closed.
        for stream in sorted(streams, key=lambda one: _CLOSING_ORDER.get(type(one), 0)):
            with suppress(Exception):
                stream.close()
        ctypes.CDLL(None).fflush(None)
        os._exit(status)


def _open_streams() -> list[Any]:
    """Apart from those that are frozen."""
    return [one for one in gc.get_objects() if issubclass(type(one), _IOBase)]
