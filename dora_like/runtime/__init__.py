"""What a training program calls: its XP, its metrics, its checkpoints, and when to stop."""
