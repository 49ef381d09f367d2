from dora_like.runtime.stop import on_preemption as register_preemption_callaback
from dora_like.shepherd.sheep import Sheep
from dora_like.shepherd.submit import Shepherd

__all__ = ["Sheep", "Shepherd", "register_preemption_callaback"]
