"""Unix plumbing: this machine, its processes, their ranks, devices and output."""
