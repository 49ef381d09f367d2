"""The working folder of an XP, and putting a process in it."""
