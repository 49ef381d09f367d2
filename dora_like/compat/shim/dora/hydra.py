from dora_like.entry.hydra.main import HydraMain, hydra_main

__all__ = ["HydraMain", "hydra_main"]
