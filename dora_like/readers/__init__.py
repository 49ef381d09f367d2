"""The metrics that a program writes in its own way, copied into its history as they appear."""
