from dora_like.grid.run import RunGridArgs, run_grid

__all__ = ["RunGridArgs", "run_grid"]
