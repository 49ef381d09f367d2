"""What a job's script runs: `rank` for each task, then `finish`; or `local` for both."""

import signal
import sys


def main(step: str, *arguments: str) -> int:
    # Before any slow import. A signal that comes now is delivered once there is a handler.
    signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGUSR2, signal.SIGTERM))
    from dora_like.worker.job import run_step

    return run_step(step, *arguments)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
