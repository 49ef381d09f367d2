from dora_like.runtime.link import Link

__all__ = ["Link"]
