"""What a job's script runs: `rank` for each task, then `finish`; or `local` for both. A pack's
one `rank` takes many XPs, and runs `slot` for one that it cannot fork.

Jobs in the queue hold this command line, so it must stay as it is.
"""

import signal
import sys


def main(step: str, ticket_path: str, number: str = "0") -> int:
    # Before any slow import. A signal that comes now is delivered once there is a handler.
    signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGUSR2, signal.SIGTERM))
    from dora_like import console
    from dora_like.backends.protocol import REFUSAL
    from dora_like.errors import XPError
    from dora_like.process.machine import hostname
    from dora_like.registry import files, jobs
    from dora_like.worker import finish, job, local_job, probe, rank

    try:
        ticket = files.read_as(jobs.Ticket, ticket_path)
        if ticket is None:
            raise XPError(f"{hostname()} cannot see the output folder: no {ticket_path}.")
        if step == "probe":
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
            return probe.check_rank(ticket)
        if ticket.pack and step != "local":
            from dora_like.worker import pack

            if step == "slot":
                return pack.run_slot(ticket, int(number))
            return (
                pack.run_pack(ticket) if step == "rank" else pack.finish_pack(ticket, int(number))
            )
        running = job.RunningJob(ticket)
        if step == "rank":
            return rank.run_rank(running)
        if step == "local":
            return local_job.run_local_job(running, world_size=int(number))
        return finish.finish_job(running, status=int(number))
    except XPError as error:
        console.say(" ".join(str(error).split("\n")), REFUSAL)
        return 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
