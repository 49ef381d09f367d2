"""Run with `xp grid mygrid`. Edit and run it again: only what changed is started or cancelled."""

from dora_like import Explorer


@Explorer
def explorer(launcher):
    launcher.slurm_(gpus=1, time=10)
    for lr in (0.003, 0.03, 0.1):
        launcher(lr=lr)
    # Where there are two GPUs, `launcher.slurm(gpus=2)(...)` trains on both.
    launcher(lr=0.1, width=64)
