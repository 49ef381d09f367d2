"""Programs that are a command line, in any language."""
