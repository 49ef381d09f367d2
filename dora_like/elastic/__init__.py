"""`xp run` on several processes or hosts: host plans, launchers and agents."""
