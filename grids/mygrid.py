"""Run with `xp grid mygrid`. Edit and run it again: only what changed is started or cancelled."""

from dora_like import Explorer


@Explorer
def explorer(launcher):
    launcher.slurm_(gpus=1, time=10)
    for lr in (0.003, 0.03, 0.1):
        launcher(lr=lr)
    # On a machine without GPUs, this is two processes.
    launcher.slurm(gpus=2)(lr=0.1, width=64)
