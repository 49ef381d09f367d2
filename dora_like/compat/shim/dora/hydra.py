from dora_like.programs.hydra.main import HydraMain, hydra_main

__all__ = ["HydraMain", "hydra_main"]
