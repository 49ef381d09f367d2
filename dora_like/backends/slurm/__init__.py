"""The only code that runs a Slurm command."""
