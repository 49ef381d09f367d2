from dora_like.grid.explorer import Explorer
from dora_like.grid.launcher import Launcher

__all__ = ["Explorer", "Launcher"]
