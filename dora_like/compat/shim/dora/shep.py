from dora_like.runtime.stop import on_preemption as register_preemption_callaback
from dora_like.shepherd.shepherd import Shepherd
from dora_like.state.sheep import Sheep

__all__ = ["Sheep", "Shepherd", "register_preemption_callaback"]
