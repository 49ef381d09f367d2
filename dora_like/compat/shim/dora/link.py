from dora_like.history.link import Link

__all__ = ["Link"]
