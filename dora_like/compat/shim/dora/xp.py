from dora_like.runtime.xp import XP, get_xp, is_xp

__all__ = ["XP", "get_xp", "is_xp"]
