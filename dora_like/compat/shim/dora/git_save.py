from dora_like.runtime.xp import to_absolute_path

__all__ = ["to_absolute_path"]
