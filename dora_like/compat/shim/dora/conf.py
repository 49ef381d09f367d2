from dora_like.conf import DoraConfig, ShepConfig, SlurmConfig, SubmitRules

__all__ = ["DoraConfig", "ShepConfig", "SlurmConfig", "SubmitRules"]
