"""What a job's script runs: each rank, then the last step."""
