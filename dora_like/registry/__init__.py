"""The output folder. This is the only code that knows the disk format (docs/format.md)."""
