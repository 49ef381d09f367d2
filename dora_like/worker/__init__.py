"""What runs inside a job or a foreground run: the claim, signals and the outcome."""
