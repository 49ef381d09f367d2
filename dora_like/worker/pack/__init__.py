"""A job that runs many XPs, and takes each as a slot comes free."""
