"""The supervisor's child: imports the user's `main`, runs it, and says how that went."""

import faulthandler
import os
import sys
import time
from collections.abc import Callable
from importlib import import_module

from dora_like import console, distrib, env
from dora_like.distrib import devices, stop
from dora_like.worker import early_stopping
from dora_like.worker.code import enter_code
from dora_like.worker.job import Here
from dora_like.worker.pythonpath import expose_dora
from dora_like.worker.tracebacks import one_line, show_error


def run_program(here: Here, tell: Callable[..., None]) -> int:
    """Returns the exit status."""
    stop.enter_job()
    faulthandler.enable()  # A crash in native code leaves a traceback too.
    dora, pid, exited = here.registry.dora, os.getpid(), False
    if stop.is_requested():
        tell(heeded=True)
        return 0
    try:
        env.ORIGINAL_DIR.set(here.ticket.typed_in)
        expose_dora()
        enter_code(here.ticket)
        devices.restrict(dora.devices)
        early_stopping.watch(here, lambda reason: tell(stopped=reason))
        module, _, name = here.ticket.main.partition(":")
        sys.argv[1:] = here.argv
        main = getattr(import_module(module), name)
        main.run_job(dora, here.sig, here.argv, here.ticket.defaults)
    except early_stopping.StoppedEarly:
        return 0
    except BaseException as error:
        if os.getpid() != pid:  # A process that the program forked.
            raise
        exited = isinstance(error, SystemExit)
        if not (isinstance(error, SystemExit) and error.code in (None, 0)):
            when, interrupted = time.time(), stop.is_requested()
            show_error(error)  # First, since the job may end as soon as we tell.
            tell(error=one_line(error), time=when, interrupted=interrupted)
            return 1
    if os.getpid() != pid:
        return 0
    cut_short = stop.is_requested() and (exited or stop.has_own_handler())
    tell(returned=True, heeded=stop.was_heeded() or cut_short)
    if distrib.shutdown(dora.shutdown_timeout) is False:
        console.warn(f"the process group did not shut down in {dora.shutdown_timeout:g} s.")
        sys.stdout.flush()
        os._exit(0)
    return 0
