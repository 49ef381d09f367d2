"""Grid files: finding them, listing their XPs and running them."""
