"""A job that runs many XPs, and takes each as a slot comes free."""

from dora_like.worker.pack.finish import finish_pack
from dora_like.worker.pack.leader import run_pack
from dora_like.worker.pack.slot import run_slot

__all__ = ["finish_pack", "run_pack", "run_slot"]
