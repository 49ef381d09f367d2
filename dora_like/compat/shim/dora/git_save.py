from dora_like.registry.xp import to_absolute_path

__all__ = ["to_absolute_path"]
