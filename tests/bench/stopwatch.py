"""`stopwatch.py REPORT COMMAND...` times a command from inside the cluster's namespaces, so that
entering them is not counted."""

import json
import os
import sys
import time

report, *command = sys.argv[1:]
started, clock = time.time(), time.perf_counter()
_, status, usage = os.wait4(os.posix_spawnp(command[0], command, os.environ), 0)
seconds = time.perf_counter() - clock
with open(report, "w") as file:
    json.dump({"started": started, "seconds": seconds, "megabytes": usage.ru_maxrss / 1024}, file)
sys.exit(os.waitstatus_to_exitcode(status))
