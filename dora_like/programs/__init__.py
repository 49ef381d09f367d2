"""From arguments to a config and a delta: argparse, Hydra and typed classes."""
