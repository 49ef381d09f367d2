from dora_like.registry.link import Link

__all__ = ["Link"]
