from dora_like.entry.hydra_main import HydraMain, hydra_main

__all__ = ["HydraMain", "hydra_main"]
