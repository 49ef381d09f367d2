"""`launcher.on_done_`: one shell command, once a grid has ended for good."""
