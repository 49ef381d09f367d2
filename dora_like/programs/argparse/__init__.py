"""XPs from an argparse parser."""
