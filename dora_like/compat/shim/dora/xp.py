from dora_like.registry.xp import XP, get_xp, is_xp

__all__ = ["XP", "get_xp", "is_xp"]
