"""Early stopping: XPs are compared at rungs, and the worse ones stop."""
