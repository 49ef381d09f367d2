"""One attempt of one XP, under a job or `xp run`: claim it, run it, and judge how it ended."""
